// A transfer uses a buffer's present pages, whatever has happened to those that it had before.
// softnic follows addresses, so there only the cache's counts can show a stale registration.
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../seccomp.h"
#include "support.h"

static const size_t kSize = 192 * KIB;  // By rendezvous, and three pages at the least.
static const size_t kThird = 64 * KIB;

enum role { kSendSource, kWriteSource, kReceiveTarget, kReadTarget, kRoles };

/// Node a uses the buffer under test, and b a region that stays as it is.
struct rig {
  struct pair pair;
  struct region* far;
  uint64_t seed;
};

static struct rig open_rig(void) {
  const struct pair pair = open_pair(OPTIONS(.caps = FI_MSG | FI_RMA));
  return (struct rig){pair, expose(pair.b, kSize)};
}

static void send_between(struct node* from, const char* source, struct node* to, char* target) {
  POST(fi_recv(to->ep, target, kSize, NULL, FI_ADDR_UNSPEC, NULL));
  POST(fi_send(from->ep, source, kSize, NULL, from->peer, NULL));
  expect_completion(to->rx_cq, NULL);
  expect_completion(from->tx_cq, NULL);
}

/// Moves the bytes of the rig's seed to or from `buffer`, and checks them.
static void move(const struct rig* rig, enum role role, char* buffer) {
  struct node* a = rig->pair.a;
  const struct region* far = rig->far;
  if (role == kSendSource) {
    send_between(a, buffer, rig->pair.b, far->bytes);
  } else if (role == kReceiveTarget) {
    send_between(rig->pair.b, far->bytes, a, buffer);
  } else {
    POST(role == kReadTarget
             ? fi_read(a->ep, buffer, kSize, NULL, a->peer, far->address, far->key, NULL)
             : fi_write(a->ep, buffer, kSize, NULL, a->peer, far->address, far->key, NULL));
    expect_completion(a->tx_cq, NULL);
  }
  assert_pattern(role < kReceiveTarget ? far->bytes : buffer, kSize, rig->seed);
}

/// Moves new bytes. True if that took no new registration.
static bool transfer(struct rig* rig, enum role role, char* buffer) {
  const uint64_t misses = statistics_of(rig->pair.a).cache_misses;
  fill_pattern(role < kReceiveTarget ? buffer : rig->far->bytes, kSize, ++rig->seed);
  move(rig, role, buffer);
  return statistics_of(rig->pair.a).cache_misses == misses;
}

static void check_change_with(void (*change)(char*), bool cached) {
  struct rig rig = open_rig();
  for (enum role role = 0; role < kRoles; ++role) {
    char* buffer = map_pages(kSize);
    transfer(&rig, role, buffer);
    assert_int_equal(transfer(&rig, role, buffer), cached);
    change(buffer);
    assert_false(transfer(&rig, role, buffer));
  }
}

static void check_change(void (*change)(char*)) { check_change_with(change, has_userfaultfd()); }

static void unmap_and_map(char* buffer) {
  assert_ok(munmap(buffer, kSize));
  assert_true(map_pages_at(buffer, kSize));
}

TEST(a_transfer_after_munmap_and_mmap_uses_the_new_pages) { check_change(unmap_and_map); }

static void map_over_the_middle(char* buffer) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  assert_ptr_equal(mmap(buffer + kThird, kThird, PROT_READ | PROT_WRITE, flags, -1, 0),
                   buffer + kThird);
}

TEST(a_transfer_after_mmap_over_a_part_uses_the_new_pages) { check_change(map_over_the_middle); }

static void move_pages(char* from, char* to, size_t size) {
  assert_ptr_equal(mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to), to);
}

static void move_away(char* buffer) {
  move_pages(buffer, map_pages(kSize), kSize);
  assert_true(map_pages_at(buffer, kSize));
}

TEST(a_transfer_after_the_pages_moved_away_uses_their_successors) { check_change(move_away); }

static void move_others_in(char* buffer) { move_pages(map_pages(kThird), buffer, kThird); }

TEST(a_transfer_after_other_pages_moved_in_uses_those) { check_change(move_others_in); }

static void shrink_and_grow(char* buffer) {
  assert_ptr_equal(mremap(buffer, kSize, kThird, 0), buffer);
  assert_ptr_equal(mremap(buffer, kThird, kSize, 0), buffer);
}

TEST(a_transfer_after_shrinking_and_growing_uses_the_new_pages) { check_change(shrink_and_grow); }

static void discard_the_end(char* buffer) {
  assert_ok(madvise(buffer + kSize - kThird, kThird, MADV_DONTNEED));
}

TEST(a_transfer_after_a_discard_uses_the_new_pages) { check_change(discard_the_end); }

TEST(buffers_that_malloc_trims_and_reuses_carry_their_present_bytes) {
  struct rig rig = open_rig();
  for (size_t round = 0; round < 3 * (size_t)kRoles; ++round) {
    char* buffer = malloc(kSize);
    assert_non_null(buffer);
    transfer(&rig, round % kRoles, buffer);
    free(buffer);
    malloc_trim(0);
  }
}

TEST(a_buffer_on_the_stack_carries_its_present_bytes) {
  struct rig rig = open_rig();
  char buffer[kSize];
  for (size_t round = 0; round < 2 * (size_t)kRoles; ++round) {
    transfer(&rig, round % kRoles, buffer);
  }
}

TEST(a_buffer_in_huge_pages_follows_a_discard) {
  struct rig rig = open_rig();
  char* pages = map_pages(4 * MIB);
  if (madvise(pages, 4 * MIB, MADV_HUGEPAGE) != 0) skip_because("needs transparent huge pages");
  char* buffer = pages + -(uintptr_t)pages % (2 * MIB);
  for (enum role role = 0; role < kRoles; ++role) {
    assert_ok(madvise(pages, 4 * MIB, MADV_DONTNEED));
    transfer(&rig, role, buffer);
    discard_the_end(buffer);
    assert_false(transfer(&rig, role, buffer));
  }
}

/// Null tells the unmapper to return.
static char* _Atomic doomed;
static char idle;

static void* unmap_on_request(void* unused) {
  for (char* buffer; (buffer = atomic_exchange(&doomed, &idle));) {
    if (buffer == &idle) {
      sched_yield();
    } else {
      munmap(buffer, kSize);
    }
  }
  return unused;
}

static void stop_unmapper(void* thread) {
  doomed = NULL;
  pthread_join(*(pthread_t*)thread, NULL);
}

TEST(an_address_that_another_thread_is_still_unmapping_carries_the_new_bytes) {
  struct rig rig = open_rig();
  char* buffer = map_pages(kSize);
  for (enum role role = 0; role < kRoles; ++role) transfer(&rig, role, buffer);
  pthread_t* thread = blank(sizeof *thread);
  doomed = &idle;
  assert_ok(pthread_create(thread, NULL, unmap_on_request, NULL));
  defer(stop_unmapper, thread);
  for (size_t round = 0; round < 40; ++round) {
    doomed = buffer;
    AWAIT(map_pages_at(buffer, kSize));
    assert_false(transfer(&rig, round % kRoles, buffer));
  }
}

static atomic_bool started;
static atomic_bool discarding;

static long discard_repeatedly(void* buffer) {
  while (!started) sched_yield();
  while (discarding) madvise(buffer, kSize, MADV_DONTNEED);
  return 0;
}

static void stop_discarding(void* unused) {
  (void)unused;
  discarding = false;
  started = true;
}

/// Sends new bytes, and checks them. True if that took no new registration.
static bool send_range(struct rig* rig, char* source, size_t size, char* target) {
  struct node* a = rig->pair.a;
  const uint64_t misses = statistics_of(a).cache_misses;
  fill_pattern(source, size, ++rig->seed);
  POST(fi_recv(rig->pair.b->ep, target, size, NULL, FI_ADDR_UNSPEC, NULL));
  POST(fi_send(a->ep, source, size, NULL, a->peer, NULL));
  expect_completion(rig->pair.b->rx_cq, NULL);
  expect_completion(a->tx_cq, NULL);
  assert_pattern(target, size, rig->seed);
  return statistics_of(a).cache_misses == misses;
}

TEST(overlapping_buffers_follow_a_change_after_other_threads_discarded_memory) {
  enum { kThreads = 8 };
  struct rig rig = open_rig();
  char* target = blank(2 * MIB);
  char* others = map_pages(kThreads * kSize);
  defer(stop_discarding, NULL);
  for (int round = 0; round < 3; ++round) {
    char* first = map_pages(3 * MIB);
    char* second = first + MIB;
    send_range(&rig, others, kThreads * kSize, target);
    send_range(&rig, first, 2 * MIB, target);
    send_range(&rig, second, 2 * MIB, target);

    // The threads' changes keep the cache from trusting its entries, which shows as a miss.
    struct worker* workers[kThreads];
    started = false;
    discarding = true;
    for (size_t i = 0; i < kThreads; ++i) {
      workers[i] = start_worker(discard_repeatedly, others + i * kSize);
    }
    started = true;
    for (int sent = 0; sent < 50 && send_range(&rig, second + kSize, kSize, target);) ++sent;
    discarding = false;
    for (size_t i = 0; i < kThreads; ++i) join_worker(workers[i]);

    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    assert_ptr_equal(mmap(second, getpagesize(), PROT_READ | PROT_WRITE, flags, -1, 0), second);
    assert_false(send_range(&rig, second, 2 * MIB, target));
  }
}

TEST(a_read_only_buffer_can_be_sent_and_follows_later_writes) {
  struct rig rig = open_rig();
  for (enum role role = 0; role < kReceiveTarget; ++role) {
    char* buffer = map_pages(kSize);
    for (int round = 0; round < 2; ++round) {
      fill_pattern(buffer, kSize, ++rig.seed);
      assert_ok(mprotect(buffer, kSize, PROT_READ));
      move(&rig, role, buffer);
      assert_ok(mprotect(buffer, kSize, PROT_READ | PROT_WRITE));
    }
  }
}

// Until it is written, such a buffer is the kernel's one page of zeros, over and over.
TEST(a_buffer_that_was_sent_untouched_carries_what_is_then_written_to_it) {
  struct rig rig = open_rig();
  char* buffer = map_pages(kSize);
  fill_pattern(rig.far->bytes, kSize, 99);
  send_between(rig.pair.a, buffer, rig.pair.b, rig.far->bytes);
  assert_blank(rig.far->bytes, kSize);
  transfer(&rig, kSendSource, buffer);
}

TEST(a_file_backed_buffer_follows_the_truncation_of_its_file) {
  struct rig rig = open_rig();
  const int sharings[] = {MAP_SHARED, MAP_PRIVATE};
  for (size_t i = 0; i < COUNT_OF(sharings); ++i) {
    int file = -1;
    char* buffer = map_file(kSize, sharings[i], &file);
    for (enum role role = 0; role < kRoles; ++role) {
      transfer(&rig, role, buffer);
      assert_ok(ftruncate(file, 0));
      assert_ok(ftruncate(file, (off_t)kSize));
      assert_false(transfer(&rig, role, buffer));
    }
  }
}

// Linux may refuse to pin such pages, in which case weft copies.
TEST(a_read_only_mapping_of_a_file_can_be_sent) {
  struct rig rig = open_rig();
  int file = -1;
  char* writable = map_file(kSize, MAP_SHARED, &file);
  char* view = map_pages(kSize);
  assert_ptr_equal(mmap(view, kSize, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0), view);
  for (enum role role = 0; role < kReceiveTarget; ++role) {
    fill_pattern(writable, kSize, ++rig.seed);
    move(&rig, role, view);
  }
}

static void transfer_without_userfaultfd(struct process* parent) {
  (void)parent;
  assert_ok(deny_system_call(SYS_userfaultfd));
  capture_log();
  check_change_with(unmap_and_map, false);
  assert_int_equal(times_logged("no registration cache"), 1);
  assert_int_equal(times_logged("seccomp"), 1);
  assert_int_equal(warnings_logged(), 1);
}

TEST(without_userfaultfd_every_transfer_registers_anew) {
  join_child(start_child(transfer_without_userfaultfd));
}

TEST(a_cache_size_of_zero_has_every_transfer_register_anew) {
  set_variable("FI_WEFT_CACHE_SIZE", "0");
  check_change_with(unmap_and_map, false);
}
