// A free list of objects that are reused as they were left, so that taking one costs a few loads.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "base/immovable.hpp"

namespace weft {

/// T has a member `T* next`, which is the pool's while the object is free.
template <typename T>
class Pool : Immovable {
 public:
  bool has_free() const { return free_ != nullptr; }
  /// Null if none is free.
  T* try_take() {
    T* object = free_;
    if (object != nullptr) [[likely]]
      free_ = object->next;
    return object;
  }

  /// Grows the pool if it must, and so may throw std::bad_alloc.
  T& take() {
    if (free_ == nullptr) [[unlikely]]
      grow();
    return *try_take();
  }

  void give(T& object) { give(object, object); }

  /// A run that is linked through `next`.
  void give(T& first, T& last) {
    last.next = free_;
    free_ = &first;
  }

 private:
  static constexpr size_t kChunk = 64;

  [[gnu::cold, gnu::noinline]] void grow() {
    chunks_.push_back(std::make_unique<T[]>(kChunk));
    for (size_t i = kChunk; i-- > 0;) give(chunks_.back()[i]);
  }

  T* free_ = nullptr;
  std::vector<std::unique_ptr<T[]>> chunks_;
};

}  // namespace weft
