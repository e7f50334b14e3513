// Adapters from the three ways in which rdma-core and Linux report failure. Each logs it.
#pragma once

#include <cerrno>
#include <cstdlib>

#include "base/error.hpp"

namespace weft {

[[gnu::cold]] Failure call_failed(fi_weft_error call, int error_number);

/// For calls that return 0 or an errno, which some drivers negate.
inline Result<> check_status(fi_weft_error call, int status) {
  if (status != 0) [[unlikely]]
    return call_failed(call, std::abs(status));
  return {};
}

/// For calls that return -1 and set errno.
inline Result<> check_errno(fi_weft_error call, long result) {
  if (result < 0) [[unlikely]]
    return call_failed(call, errno);
  return {};
}

/// For calls that return null and set errno.
template <typename T>
Result<T*> check_pointer(fi_weft_error call, T* result) {
  if (result == nullptr) [[unlikely]]
    return call_failed(call, errno);
  return result;
}

}  // namespace weft
