// The short path: a small message from fi_tsend to the peer's fi_cq_read, with nothing in the way.
// Each try_ either does the whole job or declines without a trace, and eager.cpp then does it.
// docs/architecture.md has the rules for this file.
#pragma once

#include "protocol/endpoint_context.hpp"

namespace weft::protocol {

// ---- Sending

template <typename Lane>
inline bool EndpointContext::try_send_over(const void* buffer, size_t length, fi_addr_t peer,
                                           uint64_t flags, uint64_t data, uint64_t tag,
                                           void* context) noexcept {
  const fi_addr_t index = peer & peer_mask_;
  if ((flags & FI_MORE) != 0 || index >= first_routes_.size()) [[unlikely]]
    return false;
  auto* lane = static_cast<Lane*>(first_routes_[index]);
  auto* room = lane != nullptr ? lane->try_reserve(length) : nullptr;
  if (room == nullptr) [[unlikely]]
    return false;

  count(statistics_.sent_inline, length);
  const wire::Header header = {wire::control(wire::Type::kMessage, wire::flags_of(flags)),
                               static_cast<uint32_t>(data), tag};
  lane->send_reserved(*room, header, buffer, length, flags, send_counter_, context);
  return true;
}

inline void Peer::on_success(const Report& report) {
  if (!operations_.empty()) [[unlikely]]
    return on_report(report, {});
  report.succeed(context_.transmit_queue());
}

// ---- Posting a receive

inline bool EndpointContext::try_receive(void* buffer, size_t length, void* descriptor,
                                         fi_addr_t peer, uint64_t flags, uint64_t tag,
                                         uint64_t ignore, void* context) noexcept {
  return worker_->receives().try_post(buffer, length, descriptor, peer, flags, tag, ignore,
                                      context);
}

inline bool ReceiveQueue::try_post(void* buffer, size_t length, void* descriptor, fi_addr_t peer,
                                   uint64_t flags, uint64_t tag, uint64_t ignore, void* context) {
  TagMatcher& matcher = matcher_for((flags & FI_TAGGED) != 0);
  if ((flags & FI_COMPLETION) == 0 || !matcher.is_prepared_for(ignore)) [[unlikely]]
    return false;
  const bool messages_wait = matcher.has_messages();
  if (messages_wait && !worker_.requests().has_reserve<ReceiveRequest>()) [[unlikely]]
    return false;
  Receive* receive = receives_.try_take();
  if (receive == nullptr) [[unlikely]]
    return false;

  receive->tag = tag;
  receive->ignore = ignore;
  receive->source = static_cast<Source>(peer) | undirected_;
  receive->context = context;
  receive->flags = flags & kKindFlags;
  receive->descriptor = descriptor;
  receive->buffer = static_cast<std::byte*>(buffer);
  receive->capacity = length;
  if (messages_wait) {
    post_or_deliver(matcher, *receive);
  } else {
    matcher.post(*receive);
  }
  return true;
}

// ---- Receiving

inline bool Peer::try_receive(const wire::Header& header, size_t length) {
  return plain_queue_ != nullptr && worker_.receives().try_deliver(*this, header, length);
}

inline bool ReceiveQueue::try_deliver(Peer& peer, const wire::Header& header, size_t length) {
  const bool tagged = (header.control & wire::kTagged) != 0;
  const uint64_t tag = tagged ? header.tag.value() : 0;
  TagMatcher& matcher = matcher_for(tagged);
  auto* receive = static_cast<Receive*>(matcher.find_receive(peer.source(), tag));
  if (receive == nullptr) [[unlikely]]
    return try_store(peer, header, length);
  if (!receive->takes_plainly(length)) [[unlikely]]
    return false;

  matcher.remove(*receive);
  transport::copy_bytes(receive->buffer, &header + 1, length);
  peer.plain_queue()->push({
      .context = receive->context,
      .flags = receive->flags | ((header.control & wire::kHasData) != 0 ? FI_REMOTE_CQ_DATA : 0),
      .length = length,
      .buffer = receive->buffer,
      .data = header.data,
      .tag = tag,
      .source = peer.reported_source(),
  });
  receives_.give(*receive);
  return true;
}

}  // namespace weft::protocol
