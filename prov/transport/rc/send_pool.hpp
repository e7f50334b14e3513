// What an interface's lanes share in order to send: packets, buffers and hardware CQ slots.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <climits>

#include "base/pool.hpp"
#include "transport/rc/packet.hpp"
#include "verbs/path_events.hpp"
#include "verbs/port.hpp"

namespace weft::rc {

/// A peer that doesn't poll keeps whatever was posted toward it, for as long as it likes. So a
/// lane takes only a share of what is free, and is guaranteed a little beyond its share. The
/// pools grow to keep that guarantee, and what they grow by is never shared out.
///
/// Every request on a link holds a CQ slot, signalled or not, since a failing queue pair flushes
/// them all. While slots are scarce, every request is signalled.
class SendPool : Immovable {
 public:
  /// Requests under one doorbell.
  static constexpr size_t kChainLimit = 16;

  /// The CQ of `events` is to have room for `slots` and `receives`.
  SendPool(Domain& domain, const verbs::PathEvents& events, size_t buffer_size, int slots,
           int receives);

  size_t inline_limit() const { return inline_limit_; }
  memory::BufferPool& buffers() { return buffers_; }
  Result<> pin_buffers(size_t count);

  /// For a frame that a more generous device would take inline, or null if no more can be pinned.
  /// No lane's share limits these, so an acknowledgement never waits for the buffers of its data.
  memory::Buffer* take_small_buffer();
  void give_small_buffer(memory::Buffer& buffer) { small_buffers_.give(buffer); }

  /// Whether a lane that holds `held` buffers may take another.
  bool has_buffer_for(uint32_t held) {
    const size_t free = buffers_.available();
    return (free > reserved_buffers_ && held < 2 * (free - reserved_buffers_)) ||
           has_guaranteed_buffer_for(held);
  }
  /// Stalled peers hold every buffer and no more can be pinned, so payloads had better go inline.
  bool is_out_of_buffers() const { return pinning_failed_ && buffers_.available() == 0; }
  /// Call it at every tick, with the buffers of the lanes that have made no headway.
  void note_stalled_buffers(size_t count);

  /// For the short path: a packet for a frame with this much payload, or null.
  [[gnu::always_inline]] Packet* try_take_inline(size_t payload) {
    return payload < inline_payloads_ && slots_ > short_floor_ ? packets_.try_take() : nullptr;
  }
  /// Null if memory has run out.
  Packet* take_packet() noexcept {
    Packet* packet = packets_.try_take();
    return packet != nullptr ? packet : take_new_packet();
  }
  void give(Packet& packet) { packets_.give(packet); }
  void give(Packet& first, Packet& last) { packets_.give(first, last); }

  bool slots_are_scarce() const { return slots_ <= total_slots_ / 2; }
  bool slots_are_abundant() const { return slots_ > total_slots_ / 4 * 3; }
  /// Whether a lane with `posted` requests on its link may post another.
  bool has_slot_for(uint32_t posted) {
    if (!slots_are_scarce() || static_cast<int>(posted) * 4 < slots_ - total_slots_ / 4)
      return true;
    if (posted == 0) return has_slot_for_probe();
    return posted < kGuaranteed && has_slots_above(total_slots_ / 4);
  }
  // These two give slots back, and so may dig into the reserve.
  bool has_slot_for_probe() { return has_slots_above(total_slots_ / 16); }
  bool has_slot_for_marker() { return has_slots_above(0); }
  void give_slots(uint32_t count) { slots_ += static_cast<int>(count); }

  void take_slot() { --slots_; }

  /// Makes try_take_inline() decline, for every lane.
  void close_short_path(bool closed) { short_floor_ = closed ? INT_MAX : total_slots_ / 2; }

  // The work requests are prebuilt, and last until the next call. Each takes a slot, even if
  // posting it fails.

  [[gnu::always_inline]] ibv_send_wr* request_for(Packet& packet, bool signalled) {
    take_slot();
    lone_.work.wr_id = reinterpret_cast<uintptr_t>(&packet);
    lone_.work.send_flags = signalled ? IBV_SEND_INLINE | IBV_SEND_SIGNALED : IBV_SEND_INLINE;
    lone_.piece.addr = reinterpret_cast<uintptr_t>(packet.storage);
    lone_.piece.length = packet.length;
    return &lone_.work;
  }

  void chain(Packet& packet, bool signalled);
  bool chain_is_full() const { return chained_ == kChainLimit; }
  /// Null if the chain is empty. It starts a new one.
  ibv_send_wr* take_chain() { return std::exchange(chained_, 0) == 0 ? nullptr : &chain_[0].work; }
  /// For ibv_post_send's last argument.
  ibv_send_wr** refused() { return &refused_; }

 private:
  /// Buffers, and CQ slots, for each lane.
  static constexpr uint32_t kGuaranteed = 4;

  bool has_guaranteed_buffer_for(uint32_t held);
  Packet* take_new_packet() noexcept;
  bool add_buffers();
  Result<> add_small_buffers();
  bool has_slots_above(int floor) { return slots_ + added_slots_ > floor || add_slots(); }
  bool add_slots();

  struct Request {
    ibv_send_wr work;
    ibv_sge piece;
  };

  size_t inline_payloads_;  // One more than the longest, so that zero can mean none.
  int slots_;               // Free, not counting added_slots_. So it may be negative.
  int short_floor_;
  Pool<Packet> packets_;
  Request lone_ = {};
  ibv_send_wr* refused_ = nullptr;

  Domain& domain_;
  const verbs::PathEvents& events_;
  int total_slots_;
  int receives_;
  int added_slots_ = 0;
  bool resizing_failed_ = false;
  size_t reserved_buffers_ = 0;  // Only for guarantees. They include added_buffers_.
  size_t added_buffers_ = 0;
  size_t stalled_buffers_ = 0;
  bool pinning_failed_ = false;
  size_t inline_limit_;
  memory::BufferPool buffers_;
  memory::BufferPool small_buffers_;
  size_t small_count_ = 0;
  size_t chained_ = 0;
  std::array<Request, kChainLimit> chain_ = {};
};

}  // namespace weft::rc
