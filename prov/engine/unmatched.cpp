// Messages that wait for a receive, and the budget for their payloads.
#include <algorithm>
#include <new>

#include "base/log.hpp"
#include "engine/station.hpp"

namespace weft::engine {
namespace {

/// Records kept for reuse, so that a steady flow of small messages allocates nothing.
constexpr size_t kMostSpare = 1024;
/// What senders may have under way by the time that they hear of a throttle.
constexpr size_t kUnderWay = size_t{8} << 20;

/// What one peer may have here even when others have used up the limit.
size_t allowance(size_t message_limit) { return std::max<size_t>(message_limit / kPeerShare, 16); }

void destroy(Label* label) { delete static_cast<Unmatched*>(label); }

size_t budgeted(const Unmatched& message) {
  const bool is_payload = message.form <= Unmatched::Form::kPartial;
  return is_payload && message.size > kAlwaysEager ? message.size : 0;
}

}  // namespace

uint64_t Unmatched::offer_handle() {
  uint64_t handle = 0;
  std::memcpy(&handle, stored().data(), sizeof handle);
  return handle;
}

std::span<const wire::Piece> Unmatched::offer_pieces() {
  const wire::Bytes pieces = stored().subspan(sizeof(uint64_t));
  return {reinterpret_cast<const wire::Piece*>(pieces.data()), pieces.size() / sizeof(wire::Piece)};
}

Inbox::Inbox(Engine& engine, bool directed, const Settings& settings)
    : undirected_(directed ? 0 : kAnySource),
      engine_(engine),
      throttle_at_(settings.unmatched_limit - std::min(settings.unmatched_limit / 2, kUnderWay)),
      halt_at_(settings.unmatched_messages) {}

// Each station has dropped its messages by now.
Inbox::~Inbox() { spare_.clear_and_dispose(destroy); }

Unmatched& Inbox::store(Session& session, const Envelope& envelope, Unmatched::Form form,
                        size_t size) {
  if (spare_.empty()) {
    spare_.push_front(*new Unmatched);
    ++spare_count_;
  }
  auto& message = static_cast<Unmatched&>(spare_.front());
  Matcher& matcher = matcher_for((envelope.flags & wire::kTagged) != 0);
  matcher.prepare_to_add();
  if (size > kAlwaysEager) message.large = std::make_unique_for_overwrite<std::byte[]>(size);
  spare_.pop_front();
  --spare_count_;

  message.tag = envelope.tag;
  message.source = session.source();
  message.data = envelope.data;
  message.length = envelope.length;
  message.session = &session;
  message.size = static_cast<uint32_t>(size);
  message.flags = static_cast<uint8_t>(envelope.flags);
  message.form = form;
  message.claimed = false;
  matcher.add(message);
  session.keep_unmatched();

  held_bytes_ += budgeted(message);
  peak_bytes_ = std::max<uint64_t>(peak_bytes_, held_bytes_);
  peak_messages_ = std::max(peak_messages_, ++held_messages_);
  if (budgeted(message) != 0 && held_bytes_ > throttle_at_ && !is_listed<Throttled>(session)) {
    throttled_.push_back(session);
    session.throttle_peer();
  }
  if (held_messages_ > halt_at_) [[unlikely]]
    halt(session);
  return message;
}

[[gnu::noinline]] void Inbox::halt(Session& session) {
  if (is_listed<Halted>(session) || session.unmatched() <= allowance(halt_at_)) return;
  if (!std::exchange(has_warned_, true)) {
    WEFT_WARN(
        "more than %zu messages wait for a receive, so %s is told to stop sending; "
        "FI_WEFT_UNMATCHED_MESSAGES sets that limit",
        halt_at_, session.address().text().c_str());
  }
  halted_.push_back(session);
  session.throttle_peer();
}

/// After one of the session's messages has gone.
[[gnu::noinline]] void Inbox::release_halted(Session& session) {
  if (held_messages_ <= halt_at_) {
    halted_.clear_and_dispose([](Session* halted) { halted->throttle_peer(); });
  } else if (is_listed<Halted>(session) && session.unmatched() <= allowance(halt_at_)) {
    unlist<Halted>(session);
    session.throttle_peer();
  }
}

/// Declines whatever store() would have to allocate for. The payload follows the header.
[[gnu::noinline, gnu::flatten]] bool Inbox::try_store(Session& session, const wire::Header& header,
                                                      size_t size) noexcept {
  const uint32_t flags = header.control & (wire::kTagged | wire::kHasData);
  const bool tagged = (flags & wire::kTagged) != 0;
  if (size > kAlwaysEager || spare_.empty() || !matcher_for(tagged).is_prepared_to_add())
    return false;
  const Envelope envelope = {tagged ? header.tag.value() : 0, size, header.data, flags};
  Unmatched& message = store(session, envelope, Unmatched::Form::kWhole, size);
  copy_bytes(message.small.data(), &header + 1, size);
  return true;
}

void Inbox::claim(Unmatched& message, void* context) {
  tagged_.remove(message);
  message.claimed = true;
  message.claimant = context;
  claimed_.push_back(message);
}

void Inbox::discard(Unmatched& message) {
  if (message.claimed) {
    unlist<InOrder>(message);
  } else {
    matcher_of(message).remove(message);
  }
  held_bytes_ -= budgeted(message);
  --held_messages_;
  if (held_bytes_ <= throttle_at_ / 2)
    throttled_.clear_and_dispose([](Session* session) { session->throttle_peer(); });
  message.session->drop_unmatched();
  if (!halted_.empty()) [[unlikely]]
    release_halted(*message.session);

  if (spare_count_ == kMostSpare) return destroy(&message);
  message.large.reset();
  spare_.push_front(message);
  ++spare_count_;
}

/// `visit` may discard the message that it is given.
void Inbox::for_each_message(const auto& visit) {
  for (List<Label, InOrder>* list : {&tagged_.messages(), &untagged_.messages(), &claimed_}) {
    for (auto next = list->begin(); next != list->end();) visit(static_cast<Unmatched&>(*next++));
  }
}

Unmatched* Inbox::find_offer(const Session& session, uint64_t handle) {
  for (List<Label, InOrder>* list : {&claimed_, &tagged_.messages(), &untagged_.messages()}) {
    for (Label& label : *list) {
      auto& message = static_cast<Unmatched&>(label);
      if (message.session == &session && message.form == Unmatched::Form::kOffer &&
          message.offer_handle() == handle)
        return &message;
    }
  }
  return nullptr;
}

void Inbox::relabel() {
  for_each_message([](Unmatched& message) { message.source = message.session->source(); });
  tagged_.reindex_messages();
  untagged_.reindex_messages();
  rematch();  // A receive may have been posted for an index before it had this address.
}

void Inbox::decline_offers(const Station& station) noexcept try {
  for_each_message([&](Unmatched& message) {
    Session& session = *message.session;
    if (&session.station() != &station || message.form != Unmatched::Form::kOffer) return;
    if (!session.ending()) session.decline(message.offer_handle(), FI_WEFT_E_PEER_CLOSED);
    discard(message);
  });
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the caller comes again.
}

void Inbox::drop_messages(const Station& station) {
  for_each_message([&](Unmatched& message) {
    if (&message.session->station() == &station) discard(message);
  });
}

}  // namespace weft::engine
