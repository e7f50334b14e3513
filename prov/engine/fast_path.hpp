// A small message from fi_tsend to the peer's fi_cq_read, with nothing in the way. Each try_ either
// does the whole job or declines without a trace, and the general path then does it.
// docs/architecture.md has the rules for this file.
#pragma once

#include "engine/station.hpp"

namespace weft::engine {

// ---- Sending

[[gnu::always_inline]] inline bool Station::try_send(const void* buffer, size_t length,
                                                     void* /*descriptor*/, fi_addr_t peer,
                                                     uint64_t flags, uint64_t data, uint64_t tag,
                                                     void* context) noexcept {
  const fi_addr_t index = peer & peer_mask_;
  if ((flags & FI_MORE) != 0 || index >= first_routes_.size()) [[unlikely]]
    return false;
  Session* session = first_routes_[index];
  return session != nullptr && session->try_send(buffer, length, flags, data, tag, context);
}

[[gnu::always_inline]] inline bool Session::try_send(const void* buffer, size_t length,
                                                     uint64_t flags, uint64_t data, uint64_t tag,
                                                     void* context) {
  if (posted_ >= clear_limit_) [[unlikely]]
    return false;
  Packet* packet = engine_.transmitter().try_take_inline(length);
  if (packet == nullptr) [[unlikely]]
    return false;

  count(station_.tally().sent_inline, length);
  const wire::Header header = {
      wire::control(wire::Type::kMessage, envelope_flags(flags)) | received_ << wire::kAckShift,
      static_cast<uint32_t>(data), tag};
  std::memcpy(packet->storage, &header, sizeof header);
  packet->length = static_cast<uint32_t>(sizeof header + length);
  packet->sequence = ++sent_;
  packet->report.flags = flags & (kKindFlags | FI_COMPLETION);

  if ((flags & FI_COMPLETION) != 0 || station_.send_counter() != nullptr || !is_short(length)) {
    packet->report.context = context;
    send_filled(*packet, buffer, flags);
  } else {
    copy_bytes(packet->storage + sizeof header, buffer, length);
    packet->state = {.kind = Packet::Kind::kFrame, .watch = Packet::Watch::kNever, .owed = true};
    post_inline(*packet, false);
  }
  return true;
}

[[gnu::always_inline]] inline void Session::post_inline(Packet& packet, bool signalled) {
  log_.push(packet);
  ++posted_;
  if (signalled || --until_signal_ == 0) {
    signalled = true;
    until_signal_ = engine_.signal_period();
  }
  const int status = engine_.transmitter().post_inline(queue_pair_, packet, signalled);
  if (status != 0) [[unlikely]]
    on_post_failed(status);
}

// ---- Posting a receive

[[gnu::always_inline]] inline bool Station::try_receive(void* buffer, size_t length,
                                                        void* /*descriptor*/, fi_addr_t peer,
                                                        uint64_t flags, uint64_t tag,
                                                        uint64_t ignore, void* context) noexcept {
  return engine_->inbox().try_post(buffer, length, peer, flags, tag, ignore, context);
}

[[gnu::always_inline]] inline bool Inbox::try_post(void* buffer, size_t length, fi_addr_t peer,
                                                   uint64_t flags, uint64_t tag, uint64_t ignore,
                                                   void* context) {
  Matcher& matcher = matcher_for((flags & FI_TAGGED) != 0);
  if ((flags & FI_COMPLETION) == 0 || !matcher.is_prepared_for(ignore)) [[unlikely]]
    return false;
  const bool messages_wait = matcher.has_messages();
  if (messages_wait && !engine_.operations().has_reserve()) [[unlikely]]
    return false;
  Receive* receive = receives_.try_take();
  if (receive == nullptr) [[unlikely]]
    return false;

  receive->tag = tag;
  receive->ignore = ignore;
  receive->source = static_cast<Source>(peer) | undirected_;
  receive->plain = true;
  receive->context = context;
  receive->flags = flags & kKindFlags;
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

[[gnu::always_inline]] inline bool Engine::try_take(const ibv_wc& completion) {
  if (completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV) [[unlikely]]
    return false;
  const Link* link = links_.find(completion.qp_num);
  if (link == nullptr || link->fast_session == nullptr) [[unlikely]]
    return false;
  ReceiveRing::Slot& slot = ReceiveRing::slot_of(completion);
  if (!link->fast_session->try_receive(slot.bytes(), completion.byte_len)) [[unlikely]]
    return false;
  ring_.spend(slot);
  return true;
}

[[gnu::always_inline]] inline bool Session::try_receive(const std::byte* bytes, size_t length) {
  if (plain_queue_ == nullptr || length < sizeof(wire::Header)) [[unlikely]]
    return false;
  const auto& header = *reinterpret_cast<const wire::Header*>(bytes);
  const uint32_t control = header.control;
  if (wire::type_of(control) == wire::Type::kMessage) [[likely]] {
    if (!engine_.inbox().try_deliver(*this, header,
                                     {bytes + sizeof header, length - sizeof header})) [[unlikely]]
      return false;
    ++received_;
    if ((control & wire::kWantsAck) != 0) engine_.ack_after_batch(*this);
  } else if (wire::type_of(control) != wire::Type::kAck || length != sizeof header) {
    return false;
  }
  hear(control);
  return true;
}

[[gnu::always_inline]] inline bool Inbox::try_deliver(Session& session, const wire::Header& header,
                                                      wire::Bytes payload) {
  const bool tagged = (header.control & wire::kTagged) != 0;
  const uint64_t tag = tagged ? header.tag.value() : 0;
  Matcher& matcher = matcher_for(tagged);
  auto* receive = static_cast<Receive*>(matcher.find_receive(session.source(), tag));
  if (receive == nullptr) [[unlikely]]
    return try_store(session, header, payload.size());
  if (!receive->plain || payload.size() > receive->capacity) [[unlikely]]
    return false;

  matcher.remove(*receive);
  copy_bytes(receive->buffer, payload.data(), payload.size());
  session.plain_queue()->push({
      .context = receive->context,
      .flags = receive->flags | ((header.control & wire::kHasData) != 0 ? FI_REMOTE_CQ_DATA : 0),
      .length = payload.size(),
      .buffer = receive->buffer,
      .data = header.data,
      .tag = tag,
      .source = session.reported_source(),
  });
  receives_.give(*receive);
  return true;
}

[[gnu::always_inline]] inline void Session::hear(uint32_t control) {
  heard_ = control;
  if (!unacknowledged_.empty()) acknowledge();
}

// ---- Acknowledging, which every message of MPICH's asks for

[[gnu::always_inline]] inline void Engine::ack_after_batch(Session& session) {
  Session* earlier = std::exchange(to_ack_, &session);
  if (earlier != nullptr && earlier != &session) [[unlikely]]
    earlier->owe_ack();
}

[[gnu::always_inline]] inline bool Session::try_ack() {
  Packet* packet = posted_ < clear_limit_ ? engine_.transmitter().try_take_inline(0) : nullptr;
  if (packet == nullptr) [[unlikely]]
    return false;
  const wire::Header header = {wire::control(wire::Type::kAck) | received_ << wire::kAckShift};
  std::memcpy(packet->storage, &header, sizeof header);
  packet->state = {.kind = Packet::Kind::kNotice, .watch = Packet::Watch::kNever, .owed = true};
  packet->length = sizeof header;
  packet->report.flags = 0;
  post_inline(*packet, false);
  return true;
}

}  // namespace weft::engine
