// Receives: posting them, matching them, and reporting them.
#include "engine/inbox.hpp"

#include <new>

#include "base/log.hpp"
#include "engine/station.hpp"

namespace weft::engine {
namespace {

Envelope envelope_of(const wire::Frame& frame) {
  const uint32_t flags = frame.header.control & (wire::kTagged | wire::kHasData);
  return {
      .tag = frame.has(wire::kTagged) ? frame.header.tag.value() : 0,
      .length =
          frame.type() == wire::Type::kMessage ? frame.payload.size() : frame.extent.length.value(),
      .data = frame.header.data,
      .flags = flags,
  };
}

Completion completion_of(const Session& session, const Envelope& envelope, void* context,
                         uint64_t flags) {
  return {
      .context = context,
      .flags =
          (flags & kKindFlags) | ((envelope.flags & wire::kHasData) != 0 ? FI_REMOTE_CQ_DATA : 0),
      .length = envelope.length,
      .data = envelope.data,
      .tag = envelope.tag,
      .source = session.reported_source(),
  };
}

bool is_shared(const Receive& receive) { return (receive.flags & FI_MULTI_RECV) != 0; }

}  // namespace

// ---- Posting

Result<> Inbox::post(const Transfer& transfer) {
  if ((transfer.flags & FI_PEEK) != 0) return peek(transfer);
  if ((transfer.flags & FI_CLAIM) != 0) return receive_claimed(transfer);
  if ((transfer.flags & FI_MULTI_RECV) != 0 && transfer.local.size() != 1) {
    return invalid("a multi-receive buffer is one piece, not %zu", transfer.local.size());
  }

  Matcher& matcher = matcher_for((transfer.flags & FI_TAGGED) != 0);
  const Pattern pattern = pattern_of(transfer);
  matcher.prepare(pattern);
  engine_.operations().reserve();
  Receive& receive = make_receive(transfer);
  // A multi-receive buffer takes waiting messages until it is full.
  for (bool open = true; open;) {
    auto* message = static_cast<Unmatched*>(matcher.find_message(pattern));
    if (message == nullptr) {
      matcher.post(receive);
      break;
    }
    if (!has_room(receive, message->length)) break;
    open = deliver(*message, receive);
    try {
      if (open) engine_.operations().reserve();
    } catch (const std::bad_alloc&) {
      retire(receive, {});
      break;
    }
  }
  return {};
}

/// The rest of try_post(), while messages wait.
void Inbox::post_or_deliver(Matcher& matcher, Receive& receive) noexcept {
  auto* message = static_cast<Unmatched*>(matcher.find_message(receive));
  if (message == nullptr) return matcher.post(receive);
  CompletionQueue* queue = message->session->plain_queue();
  if (queue != nullptr && message->form == Unmatched::Form::kWhole &&
      message->size <= receive.capacity) {
    copy_bytes(receive.buffer, message->stored().data(), message->size);
    Completion completion =
        completion_of(*message->session, message->envelope(), receive.context, receive.flags);
    completion.buffer = receive.buffer;
    queue->push(completion);
    receives_.give(receive);
    discard(*message);
  } else {
    deliver(*message, receive);
  }
  engine_.pump_scheduled();
}

Pattern Inbox::pattern_of(const Transfer& transfer) const {
  const bool tagged = (transfer.flags & FI_TAGGED) != 0;
  Pattern pattern;
  pattern.tag = tagged ? transfer.tag : 0;
  pattern.ignore = tagged ? transfer.ignore : 0;
  pattern.source = static_cast<Source>(transfer.peer) | undirected_;
  return pattern;
}

Receive& Inbox::make_receive(const Transfer& transfer) {
  Receive& receive = receives_.take();
  static_cast<Pattern&>(receive) = pattern_of(transfer);
  const uint64_t special = transfer.flags & (FI_COMPLETION | FI_MULTI_RECV | FI_DISCARD);
  receive.plain =
      special == FI_COMPLETION && transfer.local.size() <= 1 && transfer.counter == nullptr;
  receive.context = transfer.context;
  receive.flags = receive.plain ? transfer.flags & kKindFlags : transfer.flags;
  receive.buffer =
      transfer.local.empty() ? nullptr : static_cast<std::byte*>(transfer.local[0].iov_base);
  receive.capacity = transfer.length;
  receive.counter = transfer.counter;
  receive.local.assign(transfer.local);
  receive.minimum = minimum_;
  receive.users = 0;
  receive.used = receive.retired = receive.silent = false;
  return receive;
}

Result<> Inbox::peek(const Transfer& transfer) {
  CompletionQueue* queue = engine_.receive_queue();
  if (queue == nullptr)
    return refuse(FI_ENOCQ, "a peek is answered in a receive CQ, and none is bound");
  const Pattern pattern = pattern_of(transfer);
  tagged_.prepare(pattern);
  auto* message = static_cast<Unmatched*>(tagged_.find_message(pattern));
  if (message == nullptr) {
    queue->push_error(
        {.context = transfer.context, .flags = transfer.flags & kKindFlags, .tag = transfer.tag},
        Error(FI_WEFT_E_NO_MESSAGE));
  } else if ((transfer.flags & FI_DISCARD) != 0) {
    engine_.operations().reserve();
    deliver(*message, make_receive(transfer));
  } else {
    if ((transfer.flags & FI_CLAIM) != 0) claim(*message, transfer.context);
    const Session& session = *message->session;
    if (session.station().receive_queue() != nullptr) queue = session.station().receive_queue();
    queue->push(completion_of(session, message->envelope(), transfer.context, transfer.flags));
  }
  return {};
}

Result<> Inbox::receive_claimed(const Transfer& transfer) {
  for (Label& label : claimed_) {
    auto& message = static_cast<Unmatched&>(label);
    if (message.claimant != transfer.context) continue;
    engine_.operations().reserve();
    deliver(message, make_receive(transfer));
    return {};
  }
  return invalid("no message has been claimed with the context %p", transfer.context);
}

void Inbox::rematch() noexcept try {
  for (Matcher* matcher : {&tagged_, &untagged_}) {
    for (auto next = matcher->messages().begin(); next != matcher->messages().end();) {
      auto& message = static_cast<Unmatched&>(*next++);
      engine_.operations().reserve();
      if (Receive* receive = match(*message.session, message.envelope()))
        deliver(message, *receive);
    }
  }
} catch (const std::bad_alloc&) {
  WEFT_WARN("out of memory: a new address's waiting messages may miss receives posted for it");
}

bool Inbox::cancel(void* context) {
  Receive* first = nullptr;
  for (Matcher* matcher : {&tagged_, &untagged_}) {
    matcher->for_each_receive([&](Pattern& pattern) {
      auto& receive = static_cast<Receive&>(pattern);
      if (receive.context == context && (first == nullptr || receive.order < first->order))
        first = &receive;
    });
  }
  if (first != nullptr) remove(*first, Error(FI_WEFT_E_CANCELED));
  return first != nullptr;
}

void Inbox::remove_receives(Error error) {
  for (Matcher* matcher : {&tagged_, &untagged_}) {
    matcher->for_each_receive(
        [&](Pattern& pattern) { remove(static_cast<Receive&>(pattern), error); });
  }
}

void Inbox::stop_fast_path() {
  // The pool still owns them.
  while (receives_.try_take() != nullptr) {
  }
}

/// Takes a posted receive away, with an entry if there is an error.
void Inbox::remove(Receive& receive, Error error) {
  if (is_shared(receive)) {
    receive.silent = !error;
    return retire(receive, error);
  }
  matcher_of(receive).remove(receive);
  if (error) {
    if (CompletionQueue* queue = engine_.receive_queue(); queue != nullptr) {
      queue->push_error({.context = receive.context,
                         .flags = receive.flags & kKindFlags,
                         .buffer = receive.buffer,
                         .tag = receive.tag},
                        error);
    }
    count_error(receive);
  }
  receives_.give(receive);
}

void Inbox::count_error(const Receive& receive) const {
  Counter* counter = receive.plain ? nullptr : receive.counter;
  if (counter == nullptr && (receive.flags & kDetached) == 0) counter = engine_.receive_counter();
  if (counter != nullptr) counter->count_error();
}

// ---- Arrivals

void Inbox::on_message(Session& session, const wire::Frame& frame) {
  const Envelope envelope = envelope_of(frame);
  if (Receive* receive = match(session, envelope); receive != nullptr) {
    Message message;
    consume(*receive, envelope, message);
    message.local.scatter(0, frame.payload);
    return finish(session, message, {});
  }
  Unmatched& message = store(session, envelope, Unmatched::Form::kWhole, frame.payload.size());
  copy_bytes(message.stored().data(), frame.payload.data(), frame.payload.size());
}

std::pair<Operation*, Unmatched*> Inbox::on_first(Session& session, const wire::Frame& frame) {
  const Envelope envelope = envelope_of(frame);
  if (Receive* receive = match(session, envelope); receive != nullptr)
    return {&begin_receive(session, *receive, envelope), nullptr};
  return {nullptr, &store(session, envelope, Unmatched::Form::kPartial, envelope.length)};
}

void Inbox::on_offer(Session& session, const wire::Frame& frame) {
  const Envelope envelope = envelope_of(frame);
  const uint64_t handle = frame.extent.handle;
  if (Receive* receive = match(session, envelope); receive != nullptr) {
    return session.fetch(begin_receive(session, *receive, envelope), handle, frame.pieces);
  }
  const wire::Bytes pieces = std::as_bytes(frame.pieces);
  std::byte* stored =
      store(session, envelope, Unmatched::Form::kOffer, sizeof handle + pieces.size())
          .stored()
          .data();
  std::memcpy(stored, &handle, sizeof handle);
  copy_bytes(stored + sizeof handle, pieces.data(), pieces.size());
}

// ---- Matching and delivery

Receive* Inbox::match(const Session& session, const Envelope& envelope) {
  Matcher& matcher = matcher_for((envelope.flags & wire::kTagged) != 0);
  for (;;) {
    auto* receive = static_cast<Receive*>(matcher.find_receive(session.source(), envelope.tag));
    if (receive == nullptr || has_room(*receive, envelope.length)) return receive;
  }
}

/// A multi-receive buffer that has been used is released rather than made to truncate a message.
bool Inbox::has_room(Receive& receive, uint64_t length) {
  if (!is_shared(receive) || !receive.used || length <= receive.capacity) return true;
  retire(receive, {});
  return false;
}

/// Gives the message its place in the receive. True if the receive takes more.
bool Inbox::consume(Receive& receive, const Envelope& envelope, Message& message) {
  message.envelope = envelope;
  message.flags = receive.plain ? receive.flags | FI_COMPLETION : receive.flags;
  message.report = {receive.context, message.flags, receive.plain ? nullptr : receive.counter};
  message.shared = is_shared(receive) ? &receive : nullptr;
  if (receive.plain || is_shared(receive)) {
    message.local.clear();
    message.local.add(receive.buffer, receive.capacity);
  } else {
    message.local = receive.local;
  }
  message.length = message.local.truncate(envelope.length);
  message.buffer = receive.buffer;

  if (is_shared(receive)) {
    receive.buffer += message.length;
    receive.capacity -= message.length;
    receive.used = true;
    ++receive.users;
    if (receive.capacity != 0 && receive.capacity >= receive.minimum) return true;
    retire(receive, {});
  } else {
    if (is_listed<InOrder>(receive)) matcher_of(receive).remove(receive);
    receives_.give(receive);
  }
  return false;
}

Operation& Inbox::begin_receive(Session& session, Receive& receive, const Envelope& envelope) {
  Operation& operation = session.begin(Operation::Origin::kReceive, Operation::Step::kSegment);
  consume(receive, envelope, operation);
  return operation;
}

/// Needs an operation in reserve. True if the receive takes more.
bool Inbox::deliver(Unmatched& message, Receive& receive) {
  using Form = Unmatched::Form;
  Session& session = *message.session;
  const wire::Bytes stored = message.stored();
  bool open = false;
  if (message.form == Form::kWhole || message.form == Form::kWithdrawn || session.has_ended()) {
    Message whole;
    open = consume(receive, message.envelope(), whole);
    if (message.form == Form::kWhole) {
      whole.local.scatter(0, stored);
      finish(session, whole, {});
    } else {
      finish(session, whole,
             message.form == Form::kWithdrawn ? Error(FI_WEFT_E_WITHDRAWN) : session.ending());
    }
  } else {
    Operation& operation = session.begin(Operation::Origin::kReceive, Operation::Step::kSegment);
    open = consume(receive, message.envelope(), operation);
    if (message.form == Form::kPartial) {
      session.redirect_segments(operation, stored);
    } else {
      session.fetch(operation, message.offer_handle(), message.offer_pieces());
    }
  }
  discard(message);
  return open;
}

// ---- Reporting

void Inbox::finish(Session& session, const Message& message, Error error) {
  const Station& station = session.station();
  const Bindings& bindings = station.receive_bindings();
  const bool discarding = (message.flags & FI_DISCARD) != 0;
  const bool attached = (message.flags & kDetached) == 0;
  const bool silent = error && !station.reports_receives();
  CompletionQueue* queue = silent ? nullptr : station.receive_queue();
  Receive* shared = message.shared;
  const bool releases = shared != nullptr && --shared->users == 0 && shared->retired;

  Completion completion =
      completion_of(session, message.envelope, message.report.context, message.flags);
  if (!discarding) completion.length = error ? 0 : message.length;
  completion.buffer = message.buffer;
  const uint64_t overflow = error ? 0 : message.envelope.length - completion.length;
  if (overflow != 0) error = Error(FI_WEFT_E_TRUNCATED);
  if (discarding) error = {};

  const bool is_stranger =
      session.source() == kUnknownSource && (station.plan().capabilities & FI_SOURCE_ERR) != 0;
  if (queue == nullptr) {
    // Only a counter can tell.
  } else if (error) {
    queue->push_error(completion, error, overflow);
  } else if (is_stranger) {
    const Address& address = session.address();
    queue->push_error(completion, Error(FI_WEFT_E_UNKNOWN_SOURCE), 0,
                      {reinterpret_cast<const std::byte*>(address.get()), address.size()});
  } else if ((message.flags & (FI_COMPLETION | FI_PEEK)) != 0 ||
             (attached && !bindings.selective_receive)) {
    if (releases && !shared->ending) {
      completion.flags |= FI_MULTI_RECV;
      shared->silent = true;
    }
    queue->push(completion);
  }

  Counter* counter = message.report.counter;
  if (counter == nullptr && attached) counter = bindings.receives.get();
  if (counter != nullptr && !silent && !discarding)
    error ? counter->count_error() : counter->count();
  if (releases) release(*shared, queue);
}

/// A multi-receive buffer takes no more, and is released after its last use.
void Inbox::retire(Receive& shared, Error error) {
  if (is_listed<InOrder>(shared)) matcher_of(shared).remove(shared);
  shared.retired = true;
  shared.ending = error;
  if (shared.users == 0) release(shared, engine_.receive_queue());
}

void Inbox::release(Receive& shared, CompletionQueue* queue) {
  if (queue != nullptr && !shared.silent) {
    if (shared.ending) {
      queue->push_error(
          {.context = shared.context, .flags = shared.flags & (kKindFlags | FI_MULTI_RECV)},
          shared.ending);
    } else {
      queue->push({.context = shared.context, .flags = FI_MULTI_RECV});
    }
  }
  if (shared.ending && !shared.silent) count_error(shared);
  receives_.give(shared);
}

}  // namespace weft::engine
