// Posting a session's packets, and retiring them as the peer is known to have them.
#include "base/check.hpp"
#include "engine/fast_path.hpp"

namespace weft::engine {

using Kind = Packet::Kind;
using Watch = Packet::Watch;
using wire::Type;

namespace {

constexpr uint32_t kCountMask = UINT32_MAX >> wire::kAckShift;

bool needs_signal(const Packet& packet) {
  if (packet.buffer != nullptr || packet.state.kind == Kind::kProbe) return true;
  if (packet.state.watch != Watch::kRetire) return false;
  const Operation* operation = packet.operation;
  return operation == nullptr || operation->is_watched() || operation->pinned;
}

}  // namespace

/// The rest of try_send(), for a message that is longer, or whose end somebody waits for.
void Session::send_filled(Packet& packet, const void* buffer, uint64_t flags) {
  copy_bytes(packet.storage + sizeof(wire::Header), buffer, packet.length - sizeof(wire::Header));
  packet.report.counter = station_.send_counter();
  const bool watched = (flags & FI_COMPLETION) != 0 || packet.report.counter != nullptr;
  const Watch watch = watched ? watch_for(flags) : Watch::kNever;
  packet.state = {
      .kind = Kind::kFrame, .watch = watch, .owed = !watched || (flags & kInjectCall) != 0};
  if (watch == Watch::kAck) {
    packet.storage[0] |= std::byte{wire::kWantsAck};
    watch_for_ack(packet);
  }
  post_inline(packet, watch == Watch::kRetire);
  if (watch == Watch::kPost && queue_pair_ != nullptr) settle(packet, {});
}

void Session::pump() noexcept {
  if (!draining_.empty()) mark_links();
  while (queue_pair_ != nullptr && post_chain()) {
  }
  const bool clear = queue_pair_ != nullptr && doubted_.empty() &&
                     throttle_ == wire::Throttle::kOff && !closing_ && (owed_ & kResume) == 0 &&
                     replay_.empty() && queue_.empty();
  clear_limit_ = clear ? engine_.link_depth() : 0;
}

/// Posts up to a chain under one doorbell. False if there is no more to post.
bool Session::post_chain() {
  Transmitter& transmitter = engine_.transmitter();
  Packet* first = nullptr;
  while (!transmitter.chain_is_full()) {
    Packet* packet = next_packet();
    if (packet == nullptr) break;
    if (first == nullptr) first = packet;
    stage(*packet);
  }
  const bool full = transmitter.chain_is_full();
  if (const int status = transmitter.ring(queue_pair_); status != 0) {
    on_post_failed(status);
    return false;
  }
  for (Packet* packet = first; packet != nullptr; packet = packet->next) {
    if (packet->state.watch == Watch::kPost) settle(*packet, {});
  }
  return full;
}

Packet* Session::next_packet() {
  if (posted_ >= engine_.link_depth() || !has_backlog()) return nullptr;
  Transmitter& transmitter = engine_.transmitter();
  if (transmitter.slots_are_scarce()) engine_.reclaim_slots();

  Packet* packet = nullptr;
  if (!transmitter.has_slot_for(posted_)) {
    wait_for_resources();
  } else if ((owed_ & kResume) != 0) {
    packet = make_owed(kResume, Type::kResume, received_ - link_->frames);
    if (packet != nullptr) link_->fast_session = this;
    return packet;
  } else {
    if (doubted_.empty()) packet = next_frame();
    if (packet == nullptr && (owed_ & kAck) != 0) packet = make_owed(kAck, Type::kAck, 0);
  }
  if (packet != nullptr || (owed_ & kProbe) == 0) return packet;

  if (posted_ == 0 || until_signal_ != engine_.signal_period()) {
    packet = transmitter.has_slot_for_probe() ? make_probe() : nullptr;
    if (packet == nullptr) return nullptr;
  }
  owed_ &= ~kProbe;
  return packet;
}

/// The next packet of the session's own order.
Packet* Session::next_frame() {
  if (!replay_.empty()) {
    ++station_.tally().replays;
    return &replay_.pop();
  }
  if ((owed_ & kThrottle) != 0) return make_owed(kThrottle, Type::kThrottle, own_throttle());
  Packet* packet = replies_.empty() ? nullptr : cut(replies_.front());
  if (packet == nullptr && (owed_ & kGoodbye) != 0)
    return make_owed(kGoodbye, Type::kGoodbye, received_);
  return packet != nullptr || queue_.empty() ? packet : cut_queued();
}

Packet* Session::make_owed(Owed owed, Type type, uint32_t data) {
  Packet* packet = make_frame({wire::control(type), data});
  if (packet == nullptr) return nullptr;
  if (owed != kAck) owed_ &= ~owed;  // Any frame settles that one.
  if (owed == kGoodbye) owed_ |= kProbe;
  return packet;
}

void Session::stage(Packet& packet) {
  if (packet.is_send()) {
    auto& header = *reinterpret_cast<wire::Header*>(packet.bytes());
    header.control = (header.control & UINT8_MAX) | received_ << wire::kAckShift;
    packet.state.owed |= (owed_ & (closing_ ? kAckIsDebt : kAck)) != 0;
    owed_ &= ~(kAck | kAckIsDebt);
  }
  if (packet.state.kind == Kind::kFrame) packet.sequence = ++sent_;
  if (packet.state.watch == Watch::kAck) watch_for_ack(packet);

  Transmitter& transmitter = engine_.transmitter();
  const bool signalled =
      needs_signal(packet) || transmitter.slots_are_scarce() || --until_signal_ == 0;
  if (signalled) until_signal_ = engine_.signal_period();
  log_.push(packet);
  ++posted_;
  transmitter.chain(packet, signalled);
}

void Session::watch_for_ack(Packet& packet) {
  unacknowledged_.push(packet);
  engine_.want_tick();
}

void Session::throttle_peer() { owe(kThrottle); }

uint32_t Session::own_throttle() const {
  using enum wire::Throttle;
  if (is_listed<Halted>(*this) && negotiates_) return std::to_underlying(kMessages);
  return std::to_underlying(is_listed<Throttled>(*this) ? kPayloads : kOff);
}

/// A session that its own completion will wake stays off the engine's list, or every completion of
/// a healthy peer's would have all the stalled ones try again.
void Session::wait_for_resources() {
  if (!has_signalled_request()) return engine_.starve(*this);
  engine_.want_tick();
}

bool Session::has_backlog() const {
  return owed_ != 0 || !queue_.empty() || !replies_.empty() || !replay_.empty();
}

[[gnu::cold]] void Session::on_post_failed(int status) {
  (void)check_status(FI_WEFT_E_POST_SEND, status);
  // The log now holds packets that will never be flushed, so the flush proves nothing.
  link_->vouches = false;
  break_link(*link_);
}

void Session::on_sent(Link& link, const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS || completion.wr_id == 0) [[unlikely]]
    return on_send_failed(link, completion);
  retire_until(reinterpret_cast<const Packet*>(completion.wr_id)->next);
  // The lag of a peer that says nothing must not wrap round to zero.
  if (peer_lag() > kCountMask / 2) heard_ += (kCountMask / 4) << wire::kAckShift;
  if (fruitless_place_ == 0) fruitless_links_ = 0;
  if (has_backlog()) engine_.schedule(*this);
}

/// Retires the log up to `end`, or all of it if that is null.
void Session::retire_until(Packet* end) {
  Transmitter& transmitter = engine_.transmitter();
  uint32_t count = 0;
  for (Packet* packet = log_.pop_until(end); packet != end;) {
    // Those that nobody watches are linked already, and go back to the pool as one run.
    Packet* const first = packet;
    Packet* last = nullptr;
    for (; packet != end && packet->state.watch == Watch::kNever && packet->buffer == nullptr;
         ++count) {
      last = std::exchange(packet, packet->next);
    }
    if (last != nullptr) transmitter.give(*first, *last);
    if (packet == end) break;
    retire(*std::exchange(packet, packet->next));
    ++count;
  }
  posted_ -= count;
  transmitter.give_slots(count);
}

void Session::retire(Packet& packet) {
  if (packet.buffer != nullptr) {
    if (packet.state.kind == Kind::kRead)
      packet.operation->local.scatter(packet.rdma.offset, {packet.bytes(), packet.length});
    release_buffer(packet);
  }
  if (packet.state.watch == Watch::kAck) {
    packet.state.retired = true;
    return;
  }
  if (packet.state.watch != Watch::kNever) settle(packet, {});
  engine_.transmitter().give(packet);
}

/// The frames that the peer has yet to acknowledge. When a frame of its own has just come, that is
/// far less than kCountMask: it has no more buffers than that.
uint32_t Session::peer_lag() const { return (sent_ - (heard_ >> wire::kAckShift)) & kCountMask; }

void Session::acknowledge() {
  const uint32_t lag = peer_lag();
  while (!unacknowledged_.empty() && sent_ - unacknowledged_.front()->sequence >= lag) {
    Packet& packet = unacknowledged_.pop();
    if (packet.operation == nullptr) {
      packet.state.watch = Watch::kNever;
      packet.report.succeed(station_.transmit_queue());
    } else {
      settle(packet, {});
    }
    packet.report.flags = 0;
    packet.state.owed = false;
    if (packet.state.retired) engine_.transmitter().give(packet);
  }
  if (!queue_.empty()) engine_.schedule(*this);  // A fence may be waiting for them.
}

/// Tells whoever watches the packet how it ended.
void Session::settle(Packet& packet, Error error) {
  packet.state.owed |= packet.state.watch == Watch::kPost;
  packet.state.watch = Watch::kNever;
  Operation* operation = std::exchange(packet.operation, nullptr);
  if (operation == nullptr) {
    return error ? station_.report(packet.report, error)
                 : packet.report.succeed(station_.transmit_queue());
  }
  if (error) abort(*operation, error);
  release(*operation);
}

/// Frees a packet that is on no list, and will never arrive.
void Session::lose(Packet& packet, Error error) {
  if (packet.state.watch != Watch::kNever) {
    settle(packet, error);
  } else if (packet.report.flags != 0) {
    station_.report({.flags = packet.report.flags}, error);  // An inject: only its kind is known.
  }
  if (packet.buffer != nullptr) release_buffer(packet);
  engine_.transmitter().give(packet);
}

void Session::release_buffer(Packet& packet) {
  engine_.transmitter().buffers().give(*std::exchange(packet.buffer, nullptr));
  --buffers_held_;
  has_advanced_ = true;
}

}  // namespace weft::engine
