// Every way in which a cached buffer's pages can change, and the two races in hearing of it.
#include "memory/monitor.hpp"

#include <malloc.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <map>
#include <thread>
#include <vector>

#include "memory_fixture.hpp"

namespace {

enum class Stall { kNever, kBeforeReading, kAfterReading };
std::atomic<Stall> stall = Stall::kNever;
std::atomic<bool> stalled = false;

void stall_if(Stall place) {
  while (stall == place) {
    stalled = true;
    usleep(100);
  }
}

void resume_monitor(void* /*unused*/ = nullptr) { stall = Stall::kNever; }

void stall_monitor(Stall place) {
  assert_true(weft::memory::Monitor::shared()->settle());
  stalled = false;
  stall = place;
  defer(resume_monitor, nullptr);
}

/// What the kernel says, in smaps, of the mapping around `address`.
bool is_watched(const void* address) {
  FILE* smaps = fopen("/proc/self/smaps", "re");
  assert_non_null(smaps);
  bool inside = false;
  char line[1024] = "";
  while (fgets(line, sizeof line, smaps) != nullptr && !(inside && strstr(line, "VmFlags:"))) {
    weft::Range mapping;
    if (sscanf(line, "%" SCNxPTR "-%" SCNxPTR, &mapping.begin, &mapping.end) != 2) continue;
    inside = mapping.contains(weft::Range::of(address, 1));
  }
  fclose(smaps);
  return strstr(line, " uw") != nullptr;
}

void replace(char* pages, size_t size = kSize) {
  assert_ok(munmap(pages, size));
  assert_true(map_pages_at(pages, size));
}

/// Runs `body` while the discarding of `watched` has begun and the monitor has yet to read it.
template <typename Body>
void while_unsettled(char* watched, Body body) {
  AWAIT(weft::memory::Monitor::shared()->settle());
  stall_monitor(Stall::kBeforeReading);
  std::thread discarder([watched] { madvise(watched, kSize, MADV_DONTNEED); });
  AWAIT(stalled);
  body();
  resume_monitor();
  discarder.join();
}

/// Acquires and changes random parts of one mapping, and knows which pages each key has. It asserts
/// nothing, so any thread may run it.
class Model {
 public:
  Model(RegistrationCache& cache, uint64_t seed)
      : cache_(cache), seed_(seed), pages_(map_pages(kPages * page_)) {}

  void acquire() {
    // Halves of pages, so that ranges often nest, overlap, share an end and share a page.
    const size_t begin = below(2 * kPages);
    const size_t length = 1 + below(std::min(2 * kPages - begin, below(2) == 0 ? 3 : kPages));
    const weft::Range range = {begin * page_ / 2, (begin + length) * page_ / 2};
    const Use use = below(8) == 0 ? Use::kLocalWrite : Use::kRemoteRead;
    const uint64_t misses = cache_.misses();
    auto registration = cache_.acquire(pages_ + range.begin, range.size(), use);
    if (!registration) {
      ++faults_;
      return;
    }
    Registered& known = keys_[registration->local_key()];
    if (cache_.misses() != misses) known = {range, use, clock_};
    bool is_right = known.use == use && known.range.contains(range);
    for (size_t page = range.begin / page_; page * page_ < range.end; ++page) {
      is_right = is_right && changed_[page] <= known.when;
    }
    if (!is_right) ++faults_;
    if (below(32) == 0) registration->evict();
    if (below(4) == 0) held_[below(std::size(held_))] = *std::move(registration);
  }

  void step() {
    if (below(6) != 0) return acquire();
    const size_t page = below(kPages);
    char* start = pages_ + page * page_;
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    const bool done = below(2) == 0
                          ? madvise(start, page_, MADV_DONTNEED) == 0
                          : mmap(start, page_, PROT_READ | PROT_WRITE, kFlags, -1, 0) == start;
    if (!done) ++faults_;
    changed_[page] = ++clock_;
  }

  size_t faults() const { return faults_; }

 private:
  static constexpr size_t kPages = 16;

  struct Registered {
    weft::Range range;
    Use use = Use::kLocalRead;
    uint64_t when = 0;
  };

  size_t below(size_t limit) { return next_random(&seed_) % limit; }

  RegistrationCache& cache_;
  uint64_t seed_;
  size_t page_ = static_cast<size_t>(getpagesize());
  char* pages_;
  uint64_t clock_ = 0;
  uint64_t changed_[kPages] = {};
  std::map<uint32_t, Registered> keys_;
  Registration held_[3];
  size_t faults_ = 0;
};

}  // namespace

// The linker sends the monitor's calls here. Nothing else makes them once it has started.
extern "C" int __real_poll(pollfd* descriptors, nfds_t count, int timeout);
extern "C" int __wrap_poll(pollfd* descriptors, nfds_t count, int timeout) {
  const int result = __real_poll(descriptors, count, timeout);
  stall_if(Stall::kBeforeReading);
  return result;
}

extern "C" ssize_t __real_read(int descriptor, void* buffer, size_t size);
extern "C" ssize_t __wrap_read(int descriptor, void* buffer, size_t size) {
  const ssize_t result = __real_read(descriptor, buffer, size);
  stall_if(Stall::kAfterReading);
  return result;
}

TEST(unmapped_pages_are_forgotten_and_their_successors_watched) {
  auto& cache = open_cache();
  char* pages = cached_pages(cache);
  for (int round = 0; round < 3; ++round) {
    replace(pages);
    put_in_cache(cache, pages);
  }
}

TEST(pages_that_are_mapped_over_are_forgotten) {
  auto& cache = open_cache();
  char* pages = cached_pages(cache, 3 * kSize);
  assert_ptr_equal(
      mmap(pages + kSize, kSize, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
      pages + kSize);
  put_in_cache(cache, pages, 3 * kSize);
}

TEST(discarded_pages_are_forgotten_and_their_neighbours_kept) {
  auto& cache = open_cache();
  char* pages = map_pages(3 * kSize);
  for (size_t i = 0; i < 3; ++i) put_in_cache(cache, pages + i * kSize);
  for (const int advice : {MADV_DONTNEED, MADV_FREE}) {
    assert_ok(madvise(pages + kSize, kSize, advice));
    assert_true(hits(cache, pages) && hits(cache, pages + 2 * kSize));
    put_in_cache(cache, pages + kSize);
  }
}

TEST(a_move_is_heard_at_both_ends) {
  auto& cache = open_cache();
  for (const int flags : {0, MREMAP_DONTUNMAP}) {
    char* from = cached_pages(cache);
    char* to = cached_pages(cache);
    assert_ptr_equal(mremap(from, kSize, kSize, MREMAP_MAYMOVE | MREMAP_FIXED | flags, to), to);
    if (flags == 0) assert_true(map_pages_at(from, kSize));
    put_in_cache(cache, from);
    put_in_cache(cache, to);
  }
}

TEST(a_mapping_that_is_cached_in_part_can_still_be_moved_and_grown) {
  auto& cache = open_cache();
  char* from = map_pages(3 * kSize);
  char* to = map_pages(4 * kSize);
  put_in_cache(cache, from + kSize);
  assert_ptr_equal(mremap(from, 3 * kSize, 4 * kSize, MREMAP_MAYMOVE | MREMAP_FIXED, to), to);
  assert_true(map_pages_at(from, 3 * kSize));
}

TEST(a_shrunk_mapping_is_forgotten) {
  auto& cache = open_cache();
  char* pages = cached_pages(cache, 2 * kSize);
  assert_ptr_equal(mremap(pages, 2 * kSize, kSize, 0), pages);
  assert_ptr_equal(mremap(pages, kSize, 2 * kSize, 0), pages);
  put_in_cache(cache, pages, 2 * kSize);
}

TEST(an_unsettled_lookup_in_the_overlap_of_two_entries_hides_neither_from_a_change) {
  auto& cache = open_cache();
  // The look-up ends inside both entries, and then where the first one does.
  for (const size_t size : {kSize, 2 * kSize}) {
    char* other = cached_pages(cache);
    char* pages = map_pages(7 * kSize);
    put_in_cache(cache, pages, 5 * kSize);
    put_in_cache(cache, pages + 2 * kSize, 5 * kSize);
    bool hit = true;
    while_unsettled(other, [&] { hit = hits(cache, pages + 3 * kSize, size); });
    assert_false(hit);
    replace(pages + 2 * kSize);
    assert_false(hits(cache, pages + 2 * kSize, 5 * kSize));
  }
}

TEST(nested_and_overlapping_ranges_agree_with_a_model) {
  auto& cache = open_cache();
  char* other = map_pages(kSize);
  const Registration watcher = hold(open_cache(), other);
  auto& model = make<Model>(std::ref(cache), 1);
  for (size_t round = 0; round < scaled(60, 2000); ++round) {
    for (int step = 0; step < 30; ++step) model.step();
    while_unsettled(other, [&] {
      for (int step = 0; step < 3; ++step) model.acquire();
    });
  }
  assert_int_equal(model.faults(), 0);
  assert_true(cache.hits() > 0);
}

TEST(caches_in_several_threads_agree_with_their_models) {
  std::vector<Model*> models;
  // The smaller caches also have to make room.
  for (const size_t limit : {kSize, 2 * kSize, 64 * MIB, 64 * MIB}) {
    models.push_back(&make<Model>(std::ref(open_cache(limit)), models.size() + 2));
  }
  std::vector<std::thread> threads;
  threads.reserve(models.size());
  for (Model* model : models) {
    threads.emplace_back([model, steps = scaled(1500, 50000)] {
      for (size_t step = 0; step < steps; ++step) model->step();
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const Model* model : models) assert_int_equal(model->faults(), 0);
}

TEST(a_trimmed_heap_is_forgotten) {
  auto& cache = open_cache();
  cached_pages(cache);  // So that malloc has grown the heap by now, if it must.
  constexpr intptr_t kGrowth = 2 * kSize;
  char* top = static_cast<char*>(sbrk(kGrowth));
  put_in_cache(cache, top + kSize);
  assert_ptr_equal(sbrk(-kGrowth), top + kGrowth);
  assert_ptr_equal(sbrk(kGrowth), top);
  assert_false(hits(cache, top + kSize));
}

TEST(a_change_of_protection_keeps_the_entry_and_the_watch) {
  auto& cache = open_cache();
  char* pages = cached_pages(cache, 2 * kSize);
  assert_ok(mprotect(pages + kSize, kSize, PROT_READ));
  assert_true(hits(cache, pages, 2 * kSize));
  replace(pages + kSize);
  assert_false(hits(cache, pages, 2 * kSize));
}

TEST(a_held_entry_that_changes_serves_nobody_new) {
  auto& cache = open_cache();
  char* pages = map_pages(kSize);
  const Registration holder = hold(cache, pages);
  replace(pages);
  assert_int_not_equal(hold(cache, pages).remote_key(), holder.remote_key());
}

TEST(a_watch_ends_with_its_last_entry_in_any_domain) {
  auto& first = open_cache();
  auto& second = open_cache();
  char* pages = cached_pages(first, 2 * kSize);
  put_in_cache(second, pages + kSize);
  assert_true(first.trim());
  assert_true(is_watched(pages + kSize));
  assert_ok(madvise(pages + kSize, kSize, MADV_DONTNEED));
  put_in_cache(second, pages + kSize);
  assert_true(second.trim());
  assert_false(is_watched(pages) || is_watched(pages + kSize));
}

TEST(a_stale_entry_in_one_domain_does_not_end_the_watch_of_another) {
  auto& first = open_cache();
  auto& second = open_cache();
  char* pages = cached_pages(first);
  replace(pages);
  put_in_cache(second, pages);
  assert_true(first.trim());
  replace(pages);
  assert_false(hits(second, pages));
}

TEST(a_cache_that_has_missed_part_of_the_log_forgets_everything) {
  auto& cache = open_cache();
  char* quiet = cached_pages(cache);
  char* busy = cached_pages(cache);
  assert_ok(madvise(quiet, kSize, MADV_DONTNEED));
  for (size_t i = 0; i < weft::memory::Monitor::kLogSize; ++i) {
    assert_ok(madvise(busy, kSize, MADV_DONTNEED));
  }
  put_in_cache(cache, quiet);
}

TEST(a_change_that_was_read_but_not_yet_logged_is_no_hit) {
  auto& cache = open_cache();
  char* pages = cached_pages(cache);
  stall_monitor(Stall::kAfterReading);
  replace(pages);
  std::thread resumer([] {
    usleep(200'000);  // Time for a cache that doesn't wait to give the wrong answer.
    resume_monitor();
  });
  const bool hit = hits(cache, pages);
  resumer.join();
  assert_false(hit);
}

TEST(an_address_reused_before_its_unmapping_was_read_is_no_hit) {
  auto& cache = open_cache();
  char* pages = cached_pages(cache);
  stall_monitor(Stall::kBeforeReading);
  std::thread unmapper([pages] { munmap(pages, kSize); });
  AWAIT(stalled && map_pages_at(pages, kSize));
  const bool hit = hits(cache, pages);
  resume_monitor();
  unmapper.join();
  assert_false(hit);
}

// malloc unmaps and trims with its own locks held, and a cache frees with the monitor's held.
TEST(threads_that_free_cached_buffers_never_deadlock) {
  RegistrationCache* caches[] = {&open_cache(), &open_cache(), &open_cache()};
  std::atomic<size_t> registered = 0;
  constexpr size_t kRounds = 200;
  malloc_trim(0);  // Under a sanitizer this is glibc's malloc's first use, which must not race.
  std::thread threads[std::size(caches)];
  for (size_t i = 0; i < std::size(caches); ++i) {
    threads[i] = std::thread([&registered, cache = caches[i], seed = uint64_t{i}]() mutable {
      for (size_t round = 0; round < kRounds; ++round) {
        const size_t size = 1 + next_random(&seed) % (8 * kSize);
        void* buffer = calloc(1, size);
        if (cache->acquire(buffer, size, Use::kLocalWrite)) ++registered;
        free(buffer);
        malloc_trim(0);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  assert_int_equal(registered, std::size(caches) * kRounds);
}
