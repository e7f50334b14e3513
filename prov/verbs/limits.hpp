// Limits that hold on every port.
#pragma once

#include <cstddef>

namespace weft::verbs {

/// The most local or remote pieces in one operation, on any path.
inline constexpr size_t kIovLimit = 4;

}  // namespace weft::verbs
