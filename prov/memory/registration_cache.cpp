#include "memory/registration_cache.hpp"

#include <cerrno>
#include <new>

#include "base/log.hpp"
#include "memory/cache_index.hpp"

namespace weft::memory {
namespace {

unsigned access_for(Use use) {
  if (use == Use::kLocalWrite) return IBV_ACCESS_LOCAL_WRITE;
  return use == Use::kRemoteRead ? IBV_ACCESS_REMOTE_READ : 0;
}

}  // namespace

uint32_t Registration::local_key() const { return entry_->region->lkey; }

uint32_t Registration::remote_key() const { return entry_->region->rkey; }

void Registration::evict() {
  if (entry_ != nullptr && entry_->index != nullptr) entry_->index->remove(*entry_);
}

void Registration::revoke() {
  evict();
  if (entry_ != nullptr) entry_->region.reset();
}

void Registration::release() { CacheIndex::release(*entry_); }

RegistrationCache::RegistrationCache(ibv_pd* domain, size_t byte_limit)
    : domain_(domain), index_(std::make_unique<CacheIndex>(byte_limit)) {}

RegistrationCache::~RegistrationCache() = default;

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
  auto region = verbs::register_memory(domain_, address, length, access_for(use));
  if (!region && region.error().fi_errno() == FI_ENOMEM && trim()) {
    region = verbs::register_memory(domain_, address, length, access_for(use));
  }
  if (!region) {
    WEFT_INFO("%zu bytes at %p: %s", length, address, region.error().sentence().c_str());
    registration.evict();
    return fail(region.error());
  }
  entry->region = *std::move(region);
  return registration;
}

bool RegistrationCache::trim() { return index_->trim(); }

}  // namespace weft::memory
