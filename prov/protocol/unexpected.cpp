// Unexpected messages, which wait for a receive, and the limits on them.
#include <algorithm>
#include <new>

#include "base/log.hpp"
#include "protocol/eager.hpp"

namespace weft::protocol {
namespace {

/// What senders may have under way by the time that they hear of a throttle.
constexpr size_t kUnderWay = size_t{8} << 20;

/// What one peer may have here even when others have used up the limit.
size_t allowance(size_t message_limit) { return std::max<size_t>(message_limit / kPeerShare, 16); }

size_t budgeted(const Unexpected& message) {
  const bool is_payload = message.form <= Unexpected::Form::kPartial;
  return is_payload && message.size > kAlwaysEager ? message.size : 0;
}

}  // namespace

uint64_t Unexpected::rts_handle() {
  uint64_t handle = 0;
  std::memcpy(&handle, stored().data(), sizeof handle);
  return handle;
}

std::span<const wire::RemoteIov> Unexpected::rts_iov() {
  const wire::Bytes iov = stored().subspan(sizeof(uint64_t));
  return {reinterpret_cast<const wire::RemoteIov*>(iov.data()),
          iov.size() / sizeof(wire::RemoteIov)};
}

ReceiveQueue::ReceiveQueue(Worker& worker, bool directed, const Settings& settings)
    : undirected_(directed ? 0 : kAnySource),
      worker_(worker),
      throttle_at_(settings.unmatched_limit - std::min(settings.unmatched_limit / 2, kUnderWay)),
      halt_at_(settings.unmatched_messages) {}

// Each context has dropped its messages by now.
ReceiveQueue::~ReceiveQueue() {
  while (spare_ != nullptr) destroy(std::exchange(spare_, spare_->next_spare));
}

[[gnu::noinline]] void ReceiveQueue::destroy(Unexpected* message) { delete message; }

Unexpected& ReceiveQueue::store(Peer& peer, const Envelope& envelope, Unexpected::Form form,
                                size_t size) {
  if (spare_ == nullptr) add_spare(*new Unexpected);
  Unexpected& message = *spare_;
  TagMatcher& matcher = matcher_for((envelope.flags & wire::kTagged) != 0);
  matcher.prepare_to_add();
  if (size > kAlwaysEager) message.large = std::make_unique_for_overwrite<std::byte[]>(size);
  file(matcher, peer, envelope, form, size);

  held_bytes_ += budgeted(message);
  peak_bytes_ = std::max<uint64_t>(peak_bytes_, held_bytes_);
  if (budgeted(message) != 0 && held_bytes_ > throttle_at_ && !is_listed<Throttled>(peer)) {
    throttled_.push_back(peer);
    peer.update_throttle();
  }
  return message;
}

/// Makes the first spare record that of a waiting message.
Unexpected& ReceiveQueue::file(TagMatcher& matcher, Peer& peer, const Envelope& envelope,
                               Unexpected::Form form, size_t size) {
  Unexpected& message = *std::exchange(spare_, spare_->next_spare);
  --spare_count_;
  message.tag = envelope.tag;
  message.source = peer.source();
  message.data = envelope.data;
  message.length = envelope.length;
  message.peer = &peer;
  message.size = static_cast<uint32_t>(size);
  message.flags = static_cast<uint8_t>(envelope.flags);
  message.form = form;
  message.claimed = false;
  matcher.add(message);
  peer.add_unexpected();
  peak_messages_ = std::max(peak_messages_, ++held_messages_);
  if (held_messages_ > halt_at_) [[unlikely]]
    halt(peer);
  return message;
}

[[gnu::noinline]] void ReceiveQueue::halt(Peer& peer) {
  if (is_listed<Halted>(peer) || peer.unexpected() <= allowance(halt_at_)) return;
  if (!std::exchange(has_warned_, true)) {
    WEFT_WARN(
        "more than %zu messages wait for a receive, so %s is told to stop sending; "
        "FI_WEFT_UNMATCHED_MESSAGES sets that limit",
        halt_at_, peer.address().text().c_str());
  }
  halted_.push_back(peer);
  peer.update_throttle();
}

/// After one of the peer's messages has gone.
[[gnu::noinline]] void ReceiveQueue::release_halted(Peer& peer) {
  if (held_messages_ <= halt_at_) {
    halted_.clear_and_dispose([](Peer* halted) { halted->update_throttle(); });
  } else if (is_listed<Halted>(peer) && peer.unexpected() <= allowance(halt_at_)) {
    unlist<Halted>(peer);
    peer.update_throttle();
  }
}

/// Declines whatever store() would have to allocate for. The payload follows the header.
[[gnu::noinline, gnu::flatten]] bool ReceiveQueue::try_store(TagMatcher& matcher, Peer& peer,
                                                             const wire::Header& header,
                                                             size_t size) noexcept {
  if (size > kAlwaysEager || spare_ == nullptr || !matcher.is_prepared_to_add()) return false;
  Unexpected& message =
      file(matcher, peer, Envelope::of(header, size), Unexpected::Form::kWhole, size);
  transport::copy_bytes(message.small.data(), &header + 1, size);
  return true;
}

void ReceiveQueue::claim(Unexpected& message, void* context) {
  tagged_.remove(message);
  message.claimed = true;
  message.claimant = context;
  claimed_.push_back(message);
}

void ReceiveQueue::discard(Unexpected& message) {
  if (message.claimed) {
    unlist<InOrder>(message);
  } else {
    matcher_of(message).remove(message);
  }
  recycle(message);
}

[[gnu::noinline]] void ReceiveQueue::release_storage(Unexpected& message) {
  message.large.reset();
  held_bytes_ -= budgeted(message);
  if (held_bytes_ <= throttle_at_ / 2)
    throttled_.clear_and_dispose([](Peer* peer) { peer->update_throttle(); });
}

/// `visit` may discard the message that it is given.
void ReceiveQueue::for_each_message(const auto& visit) {
  for (List<Label, InOrder>* list : {&tagged_.messages(), &untagged_.messages(), &claimed_}) {
    for (auto next = list->begin(); next != list->end();) visit(static_cast<Unexpected&>(*next++));
  }
}

Unexpected* ReceiveQueue::find_rts(const Peer& peer, uint64_t handle) {
  for (List<Label, InOrder>* list : {&claimed_, &tagged_.messages(), &untagged_.messages()}) {
    for (Label& label : *list) {
      auto& message = static_cast<Unexpected&>(label);
      if (message.peer == &peer && message.form == Unexpected::Form::kRts &&
          message.rts_handle() == handle)
        return &message;
    }
  }
  return nullptr;
}

void ReceiveQueue::relabel() {
  for_each_message([](Unexpected& message) { message.source = message.peer->source(); });
  tagged_.reindex_messages();
  untagged_.reindex_messages();
  rematch();  // A receive may have been posted for an index before it had this address.
}

void ReceiveQueue::decline_rts(const EndpointContext& context) noexcept try {
  for_each_message([&](Unexpected& message) {
    Peer& peer = *message.peer;
    if (&peer.context() != &context || message.form != Unexpected::Form::kRts) return;
    if (!peer.lane().ending())
      peer.reply(wire::Type::kResult, FI_WEFT_E_PEER_CLOSED, message.rts_handle());
    discard(message);
  });
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the caller comes again.
}

void ReceiveQueue::drop_messages(const EndpointContext& context) {
  for_each_message([&](Unexpected& message) {
    if (&message.peer->context() == &context) discard(message);
  });
}

}  // namespace weft::protocol
