// The parts of a lane and of its interface that the short path inlines. `User` is the concrete type
// of every lane's user.
#pragma once

#include "transport/shm/interface.hpp"

namespace weft::shm {

// ---- Writing

inline bool Lane::may_send_at_once(const wire::Header& header) const {
  return short_limit_ == kForAll && !has_peer_left() && !interface_.has_deferred() &&
         ((header.control & wire::kWantsAck) == 0 || local_.receipts().has_free());
}

inline bool Lane::try_write_short(wire::Header header, const void* payload, size_t length) {
  Record* record = may_send_at_once(header) ? writer_.try_reserve() : nullptr;
  if (record == nullptr) [[unlikely]]
    return false;
  transport::copy_bytes(record->payload(), payload, length);
  record->header = header;
  writer_.commit(*record, kLine, static_cast<uint32_t>(length));
  return true;
}

inline void Lane::notify() {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if (peer_->attention.load(std::memory_order_relaxed) != Signals::kWatching) [[unlikely]]
    ring_doorbell();
}

inline Receipt& Lane::await_count() {
  Receipt& receipt = *local_.receipts().try_take();
  receipt.position = writer_.position();
  receipt.tracker = nullptr;
  receipt.loan = nullptr;
  receipt.is_counted = true;
  receipts_.push(receipt);
  is_waiting_ = true;
  return receipt;
}

// ---- Reading

template <typename User>
inline void Lane::poll() {
  if (is_waiting_ && writer_.claimed() != heard_) [[unlikely]]
    hear();
  while (reader_.has_record()) {
    if (!try_take_short<User>()) [[unlikely]]
      return take_frames<User>();
  }
}

/// A short message for a posted receive, of which the peer needn't hear. Each takes a place in the
/// caller's array of completions, so they are few.
template <typename User>
inline bool Lane::try_take_short() {
  const Record& record = reader_.next();
  const uint64_t extent = record.stamp.load(std::memory_order_relaxed) >> 32;
  const wire::Header header = wire::copy_of(record.header);
  if ((header.control & (wire::kTypeMask | wire::kWantsAck)) !=
          wire::control(wire::Type::kMessage) ||
      !transport::is_short(extent) || (reader_.position() + kLine) % kNoticeInterval == 0 ||
      !static_cast<User*>(user_)->template try_match<true>(header, {record.payload(), extent}))
    return false;
  reader_.pass(kLine);
  reader_.publish();
  return true;
}

template <typename User>
void Lane::take_frames() {
  struct OneLine {
    wire::Header header;
    std::byte payload[kLine - sizeof(Record)];
  };
  const uint32_t start = reader_.position();
  uint32_t controls = 0;
  for (int left = kBatch;;) {
    const Record& record = reader_.next();
    const uint64_t stamp = record.stamp.load(std::memory_order_acquire);
    if (!reader_.is_ready(stamp)) break;
    const auto extent = static_cast<uint32_t>(stamp >> 32);
    const OneLine line = wire::copy_of(reinterpret_cast<const OneLine&>(record.header));
    const wire::Header& header = line.header;
    if (extent <= sizeof line.payload && wire::type_of(header.control) == wire::Type::kMessage &&
        static_cast<User*>(user_)->try_receive(header, extent)) {
      controls |= header.control;
      reader_.pass(kLine);
    } else if (uint32_t others = 0; take_record<User>(extent, others)) {
      controls |= others;
    } else {
      left = 1;
    }
    if (--left == 0) [[unlikely]] {
      if (!awaits_move_) local_.look_at(*this);
      break;
    }
  }
  reader_.publish();
  if ((controls & wire::kWantsAck) != 0 || (start ^ reader_.position()) >= kNoticeInterval)
    notify();
}

/// False if the record stays where it is.
template <typename User>
bool Lane::take_record(uint32_t extent, uint32_t& controls) {
  if (is_rejected_) return false;
  const Result<std::optional<Reader::Frame>> opened = reader_.open(extent);
  if (!opened) {
    reject("a record that fits neither the ring nor a buffer");
    return false;
  }
  if (!*opened) return true;
  const Reader::Frame& frame = **opened;
  if (frame.is_lent) {
    if (!take_loan()) return false;
  } else {
    wire::Bytes payload = {reader_.next().payload(), frame.length};
    if (frame.buffer) {
      const Commons* commons = peer_commons();
      if (commons == nullptr) return false;
      payload = {commons->buffers[*frame.buffer], frame.length};
    }
    const bool is_delivered =
        wire::type_of(frame.header.control) == wire::Type::kMessage &&
        static_cast<User*>(user_)->template try_match<false>(frame.header, payload);
    if (!is_delivered && !hand_up(frame.header, payload)) return false;
  }
  controls = frame.header.control;
  reader_.pass(frame.size);
  // That took a while, and the writer can use the room meanwhile.
  if (frame.is_lent || frame.buffer) reader_.publish();
  return true;
}

template <typename User>
uint32_t Lane::visit() {
  if (state_ == State::kConnecting) follow_connector();
  if (state_ != State::kReady) return 0;
  const uint32_t start = reader_.position();
  const uint32_t heard_before = heard_;
  if (!is_rejected_) poll<User>();
  const uint32_t found = (reader_.position() - start) / kLine + (heard_ != heard_before ? 1 : 0);
  if (has_loans_) tend_loans();
  check_departure();
  if (verdict_) [[unlikely]]
    end(verdict_);
  return state_ == State::kReady ? found : 0;
}

// ---- The interface

template <typename User>
inline void Interface::poll() noexcept {
  if ((doorbell().rung.load(std::memory_order_seq_cst) | due_) != 0) answer_doorbell<User>();
  for (Lane* const* lane = watched_.data(); *lane != nullptr; ++lane) (*lane)->poll<User>();
}

template <typename User>
void Interface::answer_doorbell() noexcept {
  if (awaits_device_) [[unlikely]]
    poll_device();
  const uint64_t rung = doorbell().rung.exchange(0);
  uint64_t bits = rung | std::exchange(due_, 0);
  // A batch in all, and the bits in turn. Whatever more one poll took would only pile up unmatched,
  // when it could hold its senders back.
  for (uint32_t taken = 0; bits != 0 && taken < Lane::kBatch;) {
    turn_ = (turn_ + 1 + std::countr_zero(std::rotr(bits, turn_ + 1))) %
            static_cast<int>(kDoorbellBits);
    const uint64_t bit = uint64_t{1} << turn_;
    bits &= ~bit;
    for (auto next = lanes_[turn_].begin(); next != lanes_[turn_].end();) {
      if (host_.failure()) return;  // It has ended every lane.
      Lane& lane = *next++;
      const uint32_t found = lane.visit<User>();
      taken += found;
      // A peer that has rung several times has also woken whoever sleeps, who will arm again.
      if (found != 0 && (rung & bit) != 0 && lane.count_ring(sleeps_) % kRingsOfBusyLane == 0)
        watch(lane);
    }
  }
  due_ |= bits;
}

template <typename User>
bool Interface::arm() noexcept {
  if (!has_lanes()) return true;
  prepare_to_sleep();
  // Frames that complete nothing shouldn't keep the caller awake, but a flood mustn't trap it here.
  constexpr int kMostPolls = 16;
  is_arming_ = true;
  int polls = 0;
  do {
    poll<User>();
    host_.run_woken();
  } while (due_ != 0 && ++polls < kMostPolls);
  is_arming_ = false;
  may_have_sleepers_ = true;
  return due_ == 0;
}

}  // namespace weft::shm
