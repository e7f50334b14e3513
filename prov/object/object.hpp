// What everything that fi_close closes has in common, and the references between such objects.
#pragma once

#include <rdma/fabric.h>

#include <atomic>
#include <cstdint>
#include <utility>

#include "base/immovable.hpp"

namespace weft {

/// Only the application destroys an Object. References just make fi_close answer -FI_EBUSY.
class Object : public Immovable {
 public:
  bool is_referenced() const { return references_.load(std::memory_order_acquire) != 0; }

 private:
  template <typename T>
  friend class Ref;

  std::atomic<uint32_t> references_ = 0;
};

/// The object behind a fid whose class the caller knows. `T::Fid` is its libfabric structure.
template <typename T>
T& object_of(::fid& handle) {
  return static_cast<T&>(reinterpret_cast<typename T::Fid&>(handle));
}

template <typename T>
class Ref {
 public:
  Ref() = default;
  explicit Ref(T& object) : Ref(&object) {}
  Ref(const Ref& other) : Ref(other.object_) {}
  Ref(Ref&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_ != nullptr) object_->references_.fetch_sub(1, std::memory_order_release);
  }

  /// `object` may be null.
  explicit Ref(T* object) : object_(object) {
    if (object_ != nullptr) object_->references_.fetch_add(1, std::memory_order_relaxed);
  }

  explicit operator bool() const { return object_ != nullptr; }
  T* get() const { return object_; }
  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }

 private:
  T* object_ = nullptr;
};

}  // namespace weft
