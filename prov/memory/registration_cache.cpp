#include "memory/registration_cache.hpp"

#include <cerrno>
#include <new>

#include "base/log.hpp"
#include "memory/access.hpp"
#include "memory/cache_index.hpp"

namespace weft::memory {
namespace {

unsigned access_for(const ibv_pd* domain, Use use) {
  if (use == Use::kLocalWrite) return landing_access(domain);
  return use == Use::kRemoteRead ? IBV_ACCESS_REMOTE_READ : 0;
}

}  // namespace

uint32_t Registration::local_key() const { return entry_->region->lkey; }

uint32_t Registration::remote_key() const { return entry_->region->rkey; }

void Registration::evict() {
  if (entry_ != nullptr && entry_->index != nullptr) entry_->index->evict(*entry_);
}

void Registration::revoke() {
  evict();
  if (entry_ != nullptr) entry_->region.reset();
}

void Registration::release() { CacheIndex::release(*entry_); }

bool CacheSet::trim() {
  const std::lock_guard lock(mutex_);
  bool any = false;
  for (RegistrationCache* cache : caches_) {
    while (cache->index_->evict_oldest()) any = true;
  }
  return any;
}

uint64_t CacheSet::hits() const {
  uint64_t total = closed_hits_;
  for (const RegistrationCache* cache : caches_) total += cache->hits_;
  return total;
}

uint64_t CacheSet::misses() const {
  uint64_t total = closed_misses_;
  for (const RegistrationCache* cache : caches_) total += cache->misses_;
  return total;
}

// The process's caches share half of its lock limit. The rest is for queues, buffer pools and the
// application's regions, whose owners can't reach into another domain's caches to make room.
bool CacheSet::admit(size_t bytes, std::atomic<size_t>& process_bytes) {
  const size_t share = lock_limit().value_or(SIZE_MAX) / 2;
  if (bytes > share) return false;
  const std::lock_guard lock(mutex_);
  while (count_ == RegistrationCache::kEntryLimit || bytes_ + bytes > byte_limit_ ||
         process_bytes + bytes > share) {
    CacheIndex* victim = nullptr;
    uint64_t oldest = UINT64_MAX;
    for (RegistrationCache* cache : caches_) {
      const uint64_t since = cache->index_->idle_since();
      if (since >= oldest) continue;
      oldest = since;
      victim = cache->index_.get();
    }
    if (victim == nullptr) return false;
    victim->evict_oldest();
  }
  ++count_;
  ++clock_;
  bytes_ += bytes;
  process_bytes += bytes;
  return true;
}

RegistrationCache::RegistrationCache(CacheSet& set, ibv_pd* domain)
    : set_(set), domain_(domain), index_(std::make_unique<CacheIndex>(set)) {
  const std::lock_guard lock(set_.mutex_);
  set_.caches_.push_back(this);
}

RegistrationCache::~RegistrationCache() {
  const std::lock_guard lock(set_.mutex_);
  std::erase(set_.caches_, this);
  set_.closed_hits_ += hits_;
  set_.closed_misses_ += misses_;
}

Result<Registration> RegistrationCache::acquire(const void* address, size_t length, Use use) {
  const Range range = Range::of(address, length);
  if (range.end <= range.begin) return fail(FI_WEFT_E_REGISTER, EINVAL);
  if (CacheEntry* entry = index_->hold(range, use)) {
    ++hits_;
    return Registration(*entry);
  }

  ++misses_;
  auto* entry = new (std::nothrow) CacheEntry{.range = range, .use = use};
  if (entry == nullptr) return fail(FI_WEFT_E_NO_MEMORY);
  Registration registration(*entry);
  index_->offer(*entry);
  auto region = verbs::register_memory(domain_, address, length, access_for(domain_, use));
  if (!region && region.error().fi_errno() == FI_ENOMEM && trim()) {
    region = verbs::register_memory(domain_, address, length, access_for(domain_, use));
  }
  if (!region) {
    WEFT_INFO("%zu bytes at %p: %s", length, address, region.error().sentence().c_str());
    registration.evict();
    return fail(region.error());
  }
  entry->region = *std::move(region);
  return registration;
}

}  // namespace weft::memory
