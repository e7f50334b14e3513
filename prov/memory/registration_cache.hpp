// weft's own registrations of application buffers, kept for as long as the pages stay the same.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <memory>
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
class CacheIndex;

/// Keeps a buffer registered. It must go before its cache does, and under the same lock.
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
  /// Makes the keys die now. Requests that use them fail, those of other holders too.
  void revoke();

 private:
  friend class RegistrationCache;

  explicit Registration(CacheEntry& entry) : entry_(&entry) {}
  void release();

  CacheEntry* entry_ = nullptr;
};

/// One for each domain, used under the domain's lock.
class RegistrationCache : Pinned {
 public:
  /// Each takes one of the device's memory regions, which the application needs too.
  static constexpr size_t kEntryLimit = 1024;

  RegistrationCache(ibv_pd* domain, size_t byte_limit);
  ~RegistrationCache();

  /// Registers the buffer's present pages, or finds them registered. Never throws, and logs a
  /// failure only at info level: the caller then copies through its own buffers. The keys
  /// reach only this buffer, or one around it that was acquired for the same use.
  Result<Registration> acquire(const void* address, size_t length, Use use);

  /// Drops the entries that nobody holds, to make room under the lock limit. False if there were
  /// none.
  bool trim();

  uint64_t hits() const { return hits_; }
  uint64_t misses() const { return misses_; }

 private:
  ibv_pd* domain_;
  std::unique_ptr<CacheIndex> index_;
  uint64_t hits_ = 0;
  uint64_t misses_ = 0;
};

}  // namespace weft::memory
