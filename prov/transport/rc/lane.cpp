// Posting a lane's requests, retiring them as the peer is known to have them, and taking frames.
#include "transport/rc/lane.hpp"

#include "base/check.hpp"
#include "base/log.hpp"
#include "transport/rc/interface.hpp"
#include "transport/rc/listener.hpp"

namespace weft::rc {

using Kind = Packet::Kind;
using wire::Type;

Lane::Lane(LaneFactory& factory, const PeerKey& key)
    : transport::Lane(factory.interface(), key.peer, key.peer_context,
                      key.peer_role == Role::kSelfCaller),
      signal_period_(factory.interface().signal_period()),
      until_signal_(signal_period_),
      pool_(factory.interface().send_pool()),
      depth_(factory.interface().link_depth()),
      connector_(factory, *this, key) {
  const verbs::Port& port = factory.interface().domain().port();
  if (port.is_iwarp()) {
    signalling_ = Signalling::kOnlyReads;
    signal_period_ = until_signal_ = depth_ + 1;  // It only counts, and never runs out.
  } else if (port.blames_unsignalled()) {
    signalling_ = Signalling::kEveryTransfer;
  }
  terms_.inline_size = static_cast<uint32_t>(pool_.inline_limit());
  terms_.copy_size = static_cast<uint32_t>(pool_.buffers().buffer_size());
  terms_.largest_key = UINT32_MAX;
}

Interface& Lane::interface() const { return static_cast<Interface&>(interface_); }

void Lane::enter(State state) {
  state_ = state;
  const bool has_link = state >= State::kResuming && state <= State::kParking;
  queue_pair_ = has_link ? link_->queue_pair() : nullptr;
  if (state != State::kReady) close_short_path();
  if (state != State::kParked) unlist<Parked>(*this);
  wake();
}

void Lane::make_due(Due request) {
  due_ |= request;
  wake();
}

// ---- Sending

/// The rest of send_reserved(), for a message that is longer, or whose end somebody waits for.
void Lane::send_followed(Packet& packet, const void* payload, uint64_t flags) {
  transport::copy_bytes(packet.storage + sizeof(wire::Header), payload,
                        packet.length - sizeof(wire::Header));
  const bool reports = (flags & FI_COMPLETION) != 0 || packet.report.counter != nullptr;
  const Level level = reports ? transport::level_for(flags) : Level::kNone;
  packet.state = {
      .kind = Kind::kFrame, .level = level, .must_drain = !reports || (flags & kInjectCall) != 0};
  if (level == Level::kCounted) {
    packet.storage[0] |= std::byte{wire::kWantsAck};
    await_count(packet);
  }
  post_inline(packet, level == Level::kArrived);
  if (level == Level::kPosted && queue_pair_ != nullptr) complete(packet, {});
}

void Lane::run() noexcept {
  if (state_ == State::kEnded) return user_->on_disposable();
  if (!draining_.empty()) mark_links();
  if (queue_pair_ == nullptr) return run_parked();
  if (state_ == State::kParking) [[unlikely]]
    return continue_parking();

  is_blocked_ = false;
  const bool small_only = pool_.is_out_of_buffers() && buffers_held_ == 0;
  terms_.fragment_size = small_only ? Packet::kInlineCapacity : terms_.largest_frame;
  const bool is_current =
      ((due_ & kResume) == 0 && replay_.empty() && !suspect_.is_on_trial) || catch_up();
  const bool is_clear = is_current && state_ == State::kReady && user_->on_writable();
  if (due_ != 0) post_due();
  ring();
  // A peer that asks for the link back gives us this last turn.
  if (queue_pair_ != nullptr && link_->parking != Link::Parking::kNo) [[unlikely]]
    return has_had_turn() ? enter(State::kParking) : close_short_path();
  short_limit_ = is_clear && state_ == State::kReady && !is_iwarp() ? depth_ : 0;
  short_credits_ = 0;
}

/// Posts what must come before anything new on a new link. False if some of it has to wait.
bool Lane::catch_up() {
  if ((due_ & kResume) != 0) {
    if (!post_own(Kind::kNotice, {wire::control(Type::kResume), received_ - link_->frames}))
      return false;
    due_ &= ~kResume;
    route_frames();
  }
  while (state_ == State::kReady && !replay_.empty() && may_replay(*replay_.front())) {
    ++connector_.factory().statistics().replays;
    Packet& packet = replay_.pop();
    stage(packet, packet.state.level == Level::kArrived || suspect_.is_on_trial);
  }
  return state_ == State::kReady && replay_.empty() && is_trial_over();
}

void Lane::post_due() {
  // Any other frame would have carried the count. None may pass those that are in doubt.
  if ((due_ & (kAck | kCount | kWindow)) != 0 && (due_ & kResume) == 0) post_ack();
  if ((due_ & kProbe) != 0) post_probe();
}

void Lane::post_probe() {
  if (posted_ == 0 || until_signal_ != signal_period_) {
    // A probe gives slots back, so it may go beyond the lane's share of them.
    if (pool_.chain_is_full()) ring();
    if (queue_pair_ == nullptr || posted_ >= depth_ + (is_iwarp() ? 1 : 0)) return;
    Packet* probe = !pool_.has_slot_for_probe() ? nullptr
                    : is_iwarp()                ? make_flush({})
                                                : make_packet(Kind::kProbe, 0, false, {});
    if (probe == nullptr) return wait_for_resources();
    if (!is_iwarp()) probe->rdma = {};
    stage(*probe, true);
  }
  due_ &= ~kProbe;
}

/// A peer that has named no byte gets an empty read.
Packet* Lane::make_flush(Delivery delivery) {
  const std::optional<FlushTarget>& target = connector_.terms().flush_target;
  Packet* packet = make_packet(Kind::kFlush, target ? 1 : 0, false, delivery);
  if (packet == nullptr) return nullptr;
  const FlushPage& page = interface().flush_page();
  packet->rdma = {.local = page.address(),
                  .remote = target.value_or(FlushTarget()).address,
                  .local_key = page.local_key(),
                  .remote_key = target.value_or(FlushTarget()).key,
                  .serial = delivery.tracker != nullptr ? ++transfers_ : 0};
  return packet;
}

bool Lane::post_own(Kind kind, wire::Header header) {
  const bool needs_buffer = sizeof header > terms_.inline_size;
  Packet* packet = has_room() ? make_packet(kind, sizeof header, needs_buffer, {}) : nullptr;
  if (packet == nullptr) return false;
  std::memcpy(packet->bytes(), &header, sizeof header);
  stage(*packet, false);
  return true;
}

[[gnu::flatten]] bool Lane::send(const transport::OutgoingFrame& frame, Delivery delivery) {
  const size_t length = sizeof frame.header + frame.body.size() + frame.length;
  Packet* packet = has_room() && (peer_lag() < short_window_ ||
                                  has_credit(delivery.is_reply && frame.length == 0))
                       ? make_packet(Kind::kFrame, length, length > terms_.inline_size, delivery)
                       : nullptr;
  if (packet == nullptr) return false;
  std::byte* out = packet->bytes();
  std::memcpy(out, &frame.header, sizeof frame.header);
  out += sizeof frame.header;
  if (!frame.body.empty()) out = std::ranges::copy(frame.body, out).out;
  if (frame.length != 0) frame.payload->gather(frame.offset, {out, frame.length});
  stage(*packet, delivery.is_awaited);
  return true;
}

bool Lane::put(const Iov& local, const Iov& remote, uint64_t& offset, Delivery delivery) {
  return transfer(Kind::kWrite, local, remote, offset, delivery);
}

bool Lane::get(const Iov& local, const Iov& remote, uint64_t& offset, Delivery delivery) {
  return transfer(Kind::kRead, local, remote, offset, delivery);
}

[[gnu::flatten]] bool Lane::transfer(Kind kind, const Iov& local, const Iov& remote,
                                     uint64_t& offset, Delivery delivery) {
  if (!has_room()) return false;
  const bool writes = kind == Kind::kWrite;
  const bool inline_only =
      writes && terms_.fragment_size != terms_.largest_frame && terms_.inline_size != 0;
  const Iov::Entry there = remote.from(offset);
  const Iov::Entry here =
      local.has_keys ? local.from(offset)
                     : Iov::Entry{.length = inline_only ? terms_.inline_size : terms_.copy_size};
  const uint64_t length = std::min({there.length, here.length, interface().largest_transfer()});
  const bool needs_buffer = !local.has_keys && length > (writes ? terms_.inline_size : 0);
  Packet* packet = make_packet(length == 0 ? Kind::kProbe : kind, length, needs_buffer, delivery);
  if (packet == nullptr) return false;

  packet->rdma = {here.address,
                  there.address,
                  static_cast<uint32_t>(here.key),
                  static_cast<uint32_t>(there.key),
                  &local,
                  offset,
                  ++transfers_};
  if (writes && !local.has_keys) local.gather(offset, {packet->bytes(), length});
  offset += length;
  stage(*packet, delivery.is_awaited);
  return true;
}

bool Lane::flush(transport::Tracker& tracker) {
  Packet* packet =
      has_room() ? make_flush({.tracker = &tracker, .level = Level::kArrived}) : nullptr;
  if (packet != nullptr) stage(*packet, true);
  return packet != nullptr;
}

bool Lane::say_goodbye() {
  if (!send({{wire::control(Type::kGoodbye), received_}}, {.is_reply = true})) return false;
  due_ |= kProbe;
  return true;
}

bool Lane::defer(uint32_t waiting) {
  if (queue_pair_ == nullptr || waiting + 1 >= SendPool::kChainLimit || posted_ + waiting >= depth_)
    return false;
  interface().defer(*this);
  return true;
}

bool Lane::has_room() {
  if (pool_.chain_is_full()) [[unlikely]]
    ring();
  if (posted_ >= depth_ || queue_pair_ == nullptr) [[unlikely]] {
    is_blocked_ = true;
    return false;
  }
  if (!pool_.slots_are_scarce()) [[likely]]
    return true;
  interface().reclaim_slots();
  if (pool_.has_slot_for(posted_)) return true;
  wait_for_resources();
  return false;
}

Packet* Lane::make_packet(Kind kind, size_t length, bool needs_buffer, Delivery delivery) {
  const bool is_small = kind <= Kind::kNotice && length <= Packet::kInlineCapacity;
  Packet* packet = pool_.take_packet();
  if (packet != nullptr && needs_buffer) {
    packet->buffer = is_small                              ? pool_.take_small_buffer()
                     : pool_.has_buffer_for(buffers_held_) ? pool_.buffers().take()
                                                           : nullptr;
    if (packet->buffer == nullptr) [[unlikely]] {
      pool_.give(*std::exchange(packet, nullptr));
    } else if (!is_small) {
      ++buffers_held_;
    }
  }
  if (packet == nullptr) [[unlikely]] {
    wait_for_resources();
    return nullptr;
  }
  packet->state = {kind, delivery.level, delivery.must_drain, delivery.is_reply};
  packet->length = static_cast<uint32_t>(length);
  packet->report.flags = delivery.flags_if_lost;
  packet->tracker = delivery.tracker;
  if (delivery.tracker != nullptr) ++delivery.tracker->holds;
  return packet;
}

/// A lane that its own completion will wake stays off the interface's list. Otherwise every
/// completion of a healthy peer's would have all the stalled ones try again.
[[gnu::noinline]] void Lane::wait_for_resources() {
  is_blocked_ = true;
  if (!has_signalled_request()) return interface().starve(*this);
  want_tick();
}

/// Adds the packet to the log, and to the chain that ring() posts. One in a buffer is always
/// signalled, so that a quiet link holds no buffer.
void Lane::stage(Packet& packet, bool signalled) {
  if (packet.is_send()) {
    auto& header = *reinterpret_cast<wire::Header*>(packet.bytes());
    const Type type = wire::type_of(header.control);
    if (type == Type::kAck && window_ != 0) stamp_ack(header);
    header.control = (header.control & UINT8_MAX) | received_ << wire::kAckShift;
    packet.state.must_drain |= (due_ & (is_closing_ ? kAckMustDrain : kAck)) != 0;
    due_ &= ~(kAck | kAckMustDrain | kCount);
    tally_ = {fresh_tally_.until_count, wire::is_counted(type) ? 0 : tally_.acks};
  }
  if (packet.state.kind == Kind::kFrame) packet.sequence = ++sent_;
  if (packet.state.level == Level::kCounted) await_count(packet);
  if (packet.state.level == Level::kPosted && first_at_posted_level_ == nullptr)
    first_at_posted_level_ = &packet;

  signalled = signalled || packet.buffer != nullptr || packet.state.kind == Kind::kProbe ||
              pool_.slots_are_scarce();
  if (signalling_ != Signalling::kAsWanted) [[unlikely]]
    signalled = must_signal(packet, signalled);
  signalled = signalled || --until_signal_ == 0;
  if (signalled) until_signal_ = signal_period_;
  log_.push(packet);
  ++posted_;
  pool_.chain(packet, signalled);
}

[[gnu::noinline]] bool Lane::must_signal(const Packet& packet, bool is_wanted) {
  if (signalling_ == Signalling::kEveryTransfer) return is_wanted || packet.is_transfer();
  if (packet.state.kind == Kind::kRead || packet.state.kind == Kind::kFlush) return true;
  // A flush at the end of this run is signalled in its place.
  const uint32_t unsignalled = signal_period_ - until_signal_ + 1;
  if (is_wanted || unsignalled >= interface().signal_period()) due_ |= kProbe;
  return false;
}

void Lane::await_count(Packet& packet) {
  packet.is_retired = false;
  unacknowledged_.push(packet);
  want_tick();
}

[[gnu::noinline]] void Lane::ring() {
  ibv_send_wr* chain = pool_.take_chain();
  if (chain == nullptr) return;
  Packet* packet = std::exchange(first_at_posted_level_, nullptr);
  const verbs::Port& port = interface().domain().port();
  const int status = is_iwarp() ? port.post_send(queue_pair_, chain, pool_.refused())
                                : ibv_post_send(queue_pair_, chain, pool_.refused());
  if (status != 0) return on_post_failed(status);
  for (; packet != nullptr; packet = packet->next) {
    if (packet->state.level == Level::kPosted) complete(*packet, {});
  }
}

// ---- Completing

void Lane::on_sent(Link& link, const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS || completion.wr_id == 0) [[unlikely]]
    return on_send_failed(link, completion);
  retire_until(reinterpret_cast<const Packet*>(completion.wr_id)->next);
  // The lag of a peer that says nothing must not wrap round to zero.
  if (peer_lag() > kCountMask / 2) heard_ += (kCountMask / 4) << wire::kAckShift;
  if (repeats_.place == 0) repeats_.count = 0;
  link.is_proven = true;
  if (is_blocked_ || due_ != 0) wake();
}

/// Retires the log up to `end`, or all of it if that is null.
void Lane::retire_until(Packet* end) {
  uint32_t count = 0;
  for (Packet* packet = log_.pop_until(end); packet != end;) {
    // Those that nobody follows are linked already, and go back to the pool as one run.
    Packet* const first = packet;
    Packet* last = nullptr;
    for (; packet != end && packet->state.level == Level::kNone && packet->buffer == nullptr;
         ++count) {
      last = std::exchange(packet, packet->next);
    }
    if (last != nullptr) pool_.give(*first, *last);
    if (packet == end) break;
    retire(*std::exchange(packet, packet->next));
    ++count;
  }
  posted_ -= count;
  pool_.give_slots(count);
}

[[gnu::flatten]] void Lane::retire(Packet& packet) {
  if (packet.buffer != nullptr) {
    if (packet.state.kind == Kind::kRead)
      packet.rdma.iov->scatter(packet.rdma.offset, {packet.bytes(), packet.length});
    release_buffer(packet);
  }
  if (packet.state.level == Level::kCounted) {
    packet.is_retired = true;
    return;
  }
  if (packet.state.level != Level::kNone) complete(packet, {});
  pool_.give(packet);
}

void Lane::complete(Packet& packet, Error error) {
  // The application now takes it as sent.
  if (std::exchange(packet.state.level, Level::kNone) == Level::kPosted)
    packet.state.must_drain = true;
  if (packet.tracker == nullptr) return user_->on_report(packet.report, error);
  user_->on_complete(*std::exchange(packet.tracker, nullptr), error);
}

/// Frees a packet that is on no list, and will never arrive.
void Lane::lose(Packet& packet, Error error) {
  if (packet.state.level != Level::kNone) {
    complete(packet, error);
  } else if (packet.report.flags != 0) {
    user_->on_report({.flags = packet.report.flags}, error);
  }
  if (packet.buffer != nullptr) release_buffer(packet);
  pool_.give(packet);
}

void Lane::release_buffer(Packet& packet) {
  memory::Buffer& buffer = *std::exchange(packet.buffer, nullptr);
  if (packet.is_small_send()) return pool_.give_small_buffer(buffer);
  pool_.buffers().give(buffer);
  --buffers_held_;
  has_advanced_ = true;
}

// ---- Receiving

void Lane::receive(Link& link, wire::Bytes bytes) {
  if (is_violated_ || take_frame(link, bytes)) return;
  WEFT_WARN("ending the session with %s: a malformed frame of %zu bytes, of type %u",
            address().text().c_str(), bytes.size(),
            bytes.empty() ? 0 : std::to_integer<uint32_t>(bytes[0]) & wire::kTypeMask);
  is_violated_ = true;
  end(Error(FI_WEFT_E_MALFORMED));
  for (Link& each : draining_) each.short_lane = nullptr;
}

Result<> Lane::take_frame(Link& link, wire::Bytes bytes) {
  if (!link.is_usable && &link == link_) [[unlikely]] {
    const auto lock = interface().lock_control();
    link.connection.note_traffic();
  }
  if (std::exchange(link.awaits_opening, false)) [[unlikely]] {
    if (!bytes.empty()) return fail(FI_WEFT_E_MALFORMED);
    if (&link == link_) check_usable();
    try_to_resume();
    return {};
  }
  if (bytes.size() < sizeof(wire::Header)) return fail(FI_WEFT_E_MALFORMED);
  const auto& header = *reinterpret_cast<const wire::Header*>(bytes.data());
  const uint32_t control = header.control;
  const Type type = wire::type_of(control);
  const uint32_t heard_before = heard_;
  hear(control);
  if (type < Type::kGoodbye) {
    WEFT_TRY(user_->on_frame(bytes));
  } else if (bytes.size() != sizeof header) {
    return fail(FI_WEFT_E_MALFORMED);
  } else if (type == Type::kGoodbye) {
    final_count_ = header.data;
    if (ending_) ending_ = Error(FI_WEFT_E_PEER_CLOSED);
    end(Error(FI_WEFT_E_PEER_CLOSED));
  } else if (type == Type::kResume && (control & wire::kLast) != 0 && window_ != 0) {
    on_asked_to_park(link);
  } else if (type == Type::kResume) {
    link.peer_count = header.data;
    link.awaits_resume = false;
    try_to_resume();
  }
  if (wire::is_counted(type) || (type == Type::kAck && window_ != 0)) {
    ++received_;
    ++link.frames;
  }
  if ((control & wire::kWantsAck) != 0) make_due(kAck);
  if (type != Type::kResume && --tally_.until_count == 0) return_credit();
  return &link == link_ ? hear_of_room(link, header, heard_before) : Result<>();
}

// ---- What is under way

Packet* Lane::find_packet(const auto& test) const {
  for (Packet* packet : {log_.front(), in_doubt_.front(), replay_.front()}) {
    for (; packet != nullptr; packet = packet->next) {
      if (test(*packet)) return packet;
    }
  }
  Packet* packet = unacknowledged_.front();
  while (packet != nullptr && !(packet->is_retired && test(*packet)))
    packet = packet->next_unacknowledged;
  return packet;
}

bool Lane::has(Pending what) const {
  switch (what) {
    case Pending::kConnection:
      return queue_pair_ != nullptr || (was_parked_ && !ending_);
    case Pending::kAnything:
      return queue_pair_ != nullptr && posted_ != 0;
    case Pending::kUncountedFrames:
      return peer_lag() > tally_.acks;
    case Pending::kAwaitedCounts:
      return !unacknowledged_.empty();
    case Pending::kCompletions:
      return find_packet([](const Packet& each) { return each.state.level != Level::kNone; });
    case Pending::kMustDrain:
      return (due_ & kAckMustDrain) != 0 || find_packet([](const Packet& each) {
               return each.state.must_drain &&
                      !(each.state.level == Level::kCounted && each.is_retired);
             });
  }
  std::unreachable();
}

const Report* Lane::track(void* context, transport::Tracker& tracker) {
  Packet* packet = find_packet([context](const Packet& each) {
    return each.tracker == nullptr && each.state.level != Level::kNone &&
           each.report.context == context;
  });
  if (packet == nullptr) return nullptr;
  packet->tracker = &tracker;
  ++tracker.holds;
  return &packet->report;
}

void Lane::poll_arrivals() {
  if (until_signal_ != signal_period_) make_due(kProbe);
}

void Lane::set_closing(bool closing) {
  is_closing_ = closing;
  if (closing && (due_ & kAck) != 0) due_ |= kAckMustDrain;
}

bool Lane::tick() {
  for (Link& link : draining_) link.ticks = std::min(link.ticks + 1, UINT8_MAX);
  if (!draining_.empty()) wake();
  if (link_ != nullptr) link_->ticks = std::min(link_->ticks + 1, UINT8_MAX);
  has_advanced_ = false;
  const bool waits = user_->on_tick() || !unacknowledged_.empty() || !in_doubt_.empty() ||
                     credit_ == Credit::kAwaited || credit_ == Credit::kOverdue;
  if (state_ == State::kParked) {
    // The peer calls when it has something for us. Only its death would go unnoticed.
    if (waits && now() - parked_since_ >= interface().keepalive_period()) revive();
    return waits;
  }
  if (link_ != nullptr && link_->parking != Link::Parking::kNo) {
    wake();
    return true;
  }
  if (credit_ == Credit::kOverdue && !is_iwarp()) {
    credit_ = Credit::kOverdrawn;
    wake();
  }
  if (credit_ == Credit::kAwaited) credit_ = Credit::kOverdue;
  // A signalled request that is still out will find a dead peer by itself.
  if (waits && !has_signalled_request()) make_due(kProbe);
  return waits || buffers_held_ != 0;
}

void Lane::keep_alive() {
  const bool is_idle = std::exchange(received_at_keepalive_, received_) == received_;
  if (is_idle && queue_pair_ != nullptr && !has_signalled_request()) make_due(kProbe);
}

}  // namespace weft::rc
