// Atomics. Each is one frame, which the target's CPU applies and answers with a result.
#include "protocol/arithmetic.hpp"
#include "protocol/endpoint_context.hpp"

namespace weft::protocol {

using wire::Type;

namespace {

void append(std::vector<std::byte>& bytes, std::span<const iovec> buffers) {
  for (const iovec& buffer : buffers) {
    const auto* first = static_cast<const std::byte*>(buffer.iov_base);
    bytes.insert(bytes.end(), first, first + buffer.iov_len);
  }
}

AtomicFamily family_of(const Transfer& transfer, const AtomicPart& part) {
  if ((transfer.flags & FI_READ) == 0) return AtomicFamily::kPlain;
  return is_valid_atomic(AtomicFamily::kCompare, part.type, part.operation) ? AtomicFamily::kCompare
                                                                            : AtomicFamily::kFetch;
}

/// The bytes of operands that the frame must carry, if it is a valid atomic.
Result<size_t> operand_size(const wire::Frame& frame) {
  const wire::Atomic& atomic = frame.atomic;
  const auto family = static_cast<AtomicFamily>(atomic.family);
  if (family > AtomicFamily::kCompare || !is_valid_atomic(family, atomic.type, atomic.operation) ||
      frame.iov_length > kAtomicLimit) {
    return fail(FI_WEFT_E_MALFORMED);
  }
  for (const wire::RemoteIov& entry : frame.iov) {
    if (entry.length % atomic_type_size(atomic.type) != 0) return fail(FI_WEFT_E_MALFORMED);
  }
  if (atomic.operation == FI_ATOMIC_READ) return 0;
  return frame.iov_length * (family == AtomicFamily::kCompare ? 2 : 1);
}

}  // namespace

// ---- The initiator

Result<> EndpointContext::atomic(const Transfer& transfer, const AtomicPart& part) {
  Peer& peer = *WEFT_TRY(peer_for(transfer));
  worker_->requests().reserve<AtomicRequest>().copy.reserve(2 * transfer.length);
  auto& request = begin<AtomicRequest>(peer, transfer);
  request.body = {{.family = std::to_underlying(family_of(transfer, part)),
                   .type = static_cast<uint8_t>(part.type),
                   .operation = static_cast<uint8_t>(part.operation),
                   .iov_count = static_cast<uint8_t>(transfer.remote.size())},
                  transfer.remote};
  request.copy.clear();
  append(request.copy, transfer.local);
  append(request.copy, part.compare);
  swap_atomic_bytes(part.type, request.copy.size() / atomic_type_size(part.type),
                    request.copy.data());
  request.local.assign(part.result);
  request.length = (transfer.flags & FI_READ) != 0 ? transfer.length : 0;
  WEFT_TRY(issue(request));
  count(statistics_.atomic, transfer.length);
  return {};
}

bool AtomicRequest::advance() {
  Iov operands;
  operands.assign(copy.data(), copy.size());
  const wire::Header header = {wire::control(Type::kAtomic, wire::flags_of(flags)), data, handle};
  if (!peer->lane().send({header, body.bytes(), &operands, 0, copy.size()}, until_answered()))
    return false;
  note_start();
  peer->await(*this);
  return true;
}

Result<> AtomicRequest::on_answer(const wire::Frame& frame) {
  if (frame.payload.empty()) return take_answer(frame, local, length);
  if (frame.type() != Type::kResult || frame.payload.size() > length)
    return fail(FI_WEFT_E_MALFORMED);
  // `copy` has the capacity, and the lane has its own copy of the operands.
  copy.assign(frame.payload.begin(), frame.payload.end());
  const unsigned type = body.head().type;
  swap_atomic_bytes(type, copy.size() / atomic_type_size(type), copy.data());
  return take_answer({.header = frame.header, .payload = copy}, local, length);
}

void AtomicRequest::finish() {
  peer->detach(*this, error);
  peer->worker().requests().give(*this);
}

void AtomicRequest::release_buffer() {
  if ((flags & FI_READ) != 0) peer->abort(*this, Error(FI_WEFT_E_PEER_CLOSED));
}

// ---- The target

Result<> on_atomic(Peer& peer, const wire::Frame& frame) {
  if (WEFT_TRY(operand_size(frame)) != frame.payload.size()) return fail(FI_WEFT_E_MALFORMED);
  const auto [family, type, operation, iov_count, reserved] = frame.atomic;
  const size_t length = frame.iov_length;
  const size_t size = atomic_type_size(type);
  const bool fetches = static_cast<AtomicFamily>(family) != AtomicFamily::kPlain;
  const bool writes = operation != FI_ATOMIC_READ;

  peer.worker().requests().reserve<Reply>().payload.reserve(3 * length);
  Reply& result = peer.reply(Type::kResult, 0, frame.header.tag);
  Iov remote;
  Iov targets;
  remote.assign_remote(frame.iov);
  const uint64_t rights = (fetches ? FI_REMOTE_READ : 0) | (writes ? FI_REMOTE_WRITE : 0);
  if (const Error refusal = resolve(peer, remote, FI_ATOMIC, rights, targets)) {
    result.header.data = refusal.code();
    return {};
  }

  // For now the payload holds the old values, the operands and the values to compare.
  result.payload.resize(3 * length);
  std::byte* before = result.payload.data();
  transport::copy_bytes(before + length, frame.payload.data(), frame.payload.size());
  swap_atomic_bytes(type, frame.payload.size() / size, before + length);
  for (const Iov::Entry& target : targets.all()) {
    apply_atomic(type, operation, target.length / size, target.bytes(), before + length,
                 before + 2 * length, before, peer.worker().domain().atomic_mutexes());
    before += target.length;
  }
  result.payload.resize(fetches ? length : 0);
  if (fetches) swap_atomic_bytes(type, length / size, result.payload.data());

  if (writes) count_on_regions(peer, remote);
  const Bindings& bindings = peer.context().receive_bindings();
  if (const Ref<Counter>& counter = fetches ? bindings.remote_reads : bindings.remote_writes)
    counter->count();
  if (frame.has(wire::kHasData))
    peer.context().report_remote(peer, FI_ATOMIC, length, frame.header.data);
  return {};
}

}  // namespace weft::protocol
