// Blocking reads, descriptors, automatic progress and threads: no wake-up is lost, and none spins.
#include <poll.h>
#include <signal.h>

#include "support.h"

static struct pair open_waiting(struct options options) {
  options.wait = FI_WAIT_FD;
  const struct pair p = open_pair(options);
  // From here on the link is up, and only the test drives the second node.
  POST(fi_recv(p.b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(0)));
  POST(fi_inject(p.a->ep, NULL, 0, p.a->peer));
  expect_completion(p.b->rx_cq, context_of(0));
  p.b->asleep = true;
  return p;
}

static void pass_message(struct pair p, size_t number) {
  POST(fi_recv(p.b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(number)));
  POST(fi_inject(p.a->ep, NULL, 0, p.a->peer));
}

/// The number of the next entry's context, or an error.
static long read_blocking(void* cq) {
  struct fi_cq_tagged_entry entry;
  const long result = fi_cq_sread(cq, &entry, 1, NULL, -1);
  return result == 1 ? (long)number_of(entry.op_context) : result;
}

static struct worker* sleep_in(struct fid_cq* cq) {
  struct worker* reader = start_worker(read_blocking, cq);
  await_sleep(reader);
  return reader;
}

static const enum fi_ep_type kTypes[] = {FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM};

TEST(a_blocking_read_sleeps_until_a_message_comes) {
  for (size_t i = 0; i < COUNT_OF(kTypes); ++i) {
    const struct pair p = open_waiting(OPTIONS(.type = kTypes[i], .caps = FI_MSG));
    const int64_t start = now_ms();
    assert_returns(fi_cq_sread(p.b->rx_cq, blank(48), 1, NULL, 10), -FI_EAGAIN);
    assert_true(now_ms() - start >= 10);
    struct worker* reader = sleep_in(p.b->rx_cq);
    const long sleeps = sleeps_of(reader);
    drive_for(50);
    assert_in_range(sleeps_of(reader) - sleeps, 0, 5);
    pass_message(p, 1);
    assert_int_equal(join_worker(reader), 1);
  }
}

TEST(a_yielding_read_times_out_or_returns_the_message) {
  const struct pair p = open_pair(OPTIONS(.wait = FI_WAIT_YIELD));
  assert_returns(fi_cq_sread(p.b->rx_cq, blank(48), 1, NULL, 10), -FI_EAGAIN);
  p.b->asleep = true;
  struct worker* reader = start_worker(read_blocking, p.b->rx_cq);
  pass_message(p, 1);
  assert_int_equal(join_worker(reader), 1);
}

TEST(a_cq_without_a_wait_object_refuses_to_block) {
  struct node* node = open_resources(OPTIONS());
  assert_returns(read_blocking(node->rx_cq), -FI_EINVAL);
  assert_returns(fi_cq_signal(node->rx_cq), -FI_EINVAL);
  assert_returns(fi_trywait(node->fabric, &(struct fid*){&node->rx_cq->fid}, 1), -FI_EINVAL);
  assert_returns(fi_trywait(node->fabric, &(struct fid*){&node->av->fid}, 1), -FI_EINVAL);
}

TEST(an_entry_that_another_thread_makes_wakes_a_sleeper) {
  const struct pair p = open_waiting(OPTIONS());
  struct worker* reader = sleep_in(p.b->rx_cq);
  POST(fi_recv(p.b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(1)));
  assert_ok(fi_cancel(&p.b->ep->fid, context_of(1)));
  assert_returns(join_worker(reader), -FI_EAVAIL);
}

TEST(a_sleeper_drives_an_endpoint_that_is_bound_later) {
  struct pair p = {open_node(OPTIONS()), open_resources(OPTIONS(.wait = FI_WAIT_UNSPEC))};
  p.b->asleep = true;
  struct worker* reader = sleep_in(p.b->rx_cq);
  open_endpoint(p.b, p.b->info);
  CLOSE(p.b->ep);
  open_endpoint(p.b, p.b->info);
  p.a->peer = insert_node(p.a, p.b);
  pass_message(p, 1);
  assert_int_equal(join_worker(reader), 1);
}

TEST(fi_cq_signal_ends_every_blocking_read_or_else_the_next) {
  struct node* node = open_resources(OPTIONS(.wait = FI_WAIT_FD));
  node->asleep = true;
  struct worker* first = sleep_in(node->rx_cq);
  struct worker* second = sleep_in(node->rx_cq);
  assert_ok(fi_cq_signal(node->rx_cq));
  assert_returns(join_worker(first), -FI_EAGAIN);
  assert_returns(join_worker(second), -FI_EAGAIN);
  assert_ok(fi_cq_signal(node->rx_cq));
  assert_returns(read_blocking(node->rx_cq), -FI_EAGAIN);

  struct fid* fid = &node->rx_cq->fid;
  assert_ok(fi_trywait(node->fabric, &fid, 1));
  assert_false(is_readable(wait_descriptor(fid)));
  assert_ok(fi_cq_signal(node->rx_cq));
  assert_true(is_readable(wait_descriptor(fid)));
  assert_returns(fi_trywait(node->fabric, &fid, 1), -FI_EAGAIN);
  assert_ok(fi_trywait(node->fabric, &fid, 1));
}

TEST(fi_cq_signal_works_in_a_domain_without_a_lock) {
  struct node* node = open_node(OPTIONS(.wait = FI_WAIT_UNSPEC, .threading = FI_THREAD_DOMAIN));
  node->asleep = true;
  struct worker* reader = sleep_in(node->rx_cq);
  assert_ok(fi_cq_signal(node->rx_cq));
  assert_returns(join_worker(reader), -FI_EAGAIN);
}

static void ignore_signal(int number) { (void)number; }

TEST(a_signal_handler_ends_a_blocking_read) {
  struct node* node = open_resources(OPTIONS(.wait = FI_WAIT_UNSPEC));
  node->asleep = true;
  assert_ok(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL));
  struct worker* reader = sleep_in(node->rx_cq);
  assert_ok(pthread_kill(thread_of(reader), SIGUSR1));
  assert_returns(join_worker(reader), -FI_EAGAIN);
}

static long read_three(void* cq) {
  struct fi_cq_tagged_entry entries[4];
  fi_addr_t sources[4];
  return fi_cq_sreadfrom(cq, entries, 4, sources, (void*)3, -1);
}

TEST(a_threshold_holds_a_blocking_read_until_enough_have_come) {
  struct pair p = {open_node(OPTIONS()), open_resources(OPTIONS(.counters = true))};
  struct fi_cq_attr attr = {
      .format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC, .wait_cond = FI_CQ_COND_THRESHOLD};
  CLOSE(p.b->rx_cq);
  assert_ok(fi_cq_open(p.b->domain, &attr, &p.b->rx_cq, NULL));
  open_endpoint(p.b, p.b->info);
  p.a->peer = insert_node(p.a, p.b);
  struct worker* reader = start_worker(read_three, p.b->rx_cq);
  for (size_t i = 1; i <= 3; ++i) {
    await_sleep(reader);
    pass_message(p, i);
    expect_count(p.b->counters.recv, i);
  }
  assert_int_equal(join_worker(reader), 3);
}

TEST(after_trywait_the_descriptor_tells_of_each_message) {
  for (size_t i = 0; i < COUNT_OF(kTypes); ++i) {
    const struct pair p = open_waiting(OPTIONS(.type = kTypes[i], .caps = FI_MSG));
    struct fid* fid = &p.b->rx_cq->fid;
    const int descriptor = wait_descriptor(fid);
    for (size_t number = 1; number < 20; ++number) {
      POST(fi_recv(p.b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(number)));
      AWAIT(fi_trywait(p.b->fabric, &fid, 1) == 0 && !is_readable(descriptor));
      POST(fi_inject(p.a->ep, NULL, 0, p.a->peer));
      AWAIT(is_readable(descriptor));
      AWAIT(fi_cq_read(p.b->rx_cq, NULL, 0) == 0);
      assert_returns(fi_trywait(p.b->fabric, &fid, 1), -FI_EAGAIN);
      expect_completion(p.b->rx_cq, context_of(number));
    }
  }
}

TEST(trywait_on_one_cq_does_not_take_the_wake_up_of_another) {
  const struct pair p = open_waiting(OPTIONS());
  struct fid* receives = &p.b->rx_cq->fid;
  struct fid* transmits = &p.b->tx_cq->fid;
  prepare_to_sleep(p.b, receives);
  pass_message(p, 1);
  AWAIT(fi_cq_read(p.b->rx_cq, NULL, 0) == 0);
  prepare_to_sleep(p.b, transmits);
  assert_true(is_readable(wait_descriptor(receives)));
}

TEST(automatic_progress_needs_no_call_at_the_target) {
  const struct options options = OPTIONS(.caps = FI_MSG | FI_ATOMIC, .threading = FI_THREAD_DOMAIN,
                                         .progress = FI_PROGRESS_AUTO);
  const struct pair p = open_pair(options);
  struct region* target = expose(p.b, 8);
  void* buffer = blank(MIB);
  POST(fi_recv(p.b->ep, buffer, MIB, NULL, FI_ADDR_UNSPEC, context_of(0)));
  p.b->asleep = true;
  POST(fi_send(p.a->ep, patterned(MIB, 1), MIB, NULL, p.a->peer, context_of(1)));
  expect_completion(p.a->tx_cq, context_of(1));
  for (uint64_t i = 0, one = 1, before = 0; i < 50; ++i) {
    POST(fi_fetch_atomic(p.a->ep, &one, 1, NULL, &before, NULL, p.a->peer, target->address,
                         target->key, FI_UINT64, FI_SUM, context_of(2)));
    expect_completion(p.a->tx_cq, context_of(2));
    assert_int_equal(before, i);
  }
  expect_completion(p.b->rx_cq, context_of(0));
  assert_pattern(buffer, MIB, 1);
}

enum { kRounds = 300 };

/// One side of a ping-pong that never polls.
struct player {
  struct node* node;
  bool serves;
  bool by_descriptor;
};

static long take_entry(const struct player* player, struct fid_cq* cq) {
  struct fi_cq_tagged_entry entry;
  if (!player->by_descriptor) return fi_cq_sread(cq, &entry, 1, NULL, -1);
  struct pollfd watched = {.events = POLLIN};
  long result = fi_control(&cq->fid, FI_GETWAIT, &watched.fd);
  while (result == 0 && (result = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN) {
    if (fi_trywait(player->node->fabric, &(struct fid*){&cq->fid}, 1) == 0) poll(&watched, 1, -1);
    result = 0;
  }
  return result;
}

static long play(void* argument) {
  const struct player* player = argument;
  struct node* node = player->node;
  char ball[2][8] = {""};
  for (int turn = player->serves ? 0 : 1, left = 2 * kRounds; left > 0; ++turn, --left) {
    const bool sends = turn % 2 == 0;
    long result = -FI_EAGAIN;
    while (result == -FI_EAGAIN) {
      result = sends ? fi_send(node->ep, ball[0], 8, NULL, node->peer, NULL)
                     : fi_recv(node->ep, ball[1], 8, NULL, FI_ADDR_UNSPEC, NULL);
    }
    if (result == 0) result = take_entry(player, sends ? node->tx_cq : node->rx_cq);
    if (result != 1) return result;
  }
  return kRounds;
}

TEST(a_ping_pong_of_sleepers_never_stalls) {
  for (int variant = 0; variant < 4; ++variant) {
    const struct pair p = open_pair(
        OPTIONS(.wait = FI_WAIT_FD, .threading = FI_THREAD_DOMAIN, .tx_flags = FI_DELIVERY_COMPLETE,
                .progress = variant & 2 ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL));
    p.a->asleep = p.b->asleep = true;
    struct player players[] = {{p.a, true, variant & 1}, {p.b, false, variant & 1}};
    struct worker* first = start_worker(play, &players[0]);
    struct worker* second = start_worker(play, &players[1]);
    assert_int_equal(join_worker(second), kRounds);
    p.b->asleep = false;
    assert_int_equal(join_worker(first), kRounds);
  }
}

/// Sends to itself and takes as many receive entries, its own or other threads'.
static long churn(void* argument) {
  struct node* node = argument;
  for (int i = 0; i < kRounds; ++i) {
    long result = -FI_EAGAIN;
    while (result == -FI_EAGAIN)
      result = fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(0));
    if (result != 0) return result;
    do result = fi_inject(node->ep, NULL, 0, node->peer);
    while (result == -FI_EAGAIN);
    if (result == 0) result = read_blocking(node->rx_cq);
    if (result != 0) return result;
  }
  return 0;
}

TEST(threads_share_a_domain_at_every_level_that_allows_it) {
  const enum fi_threading levels[] = {FI_THREAD_SAFE, FI_THREAD_FID, FI_THREAD_ENDPOINT,
                                      FI_THREAD_COMPLETION};
  for (size_t level = 0; level < COUNT_OF(levels); ++level) {
    struct options options = OPTIONS(.threading = levels[level], .wait = FI_WAIT_UNSPEC);
    struct node* node = NULL;
    struct worker* workers[4];
    for (size_t i = 0; i < COUNT_OF(workers); ++i) {
      if (i == 0 || levels[level] != FI_THREAD_SAFE) {
        node = open_node(options);
        node->peer = insert_node(node, node);
        node->asleep = true;
        if (i == 0) options.sibling = node;
      }
      workers[i] = start_worker(churn, node);
    }
    for (size_t i = 0; i < COUNT_OF(workers); ++i) assert_ok(join_worker(workers[i]));
  }
}

static long make_control_calls(void* argument) {
  struct node* node = argument;
  char buffer[8];
  long result = 0;
  for (uint16_t i = 1; i <= 100 && result == 0; ++i) {
    struct fid_mr* mr = NULL;
    struct fid_cq* cq = NULL;
    fi_addr_t index = 0;
    const struct sockaddr_in address = example_address(1, i);
    result |= fi_mr_reg(node->domain, buffer, sizeof buffer, FI_REMOTE_READ, 0, 0, 0, &mr, NULL);
    result |= fi_cq_open(node->domain, &(struct fi_cq_attr){0}, &cq, NULL);
    result |= fi_av_insert(node->av, &address, 1, &index, 0, NULL) - 1;
    if (result == 0) result = fi_av_remove(node->av, &index, 1, 0);
    if (result == 0) result = fi_close(&mr->fid) | fi_close(&cq->fid);
  }
  return result;
}

TEST(control_calls_exclude_each_other_even_without_the_data_lock) {
  struct node* node = open_resources(OPTIONS(.caps = FI_RMA, .threading = FI_THREAD_DOMAIN));
  node->asleep = true;
  struct worker* workers[4];
  for (size_t i = 0; i < COUNT_OF(workers); ++i)
    workers[i] = start_worker(make_control_calls, node);
  for (size_t i = 0; i < COUNT_OF(workers); ++i) assert_ok(join_worker(workers[i]));
}
