// The short path: a message of one frame, from fi_tsend to the peer's fi_cq_read, with nothing in
// the way. Each try_ either does the whole job or declines without a trace, and eager.cpp then does
// it. docs/architecture.md has the rules for this file.
#pragma once

#include "protocol/endpoint_context.hpp"

namespace weft::protocol {

// ---- Sending

template <typename Lane, typename LocalLane, bool kIsShort>
inline bool EndpointContext::try_send_over(const void* buffer, size_t length, fi_addr_t peer,
                                           uint64_t flags, uint64_t data, uint64_t tag,
                                           void* context) noexcept {
  transport::Lane* lane = known_lane(peer);
  if ((flags & FI_MORE) != 0 || lane == nullptr) [[unlikely]]
    return false;
  if (lane->may_post_at_once())
    return try_send_on<kIsShort, false>(static_cast<Lane&>(*lane), buffer, length, flags, data, tag,
                                        context);
  return lane->is_local() && try_send_on<kIsShort, true>(static_cast<LocalLane&>(*lane), buffer,
                                                         length, flags, data, tag, context);
}

template <bool kIsShort, bool kIsLocal>
inline bool EndpointContext::try_send_on(auto& lane, const void* buffer, size_t length,
                                         uint64_t flags, uint64_t data, uint64_t tag,
                                         void* context) noexcept {
  // Without a counter to think of, a short inject makes no call but the device's.
  const bool skips_counter = kIsShort && (flags & kInjectCall) != 0;
  if (skips_counter && send_counter_ != nullptr) [[unlikely]]
    return false;
  if (!kIsShort && length > ((flags & FI_INJECT) != 0 ? longest_inject_ : longest_send_))
      [[unlikely]]
    return false;
  auto* room = kIsShort ? lane.try_reserve(flags) : lane.try_reserve(flags, length);
  if (room == nullptr) [[unlikely]]
    return false;

  const bool is_inline = kIsShort || sizeof(wire::Header) + length <= lane.terms().inline_size;
  if (kIsLocal && kIsShort) {
    count(short_local_sends_, length);
  } else {
    count(is_inline ? statistics_.sent_inline : statistics_.sent_buffered, length);
    if (kIsLocal) count(statistics_.shm_sent, length);
  }
  const wire::Header header = {wire::control(wire::Type::kMessage, wire::flags_of(flags)),
                               static_cast<uint32_t>(data), tag};
  Counter* counter = skips_counter ? nullptr : send_counter_;
  if (!lane.template send_reserved<kIsShort>(*room, header, buffer, length, flags, counter,
                                             context))
    return true;
  if ((flags & FI_COMPLETION) != 0)
    transmit_queue_->store() = {.context = context, .flags = flags & kKindFlags};
  if (counter != nullptr) counter->count();
  return true;
}

inline void Peer::on_success(const Report& report) {
  if (!operations_.empty()) [[unlikely]]
    return on_report(report, {});
  report.succeed(context_.transmit_queue());
}

// ---- Posting a receive

template <bool kIsLean>
inline bool EndpointContext::try_receive(void* buffer, size_t length, void* descriptor,
                                         fi_addr_t peer, uint64_t flags, uint64_t tag,
                                         uint64_t ignore, void* context) noexcept {
  return worker_->receives().template try_post<kIsLean>(buffer, length, descriptor, peer, flags,
                                                        tag, ignore, context);
}

template <bool kIsLean>
inline bool ReceiveQueue::try_post(void* buffer, size_t length, void* descriptor, fi_addr_t peer,
                                   uint64_t flags, uint64_t tag, uint64_t ignore, void* context) {
  TagMatcher& matcher = matcher_for((flags & FI_TAGGED) != 0);
  if (kIsLean && matcher.has_messages()) return false;
  if ((flags & FI_COMPLETION) == 0 || !matcher.is_prepared_for(ignore)) [[unlikely]]
    return false;
  const Source source = static_cast<Source>(peer) | undirected_;
  if (!kIsLean && matcher.has_messages()) {
    if (!receives_.has_free()) return false;  // As after close_short_path().
    if (auto* message = static_cast<Unexpected*>(matcher.find_message(source, tag, ignore)))
      return try_hand_over(matcher, *message, buffer, length, flags, context);
  }
  Receive* receive = receives_.try_take();
  if (receive == nullptr) [[unlikely]]
    return false;

  receive->tag = tag;
  receive->ignore = ignore;
  receive->source = source;
  receive->context = context;
  receive->flags = flags & kKindFlags;
  receive->descriptor = descriptor;
  receive->buffer = static_cast<std::byte*>(buffer);
  receive->capacity = length;
  matcher.post(*receive);
  return true;
}

inline bool ReceiveQueue::try_hand_over(TagMatcher& matcher, Unexpected& message, void* buffer,
                                        size_t length, uint64_t flags, void* context) {
  const Peer& peer = *message.peer;
  CompletionQueue* queue = peer.plain_queue();
  if (queue == nullptr || message.form != Unexpected::Form::kWhole || message.size > length)
    return false;
  transport::copy_bytes(buffer, message.stored().data(), message.size);
  Completion& completion = queue->store();
  completion = {
      .context = context,
      .flags =
          (flags & kKindFlags) | ((message.flags & wire::kHasData) != 0 ? FI_REMOTE_CQ_DATA : 0),
      .length = message.size,
      .buffer = buffer,
      .data = message.data,
      .tag = message.tag,
      .source = peer.reported_source(),
  };
  matcher.remove(message);
  recycle(message);
  worker_.interface().run_woken();
  return true;
}

/// It is on no list.
inline void ReceiveQueue::recycle(Unexpected& message) {
  if (message.large != nullptr) release_storage(message);
  --held_messages_;
  message.peer->drop_unexpected();
  if (!halted_.empty()) [[unlikely]]
    release_halted(*message.peer);
  spare_count_ == kMostSpare ? destroy(&message) : add_spare(message);
}

// ---- Receiving

template <bool kIsLean>
inline bool Peer::try_receive(const wire::Header& header, wire::Bytes payload) {
  if (plain_queue_ == nullptr || (kIsLean && !plain_queue_->has_room())) return false;
  return worker_.receives().try_deliver<kIsLean>(*this, *plain_queue_, header, payload);
}

template <bool kIsLean>
inline bool ReceiveQueue::try_deliver(Peer& peer, CompletionQueue& queue,
                                      const wire::Header& header, wire::Bytes payload) {
  const size_t length = payload.size();
  const bool tagged = __builtin_expect((header.control & wire::kTagged) != 0, true);
  const uint64_t tag = tagged ? header.tag.value() : 0;
  TagMatcher& matcher = matcher_for(tagged);
  if (kIsLean && (!transport::is_short(length) || !matcher.has_one_kind())) return false;
  auto* receive = static_cast<Receive*>(matcher.find_receive(peer.source(), tag));
  if (receive == nullptr) [[unlikely]]
    return !kIsLean && try_store(matcher, peer, header, payload);
  if (!receive->takes_plainly(length)) [[unlikely]]
    return false;

  matcher.remove(*receive);
  transport::copy_bytes(receive->buffer, payload.data(), length);
  (kIsLean ? queue : *peer.plain_queue())
      .template push<kIsLean>({
          .context = receive->context,
          .flags =
              receive->flags | ((header.control & wire::kHasData) != 0 ? FI_REMOTE_CQ_DATA : 0),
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
