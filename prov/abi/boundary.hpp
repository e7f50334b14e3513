// The line between C and C++: a Result becomes a return code, and no exception passes.
#pragma once

#include <sys/types.h>

#include <new>

#include "base/error.hpp"

namespace weft::abi {

inline int code_of(const Result<>& result) { return result ? 0 : -result.error().fi_errno(); }

template <typename Count>
Count code_of(const Result<Count>& result) {
  return result ? *result : -result.error().fi_errno();
}

/// Runs `body`, which returns a Result<> or a Result of a signed count.
template <typename Body>
auto at_boundary(const Body& body) noexcept -> decltype(code_of(body())) {
  try {
    return code_of(body());
  } catch (...) {  // All that our code throws is a container's failure to allocate.
    return -FI_ENOMEM;
  }
}

/// Converts to any slot of an operations table. libfabric calls most slots without checking them.
struct NotImplemented {
  template <typename Return, typename... Arguments>
  using Slot = Return (*)(Arguments...);

  template <typename Return, typename... Arguments>
  constexpr operator Slot<Return, Arguments...>() const {
    return [](Arguments...) -> Return { return -FI_ENOSYS; };
  }
};
inline constexpr NotImplemented kNotImplemented;

}  // namespace weft::abi
