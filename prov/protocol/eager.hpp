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
  // Without a counter to think of, a short inject makes no call but the device's.
  const bool skips_counter = kIsShort && (flags & kInjectCall) != 0;
  if (skips_counter && send_counter_ != nullptr) [[unlikely]]
    return false;
  if (!kIsShort && length > ((flags & FI_INJECT) != 0 ? longest_inject_ : longest_send_))
      [[unlikely]]
    return false;
  const wire::Header header = {wire::control(wire::Type::kMessage, wire::flags_of(flags)),
                               static_cast<uint32_t>(data), tag};
  if (!lane->may_post_at_once()) {
    return lane->is_local() &&
           try_send_local<kIsShort>(static_cast<LocalLane&>(*lane), header, buffer, length, flags,
                                    skips_counter ? nullptr : send_counter_, context);
  }
  auto& device = static_cast<Lane&>(*lane);
  auto* room = kIsShort ? device.try_reserve() : device.try_reserve(length);
  if (room == nullptr) [[unlikely]]
    return false;

  const bool is_inline = kIsShort || sizeof(wire::Header) + length <= lane->terms().inline_size;
  count(is_inline ? short_inline_sends_ : short_buffered_sends_, length);
  device.template send_reserved<kIsShort>(*room, header, buffer, length, flags,
                                          skips_counter ? nullptr : send_counter_, context);
  return true;
}

template <bool kIsShort>
inline bool EndpointContext::try_send_local(auto& lane, wire::Header header, const void* buffer,
                                            size_t length, uint64_t flags, const Counter* counter,
                                            void* context) noexcept {
  const bool is_reported = (flags & FI_COMPLETION) != 0 || counter != nullptr;
  if (is_reported && transport::level_for(flags) == Level::kCounted)
    header.control |= wire::kWantsAck;
  if (!(kIsShort ? lane.try_write_short(header, buffer, length)
                 : lane.try_write(header, buffer, length))) [[unlikely]]
    return false;
  if (kIsShort) {
    count(short_local_sends_, length);
  } else {
    count(sizeof header + length <= lane.terms().inline_size ? statistics_.sent_inline
                                                             : statistics_.sent_buffered,
          length);
    count(statistics_.shm_sent, length);
  }
  is_reported ? finish_local_send(lane, flags, context) : lane.notify();
  return true;
}

/// Out of line, so that the device's path has no more registers to save for it.
[[gnu::noinline]] void EndpointContext::finish_local_send(auto& lane, uint64_t flags,
                                                          void* context) noexcept {
  lane.notify();
  if (transport::level_for(flags) == Level::kCounted) {
    lane.await_count().report = {context, flags & (kKindFlags | FI_COMPLETION), send_counter_};
    return;
  }
  if ((flags & FI_COMPLETION) != 0)
    transmit_queue_->store() = {.context = context, .flags = flags & kKindFlags};
  if (send_counter_ != nullptr) send_counter_->count();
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

inline bool Peer::try_receive(const wire::Header& header, size_t length) {
  if (plain_queue_ == nullptr) return false;
  ReceiveQueue& receives = worker_.receives();
  return receives.try_deliver<false>(
      *this, header, {reinterpret_cast<const std::byte*>(&header + 1), length},
      [&](TagMatcher& matcher) { return receives.try_store(matcher, *this, header, length); });
}

template <bool kIsLean>
inline bool Peer::try_match(const wire::Header& header, wire::Bytes payload) {
  return plain_queue_ != nullptr && (!kIsLean || plain_queue_->has_room()) &&
         worker_.receives().try_deliver<kIsLean>(*this, header, payload,
                                                 [](TagMatcher&) { return false; });
}

template <bool kIsLean>
inline bool ReceiveQueue::try_deliver(Peer& peer, const wire::Header& header, wire::Bytes payload,
                                      const auto& on_miss) {
  const size_t length = payload.size();
  const bool tagged = __builtin_expect((header.control & wire::kTagged) != 0, true);
  const uint64_t tag = tagged ? header.tag.value() : 0;
  TagMatcher& matcher = matcher_for(tagged);
  if (kIsLean && (!transport::is_short(length) || !matcher.has_one_kind())) return false;
  auto* receive = static_cast<Receive*>(matcher.find_receive(peer.source(), tag));
  if (receive == nullptr) [[unlikely]]
    return on_miss(matcher);
  if (!receive->takes_plainly(length)) [[unlikely]]
    return false;

  matcher.remove(*receive);
  transport::copy_bytes(receive->buffer, payload.data(), length);
  peer.plain_queue()->push<kIsLean>({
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
