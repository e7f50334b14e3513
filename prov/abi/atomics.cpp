#include "abi/atomics.hpp"

#include "abi/atomic_call.hpp"
#include "abi/boundary.hpp"
#include "abi/submit.hpp"
#include "protocol/limits.hpp"

namespace weft::abi {
namespace {

using protocol::AtomicFamily;
using enum protocol::AtomicFamily;
using Pieces = AtomicCall::Pieces;

ssize_t submit_atomic(fid_ep* ep, AtomicFamily family, Style style, const fi_msg_atomic& message,
                      uint64_t flags, Pieces compare, Pieces result) {
  AtomicCall call;
  if (const Result<> converted = call.convert(family, message, flags, compare, result); !converted)
    return code_of(converted);
  return submit(ep, family == kPlain ? kAtomic : kFetchingAtomic, style, call.transfer, &call.part);
}

/// The arguments of the calls that name one remote piece. Atomics copy, and so need no descriptors.
struct Arguments {
  Pieces operands;
  Pieces compare;
  Pieces result;
  fi_addr_t peer;
  uint64_t address;
  uint64_t key;
  fi_datatype type;
  fi_op operation;
  void* context;
};

ssize_t submit_at(fid_ep* ep, AtomicFamily family, Style style, const Arguments& given) {
  // Pieces that can't be counted are refused before the target is looked at.
  const Pieces counted = given.operation == FI_ATOMIC_READ ? given.result : given.operands;
  fi_rma_ioc target = {given.address, 0, given.key};
  if (counted.data() != nullptr && counted.size() <= kIovLimit) {
    for (const fi_ioc& piece : counted) target.count += piece.count;
  }
  const fi_msg_atomic message = {.msg_iov = given.operands.data(),
                                 .iov_count = given.operands.size(),
                                 .addr = given.peer,
                                 .rma_iov = &target,
                                 .rma_iov_count = 1,
                                 .datatype = given.type,
                                 .op = given.operation,
                                 .context = given.context};
  return submit_atomic(ep, family, style, message, 0, given.compare, given.result);
}

fi_ioc elements(const void* buffer, size_t count) { return {const_cast<void*>(buffer), count}; }

ssize_t plain_vector(fid_ep* ep, const fi_ioc* operands, void** /*descriptors*/, size_t count,
                     fi_addr_t peer, uint64_t address, uint64_t key, fi_datatype type,
                     fi_op operation, void* context) noexcept {
  return submit_at(ep, kPlain, Style::kUsual,
                   {{operands, count}, {}, {}, peer, address, key, type, operation, context});
}

[[gnu::flatten]] ssize_t plain(fid_ep* ep, const void* buffer, size_t count, void* /*descriptor*/,
                               fi_addr_t peer, uint64_t address, uint64_t key, fi_datatype type,
                               fi_op operation, void* context) noexcept {
  const fi_ioc operand = elements(buffer, count);
  return plain_vector(ep, &operand, nullptr, 1, peer, address, key, type, operation, context);
}

ssize_t plain_message(fid_ep* ep, const fi_msg_atomic* message, uint64_t flags) noexcept {
  return submit_atomic(ep, kPlain, Style::kFlagged, *message, flags, {}, {});
}

ssize_t inject(fid_ep* ep, const void* buffer, size_t count, fi_addr_t peer, uint64_t address,
               uint64_t key, fi_datatype type, fi_op operation) noexcept {
  const fi_ioc operand = elements(buffer, count);
  return submit_at(ep, kPlain, Style::kInject,
                   {{&operand, 1}, {}, {}, peer, address, key, type, operation, nullptr});
}

ssize_t fetch_vector(fid_ep* ep, const fi_ioc* operands, void** /*descriptors*/, size_t count,
                     fi_ioc* results, void** /*result_descriptors*/, size_t result_count,
                     fi_addr_t peer, uint64_t address, uint64_t key, fi_datatype type,
                     fi_op operation, void* context) noexcept {
  const Pieces result(results, result_count);
  return submit_at(ep, kFetch, Style::kUsual,
                   {{operands, count}, {}, result, peer, address, key, type, operation, context});
}

[[gnu::flatten]] ssize_t fetch(fid_ep* ep, const void* buffer, size_t count, void* /*descriptor*/,
                               void* result_buffer, void* /*result_descriptor*/, fi_addr_t peer,
                               uint64_t address, uint64_t key, fi_datatype type, fi_op operation,
                               void* context) noexcept {
  const fi_ioc operand = elements(buffer, count);
  fi_ioc result = elements(result_buffer, count);
  return fetch_vector(ep, &operand, nullptr, 1, &result, nullptr, 1, peer, address, key, type,
                      operation, context);
}

ssize_t fetch_message(fid_ep* ep, const fi_msg_atomic* message, fi_ioc* results,
                      void** /*result_descriptors*/, size_t result_count, uint64_t flags) noexcept {
  return submit_atomic(ep, kFetch, Style::kFlagged, *message, flags, {}, {results, result_count});
}

ssize_t compare_vector(fid_ep* ep, const fi_ioc* operands, void** /*descriptors*/, size_t count,
                       const fi_ioc* compares, void** /*compare_descriptors*/, size_t compare_count,
                       fi_ioc* results, void** /*result_descriptors*/, size_t result_count,
                       fi_addr_t peer, uint64_t address, uint64_t key, fi_datatype type,
                       fi_op operation, void* context) noexcept {
  const Pieces operand(operands, count);
  const Pieces compare(compares, compare_count);
  const Pieces result(results, result_count);
  return submit_at(ep, kCompare, Style::kUsual,
                   {operand, compare, result, peer, address, key, type, operation, context});
}

[[gnu::flatten]] ssize_t compare(fid_ep* ep, const void* buffer, size_t count, void* /*descriptor*/,
                                 const void* compare_buffer, void* /*compare_descriptor*/,
                                 void* result_buffer, void* /*result_descriptor*/, fi_addr_t peer,
                                 uint64_t address, uint64_t key, fi_datatype type, fi_op operation,
                                 void* context) noexcept {
  const fi_ioc operand = elements(buffer, count);
  const fi_ioc compared = elements(compare_buffer, count);
  fi_ioc result = elements(result_buffer, count);
  return compare_vector(ep, &operand, nullptr, 1, &compared, nullptr, 1, &result, nullptr, 1, peer,
                        address, key, type, operation, context);
}

ssize_t compare_message(fid_ep* ep, const fi_msg_atomic* message, const fi_ioc* compares,
                        void** /*compare_descriptors*/, size_t compare_count, fi_ioc* results,
                        void** /*result_descriptors*/, size_t result_count,
                        uint64_t flags) noexcept {
  return submit_atomic(ep, kCompare, Style::kFlagged, *message, flags, {compares, compare_count},
                       {results, result_count});
}

template <AtomicFamily kFamily>
int is_valid(fid_ep* ep, fi_datatype type, fi_op operation, size_t* count) noexcept {
  return at_boundary([&]() -> Result<> {
    if ((handle_of(ep).endpoint->capabilities() & FI_ATOMIC) == 0)
      return refuse(FI_EOPNOTSUPP, "the endpoint was opened without FI_ATOMIC");
    const size_t size = WEFT_TRY(atomic_element_size(kFamily, type, operation));
    if (count != nullptr) *count = protocol::kAtomicLimit / size;
    return {};
  });
}

Result<AtomicFamily> family_of(uint64_t query_flags) {
  switch (query_flags & ~FI_TAGGED) {
    case 0:
      return kPlain;
    case FI_FETCH_ATOMIC:
      return kFetch;
    case FI_COMPARE_ATOMIC:
      return kCompare;
    default:
      return refuse(FI_EBADFLAGS, "the query takes one of FI_FETCH_ATOMIC and FI_COMPARE_ATOMIC");
  }
}

}  // namespace

int query_atomic(fid_domain* /*domain*/, fi_datatype type, fi_op operation,
                 fi_atomic_attr* attributes, uint64_t flags) noexcept {
  return at_boundary([&]() -> Result<> {
    const AtomicFamily family = WEFT_TRY(family_of(flags));
    if ((flags & FI_TAGGED) != 0)
      return refuse(FI_EOPNOTSUPP, "an atomic operation can't target a tagged buffer");
    const size_t size = WEFT_TRY(atomic_element_size(family, type, operation));
    if (attributes != nullptr) *attributes = {.count = protocol::kAtomicLimit / size, .size = size};
    return {};
  });
}

constinit fi_ops_atomic atomics::table = {
    .size = sizeof table,
    .write = plain,
    .writev = plain_vector,
    .writemsg = plain_message,
    .inject = inject,
    .readwrite = fetch,
    .readwritev = fetch_vector,
    .readwritemsg = fetch_message,
    .compwrite = compare,
    .compwritev = compare_vector,
    .compwritemsg = compare_message,
    .writevalid = is_valid<kPlain>,
    .readwritevalid = is_valid<kFetch>,
    .compwritevalid = is_valid<kCompare>,
};

}  // namespace weft::abi
