// Shared memory that has no name. It goes with its last user, and no file system can run out of it.
#pragma once

#include "base/descriptor.hpp"
#include "base/pages.hpp"

namespace weft {

/// A zeroed file whose size nobody can change, so no access to it ever raises SIGBUS.
Result<Descriptor> create_memory_file(const char* name, size_t size);

/// The start of such a file, mapped. A forked child doesn't get it.
class SharedPages {
 public:
  SharedPages() = default;
  SharedPages(SharedPages&& other) noexcept : range_(std::exchange(other.range_, {})) {}
  SharedPages& operator=(SharedPages&& other) noexcept {
    std::swap(range_, other.range_);
    return *this;
  }
  ~SharedPages();

  /// Maps `length` bytes. It refuses a file that could ever be shorter than `size`.
  static Result<SharedPages> of(const Descriptor& file, size_t size, size_t length);
  /// Maps more of the file, perhaps at another address. Only what it had before can be written.
  bool extend_for_reading(size_t length);

  template <typename T>
  T& as() const {
    return *reinterpret_cast<T*>(range_.begin);
  }
  size_t size() const { return range_.size(); }

 private:
  Range range_;
};

}  // namespace weft
