// The application's sends, RMA and atomics, in their general form: each becomes an operation.
#include "engine/arithmetic.hpp"
#include "engine/station.hpp"
#include "object/memory_region.hpp"

namespace weft::engine {

using Step = Operation::Step;

namespace {

/// Gives the operation the keys of the application's own regions, if they cover all of it.
void use_descriptors(const RegionTable& regions, const Transfer& transfer, Operation& operation) {
  auto piece = operation.local.all().begin();
  for (size_t index = 0; index < transfer.local.size(); ++index) {
    const iovec& buffer = transfer.local[index];
    if (buffer.iov_len == 0) continue;
    const MemoryRegion* region = regions.find(transfer.descriptors[index]);
    if (region == nullptr ||
        !region->serves(buffer.iov_base, buffer.iov_len, operation.step == Step::kRead))
      return;
    piece++->key = region->local_key();
  }
  operation.pinned = true;
}

void append(std::vector<std::byte>& bytes, std::span<const iovec> pieces) {
  for (const iovec& piece : pieces) {
    const auto* first = static_cast<const std::byte*>(piece.iov_base);
    bytes.insert(bytes.end(), first, first + piece.iov_len);
  }
}

AtomicFamily family_of(const Transfer& transfer, const AtomicPart& part) {
  if ((transfer.flags & FI_READ) == 0) return AtomicFamily::kPlain;
  return is_valid_atomic(AtomicFamily::kCompare, part.type, part.operation) ? AtomicFamily::kCompare
                                                                            : AtomicFamily::kFetch;
}

}  // namespace

Result<> Station::send(const Transfer& transfer) {
  return submit(*WEFT_TRY(begin(transfer, Step::kSend)));
}

Result<> Station::write(const Transfer& transfer) {
  return start_rma(transfer, Step::kWrite, tally_.written);
}

Result<> Station::read(const Transfer& transfer) {
  return start_rma(transfer, Step::kRead, tally_.read);
}

Result<> Station::start_rma(const Transfer& transfer, Step step, fi_weft_traffic& traffic) {
  Operation& operation = *WEFT_TRY(begin(transfer, step));
  operation.remote.assign(transfer.remote);
  const bool is_copied =
      step == Step::kWrite && ((transfer.flags & FI_INJECT) != 0 ||
                               transfer.length <= engine_->transmitter().inline_limit());
  if (transfer.descriptors != nullptr && !is_copied && transfer.length != 0)
    use_descriptors(engine_->domain().regions(), transfer, operation);
  WEFT_TRY(submit(operation));
  count(traffic, transfer.length);
  return {};
}

Result<> Station::atomic(const Transfer& transfer, const AtomicPart& part) {
  Operation& operation = *WEFT_TRY(begin(transfer, Step::kAtomic));
  operation.remote.assign(transfer.remote);
  operation.atomic = {
      .family = std::to_underlying(family_of(transfer, part)),
      .type = static_cast<uint8_t>(part.type),
      .operation = static_cast<uint8_t>(part.operation),
      .piece_count = static_cast<uint8_t>(transfer.remote.size()),
  };
  operation.copy.clear();
  append(operation.copy, transfer.local);
  append(operation.copy, part.compare);
  swap_atomic_bytes(part.type, operation.copy.size() / atomic_type_size(part.type),
                    operation.copy.data());
  operation.local.assign(part.result);
  operation.length = (transfer.flags & FI_READ) != 0 ? transfer.length : 0;
  WEFT_TRY(submit(operation));
  count(tally_.atomic, transfer.length);
  return {};
}

Result<Operation*> Station::begin(const Transfer& transfer, Step step) {
  const bool refusable = (transfer.flags & kInjectCall) != 0 ||
                         ((transfer.flags & FI_COMPLETION) == 0 && transfer.counter == nullptr);
  Session& session = *WEFT_TRY(session_for(transfer.peer, refusable));
  if (step == Step::kSend && session.is_over_limit(transfer.length)) [[unlikely]] {
    engine_->progress();
    return would_block();
  }
  // Once the operation has begun nothing may throw, so the room for any copy is made now.
  const size_t copied = step == Step::kAtomic               ? 2 * transfer.length
                        : (transfer.flags & FI_INJECT) != 0 ? transfer.length
                                                            : 0;
  engine_->operations().reserve().copy.reserve(copied);

  Operation& operation = session.begin(Operation::Origin::kApplication, step);
  operation.envelope = {transfer.tag, transfer.length, static_cast<uint32_t>(transfer.data),
                        envelope_flags(transfer.flags)};
  operation.report = {transfer.context, transfer.flags & (kKindFlags | FI_COMPLETION),
                      transfer.counter};
  operation.flags = transfer.flags;
  operation.length = transfer.length;
  operation.local.assign(transfer.local);
  return &operation;
}

Result<> Station::submit(Operation& operation) {
  const bool more = (operation.flags & FI_MORE) != 0;
  if (!operation.session->submit(operation)) {
    engine_->progress();
    return would_block();
  }
  if (!more) engine_->flush();
  return {};
}

bool Station::cancel(void* context) {
  if (engine_->cancel(context)) return true;
  // The peer may have just finished with it, and then it is too late.
  engine_->progress();
  for (Session& session : sessions_) {
    if (!session.cancel(context)) continue;
    engine_->progress();
    return true;
  }
  return false;
}

}  // namespace weft::engine
