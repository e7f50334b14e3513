// Frames from the peer. A handler allocates before it changes anything.
#include "base/log.hpp"
#include "engine/arithmetic.hpp"
#include "engine/fast_path.hpp"

namespace weft::engine {

using Step = Operation::Step;
using wire::Type;

namespace {

Failure malformed() { return fail(FI_WEFT_E_MALFORMED); }

Error error_of_status(uint32_t status) {
  if (status == FI_WEFT_OK) return {};
  const bool known = status == FI_WEFT_E_REMOTE_ACCESS || status == FI_WEFT_E_PEER_UNSUPPORTED ||
                     status == FI_WEFT_E_PEER_CLOSED || status == FI_WEFT_E_WITHDRAWN;
  return Error(known ? static_cast<fi_weft_error>(status) : FI_WEFT_E_REMOTE_OPERATION);
}

}  // namespace

void Session::receive(Link& link, wire::Bytes bytes) {
  if (violated_) return;
  const Result<wire::Frame> frame = wire::parse(bytes);
  if (frame) hear(frame->header.control);
  if (!frame || !dispatch(link, *frame)) {
    WEFT_WARN("ending the session with %s: a malformed frame of %zu bytes, of type %u",
              address_.text().c_str(), bytes.size(),
              bytes.empty() ? 0 : std::to_integer<uint32_t>(bytes[0]) & wire::kTypeMask);
    violated_ = true;
    plain_queue_ = nullptr;
    return end(Error(FI_WEFT_E_MALFORMED));
  }
  if (wire::is_counted(frame->type())) {
    ++received_;
    ++link.frames;
  }
  if (frame->has(wire::kWantsAck)) owe(kAck);
}

Result<> Session::dispatch(Link& link, const wire::Frame& frame) {
  const wire::Header& header = frame.header;
  switch (frame.type()) {
    case Type::kMessage:
      engine_.inbox().on_message(*this, frame);
      break;
    case Type::kFirst:
      return on_first(frame);
    case Type::kSegment:
      return on_segment(frame.payload);
    case Type::kOffer:
      engine_.inbox().on_offer(*this, frame);
      break;
    case Type::kPull:
      return on_pull(frame);
    case Type::kWithdraw:
      return on_withdraw(header);
    case Type::kWrite:
      on_write(frame);
      break;
    case Type::kRead:
      on_read(frame);
      break;
    case Type::kAtomic:
      return on_atomic(frame);
    case Type::kData:
    case Type::kResult:
      return on_answer(frame);
    case Type::kWritten:
      station_.report_remote(*this, FI_RMA, header.tag, header.data);
      break;
    case Type::kThrottle:
      throttle_ = static_cast<wire::Throttle>(
          std::min<uint32_t>(header.data, std::to_underlying(wire::Throttle::kMessages)));
      if (throttle_ == wire::Throttle::kMessages) engine_.want_tick();
      clear_limit_ = 0;
      engine_.schedule(*this);
      break;
    case Type::kGoodbye:
      final_count_ = header.data;
      if (ending_) ending_ = Error(FI_WEFT_E_PEER_CLOSED);
      end(Error(FI_WEFT_E_PEER_CLOSED));
      break;
    case Type::kAck:
      break;
    case Type::kResume:
      link.peer_count = header.data;
      try_to_resume();
      break;
  }
  return {};
}

// ---- Segmented messages

Result<> Session::on_first(const wire::Frame& frame) {
  if (assembling_ != nullptr || storing_ != nullptr) return malformed();
  std::tie(assembling_, storing_) = engine_.inbox().on_first(*this, frame);
  if (assembling_ != nullptr) ++assembling_->holds;
  segments_length_ = frame.extent.length;
  segments_offset_ = 0;
  engine_.want_tick();
  return on_segment(frame.payload);
}

Result<> Session::on_segment(wire::Bytes payload) {
  if ((assembling_ == nullptr && storing_ == nullptr) ||
      payload.size() > segments_length_ - segments_offset_)
    return malformed();
  if (assembling_ != nullptr) {
    assembling_->local.scatter(segments_offset_, payload);
  } else {
    copy_bytes(storing_->stored().data() + segments_offset_, payload.data(), payload.size());
  }
  segments_offset_ += payload.size();
  if (segments_offset_ < segments_length_) return {};

  if (assembling_ != nullptr) {
    release(*std::exchange(assembling_, nullptr));
  } else {
    std::exchange(storing_, nullptr)->form = Unmatched::Form::kWhole;
  }
  return {};
}

void Session::redirect_segments(Operation& receive, wire::Bytes stored) {
  receive.local.scatter(0, stored.first(segments_offset_));
  ++receive.holds;
  assembling_ = &receive;
  storing_ = nullptr;
  engine_.want_tick();
}

// ---- Rendezvous

void Session::fetch(Operation& receive, uint64_t handle, std::span<const wire::Piece> pieces) {
  receive.peer_handle = handle;
  if (pieces.empty()) return reply(receive, Step::kPull);
  receive.remote.assign(pieces);
  receive.remote.truncate(receive.length);
  reply(receive, Step::kRead);
}

void Session::decline(uint64_t handle, fi_weft_error reason) {
  begin_service({.header = {.tag = handle}}, Step::kAnswer).error = Error(reason);
}

Result<> Session::on_pull(const wire::Frame& frame) {
  Operation* send = engine_.operations().find_awaiting(frame.header.tag, *this);
  if (send == nullptr) return {};  // It crossed our withdrawal.
  if (send->step != Step::kOffer || frame.extent.length > send->length) return malformed();
  send->canceling = false;  // It has been matched.
  send->length = frame.extent.length;
  send->peer_handle = frame.extent.handle;
  reply(*send, Step::kAnswer);
  stop_awaiting(*send);
  return {};
}

// ---- Answers to pulls, offers, RMA frames and atomics

Result<> Session::on_answer(const wire::Frame& frame) {
  Operation* operation = engine_.operations().find_awaiting(frame.header.tag, *this);
  if (operation == nullptr) return {};  // It was withdrawn, or has failed.
  const Step step = operation->step;
  const bool takes_data = step == Step::kPull || step == Step::kRead || step == Step::kAtomic;
  const uint64_t missing = takes_data ? operation->length - operation->offset : 0;
  const Error status = error_of_status(frame.header.data);
  const bool last = frame.type() == Type::kResult;
  if (frame.payload.size() > missing || (last && !status && frame.payload.size() < missing))
    return malformed();

  wire::Bytes payload = frame.payload;
  if (step == Step::kAtomic && !payload.empty()) {
    if (!last) return malformed();
    operation->copy.assign(payload.begin(), payload.end());
    const unsigned type = operation->atomic.type;
    swap_atomic_bytes(type, payload.size() / atomic_type_size(type), operation->copy.data());
    payload = operation->copy;
  }
  operation->local.scatter(operation->offset, payload);
  operation->offset += payload.size();
  if (last) {
    const bool granted = step == Step::kOffer && status.code() == FI_WEFT_E_WITHDRAWN;
    operation->error = granted ? Error(FI_WEFT_E_CANCELED) : status;
    stop_awaiting(*operation);
  }
  return {};
}

}  // namespace weft::engine
