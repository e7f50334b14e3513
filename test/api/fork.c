// fork and system while messages are in flight.
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"
#include "support/traffic.h"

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

static struct process* fork_with(void (*body)(const struct traffic*),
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
  struct process* child = fork_with(overwrite_buffers_and_stop, &traffic);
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
    join_child(fork_with(exit_normally, &traffic));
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
  assert_int_equal(statistics_of(own.pair.a).cache_hits > 0,
                   has_userfaultfd() && !is_shared_memory_run());
  close_node(own.pair.a);
  close_node(own.pair.b);
}

TEST(a_forked_child_can_open_its_own_fabric) {
  const struct traffic traffic = start_traffic(FI_PROGRESS_MANUAL);
  struct process* child = fork_with(run_traffic_of_its_own, &traffic);
  run_streams(traffic.a, traffic.b, 2 * kLength / 3);
  join_child(child);
  finish_streams(traffic.a, traffic.b);
}

static void close_what_it_inherited(const struct traffic* traffic) {
  struct node* node = traffic->pair.a;
  fi_close(&node->pep->fid);
  fi_close(&node->av->fid);
}

TEST(a_child_that_closes_inherited_objects_leaves_its_parents_open) {
  struct node* node = open_listener(OPTIONS(.caps = FI_MSG));
  char name[32];
  (void)snprintf(name, sizeof name, "fork %d", getpid());
  assert_ok(fi_av_open(node->domain, &(struct fi_av_attr){.name = name}, &node->av, NULL));
  join_child(fork_with(close_what_it_inherited, &(struct traffic){.pair = {node, node}}));

  extra_av(node, &(struct fi_av_attr){.name = name, .flags = FI_READ});
  const struct name listener = name_of(node);
  open_caller(OPTIONS(.caps = FI_MSG), &listener, NULL, 0);
  expect_event(node->eq, FI_CONNREQ);
}

static atomic_bool reopening;

static long reopen_repeatedly(void* info) {
  long result = 0;
  while (reopening && result == 0) {
    struct fid_fabric* fabric = NULL;
    struct fid_domain* domain = NULL;
    result = fi_fabric(((struct fi_info*)info)->fabric_attr, &fabric, NULL);
    if (result == 0) result = fi_domain(fabric, info, &domain, NULL);
    if (domain) fi_close(&domain->fid);
    if (fabric) fi_close(&fabric->fid);
  }
  return result;
}

static void stop_reopening(void* worker) {
  reopening = false;
  assert_ok(join_worker(worker));
}

static void pass_a_message_of_its_own(const struct traffic* parents) {
  (void)parents;
  open_linked_pair(OPTIONS());
}

TEST(a_child_can_open_a_fabric_whatever_its_parents_other_threads_were_doing) {
  const char* sanitizer = getenv("WEFT_SANITIZER");
  if (sanitizer && *sanitizer) skip_because("a sanitizer's own locks may be held across a fork");
  struct fi_info* info = get_info(OPTIONS());
  defer((void (*)(void*))fi_freeinfo, info);
  struct node none = {0};
  reopening = true;
  defer(stop_reopening, start_worker(reopen_repeatedly, info));
  for (size_t round = 0; round < scaled(20, 300); ++round) {
    join_child(fork_with(pass_a_message_of_its_own, &(struct traffic){.pair = {&none, &none}}));
  }
}

TEST(system_leaves_traffic_alone_and_passes_on_no_descriptor) {
  set_variable("LD_PRELOAD", "");  // A shell can't load a softnic that was built with sanitizers.
  const struct traffic traffic = start_traffic(FI_PROGRESS_AUTO);
  assert_int_equal(system("! ls -l /proc/self/fd | grep -E 'anon_inode|infiniband'"), 0);
  finish_streams(traffic.a, traffic.b);
}
