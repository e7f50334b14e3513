// What an engine's sessions share in order to send: packets, buffers and hardware CQ slots.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <climits>

#include "base/pool.hpp"
#include "engine/packet.hpp"

namespace weft::engine {

/// Every request on a link holds a CQ slot, signalled or not, since a failing queue pair flushes
/// them all. While slots are plentiful a session takes what it likes. When they are scarce it
/// takes a small share, and signals everything, so that stalled peers can't starve the others.
class Transmitter : Pinned {
 public:
  /// Requests under one doorbell.
  static constexpr size_t kChainLimit = 16;

  Transmitter(ibv_pd* domain, size_t buffer_size, uint32_t max_inline, int slots);

  size_t inline_limit() const { return inline_limit_; }
  memory::BufferPool& buffers() { return buffers_; }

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
  bool has_slot_for(uint32_t posted) const {
    if (!slots_are_scarce()) return true;
    return posted == 0 ? has_slot_for_probe()
                       : static_cast<int>(posted) * 4 < slots_ - total_slots_ / 4;
  }
  // These two give slots back, and so may dig into the reserve.
  bool has_slot_for_probe() const { return slots_ > total_slots_ / 16; }
  bool has_slot_for_marker() const { return slots_ > 0; }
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
  struct Request {
    ibv_send_wr work;
    ibv_sge piece;
  };

  size_t inline_payloads_;  // One more than the longest, so that zero can mean none.
  int slots_;
  int fast_floor_;
  Pool<Packet> packets_;
  Request lone_ = {};
  ibv_send_wr* refused_ = nullptr;

  int total_slots_;
  size_t inline_limit_;
  memory::BufferPool buffers_;
  size_t chained_ = 0;
  std::array<Request, kChainLimit> chain_ = {};
};

}  // namespace weft::engine
