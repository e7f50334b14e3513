#include "abi/atomic_call.hpp"

#include "abi/submit.hpp"
#include "protocol/limits.hpp"

namespace weft::abi {
namespace {

using protocol::AtomicFamily;

iovec in_bytes(const fi_ioc& piece, size_t size) { return {piece.addr, piece.count * size}; }

fi_rma_iov in_bytes(const fi_rma_ioc& piece, size_t size) {
  return {piece.addr, piece.count * size, piece.key};
}

template <typename Counted, typename Piece>
Result<std::span<const Piece>> convert_pieces(std::span<const Counted> pieces, size_t size,
                                              std::array<Piece, kIovLimit>& storage) {
  if (pieces.size() > kIovLimit)
    return invalid("%zu pieces are more than the limit of %zu", pieces.size(), kIovLimit);
  if (!pieces.empty() && pieces.data() == nullptr) return invalid("the array of pieces is null");
  size_t room = protocol::kAtomicLimit / size;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i].count > room) {
      return refuse(FI_EMSGSIZE, "an atomic operation on this type has at most %zu elements",
                    protocol::kAtomicLimit / size);
    }
    room -= pieces[i].count;
    storage[i] = in_bytes(pieces[i], size);
  }
  return std::span<const Piece>(storage.data(), pieces.size());
}

}  // namespace

Result<size_t> atomic_element_size(AtomicFamily family, fi_datatype type, fi_op operation) {
  // Not logged: applications ask about every pair, and expect this answer for many.
  if (!protocol::is_valid_atomic(family, type, operation))
    return fail(Error::refusal(FI_EOPNOTSUPP));
  return protocol::atomic_type_size(type);
}

Result<> AtomicCall::convert(AtomicFamily family, const fi_msg_atomic& message, uint64_t flags,
                             Pieces compare, Pieces result) {
  const Result<size_t> size = atomic_element_size(family, message.datatype, message.op);
  if (!size) {
    return refuse(FI_EOPNOTSUPP, "this call has no atomic operation %u on type %u",
                  static_cast<unsigned>(message.op), static_cast<unsigned>(message.datatype));
  }
  const bool has_operand = message.op != FI_ATOMIC_READ;
  const Pieces operands = has_operand ? Pieces(message.msg_iov, message.iov_count) : Pieces();
  const std::span targets(message.rma_iov, message.rma_iov_count);
  transfer.local = WEFT_TRY(convert_pieces(operands, *size, operands_));
  transfer.remote = WEFT_TRY(convert_pieces(targets, *size, remote_));
  transfer.descriptors = message.desc;
  transfer.peer = message.addr;
  transfer.context = message.context;
  transfer.flags = flags;
  transfer.data = message.data;
  part.type = message.datatype;
  part.operation = message.op;
  part.compare = WEFT_TRY(convert_pieces(compare, *size, compare_));
  part.result = WEFT_TRY(convert_pieces(result, *size, result_));

  const size_t length = length_of(transfer.local);
  if (family != AtomicFamily::kPlain && has_operand && length_of(part.result) != length)
    return invalid("the result and the operand differ in their number of elements");
  if (family == AtomicFamily::kCompare && length_of(part.compare) != length)
    return invalid("the values to compare and the operand differ in their number of elements");
  return {};
}

}  // namespace weft::abi
