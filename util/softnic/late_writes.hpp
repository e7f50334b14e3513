// The fault write_delay: one queue pair's writes that are acknowledged but not yet in memory.
#pragma once

#include <list>
#include <span>
#include <vector>

#include "device.hpp"

namespace softnic {

/// Needs the send queue's lock.
class LateWrites {
 public:
  bool empty() const { return writes_.empty(); }
  /// Whether so much is held that it had better be placed.
  bool full() const;

  /// Keeps a copy of a write that the responder, in protection domain `pd`, has admitted.
  void hold(const ibv_send_wr& wr, std::span<const iovec> buffers, uint32_t pd);
  /// Places, in order, those that are due by `time`.
  void place(Device& device, Peer& responder, Microseconds time);
  void discard();

 private:
  struct Write {
    uint32_t key;
    uint32_t pd;
    uint64_t iova;
    Microseconds due;
    std::vector<std::byte> bytes;
  };

  void pop();

  std::list<Write> writes_;
  size_t bytes_ = 0;
};

}  // namespace softnic
