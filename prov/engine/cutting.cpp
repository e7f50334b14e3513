// From operations to packets. A packet is cut only when it can be posted at once, so an operation
// that waits holds nothing. Each function returns null, having changed nothing that matters, if a
// packet or a buffer is lacking.
#include <algorithm>

#include "engine/station.hpp"

namespace weft::engine {

using enum Operation::Origin;
using Kind = Packet::Kind;
using Step = Operation::Step;
using Watch = Packet::Watch;
using wire::Type;

namespace {

void entrust(Packet& packet, Operation& operation, Watch watch) {
  packet.operation = &operation;
  packet.state.watch = watch;
  packet.state.owed = operation.owed;
  ++operation.holds;
}

void set_flag(Packet& packet, uint32_t flag) { packet.bytes()[0] |= static_cast<std::byte>(flag); }

wire::Header message_header(Type type, const Operation& operation) {
  return {wire::control(type, operation.envelope.flags), operation.envelope.data,
          operation.envelope.tag};
}

wire::Header request_header(Type type, const Operation& operation) {
  return {wire::control(type, operation.envelope.flags), operation.envelope.data, operation.handle};
}

}  // namespace

Packet* Session::cut_queued() {
  Operation& operation = queue_.front();
  if (!operation.started && (operation.flags & FI_FENCE) != 0) {
    if (!operation.probed && operation.holds == 1 && needs_receipt(operation))
      return cut_receipt_request(operation);
    // When the probe completes, so has every request before it, signalled or not.
    if (!operation.probed && posted_ != 0) {
      Packet* probe = make_probe();
      if (probe != nullptr) entrust(*probe, operation, Watch::kRetire);
      operation.probed = probe != nullptr;
      return probe;
    }
    operation.probed = true;
    if (operation.holds > 1 || started_ != 0 || !unacknowledged_.empty()) return nullptr;
  }

  ++operation.holds;  // It is marked below, and may end in cut().
  Packet* packet = cut(operation);
  if (packet != nullptr && !std::exchange(operation.started, true)) {
    --unstarted_;
    ++started_;
  }
  release(operation);
  return packet;
}

/// A fence vouches for the delivery of all that is before it. A frame's own acknowledgement does
/// that, but the peer's engine never sees plain RMA.
bool Session::needs_receipt(const Operation& fenced) const {
  const bool is_rma = fenced.step == Step::kWrite || fenced.step == Step::kRead;
  return is_rma && !rma_by_message_ && (fenced.flags & FI_DELIVERY_COMPLETE) != 0 &&
         peer_lag() != 0;
}

/// It restates the throttle, as that frame is counted and changes nothing.
Packet* Session::cut_receipt_request(Operation& fenced) {
  Packet* packet = make_frame({wire::control(Type::kThrottle, wire::kWantsAck), own_throttle()});
  if (packet == nullptr) return nullptr;
  entrust(*packet, fenced, Watch::kAck);
  return packet;
}

Packet* Session::cut(Operation& operation) {
  const bool as_frames = rma_by_message_ && operation.origin == kApplication;
  switch (operation.step) {
    case Step::kSend:
    case Step::kSegment:
      return cut_message(operation);
    case Step::kOffer:
      return cut_offer(operation);
    case Step::kPull:
      return cut_pull(operation);
    case Step::kWithdraw:
      return cut_last(operation, Watch::kNever,
                      {wire::control(Type::kWithdraw, wire::kWantsAck),
                       std::to_underlying(operation.withdrawal), operation.peer_handle});
    case Step::kAnswer:
    case Step::kServeRead:
    case Step::kServeAtomic:
      return cut_answer(operation);
    case Step::kWrite:
      return as_frames ? cut_write_frame(operation) : cut_rdma(operation, Kind::kWrite);
    case Step::kWritten:
      return cut_last(operation, Watch::kRetire,
                      {wire::control(Type::kWritten), operation.envelope.data, operation.length});
    case Step::kRead:
      if (!as_frames) return cut_rdma(operation, Kind::kRead);
      return cut_request(operation, request_header(Type::kRead, operation),
                         {WirePieces(operation.remote.all()).bytes()});
    case Step::kAtomic:
      return cut_request(operation, request_header(Type::kAtomic, operation),
                         {wire::bytes_of(operation.atomic),
                          WirePieces(operation.remote.all()).bytes(), operation.copy});
  }
  std::unreachable();
}

// ---- Messages

bool Session::goes_by_rendezvous(uint64_t length) const {
  return length > (throttle_ != wire::Throttle::kOff ? kAlwaysEager
                                                     : engine_.domain().settings().eager_limit);
}

Packet* Session::cut_message(Operation& operation) {
  const uint64_t length = operation.length;
  const size_t room = frame_room();
  Packet* packet = nullptr;
  if (operation.step == Step::kSegment) {
    packet = cut_payload(operation, {wire::control(Type::kSegment)}, {}, length, room);
  } else if (goes_by_rendezvous(length)) {
    operation.step = Step::kOffer;
    return cut_offer(operation);
  } else if (length <= room - sizeof(wire::Header)) {
    packet = cut_payload(operation, message_header(Type::kMessage, operation), {}, length, room);
  } else {
    const wire::Extent extent = {.length = length};
    packet = cut_payload(operation, message_header(Type::kFirst, operation), wire::bytes_of(extent),
                         length, room);
  }
  if (packet == nullptr) return nullptr;

  if (std::exchange(operation.step, Step::kSegment) == Step::kSend) {
    count(packet->buffer != nullptr ? station_.tally().sent_buffered : station_.tally().sent_inline,
          length);
  }
  entrust_payload(*packet, operation);
  return packet;
}

/// Has a packet with a copy of the application's payload report at the operation's level.
void Session::entrust_payload(Packet& packet, Operation& operation) {
  const Watch level = operation.is_watched() ? watch_for(operation.flags) : Watch::kPost;
  if (operation.offset < operation.length)
    return entrust(packet, operation, std::min(level, Watch::kRetire));
  entrust(packet, operation, level);
  packet.report.flags = operation.report.flags;
  if (level == Watch::kAck) set_flag(packet, wire::kWantsAck);
  dequeue(operation);
}

Packet* Session::cut_offer(Operation& operation) {
  // What fits a buffer isn't worth registering, and an injected payload is about to be copied.
  const bool readable =
      operation.length > frame_limit_ && operation.pin(engine_.cache(), memory::Use::kRemoteRead);
  const wire::Extent extent = {operation.length, operation.handle};
  const WirePieces pieces(readable ? operation.local.all() : std::span<Piece>());
  Packet* packet = cut_request(operation, message_header(Type::kOffer, operation),
                               {wire::bytes_of(extent), pieces.bytes()});
  if (packet == nullptr) return nullptr;
  // A throttled sender may offer millions, and shouldn't keep a packet for each.
  if (throttle_ != wire::Throttle::kOff) set_flag(*packet, wire::kWantsAck);
  operation.charge = sizeof operation + ((operation.flags & FI_INJECT) != 0 ? operation.length : 0);
  unsent_bytes_ += operation.charge;
  station_.unsent_bytes() += operation.charge;
  count(station_.tally().sent_rendezvous, extent.length);
  return packet;
}

Packet* Session::cut_pull(Operation& operation) {
  const wire::Extent extent = {operation.length, operation.handle};
  Packet* packet =
      make_frame({wire::control(Type::kPull), 0, operation.peer_handle}, {wire::bytes_of(extent)});
  if (packet == nullptr) return nullptr;
  await(operation);
  dequeue(operation);
  return packet;
}

Packet* Session::cut_answer(Operation& operation) {
  // The region may close between two frames of a long read.
  if (operation.step == Step::kServeRead && !operation.error)
    operation.error = resolve(operation.remote, FI_RMA, FI_REMOTE_READ, operation.local);
  if (operation.error) operation.length = operation.offset;

  const size_t room = operation.step == Step::kServeAtomic ? frame_limit_ : frame_room();
  const bool last = operation.length - operation.offset <= room - sizeof(wire::Header);
  const wire::Header header = {wire::control(last ? Type::kResult : Type::kData),
                               operation.error.code(), operation.peer_handle};
  Packet* packet = cut_payload(operation, header, {}, operation.length, room);
  if (packet == nullptr) return nullptr;
  packet->state.owed = operation.owed;
  if (operation.origin == kApplication) {
    entrust_payload(*packet, operation);
  } else if (last) {
    Counter* reads = station_.receive_bindings().remote_reads.get();
    if (operation.step == Step::kServeRead && !operation.error && reads != nullptr) reads->count();
    dequeue(operation);
  }
  return packet;
}

// ---- RMA

Packet* Session::cut_rdma(Operation& operation, Kind kind) {
  const bool reading = kind == Kind::kRead;
  const size_t buffer_size = engine_.transmitter().buffers().buffer_size();
  if (operation.offset == 0) {
    if (std::ranges::any_of(operation.remote.all(), [](const Piece& piece) {
          return piece.length != 0 && piece.key > UINT32_MAX;
        })) {
      abort(operation, Error(FI_WEFT_E_REMOTE_ACCESS));  // Cut to an rkey, it might be a valid one.
      return nullptr;
    }
    if (operation.length > buffer_size) {
      operation.pin(engine_.cache(), reading ? memory::Use::kLocalWrite : memory::Use::kLocalRead);
    }
  }
  const size_t room = reading || frame_room() == frame_limit_ ? buffer_size : frame_room();

  const Piece remote = operation.remote.from(operation.offset);
  const Piece local =
      operation.pinned ? operation.local.from(operation.offset) : Piece{.length = room};
  const uint64_t length = std::min(
      {remote.length, local.length, uint64_t{engine_.domain().port().attributes.max_msg_sz}});
  const bool fits_inline = length <= (reading ? 0 : engine_.transmitter().inline_limit());
  Packet* packet =
      make_packet(length == 0 ? Kind::kProbe : kind, length, !operation.pinned && !fits_inline);
  if (packet == nullptr) return nullptr;

  packet->rdma = {local.address, remote.address, operation.offset, static_cast<uint32_t>(local.key),
                  static_cast<uint32_t>(remote.key)};
  if (!reading && !operation.pinned)
    operation.local.gather(operation.offset, {packet->bytes(), length});
  entrust(*packet, operation, Watch::kRetire);
  operation.offset += length;
  if (operation.offset < operation.length) return packet;

  if (!reading && (operation.envelope.flags & wire::kHasData) != 0) {
    operation.step = Step::kWritten;
  } else {
    dequeue(operation);
  }
  return packet;
}

Packet* Session::cut_write_frame(Operation& operation) {
  // Each frame names all that is left of its piece, so the first already fails a bad range.
  const std::span<Piece> pieces = operation.remote.all();
  const Piece piece = operation.length == 0 && !pieces.empty()
                          ? pieces.front()
                          : operation.remote.from(operation.offset);
  Packet* packet =
      cut_payload(operation, request_header(Type::kWrite, operation),
                  WirePieces({&piece, 1}).bytes(), operation.offset + piece.length, frame_room());
  if (packet == nullptr) return nullptr;
  if (operation.offset < operation.length) {
    entrust(*packet, operation, Watch::kRetire);
    return packet;
  }
  set_flag(*packet, wire::kLast);
  entrust(*packet, operation, Watch::kAck);
  await(operation);
  dequeue(operation);
  return packet;
}

// ---- Building blocks

/// A frame that is answered. The answer acknowledges it too, so it needn't ask for that.
Packet* Session::cut_request(Operation& operation, const wire::Header& header,
                             std::initializer_list<wire::Bytes> body) {
  Packet* packet = make_frame(header, body);
  if (packet == nullptr) return nullptr;
  entrust(*packet, operation, Watch::kAck);
  await(operation);
  dequeue(operation);
  return packet;
}

/// A bare header that is all that is left of an operation.
Packet* Session::cut_last(Operation& operation, Watch watch, const wire::Header& header) {
  Packet* packet = make_frame(header);
  if (packet == nullptr) return nullptr;
  if (watch != Watch::kNever) entrust(*packet, operation, watch);
  dequeue(operation);
  return packet;
}

/// The longest frame that the session should cut now.
size_t Session::frame_room() const {
  constexpr size_t kShortestUseful = 64;  // Any header, and some payload.
  const Transmitter& transmitter = engine_.transmitter();
  const bool inline_only = transmitter.is_out_of_buffers() && buffers_held_ == 0 &&
                           transmitter.inline_limit() >= kShortestUseful;
  return inline_only ? transmitter.inline_limit() : frame_limit_;
}

/// A frame of at most `room` bytes, with the operation's payload up to offset `end` at most.
Packet* Session::cut_payload(Operation& operation, const wire::Header& header, wire::Bytes body,
                             uint64_t end, size_t room) {
  const size_t length =
      std::min<uint64_t>(end - operation.offset, room - sizeof header - body.size());
  Packet* packet = make_frame(header, {body}, length);
  if (packet == nullptr) return nullptr;
  operation.local.gather(operation.offset, {packet->bytes() + packet->length - length, length});
  operation.offset += length;
  return packet;
}

Packet* Session::make_frame(const wire::Header& header, std::initializer_list<wire::Bytes> body,
                            size_t payload) {
  size_t length = sizeof header + payload;
  for (const wire::Bytes part : body) length += part.size();
  const Kind kind = wire::is_counted(wire::type_of(header.control)) ? Kind::kFrame : Kind::kNotice;
  Packet* packet = make_packet(kind, length, length > engine_.transmitter().inline_limit());
  if (packet == nullptr) return nullptr;

  std::memcpy(packet->bytes(), &header, sizeof header);
  std::byte* out = packet->bytes() + sizeof header;
  for (const wire::Bytes part : body) out = std::ranges::copy(part, out).out;
  return packet;
}

Packet* Session::make_probe() {
  Packet* packet = make_packet(Kind::kProbe, 0, false);
  if (packet != nullptr) packet->rdma = {};
  return packet;
}

Packet* Session::make_packet(Kind kind, size_t length, bool needs_buffer) {
  Transmitter& transmitter = engine_.transmitter();
  const bool lacks_buffer = needs_buffer && !transmitter.has_buffer_for(buffers_held_);
  Packet* packet = lacks_buffer ? nullptr : transmitter.take_packet();
  if (packet == nullptr) {
    wait_for_resources();
    return nullptr;
  }
  packet->state = {.kind = kind, .watch = Watch::kNever};
  packet->length = static_cast<uint32_t>(length);
  packet->report.flags = 0;
  if (needs_buffer) {
    packet->buffer = transmitter.buffers().take();
    ++buffers_held_;
  }
  return packet;
}

}  // namespace weft::engine
