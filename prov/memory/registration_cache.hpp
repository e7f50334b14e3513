// weft's own registrations of application buffers, kept for as long as the pages stay the same.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/error.hpp"
#include "base/pinned.hpp"

namespace weft::memory {

enum class Use : uint8_t {
  kLocalRead,   ///< The source of our RDMA write.
  kLocalWrite,  ///< The target of our RDMA read.
  kRemoteRead,  ///< The source of the peer's RDMA read.
};

struct CacheEntry;

/// Keeps a buffer registered.
class Registration {
 public:
  Registration() = default;
  Registration(Registration&& other) noexcept : entry_(std::exchange(other.entry_, nullptr)) {}
  Registration& operator=(Registration&& other) noexcept {
    std::swap(entry_, other.entry_);
    return *this;
  }
  ~Registration() {
    if (entry_ != nullptr) release();
  }

  explicit operator bool() const { return entry_ != nullptr; }
  uint32_t local_key() const;
  uint32_t remote_key() const;

  /// Takes it out of the cache, so that the keys die as soon as its last holder lets go.
  void evict();

 private:
  friend class RegistrationCache;

  void release();

  CacheEntry* entry_ = nullptr;
};

/// One for each domain, used under the domain's lock.
class RegistrationCache : Pinned {
 public:
  RegistrationCache(ibv_pd* domain, size_t byte_limit);
  ~RegistrationCache();

  /// Registers the buffer's present pages, or finds them registered. Never throws, and logs a
  /// failure only at info level: the caller then copies through its own buffers.
  Result<Registration> acquire(const void* address, size_t length, Use use);

  /// Drops the entries that nobody holds, to make room under the lock limit. False if there were
  /// none.
  bool trim();

  uint64_t hits() const;
  uint64_t misses() const;
};

}  // namespace weft::memory
