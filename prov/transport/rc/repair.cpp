// A lane's links come and go. One that fails is drained, which fixes how many frames it brought.
// The two ends exchange their counts on the next link, and post again what didn't arrive.
#include <algorithm>

#include "base/check.hpp"
#include "base/log.hpp"
#include "transport/rc/interface.hpp"
#include "transport/rc/listener.hpp"
#include "verbs/faults.hpp"

namespace weft::rc {

using Kind = Packet::Kind;

namespace {

/// Soft-RoCE raises no last-WQE event, and another device may fail to.
constexpr uint32_t kSoftRoceVendor = 0xFFFFFF;
constexpr uint8_t kLastWqeTicks = 2;
/// A device that has refused every request for this long will never drain the link.
constexpr uint8_t kRefusalTicks = 6;
/// Links that may fail at the same request before FI_WEFT_PEER_TIMEOUT applies to that.
constexpr uint32_t kMostRepeats = 4;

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

}  // namespace

// ---- Links

void Lane::open() {
  if (is_listed<OfInterface>(*this)) return;
  interface().add(*this);
  user_->on_open();
}

void Lane::read_news() {
  open();
  while (Link* fresh = connector_.take_new_link()) {
    if (link_ != nullptr) break_link(*link_);
    current_.push_back(*(link_ = fresh));
    link_->lane = this;
    interface().add(*link_);
    const PeerTerms& terms = connector_.terms();
    terms_.largest_frame = std::min(terms.buffer_size, terms_.copy_size);
    terms_.rma_by_message = terms.rma_by_message;
    terms_.negotiates = terms.negotiates;
    if (std::exchange(has_had_link_, true)) {
      ++connector_.factory().statistics().reconnects;
      due_ |= kResume;
    } else {
      link_->short_lane = this;
    }
  }
  if (link_ != nullptr && link_->connection.state() == Connection::State::kEnded)
    break_link(*link_);
  if (link_ != nullptr)
    link_->is_usable = link_->connection.state() == Connection::State::kEstablished;

  if (interface_.failure()) return abandon(interface_.failure());
  const Error ending = connector_.ending();
  if (ending.code() == FI_WEFT_E_DEVICE_REMOVED) return interface().post_failure(ending);
  if (ending) return end(ending);
  // The connector may have failed to accept a link, and be left with none.
  if (link_ == nullptr && draining_.empty() && has_had_link_) connector_.dial();
  try_to_resume();
}

void Lane::break_link(Link& link) {
  if (&link != link_) return;
  connector_.drop(link);
  link_ = nullptr;
  draining_.splice(draining_.end(), current_);
  enter(ending_ ? State::kEnding : State::kConnecting);
}

// Their keys are dead, but the device may never get as far as failing them: Soft-RoCE stops sending
// once it has met one, and so waits for ever for earlier requests that it would have to repeat.
void Lane::recall_failed() {
  for (const Packet* packet = log_.front(); packet != nullptr; packet = packet->next) {
    const bool uses_own_key = !packet->is_send() && packet->rdma.local != 0;
    if (link_ != nullptr && uses_own_key && packet->tracker != nullptr && packet->tracker->error)
      break_link(*link_);
  }
}

void Lane::on_send_failed(Link& link, const ibv_wc& completion) {
  auto* packet = reinterpret_cast<Packet*>(completion.wr_id);
  const Error error = verbs::completion_error(completion);
  // Requests complete in order, and a failure is reported whether it was signalled or not.
  if (std::exchange(link.vouches, false)) {
    retire_until(packet);
    if (packet != nullptr && error.code() != FI_WEFT_E_FLUSHED) {
      WEFT_INFO("a request to %s failed: %s", address().text().c_str(), error.sentence().c_str());
      note_failure_at(*packet);
    }
    if (packet != nullptr && is_own_fault(*packet, error)) {
      complete(*packet, error);
      packet->state = {.kind = Kind::kFailed, .level = Level::kNone};
    }
  }
  break_link(link);
  if (packet == nullptr) {
    pool_.give_slots(1);
    on_drained(link);
  }
}

/// Posts an empty signalled request, whose wr_id is zero, on each link that has failed. Its flush
/// is the last of that queue pair's.
void Lane::mark_links() {
  for (Link& link : draining_) {
    if (link.is_marked) continue;
    // The marker orders only the send queue. A count must also wait for the last receive.
    const bool awaits_receives = !ending_ && !link.has_last_receive && link.ticks < kLastWqeTicks &&
                                 interface().domain().port().device.vendor_id != kSoftRoceVendor;
    if (awaits_receives || !pool_.has_slot_for_marker()) return interface().starve(*this);
    ibv_send_wr marker = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
    if (const int status = ibv_post_send(link.queue_pair(), &marker, pool_.refused());
        status != 0) {
      if (link.ticks < kRefusalTicks) return interface().starve(*this);
      return abandon(call_failed(FI_WEFT_E_POST_SEND, std::abs(status)).error());
    }
    pool_.take_slot();
    link.is_marked = true;
  }
}

void Lane::on_drained(Link& link) {
  interface().retire(link);
  if (!draining_.empty()) return;
  pool_.give_slots(std::exchange(posted_, 0));
  move_log_into_doubt();
  if (ending_) return fail_everything();
  if (repeats_.is_hopeless) return end(Error(FI_WEFT_E_PEER_TIMEOUT));
  if (link_ == nullptr) connector_.dial();  // It does nothing if a link is on its way to us.
  try_to_resume();
}

void Lane::move_log_into_doubt() {
  until_signal_ = signal_period_;
  while (!log_.empty()) {
    Packet& packet = log_.pop();
    const bool is_of_link = packet.state.kind == Kind::kNotice ||
                            (packet.state.kind == Kind::kProbe && packet.tracker == nullptr);
    if (!is_of_link) {
      in_doubt_.push(packet);
      continue;
    }
    if (packet.state.must_drain) due_ |= kAck | kAckMustDrain;
    lose(packet, {});
  }
}

/// A path may carry connection requests but no data, and so fail each new link at the same place.
void Lane::note_failure_at(const Packet& packet) {
  uint64_t place = 0;
  if (packet.state.kind == Kind::kFrame) {
    place = packet.sequence;
  } else if (packet.tracker != nullptr) {
    place = packet.rdma.serial;
  }
  if (repeats_.count++ == 0 || place != repeats_.place) repeats_ = {place, now(), 1};
  repeats_.is_hopeless = repeats_.count > kMostRepeats &&
                         now() - repeats_.since >= interface().domain().settings().peer_timeout;
}

// ---- Replay

void Lane::try_to_resume() {
  if (link_ == nullptr || !link_->is_usable || !draining_.empty() || ending_) return;
  if (state_ == State::kConnecting) {
    link_->vouches = true;
    link_->sent_before = sent_;
    enter(State::kResuming);
    user_->on_connected();
  }
  const std::optional<uint32_t> count = link_->peer_count;
  bool agreed = true;
  // RMA alone can go on without the count, and so without the peer's CPU.
  if (frames_in_doubt() != 0) {
    if (!count) return want_tick();
    agreed = confirm(*count);
    link_->sent_before = sent_;
  } else if (count) {
    // The peer must have all that the earlier links carried. It may have counted some of this
    // link's frames too.
    agreed = *count - link_->sent_before <= sent_ - link_->sent_before;
  }
  if (!agreed) {
    WEFT_WARN("%s claims %u frames, of %u sent", address().text().c_str(), *count, sent_);
    return end(Error(FI_WEFT_E_MALFORMED));
  }
  if (!in_doubt_.empty()) prepare_replay();
  enter(State::kReady);
}

uint32_t Lane::frames_in_doubt() const {
  uint32_t frames = 0;
  for (const Packet* packet = in_doubt_.front(); packet != nullptr; packet = packet->next) {
    if (packet->state.kind == Kind::kFrame) ++frames;
  }
  return frames;
}

/// Retires what the peer's count shows to have arrived: its frames, and the writes before them.
/// False if the count is not among those in doubt.
bool Lane::confirm(uint32_t count) {
  const uint32_t frames = frames_in_doubt();
  if (sent_ - count > frames) return false;
  hear(count << wire::kAckShift);

  Fifo<Packet> left;
  for (uint32_t arrived = frames - (sent_ - count); arrived != 0;) {
    Packet& packet = in_doubt_.pop();
    if (packet.state.kind == Kind::kFrame) --arrived;
    // A read's response may have been lost, whatever came after its request.
    if (packet.state.kind == Kind::kRead) {
      left.push(packet);
    } else {
      retire(packet);
    }
  }
  left.append(in_doubt_);
  in_doubt_.append(left);
  sent_ = count;
  // Those that remain didn't arrive, and wait for a count again when they are posted again.
  while (!unacknowledged_.empty()) unacknowledged_.pop();
  return true;
}

void Lane::prepare_replay() {
  // An application that asked for write-after-write order may be polling the target's memory, and
  // acting on it. There a write that may have landed can't be repeated, and nothing may pass it.
  // Nothing behind a refused request was carried out.
  bool may_have_landed = connector_.factory().options().ordered_writes;
  bool is_order_lost = false;
  const Error unknown(FI_WEFT_E_FATE_UNKNOWN);
  Fifo<Packet> kept;
  const auto sift = [&](Fifo<Packet>& packets) {
    while (!packets.empty()) {
      Packet& packet = packets.pop();
      may_have_landed = may_have_landed && packet.state.kind != Kind::kFailed;
      is_order_lost = is_order_lost || (may_have_landed && packet.state.kind == Kind::kWrite);
      const bool has_failed = packet.state.kind == Kind::kFailed ||
                              (packet.tracker != nullptr && packet.tracker->error);
      if (has_failed || (is_order_lost && !packet.state.is_reply)) {
        lose(packet, unknown);
      } else {
        kept.push(packet);
      }
    }
  };
  sift(in_doubt_);
  may_have_landed = false;
  sift(replay_);
  replay_.append(kept);
  if (is_order_lost) user_->on_order_lost(unknown);
}

// ---- The end

void Lane::end(Error reason) {
  if (ending_) return;
  ending_ = final_count_ ? Error(FI_WEFT_E_PEER_CLOSED) : reason;
  enter(State::kEnding);
  user_->on_ending();
  {
    const auto lock = interface().lock_control();
    connector_.end(ending_);
    // A link that we haven't heard of yet may have brought frames, and holds receive buffers.
    if (connector_.has_new_link()) read_news();
  }
  if (link_ != nullptr) break_link(*link_);
  if (draining_.empty()) fail_everything();
}

void Lane::abandon(Error reason) {
  end(reason);
  if (link_ != nullptr) break_link(*link_);
  if (draining_.empty()) return;
  // Their flushed requests may yet fill these slots.
  draining_.front().slots = std::exchange(posted_, 0);
  while (!draining_.empty()) {
    draining_.front().slots += draining_.front().is_marked ? 1 : 0;
    interface().retire(draining_.front());
  }
  move_log_into_doubt();
  fail_everything();
}

void Lane::fail_everything() {
  if (state_ == State::kEnded) return;
  // It fails, harmlessly, if the peer's device took more frames after the goodbye was written.
  if (final_count_) confirm(*final_count_);
  while (!unacknowledged_.empty()) {
    Packet& packet = unacknowledged_.pop();
    if (packet.is_retired) lose(packet, ending_);
  }
  in_doubt_.append(replay_);
  while (!in_doubt_.empty()) lose(in_doubt_.pop(), ending_);
  due_ = 0;
  enter(State::kEnded);
  user_->on_ended();
}

}  // namespace weft::rc
