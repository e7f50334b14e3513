// The process's address space: ranges of it, pages of our own, and how much may be pinned.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "base/error.hpp"

namespace weft {

/// The addresses from `begin` up to, but without, `end`.
struct Range {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  static Range of(const void* address, size_t length) {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    return {begin, begin + length};
  }

  bool operator==(const Range&) const = default;

  size_t size() const { return end - begin; }
  bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
  bool overlaps(Range other) const { return begin < other.end && other.begin < end; }
  /// Widened to whole pages.
  Range pages() const;
};

/// Zeroed pages of our own. A forked child gets fresh ones, so no kernel makes them copy-on-write,
/// which would part the parent from the pages that a device has pinned.
class Pages {
 public:
  Pages() = default;
  Pages(Pages&& other) noexcept : range_(std::exchange(other.range_, {})) {}
  Pages& operator=(Pages&& other) noexcept {
    std::swap(range_, other.range_);
    return *this;
  }
  ~Pages();

  /// Logs nothing.
  static Result<Pages> map(size_t length);

  /// Puts these pages in the place of the other's, and leaves this object with none.
  bool move_onto(Pages& other);

  std::byte* bytes() const { return reinterpret_cast<std::byte*>(range_.begin); }
  Range range() const { return range_; }

 private:
  Range range_;
};

/// The bytes that this process may pin, unless nothing limits it.
std::optional<size_t> lock_limit();

}  // namespace weft
