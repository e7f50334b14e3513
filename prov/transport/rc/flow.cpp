// Flow control. A lane sends a frame only into the window that its peer has announced, and the
// count in every frame moves that window on. window.hpp decides how wide the lane's own is.
#include "transport/rc/interface.hpp"

namespace weft::rc {

using wire::Type;

// ---- Sending

/// Frames that went over an earlier link take none of this one's buffers.
uint32_t Lane::frames_in_window() const {
  return link_->awaits_resume ? std::min(peer_lag(), sent_ - link_->sent_before) : peer_lag();
}

// The last place in the window is for an acknowledgement with a new count. Two ends that have both
// filled the rest can then still tell each other so.
[[gnu::noinline]] bool Lane::has_credit(bool is_owed, bool may_take_last) {
  if (awaits_peer_drain_) [[unlikely]] {
    credit_ = Credit::kAwaited;
    route_frames();
    want_tick();
    return false;
  }
  if (window_ == 0 || frames_in_window() + (may_take_last ? 0 : 1) < window_) [[likely]]
    return true;
  if (may_take_last && last_place_ == sent_ + 1) return true;
  // Our application may not poll again for an hour, and the device keeps trying without it.
  if (credit_ == Credit::kOverdrawn || (is_owed && !is_iwarp())) return true;
  if (credit_ == Credit::kAvailable) credit_ = Credit::kAwaited;
  route_frames();
  want_tick();
  return false;
}

void Lane::post_ack() {
  if (window_ == 0) {
    post_own(Packet::Kind::kNotice, {wire::control(Type::kAck)});
  } else if (state_ != State::kResuming && queue_pair_ != nullptr &&
             has_credit((due_ & kAck) != 0, (due_ & (kAck | kCount)) != 0)) {
    post_own(Packet::Kind::kFrame, {wire::control(Type::kAck)});
  }
}

/// Each time that it is posted, since a window belongs to one link.
void Lane::stamp_ack(wire::Header& header) {
  Window& window = link_->window;
  own_window_ = window.announce();
  fresh_tally_.until_count = window.period();
  header = {wire::control(Type::kAck, window.has_surplus() ? wire::kWantsAck : 0), own_window_};
  due_ &= ~kWindow;
  ++tally_.acks;
  announced_at_ = sent_ + 1;
  route_frames();
}

// ---- Receiving

void Lane::return_credit() {
  tally_.until_count = fresh_tally_.until_count;
  if (link_ == nullptr) return;
  if (window_ != 0) make_due(kCount);
  link_->window.note_use();
  if (link_ != nullptr && !link_->window.is_announced()) announce_window();
}

void Lane::announce_window() {
  if (window_ != 0) return make_due(kWindow);
  // A peer without flow control just finds more buffers, or fewer.
  link_->window.announce();
  link_->window.confirm();
  fresh_tally_.until_count = link_->window.period();
}

/// What a frame of the present link says about the two windows.
Result<> Lane::hear_of_room(Link& link, const wire::Header& header, uint32_t heard_before) {
  if (window_ == 0) return {};
  bool has_moved = (heard_ ^ heard_before) >> wire::kAckShift != 0;
  if (wire::type_of(header.control) == Type::kAck && header.data != window_) {
    if (header.data < kSmallestWindow || header.data > UINT16_MAX) return fail(FI_WEFT_E_MALFORMED);
    // A narrower window may be overfull, but the peer still keeps the last place of the old one.
    if (((sent_ - (heard_before >> wire::kAckShift)) & kCountMask) < window_ && !link.awaits_resume)
      last_place_ = sent_ + 1;
    window_ = header.data;
    short_window_ = window_ - 1;
    short_credits_ = 0;
    has_moved = true;
  }
  if (has_moved && std::exchange(credit_, Credit::kAvailable) != Credit::kAvailable) wake();

  if (link.window.has_surplus() && peer_lag() <= sent_ - announced_at_) {
    link.window.confirm();
    // A link's own queue gives a buffer back only for a frame, so we ask for another.
    if (link.window.has_surplus()) make_due(kWindow);
  }
  route_frames();
  return {};
}

/// The short path takes the link's frames unless one of them may call for more than it does.
void Lane::route_frames() {
  const bool is_plain = credit_ == Credit::kAvailable && (due_ & kResume) == 0 &&
                        link_->is_usable && !is_violated_ &&
                        !(window_ != 0 && link_->window.has_surplus());
  link_->short_lane = is_plain ? this : nullptr;
}

}  // namespace weft::rc
