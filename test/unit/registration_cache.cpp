// What the registration cache keeps, and within which bounds.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <vector>

#include "base/pages.hpp"
#include "memory_fixture.hpp"

TEST(a_buffer_inside_a_cached_one_has_its_keys) {
  auto& cache = open_cache();
  char* pages = map_pages(kSize);
  const uint32_t key = hold(cache, pages + 100, 9000).remote_key();
  assert_int_equal(hold(cache, pages + 100, 9000).remote_key(), key);
  assert_int_equal(hold(cache, pages + 9099, 1).remote_key(), key);
  assert_int_equal(cache.hits(), 2);
  assert_int_equal(cache.misses(), 1);
}

TEST(a_key_reaches_no_byte_that_was_not_asked_for) {
  auto& cache = open_cache();
  char* pages = map_pages(kSize);
  put_in_cache(cache, pages + 100, 100);
  put_in_cache(cache, pages + 101, 100);
  put_in_cache(cache, pages + 99, 100);
  assert_false(hits(cache, pages + 99, 102));  // They were not merged.
}

TEST(one_use_does_not_get_the_rights_of_another) {
  auto& cache = open_cache();
  const char* pages = cached_pages(cache);
  assert_false(hits(cache, pages, kSize, Use::kLocalWrite));
  assert_false(hits(cache, pages, kSize, Use::kLocalRead));
  for (const Use use : {Use::kLocalRead, Use::kLocalWrite, Use::kRemoteRead}) {
    assert_true(hits(cache, pages, kSize, use));
  }
}

TEST(overlapping_entries_are_found_and_dropped_as_a_model_says) {
  constexpr size_t kBlocks = 12;
  auto& cache = open_cache();
  char* pages = map_pages(kBlocks * kSize);
  std::vector<std::pair<size_t, size_t>> model;
  uint64_t seed = 1;
  for (int step = 0; step < 600; ++step) {
    const size_t begin = next_random(&seed) % kBlocks;
    const size_t end = std::min(kBlocks, begin + 1 + next_random(&seed) % 4);
    if (next_random(&seed) % 5 == 0) {
      assert_ok(madvise(pages + begin * kSize, (end - begin) * kSize, MADV_DONTNEED));
      std::erase_if(model, [=](auto old) { return old.first < end && begin < old.second; });
      continue;
    }
    bool known = false;
    for (const auto& old : model) known = known || (old.first <= begin && end <= old.second);
    assert_int_equal(hits(cache, pages + begin * kSize, (end - begin) * kSize), known);
    if (known) continue;
    std::erase_if(model, [=](auto old) { return begin <= old.first && old.second <= end; });
    model.emplace_back(begin, end);
  }
}

TEST(the_least_recently_used_entry_makes_room) {
  auto& cache = open_cache(2 * kSize);
  const char* first = cached_pages(cache);
  const char* second = cached_pages(cache);
  assert_true(hits(cache, first));
  const char* third = cached_pages(cache);
  assert_true(hits(cache, first));
  assert_true(hits(cache, third));
  assert_false(hits(cache, second));
}

TEST(the_caches_of_a_set_share_its_limit_and_lose_their_oldest_entry) {
  auto& set = make<CacheSet>(2 * kSize, true);
  auto& one = open_cache(set);
  auto& other = open_cache(set);
  const char* first = cached_pages(one);
  const char* second = cached_pages(other);
  const char* third = cached_pages(other);
  assert_true(hits(other, second) && hits(other, third));
  assert_false(hits(one, first));
  assert_int_equal(set.hits(), one.hits() + other.hits());
  assert_int_equal(set.misses(), 4);
}

TEST(one_cache_trims_the_idle_entries_of_another_and_leaves_its_held_ones) {
  auto& set = make<CacheSet>(64 * MIB, true);
  auto& owner = open_cache(set);
  const char* idle = cached_pages(owner);
  const char* held = cached_pages(owner);
  const Registration holder = hold(owner, held);
  assert_true(open_cache(set).trim());
  assert_true(hits(owner, held));
  assert_false(hits(owner, idle));
}

TEST(entries_take_an_eighth_of_the_regions_of_a_small_device) {
  auto& set = make<CacheSet>(SIZE_MAX, true);
  set.fit_device(800);
  auto& cache = open_cache(set);
  const char* pages = map_pages(kSize);
  for (size_t i = 0; i <= 100; ++i) hold(cache, pages + i, 1);
  assert_true(hits(cache, pages + 1, 1));
  assert_false(hits(cache, pages, 1));
}

TEST(entries_are_bounded_in_number) {
  require_softnic();  // A device would count a page for each, toward the lock limit.
  if (weft::lock_limit()) skip_because("needs unlimited locked memory");
  auto& cache = open_cache(SIZE_MAX);
  const char* pages = map_pages(kSize);
  for (size_t i = 0; i <= CacheSet::kEntryLimit; ++i) hold(cache, pages + i, 1);
  assert_true(hits(cache, pages + 1, 1));
  assert_false(hits(cache, pages, 1));
}

TEST(a_loop_over_more_buffers_than_fit_keeps_hitting_those_that_do) {
  constexpr size_t kFit = 200;
  auto& set = make<CacheSet>(SIZE_MAX, true);
  set.fit_device(8 * kFit);
  auto& cache = open_cache(set);
  const char* pages = map_pages(kSize);
  const auto hits_of_a_loop = [&](size_t first, size_t count) {
    const uint64_t before = cache.hits();
    for (size_t i = first; i < first + count; ++i) hold(cache, pages + i, 1);
    return cache.hits() - before;
  };
  AWAIT(hits_of_a_loop(0, kFit + 50) == kFit);
  // Once that loop is over, its entries give way to the next one's.
  AWAIT(hits_of_a_loop(1000, kFit) == kFit);
}

TEST(what_does_not_fit_is_registered_for_each_transfer) {
  auto& cache = open_cache(kSize);
  const char* held = cached_pages(cache);
  const char* other = map_pages(2 * kSize);
  const Registration holder = hold(cache, held);
  for (const size_t size : {kSize, kSize, 2 * kSize, 2 * kSize}) {
    assert_false(hits(cache, other, size));
  }
  assert_true(hits(cache, held));
}

TEST(a_size_of_zero_turns_the_cache_off) {
  auto& cache = open_cache(0);
  const char* pages = map_pages(kSize);
  assert_false(hits(cache, pages) || hits(cache, pages));
}

TEST(trimming_drops_only_what_nobody_holds) {
  auto& cache = open_cache();
  const char* idle = cached_pages(cache);
  const char* held = cached_pages(cache);
  const Registration holder = hold(cache, held);
  assert_true(cache.trim());
  assert_false(cache.trim());
  assert_true(hits(cache, held));
  assert_false(hits(cache, idle));
}

TEST(an_evicted_entry_serves_its_holders_and_nobody_new) {
  auto& cache = open_cache();
  const char* pages = cached_pages(cache);
  const Registration other = hold(cache, pages);
  const uint32_t key = other.remote_key();
  hold(cache, pages).evict();
  assert_int_not_equal(hold(cache, pages).remote_key(), key);
  assert_int_equal(other.remote_key(), key);
}

TEST(idle_entries_give_way_at_the_lock_limit) {
  auto& cache = open_cache();
  limit_locked_memory(8 * kSize);
  const char* idle = cached_pages(cache, 3 * kSize);
  const char* large = map_pages(9 * kSize);
  assert_false(hits(cache, large, 7 * kSize));
  assert_false(hits(cache, idle));
  assert_int_equal(cache.acquire(large, 9 * kSize, Use::kLocalRead).error().fi_errno(), FI_ENOMEM);
}

TEST(the_caches_of_a_process_leave_half_of_its_lock_limit) {
  auto& first = open_cache();
  auto& second = open_cache();
  limit_locked_memory(8 * kSize);
  cached_pages(first, 3 * kSize);
  const char* pages = map_pages(2 * kSize);
  assert_false(hits(second, pages, 2 * kSize) || hits(second, pages, 2 * kSize));
  put_in_cache(second, pages, kSize);
}

TEST(a_buffer_that_cannot_be_registered_leaves_no_entry) {
  auto& cache = open_cache();
  char* pages = map_pages(kSize);
  assert_ok(mprotect(pages, kSize, PROT_READ));
  assert_false(cache.acquire(pages, kSize, Use::kLocalWrite).has_value());
  assert_false(cache.acquire(pages, 0, Use::kLocalRead).has_value());
  assert_false(cache.acquire(pages, SIZE_MAX, Use::kLocalRead).has_value());
  assert_false(cache.acquire(nullptr, kSize, Use::kLocalRead).has_value());
  assert_false(cache.trim());
  put_in_cache(cache, pages);  // Reading it is allowed.
}

TEST(the_stack_and_the_heap_are_cached) {
  auto& cache = open_cache();
  char stack[kSize] = "";
  put_in_cache(cache, stack);
  put_in_cache(cache, blank(kSize));
}

// Truncating a file, or punching a hole in it, replaces pages without a word to userfaultfd.
TEST(shared_and_file_backed_memory_is_never_cached) {
  auto& cache = open_cache();
  char* half_shared = map_pages(2 * kSize);
  assert_ptr_equal(mmap(half_shared + kSize, kSize, PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                   half_shared + kSize);
  for (const char* buffer : {map_file(kSize, MAP_SHARED, nullptr),
                             map_file(kSize, MAP_PRIVATE, nullptr), half_shared + 1}) {
    assert_false(hits(cache, buffer) || hits(cache, buffer));
  }
}

TEST(memory_that_takes_the_place_of_a_file_is_cached_at_once) {
  auto& cache = open_cache();
  char* pages = map_file(kSize, MAP_SHARED, nullptr);
  assert_false(hits(cache, pages) || hits(cache, pages));
  assert_ok(munmap(pages, kSize));
  assert_true(map_pages_at(pages, kSize));
  put_in_cache(cache, pages);
}

TEST(private_huge_pages_are_cached_until_they_are_unmapped) {
  constexpr size_t kHuge = 2 * MIB;
  constexpr int kFlags = MAP_ANONYMOUS | MAP_HUGETLB | MAP_FIXED;
  if (getenv("WEFT_GUEST") != nullptr) std::ofstream("/proc/sys/vm/nr_hugepages") << 4;
  auto& cache = open_cache();
  char* room = map_pages(2 * kHuge);
  char* pages = room + -reinterpret_cast<uintptr_t>(room) % kHuge;
  for (const int sharing : {MAP_PRIVATE, MAP_SHARED, MAP_PRIVATE}) {
    if (mmap(pages, kHuge, PROT_READ | PROT_WRITE, kFlags | sharing, -1, 0) != pages)
      skip_because("needs two free huge pages of 2 MiB");
    for (const char* buffer : {pages, pages + kSize}) {
      assert_false(hits(cache, buffer));
      if (sharing == MAP_SHARED) assert_false(hits(cache, buffer));
      if (sharing == MAP_PRIVATE) AWAIT(hits(cache, buffer));
    }
  }
}

TEST(a_voucher_finds_only_its_own_entries_and_takes_only_those_away) {
  auto& set = make<CacheSet>(kSize, true);
  auto& cache = open_cache(set);
  const char* pages = map_pages(kSize);
  const char vouchers[2] = {};
  const auto key_with = [&](const void* voucher) {
    return cache.acquire(pages, kSize, Use::kRemoteRead, voucher).value().remote_key();
  };
  const uint32_t keys[] = {key_with(nullptr), key_with(&vouchers[0]), key_with(&vouchers[1])};
  assert_int_equal(key_with(&vouchers[0]), keys[1]);
  assert_int_equal(cache.misses(), 3);
  set.revoke(&vouchers[0]);
  assert_int_equal(key_with(nullptr), keys[0]);
  assert_int_equal(key_with(&vouchers[1]), keys[2]);
  key_with(&vouchers[0]);
  assert_int_equal(cache.misses(), 4);
}

TEST(a_forked_child_inherits_no_entries_and_leaves_its_parents_alone) {
#ifdef __SANITIZE_THREAD__
  skip_because("TSan lets no forked child start a thread");
#endif
  auto& cache = open_cache();
  char* pages = cached_pages(cache);
  const pid_t child = fork();
  if (child == 0) {
    munmap(pages, kSize);  // Nobody hears of it, and only a stale entry could now succeed.
    _exit(cache.acquire(pages, kSize, Use::kRemoteRead) ? 1 : 0);
  }
  int status = -1;
  assert_int_equal(waitpid(child, &status, 0), child);
  assert_int_equal(status, 0);
  assert_true(hits(cache, pages));
  assert_ok(madvise(pages, kSize, MADV_DONTNEED));
  assert_false(hits(cache, pages));
}
