// An atomic call's arguments, turned from counts of elements into bytes.
#pragma once

#include <array>

#include "base/immovable.hpp"
#include "object/data_path.hpp"
#include "protocol/arithmetic.hpp"

namespace weft::abi {

/// Refuses a type or an operation that the family lacks. Otherwise returns the size of an element.
Result<size_t> atomic_element_size(protocol::AtomicFamily family, fi_datatype type,
                                   fi_op operation);

/// `transfer` and `part` point into the object.
class AtomicCall : Immovable {
 public:
  using Pieces = std::span<const fi_ioc>;

  Result<> convert(protocol::AtomicFamily family, const fi_msg_atomic& message, uint64_t flags,
                   Pieces compare, Pieces result);

  /// With FI_ATOMIC_READ, which has no operand, `local` is empty and `length` is the result's.
  Transfer transfer;
  AtomicPart part;

 private:
  std::array<iovec, kIovLimit> operands_;
  std::array<iovec, kIovLimit> compare_;
  std::array<iovec, kIovLimit> result_;
  std::array<fi_rma_iov, kIovLimit> remote_;
};

}  // namespace weft::abi
