// The way from one device to another, which may be down, cut or of a limited rate.
#pragma once

#include <vector>

#include "fabric.hpp"

namespace softnic {

class Device;

class Path {
 public:
  Path(Arena& near, Nic from, Arena& far, Nic to);

  bool is_cut() const { return !routed_ || near_.cut || far_.cut; }
  bool is_open() const { return !is_cut() && !near_.port_down && !far_.port_down; }
  /// Takes a turn on both wires for bytes that have been waiting since `ready`. Returns when the
  /// last of them arrives.
  Microseconds reserve(uint64_t length, bool inbound, Microseconds ready) const;

 private:
  SharedNic& near_;
  SharedNic& far_;
  bool routed_;
};

/// The fault stray_writes: a write that is still in a cut network after its queue pair has failed.
struct Stray {
  /// Lands it or has it refused. Returns false if it is still on its way.
  bool arrive(Device& device);

  PeerRef peer;
  Nic from;
  Nic to;
  uint32_t requester;
  uint32_t responder;
  uint32_t key;
  uint64_t iova;
  Microseconds due;
  std::vector<std::byte> bytes;
};

}  // namespace softnic
