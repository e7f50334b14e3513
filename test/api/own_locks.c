// Threads that have their own endpoint and CQ share no lock, and what they do share stays safe. The
// program stands in front of libc to see which mutexes weft takes.
#include <complex.h>
#include <dlfcn.h>
#include <rdma/fi_trigger.h>
#include <sched.h>
#include <stdatomic.h>

#include "support/traffic.h"

enum { kThreads = 2, kContextBits = 1, kMostLocks = 256, kSums = 500 };
/// Longer than two of the engine's ticks.
static const int64_t kTrafficMs = 600;
static const int64_t kPatienceMs = 60000;
static const uint64_t kCaps = FI_TAGGED | FI_RMA | FI_ATOMIC;

/// The mutexes that one thread has taken, and from where.
struct locks {
  size_t count;
  struct {
    const void* mutex;
    const void* caller;
  } taken[kMostLocks];
};

static _Thread_local struct locks* recording;

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
static const bool kSeesLocks = false;
#else
static const bool kSeesLocks = true;

static void record(const void* mutex, const void* caller) {
  if (!recording || recording->count == kMostLocks) return;
  for (size_t i = 0; i < recording->count; ++i) {
    if (recording->taken[i].mutex == mutex && recording->taken[i].caller == caller) return;
  }
  recording->taken[recording->count].mutex = mutex;
  recording->taken[recording->count++].caller = caller;
}

#define INTERPOSE(name)                                             \
  int name(pthread_mutex_t* mutex) {                                \
    static int (*_Atomic next)(pthread_mutex_t*);                   \
    if (!next) next = (__typeof__(&(name)))dlsym(RTLD_NEXT, #name); \
    record(mutex, __builtin_return_address(0));                     \
    return next(mutex);                                             \
  }
INTERPOSE(pthread_mutex_lock)     // NOLINT(readability-inconsistent-declaration-parameter-name)
INTERPOSE(pthread_mutex_trylock)  // NOLINT(readability-inconsistent-declaration-parameter-name)
#endif

/// One thread's endpoint, which talks to itself.
struct lane {
  struct fid_ep* transmit;
  struct fid_ep* receive;
  struct fid_cq* cq;
  fi_addr_t self;
  char* source;
  char* sink;
  const struct region* region;
  atomic_int pending;  ///< With a shared CQ, the other thread may read our completions.
  atomic_long rounds;
  struct locks locks;
  struct rig* rig;
};

struct rig {
  struct node* node;
  struct lane lanes[kThreads];
  struct worker* workers[kThreads];
  atomic_bool stopping;
};

static void poll_lane(const struct lane* lane, long* failure) {
  struct fi_cq_tagged_entry entry;
  const ssize_t count = fi_cq_read(lane->cq, &entry, 1);
  if (count == 1) --((struct lane*)entry.op_context)->pending;
  if (count == -FI_EAGAIN) sched_yield();
  if (count < 0 && count != -FI_EAGAIN) *failure = count;
}

// A worker must assert nothing, so these return its first failure.
#define START(lane, call)                                                    \
  do {                                                                       \
    ++(lane)->pending;                                                       \
    long result;                                                             \
    while ((result = (call)) == -FI_EAGAIN) fi_cq_read((lane)->cq, NULL, 0); \
    if (result != 0) return result;                                          \
  } while (0)

static long finish(struct lane* lane) {
  long failure = 0;
  for (const int64_t start = now_ms(); lane->pending != 0 && failure == 0;) {
    if (now_ms() - start > kPatienceMs) return -FI_ETIMEDOUT;
    poll_lane(lane, &failure);
  }
  return failure;
}

static long pass(struct lane* lane, size_t size, uint64_t flags) {
  const struct iovec piece = {lane->source, size};
  const struct fi_msg_tagged message = {
      .msg_iov = &piece, .iov_count = 1, .addr = lane->self, .context = lane};
  memset(lane->sink, 0, size);
  START(lane, fi_trecv(lane->receive, lane->sink, size, NULL, FI_ADDR_UNSPEC, 0, 0, lane));
  START(lane, fi_tsendmsg(lane->transmit, &message, flags));
  const long failure = finish(lane);
  if (failure != 0) return failure;
  return memcmp(lane->sink, lane->source, size) == 0 ? 0 : -FI_EIO;
}

static long access_memory(struct lane* lane, size_t size) {
  const struct region* region = lane->region;
  START(lane, fi_write(lane->transmit, lane->source, size, NULL, lane->self, region->address,
                       region->key, lane));
  const long failure = finish(lane);
  if (failure != 0) return failure;
  START(lane, fi_read(lane->transmit, lane->sink, size, NULL, lane->self, region->address,
                      region->key, lane));
  return finish(lane);
}

static long run_round(struct lane* lane) {
  long failure = fi_cancel(&lane->receive->fid, lane);
  FOR_EACH_PROTOCOL(size) {
    if (failure == 0) failure = pass(lane, size, 0);
    if (failure == 0) failure = pass(lane, size, FI_DELIVERY_COMPLETE);
    if (failure == 0) failure = access_memory(lane, size);
  }
  ++lane->rounds;
  return failure;
}

static long run_traffic(void* argument) {
  struct lane* lane = argument;
  long failure = run_round(lane);  // It connects, and fills the registration cache.
  if (failure == 0) failure = run_round(lane);
  recording = &lane->locks;
  while (failure == 0 && !lane->rig->stopping) failure = run_round(lane);
  recording = NULL;
  return failure;
}

static struct fid_cq* own_cq(struct node* node) {
  struct fid_cq** cq = closed_at_end();
  return *cq = open_cq(node);
}

static struct fid_ep* open_bound(struct node* node, struct fid_cq* cq) {
  struct fid_ep** ep = closed_at_end();
  assert_ok(fi_endpoint(node->domain, node->info, ep, NULL));
  assert_ok(fi_ep_bind(*ep, &node->av->fid, 0));
  assert_ok(fi_ep_bind(*ep, &cq->fid, FI_TRANSMIT | FI_RECV));
  return *ep;
}

static struct rig* open_rig(struct options options) {
  struct rig* rig = blank(sizeof *rig);
  options.threading = FI_THREAD_SAFE;
  rig->node = open_resources(options);
  for (struct lane* lane = rig->lanes; lane != rig->lanes + kThreads; ++lane) {
    lane->rig = rig;
    lane->source = patterned(kRendezvousSize, (uint64_t)(lane - rig->lanes));
    lane->sink = blank(kRendezvousSize);
    lane->region = expose(rig->node, kRendezvousSize);
  }
  return rig;
}

static struct rig* open_endpoints(uint64_t caps, bool shares_cq) {
  struct rig* rig = open_rig(OPTIONS(.caps = caps));
  for (struct lane* lane = rig->lanes; lane != rig->lanes + kThreads; ++lane) {
    lane->cq = shares_cq ? rig->node->tx_cq : own_cq(rig->node);
    lane->transmit = lane->receive = open_bound(rig->node, lane->cq);
    assert_ok(fi_enable(lane->transmit));
    const struct name name = name_of_fid(&lane->transmit->fid);
    lane->self = insert_name(rig->node, &name);
  }
  return rig;
}

static void ask_for_contexts(struct fi_info* hints) {
  hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = kThreads;
}

static struct rig* open_contexts(void) {
  struct rig* rig = open_rig(OPTIONS(.caps = kCaps | FI_NAMED_RX_CTX, .adjust = ask_for_contexts));
  struct node* node = rig->node;
  CLOSE(node->av);
  struct fi_av_attr av_attr = {.type = FI_AV_TABLE, .rx_ctx_bits = kContextBits};
  assert_ok(fi_av_open(node->domain, &av_attr, &node->av, NULL));
  assert_ok(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
  assert_ok(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));
  assert_ok(fi_enable(node->ep));
  const fi_addr_t self = insert_node(node, node);
  for (int i = 0; i < kThreads; ++i) {
    struct lane* lane = &rig->lanes[i];
    lane->cq = own_cq(node);
    struct fid_ep** transmit = closed_at_end();
    struct fid_ep** receive = closed_at_end();
    assert_ok(fi_tx_context(node->ep, i, NULL, transmit, NULL));
    assert_ok(fi_rx_context(node->ep, i, NULL, receive, NULL));
    assert_ok(fi_ep_bind(*transmit, &lane->cq->fid, FI_TRANSMIT));
    assert_ok(fi_ep_bind(*receive, &lane->cq->fid, FI_RECV));
    assert_ok(fi_enable(lane->transmit = *transmit));
    assert_ok(fi_enable(lane->receive = *receive));
    lane->self = fi_rx_addr(self, i, kContextBits);
  }
  return rig;
}

static void stop(void* argument) {
  struct rig* rig = argument;
  rig->stopping = true;
  for (int i = 0; i < kThreads; ++i) {
    struct worker* worker = rig->workers[i];
    rig->workers[i] = NULL;
    if (worker) assert_ok(join_worker(worker));
  }
}

static void start(struct rig* rig, long (*body)(void*)) {
  for (int i = 0; i < kThreads; ++i) rig->workers[i] = start_worker(body, &rig->lanes[i]);
  defer(stop, rig);
}

static void await_rounds(struct rig* rig, long more) {
  for (int i = 0; i < kThreads; ++i) {
    const long wanted = rig->lanes[i].rounds + more;
    AWAIT(rig->lanes[i].rounds >= wanted || has_finished(rig->workers[i]));
  }
}

/// Leaves out what libc, libfabric and the device's library took for themselves.
static void keep_wefts(struct locks* locks) {
  assert_in_range(locks->count, 0, kMostLocks - 1);
  size_t kept = 0;
  for (size_t i = 0; i < locks->count; ++i) {
    Dl_info library;
    if (dladdr(locks->taken[i].caller, &library) && strstr(library.dli_fname, "libweft-fi"))
      locks->taken[kept++] = locks->taken[i];
  }
  locks->count = kept;
  assert_int_not_equal(kept, 0);
}

/// Under a sanitizer the traffic still runs, and is checked for races.
static bool threads_share_a_lock(struct rig* rig) {
  // Without the cache every large transfer registers, which takes the process's locks.
  if (!has_userfaultfd()) skip_because("needs userfaultfd");
  rig->node->asleep = true;
  start(rig, run_traffic);
  await_rounds(rig, 3);
  drive_for(kTrafficMs);
  await_rounds(rig, 2);
  stop(rig);
  if (!kSeesLocks) skip_because("the traffic ran, but the sanitizer has taken over the mutexes");

  struct locks* one = &rig->lanes[0].locks;
  struct locks* other = &rig->lanes[1].locks;
  keep_wefts(one);
  keep_wefts(other);
  for (size_t i = 0; i < one->count; ++i) {
    for (size_t j = 0; j < other->count; ++j) {
      if (one->taken[i].mutex == other->taken[j].mutex) return true;
    }
  }
  return false;
}

TEST(threads_with_their_own_endpoints_share_no_lock) {
  assert_false(threads_share_a_lock(open_endpoints(kCaps, false)));
}

TEST(threads_with_their_own_contexts_of_a_scalable_endpoint_share_no_lock) {
  assert_false(threads_share_a_lock(open_contexts()));
}

TEST(threads_with_one_cq_share_a_lock) {
  assert_true(threads_share_a_lock(open_endpoints(kCaps, true)));
}

TEST(threads_evict_each_others_cached_registrations) {
  set_variable("FI_WEFT_CACHE_SIZE", "500K");
  struct rig* rig = open_endpoints(kCaps, false);
  start(rig, run_traffic);
  await_rounds(rig, 20);
}

/// Adds to a wide element, and to an unaligned one behind it, in the first lane's region.
static long add_to_shared_elements(void* argument) {
  struct lane* lane = argument;
  const struct region* region = lane->rig->lanes[0].region;
  const double complex wide = 1;
  const uint64_t narrow = 1;
  long failure = 0;
  for (int i = 0; i < kSums && failure == 0; ++i) {
    double complex old_wide;
    uint64_t old_narrow;
    START(lane, fi_fetch_atomic(lane->transmit, &wide, 1, NULL, &old_wide, NULL, lane->self,
                                region->address, region->key, FI_DOUBLE_COMPLEX, FI_SUM, lane));
    START(lane,
          fi_fetch_atomic(lane->transmit, &narrow, 1, NULL, &old_narrow, NULL, lane->self,
                          region->address + sizeof wide + 1, region->key, FI_UINT64, FI_SUM, lane));
    failure = finish(lane);
  }
  return failure;
}

TEST(wide_and_unaligned_atomics_through_two_endpoints_lose_no_update) {
  struct rig* rig = open_endpoints(kCaps, false);
  start(rig, add_to_shared_elements);
  stop(rig);
  double complex wide;
  uint64_t narrow;
  memcpy(&wide, rig->lanes[0].region->bytes, sizeof wide);
  memcpy(&narrow, rig->lanes[0].region->bytes + sizeof wide + 1, sizeof narrow);
  assert_true(wide == kThreads * kSums);
  assert_int_equal(narrow, kThreads * kSums);
}

TEST(insertions_and_registrations_run_beside_traffic) {
  struct rig* rig = open_endpoints(kCaps, false);
  start(rig, run_traffic);
  for (uint16_t port = 1; port <= 200; ++port) {
    const struct sockaddr_in address = example_address(1, port);
    assert_returns(fi_av_insert(rig->node->av, &address, 1, NULL, 0, NULL), 1);
    struct region* region = expose(rig->node, 64);
    if (port % 2 == 0) CLOSE(region->mr);
    if (port % 20 == 0) await_rounds(rig, 1);
  }
}

TEST(an_endpoint_that_is_bound_to_the_cqs_of_two_busy_threads_joins_their_locks) {
  struct rig* rig = open_endpoints(kCaps, false);
  start(rig, run_traffic);
  await_rounds(rig, 2);
  struct node* node = rig->node;
  struct fid_ep** bridge = closed_at_end();
  assert_ok(fi_endpoint(node->domain, node->info, bridge, NULL));
  assert_ok(fi_ep_bind(*bridge, &node->av->fid, 0));
  assert_ok(fi_ep_bind(*bridge, &rig->lanes[0].cq->fid, FI_TRANSMIT));
  assert_ok(fi_ep_bind(*bridge, &rig->lanes[1].cq->fid, FI_RECV));
  assert_ok(fi_enable(*bridge));
  // More groups than ThreadSanitizer would let one thread hold.
  for (int i = 0; i < 70; ++i) open_bound(node, own_cq(node));
  await_rounds(rig, 3);
  stop(rig);
}

TEST(the_first_trigger_comes_beside_traffic) {
  struct rig* rig = open_endpoints(kCaps | FI_TRIGGER, false);
  struct node* node = rig->node;
  struct fid_cntr* gate = *extra_counter(node, FI_WAIT_NONE);
  open_endpoint(node, node->info);
  const fi_addr_t self = insert_node(node, node);
  start(rig, run_traffic);
  await_rounds(rig, 2);

  struct fi_triggered_context context = {.event_type = FI_TRIGGER_THRESHOLD,
                                         .trigger.threshold = {gate, 1}};
  const struct fi_msg_tagged message = {.addr = self, .context = &context};
  POST(fi_trecv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, node));
  POST(fi_tsendmsg(node->ep, &message, FI_TRIGGER));
  await_rounds(rig, 2);
  assert_ok(fi_cntr_add(gate, 1));
  expect_completion(node->tx_cq, &context);
  expect_completion(node->rx_cq, node);
  await_rounds(rig, 2);
}
