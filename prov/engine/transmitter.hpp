// What an engine's sessions share in order to send: packets, buffers and hardware CQ slots.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <climits>

#include "base/pool.hpp"
#include "engine/packet.hpp"
#include "verbs/port.hpp"
#include "verbs/resources.hpp"

namespace weft::engine {

/// A peer that doesn't poll keeps whatever was posted toward it, for as long as it likes. So a
/// session takes only a share of what is free, and is guaranteed a little beyond its share. The
/// pools grow to keep that guarantee, and what they grow by is never shared out.
///
/// Every request on a link holds a CQ slot, signalled or not, since a failing queue pair flushes
/// them all. While slots are scarce, every request is signalled.
class Transmitter : Pinned {
 public:
  /// Requests under one doorbell.
  static constexpr size_t kChainLimit = 16;

  /// `queue` is to have room for `slots` and `receives`.
  Transmitter(Domain& domain, verbs::CompletionQueue& queue, size_t buffer_size, int slots,
              int receives);

  size_t inline_limit() const { return inline_limit_; }
  memory::BufferPool& buffers() { return buffers_; }
  Result<> pin_buffers(size_t count);

  /// Whether a session that holds `held` buffers may take another.
  bool has_buffer_for(uint32_t held) {
    const size_t free = buffers_.available();
    return (free > reserved_buffers_ && held < 2 * (free - reserved_buffers_)) ||
           has_guaranteed_buffer_for(held);
  }
  /// Stalled peers hold every buffer and no more can be pinned, so payloads had better go inline.
  bool is_out_of_buffers() const { return pinning_failed_ && buffers_.available() == 0; }
  /// Call it at every tick, with the buffers of the sessions that have made no headway.
  void note_stalled_buffers(size_t count);

  /// For the fast path: a packet for a frame with this much payload, or null.
  [[gnu::always_inline]] Packet* try_take_inline(size_t payload) {
    return payload < inline_payloads_ && slots_ > fast_floor_ ? packets_.try_take() : nullptr;
  }
  /// Null if memory has run out.
  Packet* take_packet() noexcept;
  void give(Packet& packet) { packets_.give(packet); }
  void give(Packet& first, Packet& last) { packets_.give(first, last); }

  bool slots_are_scarce() const { return slots_ <= total_slots_ / 2; }
  bool slots_are_abundant() const { return slots_ > total_slots_ / 4 * 3; }
  /// Whether a session with `posted` requests on its link may post another.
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

  /// Closes the fast path while FI_MORE holds requests back, so that the next call can't miss them.
  void hold_fast_path(bool hold) { fast_floor_ = hold ? INT_MAX : total_slots_ / 2; }
  bool fast_path_is_held() const { return fast_floor_ == INT_MAX; }

  // Each request takes a slot, even if posting fails. The results are ibv_post_send's.

  [[gnu::always_inline]] int post_inline(ibv_qp* queue_pair, Packet& packet, bool signalled) {
    --slots_;
    lone_.work.wr_id = reinterpret_cast<uintptr_t>(&packet);
    lone_.work.send_flags = signalled ? IBV_SEND_INLINE | IBV_SEND_SIGNALED : IBV_SEND_INLINE;
    lone_.piece.addr = reinterpret_cast<uintptr_t>(packet.storage);
    lone_.piece.length = packet.length;
    return ibv_post_send(queue_pair, &lone_.work, &refused_);
  }

  /// An empty signalled request whose wr_id is zero. Its flush is the last of a failed queue
  /// pair's.
  int post_marker(ibv_qp* queue_pair);

  /// Adds to the chain that ring() posts.
  void chain(Packet& packet, bool signalled);
  bool chain_is_full() const { return chained_ == kChainLimit; }
  int ring(ibv_qp* queue_pair);

 private:
  /// Buffers, and CQ slots, for each session.
  static constexpr uint32_t kGuaranteed = 4;

  bool has_guaranteed_buffer_for(uint32_t held);
  bool add_buffers();
  bool has_slots_above(int floor) { return slots_ + added_slots_ > floor || add_slots(); }
  bool add_slots();

  struct Request {
    ibv_send_wr work;
    ibv_sge piece;
  };

  size_t inline_payloads_;  // One more than the longest, so that zero can mean none.
  int slots_;               // Free, not counting added_slots_. So it may be negative.
  int fast_floor_;
  Pool<Packet> packets_;
  Request lone_ = {};
  ibv_send_wr* refused_ = nullptr;

  Domain& domain_;
  verbs::CompletionQueue& queue_;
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
  size_t chained_ = 0;
  std::array<Request, kChainLimit> chain_ = {};
};

}  // namespace weft::engine
