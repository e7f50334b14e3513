// The parts of a lane that the short path inlines: posting a request at once, taking a frame, and
// retiring. `User` is the concrete type of the lane's user, where the caller knows it.
#pragma once

#include "transport/rc/lane.hpp"

namespace weft::rc {

// ---- Posting

inline Packet* Lane::try_reserve() {
  return may_post_at_once() && take_short_credit() ? pool_.try_take_inline() : nullptr;
}

inline Packet* Lane::try_reserve(size_t length) {
  const size_t whole = sizeof(wire::Header) + length;
  if (whole > terms_.largest_frame || !has_short_room() || !take_short_credit()) [[unlikely]]
    return nullptr;
  return take_packet(whole > terms_.inline_size, whole <= Packet::kInlineCapacity);
}

inline bool Lane::take_short_credit() {
  if (--short_credits_ >= 0) [[likely]]
    return true;
  short_credits_ = std::max(static_cast<int32_t>(short_window_ - peer_lag()), 0) - 1;
  return short_credits_ >= 0;
}

inline bool Lane::has_short_room() {
  return may_post_at_once() && !pool_.is_holding_back() &&
         (!pool_.slots_are_scarce() || has_scarce_slot());
}

inline Packet* Lane::take_packet(bool needs_buffer, bool is_small) {
  Packet* packet = pool_.take_packet();
  if (packet == nullptr || !needs_buffer) return packet;
  packet->buffer = is_small                              ? pool_.take_small_buffer()
                   : pool_.has_buffer_for(buffers_held_) ? pool_.buffers().take()
                                                         : nullptr;
  if (packet->buffer == nullptr) [[unlikely]] {
    pool_.give(*packet);
    return nullptr;
  }
  if (!is_small) ++buffers_held_;
  return packet;
}

template <bool kIsShort>
inline void Lane::send_reserved(Packet& packet, wire::Header header, const void* payload,
                                size_t length, uint64_t flags, Counter* counter, void* context) {
  transport::copy_bytes((kIsShort ? packet.storage : packet.bytes()) + sizeof header, payload,
                        length);
  packet.length = static_cast<uint32_t>(sizeof header + length);
  packet.report.flags = flags & (kKindFlags | FI_COMPLETION);
  const auto post_at = [&](Level level) __attribute__((always_inline)) {
    const bool must_drain = level == Level::kNone || (flags & kInjectCall) != 0;
    packet.state = {.kind = Packet::Kind::kFrame, .level = level, .must_drain = must_drain};
    if (level == Level::kCounted) header.control |= wire::kWantsAck;
    post_frame<kIsShort>(packet, header, level, level == Level::kArrived);
  };
  if ((flags & FI_COMPLETION) == 0 && counter == nullptr) return post_at(Level::kNone);

  packet.report.context = context;
  packet.report.counter = counter;
  // One copy for each level, in which all that depends on it is known.
  const Level level = transport::level_for(flags);
  if (level == Level::kArrived) return post_at(Level::kArrived);
  return level == Level::kCounted ? post_at(Level::kCounted) : post_at(Level::kPosted);
}

template <bool kIsShort>
inline void Lane::post_frame(Packet& packet, wire::Header header, Level level, bool signalled) {
  header.control = header.control | received_ << wire::kAckShift;
  std::memcpy(kIsShort ? packet.storage : packet.bytes(), &header, sizeof header);
  packet.sequence = ++sent_;
  tally_ = fresh_tally_;
  if (level == Level::kCounted) await_count(packet);
  if constexpr (kIsShort) {
    post_alone(pool_.inline_request_for(packet, add_to_log(packet, signalled)));
  } else {
    signalled = add_to_log(packet, signalled || frees_resources(packet));
    post_alone(pool_.frame_request_for(packet, signalled));
  }
  if (level == Level::kPosted && queue_pair_ != nullptr) complete(packet, {});
}

/// Whether the request must be signalled so that what the lane holds comes back soon. A quiet link
/// may keep a few buffers, but only of a pool that has many more.
inline bool Lane::frees_resources(const Packet& packet) const {
  if (pool_.slots_are_scarce()) [[unlikely]]
    return true;
  return packet.buffer != nullptr && (buffers_held_ % kBuffersPerSignal == 0 ||
                                      packet.is_small_send() || !pool_.buffers_are_abundant());
}

/// The result says whether it is to be signalled.
inline bool Lane::add_to_log(Packet& packet, bool wants_signal) {
  log_.push(packet);
  ++posted_;
  if (!wants_signal && --until_signal_ != 0) return false;
  until_signal_ = signal_period_;
  return true;
}

inline void Lane::await_count(Packet& packet) {
  packet.is_retired = false;
  unacknowledged_.push(packet);
  want_tick();
}

inline void Lane::post_alone(ibv_send_wr* request) {
  if (const int status = ibv_post_send(queue_pair_, request, pool_.refused()); status != 0)
      [[unlikely]]
    on_post_failed(status);
}

/// Every message of MPICH's asks for this.
inline bool Lane::try_acknowledge() {
  Packet* packet = own_window_ != 0 ? try_reserve() : nullptr;
  if (packet == nullptr) [[unlikely]]
    return false;
  const wire::Header header = {wire::control(wire::Type::kAck) | received_ << wire::kAckShift,
                               own_window_};
  std::memcpy(packet->storage, &header, sizeof header);
  packet->state = {.kind = Packet::Kind::kFrame, .level = Level::kNone, .must_drain = true};
  ++sent_;
  ++tally_.acks;
  tally_.until_count = fresh_tally_.until_count;
  packet->length = sizeof header;
  packet->report.flags = 0;
  post_alone(pool_.inline_request_for(*packet, add_to_log(*packet, false)));
  return true;
}

// ---- Receiving

template <typename User>
inline bool Lane::try_receive(const std::byte* bytes, size_t length, auto& interface) {
  if (length < sizeof(wire::Header)) [[unlikely]]
    return false;
  const auto& header = *reinterpret_cast<const wire::Header*>(bytes);
  const uint32_t control = header.control;
  const auto is_plain_ack = [&] {
    return (control & UINT8_MAX) == wire::control(wire::Type::kAck) && length == sizeof header &&
           header.data == short_window_ + 1;
  };
  if ((wire::type_of(control) == wire::Type::kMessage &&
       static_cast<User*>(final_user_)->try_receive(header, length - sizeof header)) ||
      is_plain_ack()) [[likely]] {
    ++received_;
  } else if (wire::type_of(control) >= wire::Type::kGoodbye || !try_hand_up({bytes, length})) {
    return false;
  }
  if ((control & wire::kWantsAck) != 0) interface.acknowledge_after_batch(*this);
  if (--tally_.until_count == 0) [[unlikely]]
    return_credit();
  hear<User>(control);
  return true;
}

template <typename User>
void Lane::complete_counted() {
  const uint32_t lag = peer_lag();
  while (!unacknowledged_.empty() && sent_ - unacknowledged_.front()->sequence >= lag) {
    Packet& packet = unacknowledged_.pop();
    succeed<User>(packet);
    packet.report.flags = 0;
    packet.state.must_drain = false;
    if (packet.is_retired) pool_.give(packet);
  }
}

// ---- Retiring

template <typename User>
inline void Lane::on_sent(Link& link, const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS || completion.wr_id == 0) [[unlikely]]
    return on_send_failed(link, completion);
  auto* signalled = reinterpret_cast<Packet*>(completion.wr_id);
  if (log_.front() != signalled) retire_until<User>(signalled);
  --posted_;
  pool_.give_slots(1);
  retire<User>(log_.pop());
  // A peer without flow control may say nothing, and its lag must not wrap round to zero.
  if (window_ == 0 && peer_lag() > kCountMask / 2) [[unlikely]]
    heard_ += (kCountMask / 4) << wire::kAckShift;
  if (!link.is_proven) [[unlikely]] {
    link.is_proven = true;
    if (repeats_.place == 0) repeats_.count = 0;
  }
  if ((static_cast<uint8_t>(is_blocked_) | due_) != 0) [[unlikely]]
    wake();
}

/// Retires the log up to `end`, or all of it if that is null.
template <typename User>
void Lane::retire_until(Packet* end) {
  uint32_t count = 0;
  for (Packet* packet = log_.pop_until(end); packet != end;) {
    if (packet->is_followed()) {
      retire<User>(*std::exchange(packet, packet->next));
      ++count;
      continue;
    }
    // The others are linked already, and go back to the pool as one run.
    Packet& first = *packet;
    Packet* last = packet;
    for (++count; last->next != end && !last->next->is_followed(); ++count) last = last->next;
    packet = last->next;
    pool_.give(first, *last);
  }
  posted_ -= count;
  pool_.give_slots(count);
}

template <typename User>
inline void Lane::retire(Packet& packet) {
  if (packet.buffer != nullptr) [[unlikely]] {
    if (packet.state.kind == Packet::Kind::kRead) packet.copy_out();
    release_buffer(packet);
  }
  if (packet.state.level == Level::kArrived) [[likely]] {
    succeed<User>(packet);
  } else if (packet.state.level == Level::kCounted) {
    packet.is_retired = true;
    return;
  } else if (packet.state.level == Level::kPosted) {
    complete(packet, {});
  }
  pool_.give(packet);
}

template <typename User>
inline void Lane::succeed(Packet& packet) {
  packet.state.level = Level::kNone;
  if (packet.tracker == nullptr) [[likely]]
    return static_cast<User*>(final_user_)->on_success(packet.report);
  user_->on_complete(*std::exchange(packet.tracker, nullptr), {});
}

inline void Lane::release_buffer(Packet& packet) {
  memory::Buffer& buffer = *std::exchange(packet.buffer, nullptr);
  if (packet.is_small_send()) return pool_.give_small_buffer(buffer);
  pool_.buffers().give(buffer);
  --buffers_held_;
  has_advanced_ = true;
}

}  // namespace weft::rc
