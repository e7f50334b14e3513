// The life of a session's operations, and its part in closing.
#include <algorithm>

#include "engine/fast_path.hpp"

namespace weft::engine {

using enum Operation::Origin;
using Step = Operation::Step;

namespace {

bool is_key_failure(Error error) { return error.code() == FI_WEFT_E_REMOTE_ACCESS; }

}  // namespace

// A thousand peers should cost well under the buffers that they share.
static_assert(sizeof(Session) + sizeof(Link) <= 1024);

Session::Session(Station& station, const LineKey& key)
    : until_signal_(station.engine().signal_period()),
      engine_(station.engine()),
      station_(station),
      address_(key.peer),
      peer_context_(key.peer_context),
      is_own_callee_(key.peer_role == Role::kSelfCaller),
      line_(station, *this, key) {}

void Session::set_source(Source source, fi_addr_t reported, CompletionQueue* plain_queue) {
  source_ = source;
  reported_source_ = reported;
  plain_queue_ = violated_ ? nullptr : plain_queue;
}

Operation& Session::begin(Operation::Origin origin, Step step) {
  Operation& operation = engine_.operations().take(origin, step);
  operation.session = this;
  operation.owed = origin == kService && !closing_;
  operations_.push_back(operation);
  return operation;
}

bool Session::submit(Operation& operation) {
  const uint64_t handle = operation.handle;
  operation.owed = !operation.is_watched() || (operation.flags & kInjectCall) != 0;
  // Nothing is accepted, with no completion to come, before the device has it.
  const bool may_wait = !operation.owed && unstarted_ < kQueueSize;
  const bool held = (operation.flags & FI_MORE) != 0 && queue_pair_ != nullptr &&
                    unstarted_ + 1 < Transmitter::kChainLimit &&
                    posted_ + unstarted_ < engine_.link_depth();
  ++operation.holds;
  ++unstarted_;
  queue_.push_back(operation);
  refused_ = false;

  if (held) {
    engine_.transmitter().hold_fast_path(true);
    engine_.want_tick();  // In case what follows is only a receive, and then a sleep.
    engine_.schedule(*this);
  } else {
    pump();
  }
  if (operation.handle != handle) return true;  // It has ended already.

  if (!held && !may_wait && !operation.started && operation.holds == 1) {
    operation.report = {};
    dequeue(operation);
    engine_.schedule(*this);
    refused_ = true;
    return false;
  }
  const bool has_payload = operation.step != Step::kAtomic && operation.step != Step::kRead;
  const bool needs_payload = is_listed<Queued>(operation) || operation.step == Step::kOffer;
  if ((operation.flags & FI_INJECT) != 0 && has_payload && needs_payload) operation.keep_copy();
  return true;
}

void Session::owe(Owed packet) {
  owed_ |= packet;
  engine_.schedule(*this);
}

void Session::reply(Operation& operation, Step step) {
  operation.step = step;
  ++operation.holds;
  replies_.push_back(operation);
  engine_.schedule(*this);
}

void Session::dequeue(Operation& operation) {
  unlist<Queued>(operation);
  release(operation);
}

void Session::await(Operation& operation) {
  operation.awaiting = true;
  ++operation.holds;
  ++awaiting_;
  engine_.want_tick();
}

void Session::stop_awaiting(Operation& operation) {
  operation.awaiting = false;
  --awaiting_;
  if (operation.charge != 0) {
    unsent_bytes_ -= operation.charge;
    station_.unsent_bytes() -= std::exchange(operation.charge, 0);
  }
  release(operation);
}

/// It ends as soon as its packets let go of it.
void Session::abort(Operation& operation, Error error) {
  if (!operation.error) operation.error = error;
  ++operation.holds;
  if (is_listed<Queued>(operation)) dequeue(operation);
  if (operation.awaiting) stop_awaiting(operation);
  release(operation);
}

void Session::release(Operation& operation) {
  if (--operation.holds == 0) finish(operation);
}

void Session::finish(Operation& operation) {
  operation.unpin();
  if (operation.origin == kApplication) {
    --(operation.started ? started_ : unstarted_);
    station_.report(operation.report, operation.error);
    if (!queue_.empty()) engine_.schedule(*this);  // A fence may be waiting for it.
  } else if (operation.origin == kReceive) {
    if (operation.step == Step::kRead && !ending_ && is_key_failure(operation.error)) {
      // Canceling another message took a key that this one shared. If it was this one that was
      // canceled, the sender ignores the pull, and its withdrawal is on the way.
      operation.error = {};
      operation.offset = 0;
      return reply(operation, Step::kPull);
    }
    engine_.inbox().finish(*this, operation, operation.error);
    if (operation.step == Step::kRead && !ending_) {
      // The sender still holds its buffer for us.
      operation.origin = kService;
      operation.owed = !closing_;
      operation.length = operation.offset = 0;
      return reply(operation, Step::kAnswer);
    }
  }
  engine_.operations().give(operation);
}

bool Session::check_limits(size_t length) {
  const Settings& settings = engine_.domain().settings();
  if (throttle_ == wire::Throttle::kMessages) {
    station_.warn_of_limit(Station::Limit::kPeers, address_);
    return true;
  }
  const bool over = goes_by_rendezvous(length) && station_.unsent_bytes() > settings.unsent_limit &&
                    unsent_bytes_ > settings.unsent_limit / kPeerShare;
  if (over) station_.warn_of_limit(Station::Limit::kOwn, address_);
  return over;
}

/// Its completion will wake the session, or find the peer dead.
bool Session::has_signalled_request() const {
  return posted_ > engine_.signal_period() - until_signal_;
}

bool Session::tick() {
  for (Link& link : draining_) link.ticks = std::min(link.ticks + 1, UINT8_MAX);
  has_advanced_ = false;
  if (has_cancels_) expire_cancels();
  const bool waiting = awaiting_ != 0 || !unacknowledged_.empty() || !doubted_.empty() ||
                       assembling_ != nullptr || throttle_ == wire::Throttle::kMessages;
  if (waiting && !has_signalled_request()) owe(kProbe);
  return waiting || has_cancels_ || buffers_held_ != 0;
}

void Session::keep_alive() {
  const bool idle = std::exchange(received_at_keepalive_, received_) == received_;
  if (idle && queue_pair_ != nullptr && !has_signalled_request()) owe(kProbe);
}

void Session::reclaim() {
  if (until_signal_ != engine_.signal_period()) owe(kProbe);
}

void Session::drop_unmatched() {
  --unmatched_;
  if (is_spent()) engine_.schedule(*this);
}

void Session::begin_closing(uint64_t sides) {
  closing_ = true;
  clear_limit_ = 0;
  if ((owed_ & kAck) != 0) owed_ |= kAckIsDebt;
  for (auto next = queue_.begin(); (sides & FI_SEND) != 0 && next != queue_.end();) {
    Operation& operation = *next++;
    if (!operation.started && !operation.owed) abort(operation, Error(FI_WEFT_E_CANCELED));
  }
  engine_.schedule(*this);
}

bool Session::any_packet(bool (*test)(const Packet&)) const {
  for (const Packet* first : {log_.front(), doubted_.front(), replay_.front()}) {
    for (const Packet* packet = first; packet != nullptr; packet = packet->next) {
      if (test(*packet)) return true;
    }
  }
  return false;
}

bool Session::is_in_debt() const {
  if (ending_) return false;
  if ((owed_ & kAckIsDebt) != 0) return true;
  if (any_packet([](const Packet& packet) { return packet.state.owed; })) return true;
  return std::ranges::any_of(operations_, [](const Operation& operation) {
    const bool unsent = is_listed<Queued>(operation) ||
                        (operation.step == Step::kOffer && (operation.flags & FI_INJECT) != 0);
    return unsent && operation.owed;
  });
}

bool Session::has_work(uint64_t side) const {
  if (side == FI_RECV) return std::ranges::count(operations_, kReceive, &Operation::origin) != 0;
  return started_ + unstarted_ != 0 || !unacknowledged_.empty() ||
         any_packet(
             [](const Packet& packet) { return packet.state.watch != Packet::Watch::kNever; });
}

void Session::say_goodbye() {
  parting_ = true;
  if (queue_pair_ != nullptr) owe(kGoodbye);
}

void Session::reopen() {
  closing_ = false;
  engine_.schedule(*this);
}

bool Session::is_saying_goodbye() const {
  return parting_ && queue_pair_ != nullptr && ((owed_ & kGoodbye) != 0 || posted_ != 0);
}

}  // namespace weft::engine
