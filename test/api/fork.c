// fork and system while messages are in flight.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

enum { kLength = 120 };
static const size_t kCachedSize = 256 * KIB;

struct traffic {
  struct pair pair;
  struct stream* a;
  struct stream* b;
};

/// Returns with operations outstanding, and their buffers in the cache.
static struct traffic start_traffic(enum fi_progress progress) {
  const struct pair pair = open_pair(OPTIONS(.progress = progress));
  const struct traffic traffic = {pair, open_stream(pair.a, kLength), open_stream(pair.b, kLength)};
  run_streams(traffic.a, traffic.b, kLength / 3);
  return traffic;
}

static struct process* fork_child(void (*body)(const struct traffic*),
                                  const struct traffic* traffic) {
  struct process* child = blank(sizeof *child);
  child->id = fork();
  assert_true(child->id >= 0);
  if (child->id != 0) return child;
  setenv("CMOCKA_TEST_ABORT", "1", 1);  // Or a failure would go on to the next case.
  alarm(120);
  traffic->pair.a->asleep = traffic->pair.b->asleep = true;  // They are the parent's.
  body(traffic);
  _exit(0);
}

static void overwrite_buffers_and_stop(const struct traffic* traffic) {
  for (size_t slot = 0; slot < kStreamWindow; ++slot) {
    memset(traffic->a->sends.buffers[slot], 0, 64 * KIB);
    memset(traffic->b->receives.buffers[slot], 0, 64 * KIB);
  }
  raise(SIGSTOP);
}

// While the child lives, a page that it shared would be copied as soon as the parent wrote to it.
TEST(traffic_goes_on_beside_a_forked_child) {
  const struct traffic traffic = start_traffic(FI_PROGRESS_MANUAL);
  struct process* child = fork_child(overwrite_buffers_and_stop, &traffic);
  int status = 0;
  assert_returns(waitpid(child->id, &status, WUNTRACED), child->id);
  assert_true(WIFSTOPPED(status));
  defer((void (*)(void*))kill_child, child);
  finish_streams(traffic.a, traffic.b);
}

// A forked child has lost its parent's threads, so LeakSanitizer takes all they held for leaks.
static bool is_exiting_child;
int __lsan_is_turned_off(void) { return is_exiting_child; }

static void exit_normally(const struct traffic* traffic) {
  (void)traffic;
  is_exiting_child = true;
  exit(0);  // Runs libfabric's destructor, and so weft's.
}

TEST(a_child_that_exits_takes_nothing_of_its_parents_along) {
  const enum fi_progress kinds[] = {FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO};
  for (size_t i = 0; i < COUNT_OF(kinds); ++i) {
    const struct traffic traffic = start_traffic(kinds[i]);
    join_child(fork_child(exit_normally, &traffic));
    finish_streams(traffic.a, traffic.b);
    assert_int_equal(statistics_of(traffic.pair.a).reconnects, 0);
    clean_up();
  }
}

static void run_traffic_of_its_own(const struct traffic* parents) {
  (void)parents;
  const struct traffic own = start_traffic(FI_PROGRESS_MANUAL);
  finish_streams(own.a, own.b);
  // The streams' buffers together are more than the cache keeps under an ordinary lock limit.
  char* buffer = blank(2 * kCachedSize);
  for (int round = 0; round < 2; ++round) {
    POST(fi_recv(own.pair.b->ep, buffer + kCachedSize, kCachedSize, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_send(own.pair.a->ep, buffer, kCachedSize, NULL, own.pair.a->peer, NULL));
    expect_completion(own.pair.b->rx_cq, NULL);
    expect_completion(own.pair.a->tx_cq, NULL);
  }
  assert_int_equal(statistics_of(own.pair.a).cache_hits > 0, has_userfaultfd());
  close_node(own.pair.a);
  close_node(own.pair.b);
}

TEST(a_forked_child_can_open_its_own_fabric) {
  const struct traffic traffic = start_traffic(FI_PROGRESS_MANUAL);
  struct process* child = fork_child(run_traffic_of_its_own, &traffic);
  run_streams(traffic.a, traffic.b, 2 * kLength / 3);
  join_child(child);
  finish_streams(traffic.a, traffic.b);
}

TEST(system_leaves_traffic_alone_and_passes_on_no_descriptor) {
  set_variable("LD_PRELOAD", "");  // A shell can't load a softnic that was built with sanitizers.
  const struct traffic traffic = start_traffic(FI_PROGRESS_AUTO);
  assert_int_equal(system("! ls -l /proc/self/fd | grep -E 'anon_inode|infiniband'"), 0);
  finish_streams(traffic.a, traffic.b);
}
