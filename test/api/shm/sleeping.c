// A rank that waits for a local peer sleeps, and is always woken.
#include <poll.h>
#include <sched.h>

#include "local.h"

enum { kPatienceMs = 60000 };

enum way { kSpin, kReadQueue, kWaitForCounter, kPollDescriptor, kWays };

static const struct options kWaitable = {.wait = FI_WAIT_FD, .counters = true};

struct waiter {
  struct node* node;
  enum way way;
  uint64_t count;  ///< Of its receives, with the one that it waits for.
};

/// Takes one receive's entry, and returns 1.
static long await_message(void* argument) {
  const struct waiter* waiter = argument;
  struct node* node = waiter->node;
  struct fi_cq_tagged_entry entry;
  if (waiter->way == kReadQueue) return fi_cq_sread(node->rx_cq, &entry, 1, NULL, kPatienceMs);
  if (waiter->way == kWaitForCounter) {
    const int result = fi_cntr_wait(node->counters.recv, waiter->count, kPatienceMs);
    if (result != 0) return result;
  }
  struct fid* fid = &node->rx_cq->fid;
  struct pollfd watched = {.events = POLLIN};
  if (fi_control(fid, FI_GETWAIT, &watched.fd) != 0) return -FI_EINVAL;
  for (int polls = 0;; ++polls) {
    const ssize_t result = fi_cq_read(node->rx_cq, &entry, 1);
    if (result != -FI_EAGAIN) return result;
    // The peer may need this core, so even spinning ends in sleep.
    if (waiter->way == kSpin && polls < 2000) continue;
    if (fi_trywait(node->fabric, &fid, 1) == 0 && poll(&watched, 1, kPatienceMs) != 1)
      return -FI_ETIMEDOUT;
  }
}

LOCAL_TEST(a_waiting_rank_sleeps_until_a_message_of_any_protocol_comes) {
  for (enum way way = kReadQueue; way < kWays; ++way) {
    // The first message also makes the pair.
    const struct pair pair = open_pair(kWaitable);
    struct waiter waiter = {pair.b, way};
    pair.b->asleep = true;
    FOR_EACH_PROTOCOL(size) {
      const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, size, size);
      ++waiter.count;
      struct worker* worker = start_worker(await_message, &waiter);
      await_sleep(worker);
      const struct message* send = post_send(pair.a, pair.a->peer, size, size);
      assert_returns(join_worker(worker), 1);
      assert_pattern(receive->bytes, size, size);
      expect_sent(send);
    }
    assert_sessions(pair.b, 1, 0);
    clean_up();
  }
}

// A tick would also wake it, later. So the descriptor must be readable when the send returns.
LOCAL_TEST(a_send_wakes_a_sleeper_at_once_however_busy_it_was_before) {
  const struct pair pair = open_local_pair(kWaitable);
  const int descriptor = wait_descriptor(&pair.b->rx_cq->fid);
  for (int busy = 0; busy < 40; ++busy) {
    for (int i = 0; i < busy; ++i) pass_message(pair.a, pair.b, kInlineSize);
    const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kInlineSize);
    // It can be quiet, so nothing but the send is likely to make it readable.
    AWAIT((prepare_to_sleep(pair.b, &pair.b->rx_cq->fid), !is_readable(descriptor)));
    const struct message* send = post_send(pair.a, pair.a->peer, 1, kInlineSize);
    assert_true(is_readable(descriptor));
    expect_received(receive);
    expect_sent(send);
  }
}

LOCAL_TEST(a_sender_that_sleeps_on_a_full_ring_is_woken_when_there_is_room) {
  const struct pair pair = open_local_pair(kWaitable);
  const size_t sizes[] = {kInlineSize, kBufferedSize};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    pair.b->asleep = true;
    struct completion completion;
    const struct message* last = NULL;
    do {
      last = post_send(pair.a, pair.a->peer, 1, sizes[i]);
    } while (poll_completion(pair.a->tx_cq, &completion));
    const int descriptor = wait_descriptor(&pair.a->tx_cq->fid);
    AWAIT((prepare_to_sleep(pair.a, &pair.a->tx_cq->fid), !is_readable(descriptor)));
    for (int polls = 0; polls < 100; ++polls) fi_cq_read(pair.b->rx_cq, NULL, 0);
    assert_true(is_readable(descriptor));
    expect_sent(last);
  }
}

static long await_entry(void* cq) {
  struct fi_cq_tagged_entry entry;
  return fi_cq_sread(cq, &entry, 1, NULL, kPatienceMs);
}

LOCAL_TEST(the_death_of_its_peer_wakes_a_sleeper) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "600s");
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY, .wait = FI_WAIT_FD));
  struct process* child = start_local_peer(node);
  const struct message* send = post_send(node, node->peer, 1, kRendezvousSize);
  node->asleep = true;
  struct worker* worker = start_worker(await_entry, node->tx_cq);
  await_sleep(worker);
  kill_child(child);
  assert_returns(join_worker(worker), -FI_EAVAIL);
  expect_failure(node->tx_cq, send);
}

// ---- A token that goes round a ring of processes

struct seat {
  struct name next;
  uint64_t index;
};

static void pass_the_token(struct process* parent) {
  struct node* node = open_node(kWaitable);
  const struct name own = name_of(node);
  tell(parent, own);
  struct seat seat;
  hear(parent, seat);
  node->peer = insert_name(node, &seat.next);
  struct waiter waiter = {node};
  uint64_t seed = seat.index;
  for (uint64_t round = 0, token = 0; round < scaled(3000, 50000); ++round) {
    // Runs of spinning are long enough for the peer to stop ringing.
    if (round % 16 == 0 || waiter.way != kSpin) waiter.way = next_random(&seed) % kWays;
    POST(fi_trecv(node->ep, &token, sizeof token, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
    if (seat.index == 0) POST(fi_tinject(node->ep, &round, sizeof round, node->peer, 0));
    ++waiter.count;
    assert_returns(await_message(&waiter), 1);
    assert_int_equal(token, round);
    if (seat.index != 0) POST(fi_tinject(node->ep, &round, sizeof round, node->peer, 0));
    if (round % 1000 == 999) tell(parent, round);
  }
  assert_int_equal(statistics_of(node).shm_sent.messages, waiter.count);
}

static void run_ring(size_t count) {
  struct process** ranks = blank(count * sizeof(struct process*));
  struct name* names = blank(count * sizeof *names);
  for (size_t i = 0; i < count; ++i) ranks[i] = start_child(pass_the_token);
  for (size_t i = 0; i < count; ++i) hear(ranks[i], names[i]);
  for (size_t i = 0; i < count; ++i) tell(ranks[i], ((struct seat){names[(i + 1) % count], i}));
  for (uint64_t round = 0; round + 1 < scaled(3000, 50000);) {
    for (size_t i = 0; i < count; ++i) hear(ranks[i], round);
  }
  for (size_t i = 0; i < count; ++i) join_child(ranks[i]);
}

LOCAL_TEST(no_wake_up_is_lost_in_a_ping_pong_that_spins_and_sleeps_by_turns) { run_ring(2); }

static void restore_cores(void* all) { sched_setaffinity(0, sizeof(cpu_set_t), all); }

LOCAL_TEST(more_ranks_than_cores_get_on) {
  cpu_set_t* all = blank(sizeof *all);
  assert_ok(sched_getaffinity(0, sizeof *all, all));
  defer(restore_cores, all);
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  assert_ok(sched_setaffinity(0, sizeof one, &one));
  run_ring(4);
}
