// Taking operations back: fi_cancel, both halves of withdrawing an offer, and the process's exit.
#include <algorithm>
#include <new>

#include "engine/station.hpp"

namespace weft::engine {

using enum Operation::Origin;
using Step = Operation::Step;
using wire::Withdrawal;

namespace {

/// How long the cancel of an offer waits for the peer's answer. It can be short, because giving up
/// takes the keys away, and the peer then gets the message only if it had read all of it already.
constexpr Milliseconds kOfferCancelPatience = 2000;

bool is_open_offer(const Operation& operation) {
  return operation.step == Step::kOffer && operation.awaiting;
}

/// Whether an operation of the application's has yet to read or write the application's buffer.
bool needs_buffer(const Operation& operation) {
  if ((operation.flags & FI_READ) != 0) return true;
  if ((operation.flags & FI_INJECT) != 0 || operation.step == Step::kAtomic) return false;
  return operation.pinned || is_open_offer(operation) ||
         (is_listed<Queued>(operation) && operation.step != Step::kWritten);
}

}  // namespace

// ---- The sender's half

bool Session::cancel(void* context) {
  engine_.operations().reserve();
  Operation* operation = find_cancelable(context);
  if (operation == nullptr) operation = adopt_inline_send(context);
  if (operation == nullptr) return false;
  if (!operation->started) {
    station_.report(std::exchange(operation->report, {}), Error(FI_WEFT_E_CANCELED));
    abort(*operation, Error(FI_WEFT_E_CANCELED));
    engine_.schedule(*this);
    return true;
  }

  // Any other send is past recall, and will end by itself unless the peer has stalled.
  Milliseconds patience = engine_.domain().settings().peer_timeout;
  if (is_open_offer(*operation)) {
    if (!negotiates_) {
      give_up(*operation);
      return true;
    }
    send_withdrawal(operation->handle, Withdrawal::kAsked);
    patience = std::min(patience, kOfferCancelPatience);
  }
  operation->canceling = has_cancels_ = true;
  operation->cancel_deadline = now() + patience;
  engine_.want_tick();
  return true;
}

Operation* Session::find_cancelable(void* context) {
  for (Operation& operation : operations_) {
    if (operation.origin == kApplication && operation.report.context == context &&
        !operation.error && !operation.canceling && (operation.flags & kInjectCall) == 0 &&
        (!operation.started || (operation.flags & FI_SEND) != 0))
      return &operation;
  }
  return nullptr;
}

/// Makes an operation for a send that took the fast path, and so is only a packet.
Operation* Session::adopt_inline_send(void* context) {
  const auto find = [context](Packet* packet, Packet* Packet::* next) {
    while (packet != nullptr &&
           (packet->operation != nullptr || packet->state.watch == Packet::Watch::kNever ||
            packet->report.context != context))
      packet = packet->*next;
    return packet;
  };
  Packet* packet = find(unacknowledged_.front(), &Packet::next_unacknowledged);
  for (Packet* first : {log_.front(), doubted_.front(), replay_.front()}) {
    if (packet == nullptr) packet = find(first, &Packet::next);
  }
  if (packet == nullptr) return nullptr;

  Operation& send = begin(kApplication, Step::kSegment);
  send.report = packet->report;
  send.flags = packet->report.flags;
  send.started = true;
  send.holds = 1;
  ++started_;
  packet->operation = &send;
  return &send;
}

void Session::send_withdrawal(uint64_t handle, Withdrawal withdrawal) {
  Operation& service = begin_service({.header = {.tag = handle}}, Step::kWithdraw);
  service.withdrawal = withdrawal;
  service.owed = false;
}

void Session::expire_cancels() {
  has_cancels_ = false;
  for (auto next = operations_.begin(); next != operations_.end();) {
    Operation& send = *next++;
    if (!send.canceling) continue;
    has_cancels_ = true;
    if (now() < send.cancel_deadline) continue;
    try {
      // The peer may have the start of the message, so the rest must follow, from a copy.
      if (send.step == Step::kSegment && needs_buffer(send)) {
        send.keep_copy();
        send.flags |= FI_INJECT;
      }
      give_up(send);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next tick tries again.
    }
  }
}

/// Ends a send for the application without the peer's word. What is left of it is a service.
void Session::give_up(Operation& send) {
  station_.report(std::exchange(send.report, {}),
                  Error(FI_WEFT_E_FATE_UNKNOWN).reported_as(FI_ECANCELED));
  --started_;
  send.origin = kService;
  send.canceling = send.owed = false;
  engine_.schedule(*this);
  if (send.step == Step::kAnswer) send.error = Error(FI_WEFT_E_WITHDRAWN);
  if (!is_open_offer(send)) return;

  send.revoke();
  send.peer_handle = send.handle;
  send.withdrawal = Withdrawal::kDone;
  reply(send, Step::kWithdraw);
  stop_awaiting(send);
}

// ---- The receiver's half

Result<> Session::on_withdraw(const wire::Header& header) {
  const uint64_t handle = header.tag;
  switch (header.data) {
    case std::to_underlying(Withdrawal::kDone):
      on_withdrawn(handle);
      return {};
    case std::to_underlying(Withdrawal::kAsked):
      // A message that a receive has matched, or a peek has claimed, is no longer the sender's.
      if (Unmatched* offer = engine_.inbox().find_offer(*this, handle); offer && !offer->claimed) {
        decline(handle, FI_WEFT_E_WITHDRAWN);
        engine_.inbox().discard(*offer);
      } else {
        send_withdrawal(handle, Withdrawal::kTooLate);
      }
      return {};
    case std::to_underlying(Withdrawal::kTooLate):
      if (Operation* send = engine_.operations().find_awaiting(handle, *this))
        send->canceling = false;
      return {};
    default:
      return fail(FI_WEFT_E_MALFORMED);
  }
}

void Session::on_withdrawn(uint64_t handle) {
  for (Operation& receive : operations_) {
    const bool fetching = receive.step == Step::kPull || receive.step == Step::kRead;
    if (receive.origin == kReceive && fetching && receive.peer_handle == handle) {
      receive.error = Error(FI_WEFT_E_WITHDRAWN);  // Whatever became of its reads.
      return abort(receive, receive.error);
    }
  }
  Unmatched* offer = engine_.inbox().find_offer(*this, handle);
  if (offer == nullptr) return;
  if (!offer->claimed) return engine_.inbox().discard(*offer);
  offer->form = Unmatched::Form::kWithdrawn;  // The claimant must hear of it.
}

// ---- Exit

void Session::release_buffers() {
  for (auto next = operations_.begin(); next != operations_.end();) {
    Operation& operation = *next++;
    if (operation.origin == kService) continue;
    if (operation.origin == kApplication && !needs_buffer(operation)) continue;
    if (is_open_offer(operation) || operation.step == Step::kAnswer) {
      give_up(operation);
      continue;
    }
    // What still arrives for it is dropped, and a request that the device holds for it fails.
    operation.local.clear();
    operation.revoke();
    abort(operation, Error(FI_WEFT_E_PEER_CLOSED));
  }
  engine_.schedule(*this);
}

}  // namespace weft::engine
