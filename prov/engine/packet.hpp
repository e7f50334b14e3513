// One work request, as a session keeps it until the peer is known to have it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/wire.hpp"
#include "memory/buffer_pool.hpp"
#include "object/bindings.hpp"

namespace weft::engine {

struct Operation;

struct Packet {
  /// About what a NIC takes in one burst of MMIO.
  static constexpr size_t kInlineCapacity = 224;

  enum class Kind : uint8_t {
    kFrame,   ///< A send that both sides count.
    kNotice,  ///< A send that belongs to one link.
    kProbe,   ///< An empty RDMA write, which the peer's NIC answers on its own.
    kWrite,
    kRead,
    kFailed,  ///< An RDMA request that was refused. It only marks the place.
  };

  /// When its operation, or without one its own report, hears that it is done.
  enum class Watch : uint8_t {
    kNever,
    kPost,    ///< The device has it.
    kRetire,  ///< The peer's device has it.
    kAck,     ///< The peer's engine has it.
  };

  /// Together, so that the fast path sets them with one store.
  struct State {
    Kind kind;
    Watch watch;
    bool owed;     ///< Closing waits for it.
    bool retired;  ///< It has left the log, and only waits for its acknowledgement.
  };

  std::byte* bytes() { return buffer != nullptr ? buffer->bytes : storage; }
  bool is_send() const { return state.kind <= Kind::kNotice; }

  Packet* next;
  State state;
  uint32_t length;
  /// Its flags are zero unless losing the packet would lose a message of the application's.
  Report report;
  uint32_t sequence;  ///< A frame's number in the session.

  // While it is free, these are null.
  Operation* operation;
  memory::Buffer* buffer;

  Packet* next_unacknowledged;

  /// Of kWrite and kRead.
  struct {
    uint64_t local;  ///< The application's own bytes, or zero if bytes() stand in for them.
    uint64_t remote;
    uint64_t offset;  ///< In the operation.
    uint32_t local_key;
    uint32_t remote_key;
  } rdma;

  alignas(16) std::byte storage[kInlineCapacity];
};

/// The Watch for a send's completion level.
constexpr Packet::Watch watch_for(uint64_t flags) {
  if ((flags & FI_DELIVERY_COMPLETE) != 0) return Packet::Watch::kAck;
  const bool early = (flags & (FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE)) == FI_INJECT_COMPLETE;
  return early ? Packet::Watch::kPost : Packet::Watch::kRetire;
}

}  // namespace weft::engine
