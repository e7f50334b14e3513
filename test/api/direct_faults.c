// A plain MSG endpoint on a device that fails, and what it asks of one that doesn't.
#include <poll.h>
#include <stdio.h>

#include "../../util/softnic/softnic.h"
#include "support.h"
#include "support/connected.h"

enum { kCount = 12, kSize = 1024 };

static void reset_device(void* unused) {
  (void)unused;
  softnic_find()->reset();
}

static void set_device(const char* name, const char* value) {
  assert_ok(softnic_find()->set(name, value));
  defer(reset_device, NULL);
}

static struct region* buffer(struct node* node) {
  return register_memory(node, patterned(kSize, 1), kSize, FI_SEND | FI_RECV);
}

static void post_receives(struct node* node) {
  struct region* in = buffer(node);
  for (size_t i = 0; i < kCount; ++i)
    POST(fi_recv(node->ep, in->bytes, kSize, in->desc, 0, context_of(i)));
}

/// Returns how many were accepted before the endpoint knew of its end.
static size_t post_sends(struct node* node, uint64_t flags) {
  struct region* out = buffer(node);
  const struct iovec piece = {out->bytes, kSize};
  for (size_t i = 0; i < kCount; ++i) {
    const struct fi_msg message = {&piece, &out->desc, 1, 0, context_of(i), 0};
    const ssize_t result = fi_sendmsg(node->ep, &message, i % 4 == 3 ? 0 : flags);
    if (result == -FI_ENOTCONN) return i;
    assert_ok(result);
  }
  return kCount;
}

/// Operations 0 to `count` - 1 each end once, and those that succeed are the first. Returns their
/// number.
static size_t expect_each_once(struct fid_cq* cq, size_t count) {
  unsigned ended = 0;
  unsigned succeeded = 0;
  for (size_t i = 0; i < count; ++i) {
    const struct completion entry = next_completion(cq);
    ended |= 1U << number_of(entry.context);
    if (entry.err == 0) succeeded |= 1U << number_of(entry.context);
  }
  assert_int_equal(ended, (1U << count) - 1);
  assert_int_equal(succeeded & (succeeded + 1), 0);
  struct completion extra;
  assert_false(poll_completion(cq, &extra));
  return (size_t)__builtin_popcount(succeeded);
}

/// In the setting's value, the number of the request or call that fails is between two texts.
static void fail_at_each_of(int count, const char* setting, const char* before, const char* after,
                            uint64_t flags) {
  require_softnic();
  for (int nth = 1; nth <= count; ++nth) {
    const struct pair pair = open_pair(direct_options());
    post_receives(pair.b);
    char value[64];
    snprintf(value, sizeof value, "%s%d%s", before, nth, after);
    set_device(setting, value);
    const size_t posted = post_sends(pair.a, flags);
    expect_event(pair.a->eq, FI_SHUTDOWN);
    expect_event(pair.b->eq, FI_SHUTDOWN);
    const size_t sent = expect_each_once(pair.a->tx_cq, posted);
    assert_in_range(sent, 0, kCount - 1);
    assert_in_range(expect_each_once(pair.b->rx_cq, kCount), sent, posted);
    clean_up();
  }
}

TEST(a_link_that_breaks_before_any_request_ends_each_operation_once) {
  fail_at_each_of(kCount, "break", "", ":before", 0);
}

TEST(a_link_that_breaks_within_a_chain_ends_each_operation_once) {
  fail_at_each_of(kCount, "break", "", ":after", FI_MORE);
}

TEST(a_send_that_the_device_refuses_ends_the_connection) {
  fail_at_each_of(3, "fail", "ibv_post_send:", "", 0);
}

TEST(a_chain_that_the_device_refuses_ends_the_connection) {
  fail_at_each_of(3, "fail", "ibv_post_send:", "", FI_MORE);
}

TEST(a_lost_inject_is_reported) {
  require_softnic();
  const struct pair pair = open_pair(direct_options());
  post_receives(pair.b);
  set_device("break", "2:before");
  POST(fi_inject(pair.a->ep, "x", 1, 0));
  POST(fi_inject(pair.a->ep, "y", 1, 0));
  assert_int_equal(expect_failure(pair.a->tx_cq, NULL).flags, FI_MSG | FI_SEND);
  expect_no_completion(pair.a->tx_cq);
}

TEST(a_receive_that_the_device_refuses_fails_alone) {
  require_softnic();
  const struct pair pair = open_pair(direct_options());
  set_device("fail", "ibv_post_recv:1");
  post_receives(pair.b);
  assert_int_equal(expect_failure(pair.b->rx_cq, context_of(0)).prov_errno, FI_WEFT_E_POST_RECV);
  POST(fi_inject(pair.a->ep, "x", 1, 0));
  expect_completion(pair.b->rx_cq, context_of(1));
}

static void lose_the_device(struct process* parent) {
  (void)parent;
  struct options options = direct_options();
  options.wait = FI_WAIT_FD;
  const struct pair pair = open_pair(options);
  post_receives(pair.a);
  assert_int_equal(post_sends(pair.a, 0), kCount);
  set_device("removed", "1");

  // The flush may show before the loss does.
  const struct event events[] = {next_event(pair.a->eq), next_event(pair.a->eq)};
  const size_t error = events[0].err != 0 ? 0 : 1;
  assert_int_not_equal(events[error].err, 0);
  assert_int_equal(events[1 - error].err, 0);
  assert_int_equal(events[1 - error].type, FI_SHUTDOWN);
  assert_int_equal(expect_each_once(pair.a->tx_cq, kCount), 0);
  assert_int_equal(expect_each_once(pair.a->rx_cq, kCount), 0);
  assert_returns(fi_inject(pair.a->ep, "x", 1, 0), -FI_ENOTCONN);
  struct event event;
  AWAIT(poll_event(pair.b->eq, &event) && event.fid == &pair.b->pep->fid);
  assert_int_equal(event.err, FI_ENODEV);

  struct pollfd waiter = {.events = POLLIN};
  struct fid* fid = &pair.a->rx_cq->fid;
  assert_ok(fi_control(fid, FI_GETWAIT, &waiter.fd));
  AWAIT(fi_trywait(pair.a->fabric, &fid, 1) == 0 && poll(&waiter, 1, 0) == 0);
}

TEST(removing_the_device_ends_each_operation_once_and_lets_readers_sleep) {
  require_plain_connections();
  require_softnic();
  join_child(start_child(lose_the_device));
}

TEST(enabling_can_be_tried_again_after_any_failure) {
  require_softnic();
  const char* const failures[] = {"ibv_create_comp_channel:1", "ibv_create_cq:1",
                                  "rdma_create_id:1", "rdma_bind_addr:1", "rdma_create_qp:1"};
  struct options options = direct_options();
  options.disabled = true;
  for (size_t i = 0; i < COUNT_OF(failures); ++i) {
    struct node* node = open_node(options);
    set_device("fail", failures[i]);
    assert_true(fi_enable(node->ep) < 0);
    assert_ok(fi_enable(node->ep));
  }
}

TEST(a_connect_that_fails_at_any_step_is_reported_once) {
  require_softnic();
  const char* const failures[] = {"rdma_resolve_route:1", "rdma_connect:1"};
  struct node* listener = open_listener(direct_options());
  const struct name name = name_of(listener);
  for (size_t i = 0; i < COUNT_OF(failures); ++i) {
    set_device("fail", failures[i]);
    struct node* caller = open_caller(direct_options(), &name, NULL, 0);
    assert_int_equal(expect_event_error(caller->eq).prov_errno,
                     i == 0 ? FI_WEFT_E_RESOLVE_ROUTE : FI_WEFT_E_CONNECT);
    expect_no_event(caller->eq);
  }
}

static struct softnic_counters counted(void) {
  struct softnic_counters counters;
  softnic_find()->read_counters(&counters);
  return counters;
}

TEST(a_chain_has_one_doorbell_and_one_completion) {
  require_unsignalled_requests();
  require_softnic();
  const struct pair pair = open_pair(direct_options());
  post_receives(pair.b);
  set_device("count", "1");
  post_sends(pair.a, FI_MORE);
  expect_completions(pair.a->tx_cq, kCount);
  expect_completions(pair.b->rx_cq, kCount);
  assert_int_equal(counted().sends, kCount);
  assert_int_equal(counted().send_doorbells, kCount / 4);
  assert_int_equal(counted().completions, kCount + kCount / 4);
}

TEST(one_inject_in_64_is_signalled) {
  require_unsignalled_requests();
  require_softnic();
  const struct pair pair = open_pair(direct_options());
  struct region* target = expose(pair.b, 1);
  set_device("count", "1");
  for (size_t i = 0; i < 128; ++i)
    POST(fi_inject_write(pair.a->ep, "x", 1, 0, target->address, target->key));
  AWAIT(counted().completions >= 2);
  expect_no_completion(pair.a->tx_cq);
  assert_int_equal(counted().completions, 2);
}
