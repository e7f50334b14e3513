// Counters: their two values, and waiting for them.
#include <signal.h>

#include "support.h"

static struct fid_cntr* lone_counter(enum fi_wait_obj wait) {
  return *extra_counter(open_resources(OPTIONS()), wait);
}

struct goal {
  struct fid_cntr* counter;
  uint64_t threshold;
};

static long reach(void* argument) {
  const struct goal* goal = argument;
  return fi_cntr_wait(goal->counter, goal->threshold, -1);
}

static struct worker* sleep_until(struct fid_cntr* counter, uint64_t threshold) {
  struct goal* goal = blank(sizeof *goal);
  *goal = (struct goal){counter, threshold};
  struct worker* waiter = start_worker(reach, goal);
  await_sleep(waiter);
  return waiter;
}

TEST(the_two_values_are_set_and_added_apart) {
  struct fid_cntr* counter = lone_counter(FI_WAIT_NONE);
  assert_ok(fi_cntr_set(counter, UINT64_MAX - 5));
  assert_ok(fi_cntr_add(counter, 5));
  assert_ok(fi_cntr_seterr(counter, 3));
  assert_ok(fi_cntr_adderr(counter, 4));
  assert_int_equal(fi_cntr_read(counter), UINT64_MAX);
  assert_int_equal(fi_cntr_readerr(counter), 7);
}

TEST(unknown_events_and_flags_are_refused) {
  struct node* node = open_resources(OPTIONS());
  struct fi_cntr_attr bytes = {.events = FI_CNTR_EVENTS_COMP + 1};
  assert_returns(fi_cntr_open(node->domain, &bytes, closed_at_end(), NULL), -FI_ENOSYS);
  struct fi_cntr_attr flagged = {.flags = FI_SEND};
  assert_returns(fi_cntr_open(node->domain, &flagged, closed_at_end(), NULL), -FI_EBADFLAGS);
  struct fid_cntr* counter = *extra_counter(node, FI_WAIT_NONE);
  uint64_t flags = FI_SEND;
  assert_returns(fi_control(&counter->fid, FI_SETOPSFLAG, &flags), -FI_EBADFLAGS);
  assert_ok(fi_control(&counter->fid, FI_GETOPSFLAG, &flags));
  assert_int_equal(flags, 0);
}

TEST(a_wait_succeeds_or_times_out_with_any_wait_object) {
  const enum fi_wait_obj kinds[] = {FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD};
  for (size_t i = 0; i < COUNT_OF(kinds); ++i) {
    struct fid_cntr* counter = lone_counter(kinds[i]);
    assert_ok(fi_cntr_wait(counter, 0, 0));
    assert_returns(fi_cntr_wait(counter, 1, 0), -FI_ETIMEDOUT);
    const int64_t start = now_ms();
    assert_returns(fi_cntr_wait(counter, 1, 10), -FI_ETIMEDOUT);
    assert_true(now_ms() - start >= 10);
    struct worker* waiter = sleep_until(counter, 1);
    assert_ok(fi_cntr_add(counter, 1));
    assert_ok(join_worker(waiter));
  }
}

TEST(each_waiter_returns_at_its_own_threshold) {
  enum { kWaiters = 8 };
  struct fid_cntr* counter = lone_counter(FI_WAIT_UNSPEC);
  struct worker* waiters[kWaiters];
  for (size_t i = kWaiters; i-- > 0;) waiters[i] = sleep_until(counter, i + 1);
  for (size_t i = 0; i < kWaiters; ++i) {
    assert_false(has_finished(waiters[i]));
    assert_ok(fi_cntr_add(counter, 1));
    assert_ok(join_worker(waiters[i]));
  }
}

TEST(a_change_in_the_errors_ends_every_wait) {
  struct fid_cntr* counter = lone_counter(FI_WAIT_UNSPEC);
  struct worker* first = sleep_until(counter, 5);
  struct worker* second = sleep_until(counter, 6);
  assert_ok(fi_cntr_adderr(counter, 1));
  assert_returns(join_worker(first), -FI_EAVAIL);
  assert_returns(join_worker(second), -FI_EAVAIL);
  assert_returns(fi_cntr_wait(counter, 5, 0), -FI_ETIMEDOUT);
}

TEST(an_error_just_before_a_wait_ends_it_too) {
  const struct pair p = open_pair(OPTIONS(.counters = true));
  POST(fi_recv(p.b->ep, blank(1), 1, NULL, FI_ADDR_UNSPEC, context_of(0)));
  POST(fi_inject(p.a->ep, "long", 4, p.a->peer));
  expect_error(p.b->rx_cq, context_of(0), FI_ETRUNC);
  assert_returns(fi_cntr_wait(p.b->counters.recv, 1, -1), -FI_EAVAIL);
  assert_returns(fi_cntr_wait(p.b->counters.recv, 1, 0), -FI_ETIMEDOUT);
  assert_int_equal(fi_cntr_readerr(p.b->counters.recv), 1);
}

static volatile sig_atomic_t handled;
static void note_signal(int number) { handled = number; }

TEST(a_signal_handler_does_not_end_a_wait) {
  struct fid_cntr* counter = lone_counter(FI_WAIT_NONE);
  assert_ok(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = note_signal}, NULL));
  struct worker* waiter = sleep_until(counter, 1);
  const long sleeps = sleeps_of(waiter);
  assert_ok(pthread_kill(thread_of(waiter), SIGUSR1));
  AWAIT(sleeps_of(waiter) > sleeps);
  assert_ok(fi_cntr_set(counter, 1));
  assert_ok(join_worker(waiter));
  assert_int_equal(handled, SIGUSR1);
}

TEST(trywait_reports_each_change_once) {
  struct node* node = open_resources(OPTIONS());
  struct fid_cntr* counter = *extra_counter(node, FI_WAIT_FD);
  struct fid* fid = &counter->fid;
  const int descriptor = wait_descriptor(fid);
  for (int errors = 0; errors < 2; ++errors) {
    assert_ok(fi_trywait(node->fabric, &fid, 1));
    assert_false(is_readable(descriptor));
    assert_ok(errors ? fi_cntr_adderr(counter, 1) : fi_cntr_add(counter, 1));
    assert_true(is_readable(descriptor));
    assert_returns(fi_trywait(node->fabric, &fid, 1), -FI_EAGAIN);
  }
}

TEST(reading_a_counter_drives_its_endpoint) {
  const struct pair p = open_pair(OPTIONS(.counters = true, .selective = true));
  p.a->asleep = p.b->asleep = true;
  void* buffer = blank(MIB);
  POST(fi_recv(p.b->ep, buffer, MIB, NULL, FI_ADDR_UNSPEC, NULL));
  POST(fi_send(p.a->ep, patterned(MIB, 1), MIB, NULL, p.a->peer, NULL));
  AWAIT(fi_cntr_read(p.a->counters.send) + fi_cntr_read(p.b->counters.recv) == 2);
  assert_pattern(buffer, MIB, 1);
  expect_no_completion(p.b->rx_cq);
}
