// A protection domain and a registration cache on the first device, for the tests of prov/memory.
#pragma once

#include <infiniband/verbs.h>

#include <functional>

#include "memory/registration_cache.hpp"

extern "C" {
#include "../api/support.h"
}

using weft::memory::CacheSet;
using weft::memory::Registration;
using weft::memory::RegistrationCache;
using weft::memory::Use;

/// A whole number of pages everywhere, and small beside an ordinary user's lock limit.
inline constexpr size_t kSize = 64 * KIB;

/// Deleted when the test ends, which a failed assertion's longjmp would not do for a local.
template <typename T, typename... Arguments>
T& make(Arguments... arguments) {
  T* made = new T(arguments...);
  defer([](void* object) { delete static_cast<T*>(object); }, made);
  return *made;
}

/// The test fails at its end if a region is left in it.
inline ibv_pd* open_protection_domain() {
  ibv_device** devices = ibv_get_device_list(nullptr);
  assert_true(devices != nullptr && devices[0] != nullptr);
  ibv_context* context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  assert_non_null(context);
  defer([](void* opened) { ibv_close_device(static_cast<ibv_context*>(opened)); }, context);
  ibv_pd* domain = ibv_alloc_pd(context);
  assert_non_null(domain);
  defer([](void* opened) { assert_ok(ibv_dealloc_pd(static_cast<ibv_pd*>(opened))); }, domain);
  return domain;
}

inline RegistrationCache& open_cache(CacheSet& set) {
  if (!has_userfaultfd()) skip_because("needs userfaultfd");
  return make<RegistrationCache>(std::ref(set), open_protection_domain());
}

inline RegistrationCache& open_cache(size_t byte_limit = 64 * MIB) {
  return open_cache(make<CacheSet>(byte_limit, true));
}

inline Registration hold(RegistrationCache& cache, const void* buffer, size_t size = kSize,
                         Use use = Use::kRemoteRead) {
  auto registration = cache.acquire(buffer, size, use);
  if (!registration) FAIL("%s", registration.error().sentence().c_str());
  return *std::move(registration);
}

/// Acquires and releases. Afterwards the buffer is cached, if it can be.
inline bool hits(RegistrationCache& cache, const void* buffer, size_t size = kSize,
                 Use use = Use::kRemoteRead) {
  const uint64_t before = cache.hits();
  hold(cache, buffer, size, use);
  return cache.hits() != before;
}

inline void put_in_cache(RegistrationCache& cache, const void* buffer, size_t size = kSize) {
  assert_false(hits(cache, buffer, size));
  assert_true(hits(cache, buffer, size));
}

inline char* cached_pages(RegistrationCache& cache, size_t size = kSize) {
  char* pages = map_pages(size);
  put_in_cache(cache, pages, size);
  return pages;
}
