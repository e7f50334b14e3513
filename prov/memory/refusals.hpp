// The mappings that can't be watched, so that a transfer from one needn't find that out again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

#include "base/clock.hpp"
#include "base/pages.hpp"

namespace weft::memory {

/// Nothing announces that such a mapping has gone, so each answer is checked with the kernel, or
/// expires. One that is out of date costs only a registration.
class Refusals {
 public:
  /// Without the memory to remember it, it does nothing.
  void add(Range mapping) noexcept;
  /// True if part of `range` is in a mapping that was added, and seems to be there still.
  bool overlap(Range range);

 private:
  struct Refusal {
    Range mapping;
    size_t file;
    Milliseconds expiry;  ///< Of one without a file.
  };

  std::map<uintptr_t, Refusal> refusals_;  // Disjoint, and keyed by their ends.
};

}  // namespace weft::memory
