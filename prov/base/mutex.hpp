// Mutexes for state that the workers of a domain share.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>

namespace weft {

/// What one thread writes is aligned to this, so that it slows no other thread down.
inline constexpr size_t kCacheLine = 64;

/// Does nothing in a domain whose calls the application serialises.
class OptionalMutex {
 public:
  explicit OptionalMutex(bool is_needed) : is_needed_(is_needed) {}

  bool is_needed() const { return is_needed_; }
  void lock() {
    if (is_needed_) mutex_.lock();
  }
  void unlock() {
    if (is_needed_) mutex_.unlock();
  }

 private:
  bool is_needed_;
  std::mutex mutex_;
};

/// Gives the same mutex for the same address, and seldom the same for two pages.
class AddressMutexes {
 public:
  std::mutex& of(const void* address) {
    constexpr uintptr_t kPage = 4096;
    return stripes_[reinterpret_cast<uintptr_t>(address) / kPage % stripes_.size()].mutex;
  }

 private:
  struct alignas(kCacheLine) Stripe {
    std::mutex mutex;
  };

  std::array<Stripe, 31> stripes_;  // A prime, since regions are often a power of two apart.
};

}  // namespace weft
