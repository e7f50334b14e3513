// A session's links come and go. When one fails it is drained, which fixes how many frames it
// brought; the two ends swap their counts on the next; and what didn't arrive is posted again.
#include <algorithm>

#include "base/check.hpp"
#include "base/log.hpp"
#include "engine/fast_path.hpp"
#include "verbs/faults.hpp"

namespace weft::engine {

using Kind = Packet::Kind;
using Watch = Packet::Watch;

namespace {

/// Soft-RoCE raises no last-WQE event, and another device may fail to.
constexpr uint32_t kSoftRoceVendor = 0xFFFFFF;
constexpr uint8_t kLastWqeTicks = 2;
/// A device that has refused every request for this long will never drain the link.
constexpr uint8_t kRefusalTicks = 6;

/// Whether the request itself was at fault, rather than the link.
bool is_own_fault(const Packet& packet, Error error) {
  if (packet.state.kind != Kind::kWrite && packet.state.kind != Kind::kRead) return false;
  switch (error.code()) {
    case FI_WEFT_E_REMOTE_ACCESS:
    case FI_WEFT_E_REMOTE_INVALID_REQUEST:
    case FI_WEFT_E_REMOTE_OPERATION:
    case FI_WEFT_E_LOCAL_PROTECTION:
    case FI_WEFT_E_LOCAL_LENGTH:
      return true;
    default:
      return false;
  }
}

/// Whether it starts something of the application's, rather than finishing what the peer asked for.
bool is_applications(Packet& packet) {
  if (packet.state.kind == Kind::kFrame) {
    const wire::Type type = wire::type_of(std::to_integer<uint32_t>(packet.bytes()[0]));
    if (type == wire::Type::kData || type == wire::Type::kResult) return false;
    if (type <= wire::Type::kSegment) return true;
  }
  return packet.operation != nullptr && packet.operation->origin == Operation::Origin::kApplication;
}

}  // namespace

// ---- Links

void Session::read_news() {
  if (!Filed::is_linked()) station_.admit(*this);
  for (LinkList& fresh = line_.new_links(); !fresh.empty();) {
    if (link_ != nullptr) break_link(*link_);
    link_ = &fresh.front();
    current_.splice(current_.end(), fresh, fresh.begin());
    link_->session = this;
    engine_.add(*link_);
    frame_limit_ = std::min(line_.terms().buffer_size, station_.terms.buffer_size);
    rma_by_message_ = line_.terms().rma_by_message;
    negotiates_ = line_.terms().negotiates;
    if (std::exchange(had_link_, true)) {
      ++station_.tally().reconnects;
      owed_ |= kResume;
    } else {
      link_->fast_session = this;
    }
  }
  if (link_ != nullptr && link_->line == nullptr) break_link(*link_);
  if (link_ != nullptr) link_->usable = link_->established;

  if (engine_.failure()) return abandon(engine_.failure());
  if (line_.ending().code() == FI_WEFT_E_DEVICE_REMOVED)
    return engine_.mailbox().post_failure(line_.ending());
  if (line_.ending()) return end(line_.ending());
  // The line may have failed to accept a link, and be left with none.
  if (link_ == nullptr && draining_.empty() && had_link_) line_.dial();
  try_to_resume();
}

void Session::break_link(Link& link) {
  if (&link != link_) return;
  {
    const auto lock = engine_.domain().fabric().events().lock();
    line_.drop(link);
  }
  link_ = nullptr;
  queue_pair_ = nullptr;
  clear_limit_ = 0;
  draining_.splice(draining_.end(), current_);
  engine_.schedule(*this);
}

void Session::on_send_failed(Link& link, const ibv_wc& completion) {
  auto* packet = reinterpret_cast<Packet*>(completion.wr_id);
  const Error error = verbs::completion_error(completion);
  // Requests complete in order, and a failure is reported whether it was signalled or not.
  if (std::exchange(link.vouches, false)) {
    retire_until(packet);
    if (packet != nullptr && error.code() != FI_WEFT_E_FLUSHED) {
      WEFT_INFO("a request to %s failed: %s", address_.text().c_str(), error.sentence().c_str());
      note_failure_at(*packet);
    }
    if (packet != nullptr && is_own_fault(*packet, error)) {
      settle(*packet, error);
      packet->state = {.kind = Kind::kFailed, .watch = Watch::kNever};
    }
  }
  break_link(link);
  if (packet == nullptr) {
    engine_.transmitter().give_slots(1);
    on_drained(link);
  }
}

void Session::mark_links() {
  Transmitter& transmitter = engine_.transmitter();
  for (Link& link : draining_) {
    if (link.marked) continue;
    // The marker orders only the send queue. A count must also wait for the last receive.
    const bool awaits_receives = !ending_ && !link.has_let_go && link.ticks < kLastWqeTicks &&
                                 engine_.domain().port().device.vendor_id != kSoftRoceVendor;
    if (awaits_receives) return engine_.starve(*this);
    if (!transmitter.has_slot_for_marker()) return engine_.starve(*this);
    if (const int status = transmitter.post_marker(link.id.queue_pair()); status != 0) {
      transmitter.give_slots(1);
      if (link.ticks < kRefusalTicks) return engine_.starve(*this);
      return abandon(call_failed(FI_WEFT_E_POST_SEND, std::abs(status)).error());
    }
    link.marked = true;
  }
}

void Session::on_drained(Link& link) {
  engine_.bury(link);
  if (!draining_.empty()) return;
  engine_.transmitter().give_slots(std::exchange(posted_, 0));
  doubt_log();
  if (ending_) return fail_everything();
  if (is_hopeless_) return end(Error(FI_WEFT_E_PEER_TIMEOUT));
  if (link_ == nullptr) {
    const auto lock = engine_.domain().fabric().events().lock();
    // News of a link is as good as a link, and dial() knows it.
    line_.dial();
  }
  try_to_resume();
}

void Session::doubt_log() {
  until_signal_ = engine_.signal_period();
  while (!log_.empty()) {
    Packet& packet = log_.pop();
    const bool of_link = packet.state.kind == Kind::kNotice ||
                         (packet.state.kind == Kind::kProbe && packet.operation == nullptr);
    if (!of_link) {
      doubted_.push(packet);
      continue;
    }
    if (packet.state.owed) owed_ |= kAck | kAckIsDebt;
    lose(packet, {});
  }
}

/// A path may carry connection requests but no data, and so fail each new link at the same place.
void Session::note_failure_at(const Packet& packet) {
  uint64_t place = 0;
  if (packet.state.kind == Kind::kFrame) {
    place = packet.sequence;
  } else if (packet.operation != nullptr) {
    place = packet.operation->handle + packet.rdma.offset;
  }
  if (fruitless_links_++ == 0 || place != fruitless_place_) {
    fruitless_links_ = 1;
    fruitless_place_ = place;
    fruitless_since_ = now();
  }
  constexpr uint32_t kMostFruitlessLinks = 4;
  is_hopeless_ = fruitless_links_ > kMostFruitlessLinks &&
                 now() - fruitless_since_ >= engine_.domain().settings().peer_timeout;
}

// ---- Replay

void Session::try_to_resume() {
  if (link_ == nullptr || !link_->usable || !draining_.empty() || ending_) return;
  if (queue_pair_ == nullptr) {
    queue_pair_ = link_->id.queue_pair();
    link_->vouches = true;
    link_->sent_before = sent_;
    station_.on_linked(*this);
  }
  engine_.schedule(*this);
  const std::optional<uint32_t> count = link_->peer_count;
  bool agreed = true;
  if (needs_peer_count()) {
    if (!count) return engine_.want_tick();
    agreed = confirm(*count).has_value();
    link_->sent_before = sent_;
  } else if (count) {
    // Nothing was in doubt, so the peer must have all that the earlier links carried. It may have
    // counted some of this link's frames too.
    agreed = *count - link_->sent_before <= sent_ - link_->sent_before;
  }
  if (!agreed) {
    WEFT_WARN("%s claims %u frames, of %u sent", address_.text().c_str(), *count, sent_);
    return end(Error(FI_WEFT_E_MALFORMED));
  }
  if (!doubted_.empty()) prepare_replay();
}

/// RMA alone can go on without it, and so without the peer's CPU.
bool Session::needs_peer_count() const {
  for (const Packet* packet = doubted_.front(); packet != nullptr; packet = packet->next) {
    if (packet->state.kind == Kind::kFrame) return true;
  }
  return false;
}

/// Retires what the peer's count shows to have arrived: its frames, and the writes before them.
Result<> Session::confirm(uint32_t count) {
  uint32_t frames = 0;
  for (const Packet* packet = doubted_.front(); packet != nullptr; packet = packet->next) {
    if (packet->state.kind == Kind::kFrame) ++frames;
  }
  if (sent_ - count > frames) return fail(FI_WEFT_E_MALFORMED);
  heard_ = count << wire::kAckShift;
  acknowledge();

  Fifo<Packet> left;
  for (uint32_t arrived = frames - (sent_ - count); arrived != 0;) {
    Packet& packet = doubted_.pop();
    if (packet.state.kind == Kind::kFrame) --arrived;
    // A read's response may have been lost, whatever came after its request.
    if (packet.state.kind == Kind::kRead) {
      left.push(packet);
    } else {
      retire(packet);
    }
  }
  left.append(doubted_);
  doubted_.append(left);
  sent_ = count;
  // Those that remain didn't arrive, and are watched afresh when they are posted again.
  while (!unacknowledged_.empty()) unacknowledged_.pop();
  return {};
}

void Session::prepare_replay() {
  // An application that asked for write-after-write order may be polling the target's memory, and
  // acting on it. There a write that may have landed can't be repeated, and nothing may pass it.
  // Nothing behind a refused request was carried out.
  bool may_have_landed = station_.plan().ordered_writes;
  bool blocked = false;
  const Error unknown(FI_WEFT_E_FATE_UNKNOWN);
  Fifo<Packet> kept;
  const auto sift = [&](Fifo<Packet>& packets) {
    while (!packets.empty()) {
      Packet& packet = packets.pop();
      may_have_landed = may_have_landed && packet.state.kind != Kind::kFailed;
      blocked = blocked || (may_have_landed && packet.state.kind == Kind::kWrite);
      const Operation* operation = packet.operation;
      const bool is_void =
          packet.state.kind == Kind::kFailed || (operation != nullptr && operation->error &&
                                                 operation->origin != Operation::Origin::kService);
      if (is_void || (blocked && is_applications(packet))) {
        lose(packet, unknown);
      } else {
        kept.push(packet);
      }
    }
  };
  sift(doubted_);
  may_have_landed = false;
  sift(replay_);
  replay_.append(kept);
  while (blocked && !queue_.empty()) abort(queue_.front(), unknown);
}

// ---- The end

void Session::end(Error reason) {
  if (ending_) return;
  ending_ = final_count_ ? Error(FI_WEFT_E_PEER_CLOSED) : reason;
  {
    const auto lock = engine_.domain().fabric().events().lock();
    line_.end(ending_);
    // A link that we haven't heard of yet may have brought frames, and holds receive buffers.
    if (!line_.new_links().empty()) read_news();
  }
  station_.on_ending(*this);
  if (link_ != nullptr) break_link(*link_);
  if (draining_.empty()) return fail_everything();
  engine_.schedule(*this);
}

void Session::abandon(Error reason) {
  end(reason);
  if (draining_.empty()) return;
  // Their flushed requests may yet fill these slots.
  draining_.front().slots = std::exchange(posted_, 0);
  while (!draining_.empty()) {
    draining_.front().slots += draining_.front().marked ? 1 : 0;
    engine_.bury(draining_.front());
  }
  doubt_log();
  fail_everything();
}

void Session::fail_everything() {
  if (std::exchange(ended_, true)) return;
  // It fails, harmlessly, if the peer's device took more frames after the goodbye was written.
  if (final_count_) (void)confirm(*final_count_);
  while (!unacknowledged_.empty()) {
    Packet& packet = unacknowledged_.pop();
    if (packet.state.retired) lose(packet, ending_);
  }
  doubted_.append(replay_);
  while (!doubted_.empty()) lose(doubted_.pop(), ending_);

  if (Operation* receive = std::exchange(assembling_, nullptr); receive != nullptr) {
    receive->error = ending_;
    release(*receive);
  }
  storing_ = nullptr;
  while (!operations_.empty()) abort(operations_.front(), ending_);
  owed_ = 0;
  throttle_ = wire::Throttle::kOff;
  unlist<Throttled>(*this);
  unlist<Halted>(*this);
  station_.on_ended(*this);
  engine_.schedule(*this);
}

}  // namespace weft::engine
