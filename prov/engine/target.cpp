// The peer's atomics, and its RMA where our CPU must see it. Each checks every key and range before
// it touches memory, and is answered with a result.
#include "engine/arithmetic.hpp"
#include "engine/station.hpp"
#include "object/memory_region.hpp"

namespace weft::engine {

using Step = Operation::Step;

namespace {

void count_on(const Ref<Counter>& counter) {
  if (counter) counter->count();
}

void count_regions(const RegionTable& regions, const Pieces& pieces) {
  for (const Piece& piece : pieces.all()) {
    const auto target = regions.resolve(piece.key, piece.address, piece.length, FI_REMOTE_WRITE);
    if (target) target->region->count_remote_write();
  }
}

/// The bytes of operands that the frame must carry, if it is a valid atomic.
Result<size_t> operand_size(const wire::Frame& frame) {
  const wire::Atomic& atomic = frame.atomic;
  const auto family = static_cast<AtomicFamily>(atomic.family);
  if (family > AtomicFamily::kCompare || !is_valid_atomic(family, atomic.type, atomic.operation) ||
      frame.pieces_length > kAtomicLimit) {
    return fail(FI_WEFT_E_MALFORMED);
  }
  for (const wire::Piece& piece : frame.pieces) {
    if (piece.length % atomic_type_size(atomic.type) != 0) return fail(FI_WEFT_E_MALFORMED);
  }
  if (atomic.operation == FI_ATOMIC_READ) return 0;
  return frame.pieces_length * (family == AtomicFamily::kCompare ? 2 : 1);
}

}  // namespace

/// Queues the answer to a request, which is empty until the caller says otherwise.
Operation& Session::begin_service(const wire::Frame& request, Step step) {
  Operation& service = begin(Operation::Origin::kService, step);
  service.peer_handle = request.header.tag;
  service.length = 0;
  service.remote.assign(request.pieces);
  reply(service, step);
  return service;
}

/// Finds where the pieces that the peer named lie in our memory.
Error Session::resolve(const Pieces& remote, uint64_t capability, uint64_t rights,
                       Pieces& local) const {
  if ((station_.plan().capabilities & capability) == 0) return Error(FI_WEFT_E_PEER_UNSUPPORTED);
  if (station_.is_exiting()) return Error(FI_WEFT_E_PEER_CLOSED);
  local.clear();
  for (const Piece& piece : remote.all()) {
    if (piece.length == 0) continue;  // A device checks no key for that either.
    const auto target =
        engine_.domain().regions().resolve(piece.key, piece.address, piece.length, rights);
    if (!target) return target.error();
    local.add(target->bytes, piece.length);
  }
  return {};
}

void Session::on_write(const wire::Frame& frame) {
  const bool last = frame.has(wire::kLast);
  Operation* service = last ? &begin_service(frame, Step::kAnswer) : nullptr;
  Pieces remote;
  Pieces local;
  remote.assign(frame.pieces);
  if (!write_error_) write_error_ = resolve(remote, FI_RMA, FI_REMOTE_WRITE, local);
  if (!write_error_) {
    local.scatter(0, frame.payload);
    written_ += frame.payload.size();
    if (frame.payload.size() == frame.pieces_length)
      count_regions(engine_.domain().regions(), remote);
  }
  if (!last) return;

  const uint64_t length = std::exchange(written_, 0);
  service->error = std::exchange(write_error_, {});
  if (service->error) return;
  count_on(station_.receive_bindings().remote_writes);
  if (frame.has(wire::kHasData)) station_.report_remote(*this, FI_RMA, length, frame.header.data);
}

void Session::on_read(const wire::Frame& frame) {
  begin_service(frame, Step::kServeRead).length = frame.pieces_length;
}

Result<> Session::on_atomic(const wire::Frame& frame) {
  if (WEFT_TRY(operand_size(frame)) != frame.payload.size()) return fail(FI_WEFT_E_MALFORMED);
  const auto [family, type, operation, piece_count, reserved] = frame.atomic;
  const size_t length = frame.pieces_length;
  const size_t size = atomic_type_size(type);
  const bool fetches = static_cast<AtomicFamily>(family) != AtomicFamily::kPlain;
  const bool writes = operation != FI_ATOMIC_READ;

  // The old values, the operands and the values to compare, in that order.
  std::vector<std::byte>& scratch = engine_.operations().reserve().copy;
  scratch.resize(3 * length);
  Operation& service = begin_service(frame, Step::kServeAtomic);
  Pieces targets;
  service.error = resolve(service.remote, FI_ATOMIC,
                          (fetches ? FI_REMOTE_READ : 0) | (writes ? FI_REMOTE_WRITE : 0), targets);
  if (service.error) return {};

  std::byte* before = scratch.data();
  copy_bytes(before + length, frame.payload.data(), frame.payload.size());
  swap_atomic_bytes(type, frame.payload.size() / size, before + length);
  for (const Piece& target : targets.all()) {
    apply_atomic(type, operation, target.length / size, target.bytes(), before + length,
                 before + 2 * length, before, engine_.domain().atomic_mutexes());
    before += target.length;
  }
  if (fetches) {
    swap_atomic_bytes(type, length / size, scratch.data());
    service.local.clear();
    service.local.add(scratch.data(), length);
    service.length = length;
  }

  if (writes) count_regions(engine_.domain().regions(), service.remote);
  const Bindings& bindings = station_.receive_bindings();
  count_on(fetches ? bindings.remote_reads : bindings.remote_writes);
  if (frame.has(wire::kHasData))
    station_.report_remote(*this, FI_ATOMIC, length, frame.header.data);
  return {};
}

}  // namespace weft::engine
