// Finding what is mapped at an address, and doing so seldom.
#include "base/mappings.hpp"

#include <sys/mman.h>

#include <atomic>
#include <cstdio>

#include "base/userfault.hpp"
#include "memory/monitor.hpp"
#include "memory_fixture.hpp"

using weft::Mapping;
using weft::MapsAccess;
using weft::Range;

namespace {

std::atomic<int> maps_opened = 0;

void assert_found(const char* buffer, size_t size, std::optional<Mapping> expected) {
  for (const MapsAccess access : {MapsAccess::kQuickest, MapsAccess::kList}) {
    assert_true(weft::mappings_of(Range::of(buffer, size), access) == expected);
  }
}

int maps_opened_for_transfers(RegistrationCache& cache, const char* buffer) {
  const int before = maps_opened;
  for (size_t i = 0; i < 20; ++i) assert_false(hits(cache, buffer + i, kSize / 2));
  return maps_opened - before;
}

}  // namespace

extern "C" FILE* __real_fopen(const char* path, const char* mode);
extern "C" FILE* __wrap_fopen(const char* path, const char* mode) {
  if (strcmp(path, "/proc/self/maps") == 0) ++maps_opened;
  return __real_fopen(path, mode);
}

TEST(anonymous_mappings_are_joined_up_to_a_hole) {
  char* pages = map_pages(4 * kSize);
  assert_ok(mprotect(pages + kSize, kSize, PROT_READ));
  assert_ok(munmap(pages + 2 * kSize, kSize));
  assert_found(pages + 1, 1, Mapping{Range::of(pages, kSize), true});
  assert_found(pages + 1, kSize, Mapping{Range::of(pages, 2 * kSize), true});
  assert_found(pages, 4 * kSize, std::nullopt);
}

TEST(a_file_is_not_our_own_memory_however_it_is_mapped) {
  for (const int sharing : {MAP_SHARED, MAP_PRIVATE}) {
    char* pages = map_file(2 * kSize, sharing, nullptr);
    assert_ok(munmap(pages, kSize));
    assert_true(map_pages_at(pages, kSize));
    const Range file = Range::of(pages + kSize, kSize);
    assert_found(pages + 1, kSize, Mapping{file, false});
    assert_int_not_equal(weft::file_mapped_at(file), 0);
    assert_int_equal(weft::file_mapped_at(Range::of(pages, kSize)), 0);
  }
}

TEST(huge_pages_are_our_own_memory_only_if_they_are_private) {
  constexpr size_t kHuge = 2 * MIB;
  constexpr int kFlags = MAP_ANONYMOUS | MAP_HUGETLB | MAP_NORESERVE | MAP_FIXED;
  char* room = map_pages(2 * kHuge);
  char* pages = room + -reinterpret_cast<uintptr_t>(room) % kHuge;
  for (const int sharing : {MAP_SHARED, MAP_PRIVATE}) {
    if (mmap(pages, kHuge, PROT_READ, kFlags | sharing, -1, 0) != pages)
      skip_because("needs huge pages of 2 MiB");
    assert_found(pages, 1, Mapping{Range::of(pages, kHuge), sharing == MAP_PRIVATE});
  }
}

TEST(private_huge_pages_are_watched_even_where_shared_ones_have_just_been) {
  constexpr size_t kHuge = 2 * MIB;
  constexpr int kFlags = MAP_ANONYMOUS | MAP_HUGETLB | MAP_NORESERVE | MAP_FIXED;
  cached_pages(open_cache());
  weft::memory::Monitor& monitor = *weft::memory::Monitor::shared();
  char* room = map_pages(2 * kHuge);
  char* pages = room + -reinterpret_cast<uintptr_t>(room) % kHuge;
  if (mmap(pages, kHuge, PROT_READ, kFlags | MAP_SHARED, -1, 0) != pages)
    skip_because("needs huge pages of 2 MiB");
  const Range part = Range::of(pages + kSize, kSize);
  assert_false(monitor.watch(part));
  assert_ptr_equal(mmap(pages, kHuge, PROT_READ, kFlags | MAP_PRIVATE, -1, 0), pages);
  if (!weft::Userfault::open().value().watch(Range::of(pages, kHuge)))
    skip_because("needs a userfaultfd that watches huge pages");
  AWAIT(monitor.watch(part));

  weft::memory::Monitor::Position position = monitor.end();
  assert_ok(munmap(pages, kHuge));
  AWAIT(monitor.settle());
  bool heard = false;
  monitor.replay(position,
                 [&](const auto& change) { heard = heard || change.range.contains(part); });
  monitor.unwatch(part);
  assert_true(heard);
}

TEST(a_mapping_of_a_file_is_looked_up_once) {
  auto& cache = open_cache();
  cached_pages(cache);
  for (const int sharing : {MAP_SHARED, MAP_PRIVATE}) {
    assert_in_range(maps_opened_for_transfers(cache, map_file(kSize, sharing, nullptr)), 0, 1);
  }
}

TEST(memory_that_another_userfaultfd_watches_is_seldom_looked_up_and_cached_once_it_is_free) {
  auto& cache = open_cache();
  cached_pages(cache);
  const char* pages = map_pages(kSize);
  {
    const weft::Userfault other = weft::Userfault::open().value();
    assert_true(other.watch(Range::of(pages, kSize)));
    assert_in_range(maps_opened_for_transfers(cache, pages), 1, 3);
  }
  AWAIT(hits(cache, pages));
}

TEST(a_buffer_that_the_cache_has_no_room_for_is_not_looked_up) {
  auto& cache = open_cache(kSize);
  const Registration holder = hold(cache, cached_pages(cache));
  assert_int_equal(maps_opened_for_transfers(cache, map_pages(kSize)), 0);
}
