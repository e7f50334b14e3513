// MSG endpoints of both protocols: connecting, the data that goes with it, and every way to part.
#include <poll.h>

#include "support.h"
#include "support/connected.h"

enum { kSize = 4096 };

static struct region* local(struct node* node, void* buffer) {
  return register_memory(node, buffer, kSize, FI_SEND | FI_RECV);
}

static struct region* post_receive(struct node* node, size_t number) {
  struct region* in = local(node, blank(kSize));
  POST(fi_recv(node->ep, in->bytes, kSize, in->desc, FI_ADDR_UNSPEC, context_of(number)));
  return in;
}

static void post_send(struct node* node, size_t number) {
  struct region* out = local(node, patterned(kSize, number));
  POST(fi_send(node->ep, out->bytes, kSize, out->desc, FI_ADDR_UNSPEC, context_of(number)));
}

static void pass_message(struct node* from, struct node* to) {
  struct region* in = post_receive(to, 1);
  post_send(from, 1);
  assert_int_equal(expect_completion(to->rx_cq, context_of(1)).len, kSize);
  expect_completion(from->tx_cq, context_of(1));
  assert_pattern(in->bytes, kSize, 1);
}

static struct name peer_of(struct node* node) {
  struct name name = {.size = sizeof name.address};
  assert_ok(fi_getpeer(node->ep, &name.address, &name.size));
  return name;
}

static void expect_shutdown(struct node* node) {
  assert_ptr_equal(expect_event(node->eq, FI_SHUTDOWN).fid, &node->ep->fid);
}

MSG_TEST(messages_pass_both_ways) {
  const struct pair pair = open_pair(options);
  pass_message(pair.b, pair.a);
  pass_message(pair.a, pair.b);
}

MSG_TEST(messages_pass_over_ipv6) {
  options.address = getenv("WEFT_ADDRESS6");
  if (!options.address) skip_because("the device has no IPv6 address in WEFT_ADDRESS6");
  const struct pair pair = open_pair(options);
  assert_int_equal(peer_of(pair.a).address.ss_family, AF_INET6);
  pass_message(pair.a, pair.b);
}

MSG_TEST(each_end_knows_the_others_name) {
  const struct pair pair = open_pair(options);
  assert_same_name(peer_of(pair.a), name_of(pair.b));
  assert_same_name(peer_of(pair.a), name_of_fid(&pair.b->ep->fid));
  assert_same_name(peer_of(pair.b), name_of(pair.a));
}

MSG_TEST(connect_and_accept_carry_their_data_cut_to_the_limit) {
  struct node* listener = open_listener(options);
  const struct name name = name_of(listener);
  const size_t limit = connection_data_limit(&listener->pep->fid);
  const size_t sizes[] = {0, 1, limit, 300};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    const size_t expected = sizes[i] < limit ? sizes[i] : limit;
    struct node* caller = open_caller(options, &name, patterned(300, 1), sizes[i]);
    assert_int_equal(connection_data_limit(&caller->ep->fid), limit);
    const struct event request = expect_event(listener->eq, FI_CONNREQ);
    assert_int_equal(request.size, expected);
    assert_pattern(request.data, expected, 1);

    open_endpoint(listener, request.info);
    assert_ok(fi_accept(listener->ep, patterned(300, 2), sizes[i]));
    const struct event answer = expect_event(caller->eq, FI_CONNECTED);
    assert_ptr_equal(answer.fid, &caller->ep->fid);
    assert_int_equal(answer.size, expected);
    assert_pattern(answer.data, expected, 2);
    const struct event own = expect_event(listener->eq, FI_CONNECTED);
    assert_ptr_equal(own.fid, &listener->ep->fid);
    assert_int_equal(own.size, 0);
    CLOSE(listener->ep);
  }
}

MSG_TEST(receives_may_be_posted_before_the_connection) {
  struct node* listener = open_listener(options);
  struct node* caller = open_node(options);
  struct region* early = post_receive(caller, 1);
  const struct name name = name_of(listener);
  assert_ok(fi_connect(caller->ep, &name.address, NULL, 0));
  accept_caller(listener);
  expect_event(listener->eq, FI_CONNECTED);
  post_send(listener, 7);
  expect_completion(caller->rx_cq, context_of(1));
  assert_pattern(early->bytes, kSize, 7);
}

MSG_TEST(connect_and_accept_enable_the_endpoint) {
  options.disabled = true;
  const struct pair pair = open_pair(options);
  pass_message(pair.a, pair.b);
}

MSG_TEST(calls_out_of_turn_are_refused) {
  struct node* idle = open_node(options);
  struct name name = {.size = sizeof name.address};
  assert_returns(fi_accept(idle->ep, NULL, 0), -FI_EOPBADSTATE);
  assert_returns(fi_getpeer(idle->ep, &name.address, &name.size), -FI_ENOTCONN);
  assert_returns(fi_inject(idle->ep, "x", 1, FI_ADDR_UNSPEC), -FI_ENOTCONN);

  const struct pair pair = open_pair(options);
  name = name_of(pair.b);
  assert_true(fi_connect(pair.a->ep, &name.address, NULL, 0) < 0);
  assert_true(fi_accept(pair.b->ep, NULL, 0) < 0);
  assert_true(fi_setname(&pair.a->ep->fid, &name.address, name.size) < 0);
  pass_message(pair.a, pair.b);
}

MSG_TEST(an_endpoint_needs_an_eq) {
  struct node* node = open_resources(options);
  assert_ok(fi_endpoint(node->domain, node->info, &node->ep, NULL));
  assert_ok(fi_ep_bind(node->ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV));
  assert_returns(fi_enable(node->ep), -FI_ENOEQ);
  assert_ok(fi_ep_bind(node->ep, &node->eq->fid, 0));
  assert_ok(fi_enable(node->ep));
}

MSG_TEST(a_call_to_nobody_is_refused_and_cancels_its_receives) {
  struct node* absent = open_listener(options);
  const struct name name = name_of(absent);
  CLOSE(absent->pep);
  struct node* caller = open_node(options);
  post_receive(caller, 1);
  assert_ok(fi_connect(caller->ep, &name.address, NULL, 0));
  const struct event error = expect_event_error(caller->eq);
  assert_int_equal(error.err, FI_ECONNREFUSED);
  assert_int_equal(error.prov_errno, FI_WEFT_E_NO_LISTENER);
  expect_error(caller->rx_cq, context_of(1), FI_ECANCELED);
  expect_no_event(caller->eq);
}

MSG_TEST(a_caller_of_the_other_protocol_is_refused_and_both_ends_say_why) {
  capture_log();
  struct node* listener = open_listener(options);
  const struct name name = name_of(listener);
  const struct options unlike =
      options.adjust == ask_for_direct ? engine_options() : direct_options();
  struct node* caller = open_caller(unlike, &name, "hello", 5);
  const struct event error = expect_event_error(caller->eq);
  assert_int_equal(error.err, FI_ECONNREFUSED);
  assert_int_equal(error.prov_errno, FI_WEFT_E_PROTOCOL_MISMATCH);
  assert_int_equal(times_logged("refused a connection"), 1);
  assert_true(times_logged("differ in ep_attr->protocol") >= 2);
  expect_no_event(listener->eq);
}

MSG_TEST(an_rdm_endpoint_and_a_msg_endpoint_refuse_each_other) {
  struct node* listener = open_listener(options);
  struct node* rdm = open_node(OPTIONS(.type = FI_EP_RDM));
  POST(fi_send(rdm->ep, "x", 1, NULL, insert_node(rdm, listener), context_of(1)));
  assert_int_equal(expect_failure(rdm->tx_cq, context_of(1)).prov_errno,
                   FI_WEFT_E_PROTOCOL_MISMATCH);
  expect_no_event(listener->eq);

  const struct name name = name_of(rdm);
  struct node* caller = open_caller(options, &name, NULL, 0);
  assert_int_equal(expect_event_error(caller->eq).prov_errno, FI_WEFT_E_PROTOCOL_MISMATCH);
}

MSG_TEST(shutdown_cancels_before_it_returns_and_tells_each_end_once) {
  const struct pair pair = open_pair(options);
  post_receive(pair.a, 1);
  post_receive(pair.b, 2);
  assert_ok(fi_shutdown(pair.a->ep, 0));
  struct completion canceled;
  assert_true(poll_completion(pair.a->rx_cq, &canceled));
  assert_ptr_equal(canceled.context, context_of(1));
  assert_int_equal(canceled.err, FI_ECANCELED);

  expect_shutdown(pair.a);
  expect_shutdown(pair.b);
  expect_error(pair.b->rx_cq, context_of(2), FI_ECANCELED);
  assert_ok(fi_shutdown(pair.b->ep, 0));
  assert_returns(fi_inject(pair.a->ep, "x", 1, FI_ADDR_UNSPEC), -FI_ENOTCONN);
  assert_returns(fi_inject(pair.b->ep, "x", 1, FI_ADDR_UNSPEC), -FI_ENOTCONN);
  expect_no_event(pair.a->eq);
  expect_no_event(pair.b->eq);
}

MSG_TEST(closing_tells_the_peer_and_reports_nothing_of_its_own) {
  const struct pair pair = open_pair(options);
  post_receive(pair.a, 1);
  CLOSE(pair.a->ep);
  expect_shutdown(pair.b);
  expect_no_completion(pair.a->rx_cq);
  expect_no_event(pair.a->eq);
}

MSG_TEST(closing_withdraws_unread_events) {
  struct node* listener = open_listener(options);
  const struct name name = name_of(listener);
  struct node* caller = open_caller(options, &name, NULL, 0);
  accept_caller(listener);
  expect_event(listener->eq, FI_CONNECTED);
  CLOSE(caller->ep);
  expect_no_event(caller->eq);
}

MSG_TEST(a_received_message_outlives_the_connection) {
  const struct pair pair = open_pair(options);
  struct region* in = post_receive(pair.b, 1);
  post_receive(pair.b, 2);
  pair.b->asleep = true;
  POST(fi_inject(pair.a->ep, patterned(16, 3), 16, FI_ADDR_UNSPEC));
  CLOSE(pair.a->ep);
  expect_shutdown(pair.b);
  assert_int_equal(expect_completion(pair.b->rx_cq, context_of(1)).len, 16);
  assert_pattern(in->bytes, 16, 3);
  expect_error(pair.b->rx_cq, context_of(2), FI_ECANCELED);
}

MSG_TEST(the_end_of_the_connection_wakes_a_sleeping_reader) {
  options.wait = FI_WAIT_FD;
  const struct pair pair = open_pair(options);
  post_receive(pair.b, 1);
  struct pollfd waiter = {.events = POLLIN};
  struct fid* fid = &pair.b->rx_cq->fid;
  assert_ok(fi_control(fid, FI_GETWAIT, &waiter.fd));
  AWAIT(fi_trywait(pair.b->fabric, &fid, 1) == 0);
  CLOSE(pair.a->ep);
  assert_int_equal(poll(&waiter, 1, 60000), 1);
  expect_error(pair.b->rx_cq, context_of(1), FI_ECANCELED);
  AWAIT(fi_trywait(pair.b->fabric, &fid, 1) == 0 && poll(&waiter, 1, 0) == 0);
}

static void connect_and_wait(struct process* parent) {
  bool is_direct = false;
  struct name name;
  hear(parent, is_direct);
  hear(parent, name);
  struct node* node = open_caller(is_direct ? direct_options() : engine_options(), &name, NULL, 0);
  expect_event(node->eq, FI_CONNECTED);
  synchronize(parent);
  serve_forever();
}

MSG_TEST(a_killed_peer_ends_every_operation_once) {
  enum { kCount = 8 };
  struct node* node = open_listener(options);
  struct process* child = start_child(connect_and_wait);
  const bool is_direct = options.adjust == ask_for_direct;
  const struct name name = name_of(node);
  tell(child, is_direct);
  tell(child, name);
  accept_caller(node);
  expect_event(node->eq, FI_CONNECTED);
  synchronize(child);

  // The peer posts no receive, and these are too long for the engine to send without one.
  struct region* out = register_memory(node, patterned(MIB, 1), MIB, FI_SEND);
  for (size_t i = 0; i < kCount; ++i) {
    post_receive(node, i);
    POST(fi_send(node->ep, out->bytes, MIB, out->desc, FI_ADDR_UNSPEC, context_of(i)));
  }
  kill_child(child);
  expect_shutdown(node);
  struct fid_cq* const queues[] = {node->tx_cq, node->rx_cq};
  for (size_t side = 0; side < COUNT_OF(queues); ++side) {
    unsigned ended = 0;
    for (size_t i = 0; i < kCount; ++i) {
      const struct completion entry = next_completion(queues[side]);
      assert_int_not_equal(entry.err, 0);
      ended |= 1U << number_of(entry.context);
    }
    assert_int_equal(ended, (1U << kCount) - 1);
    expect_no_completion(queues[side]);
  }
  expect_no_event(node->eq);
}

MSG_TEST(a_refused_call_releases_the_sends_that_waited_for_it) {
  const struct pair pair = open_pair(options);
  struct region* in = register_memory(pair.b, blank(8), 8, FI_RECV);
  struct region* out = register_memory(pair.a, patterned(8, 1), 8, FI_SEND);
  POST(fi_recv(pair.b->ep, in->bytes, 8, in->desc, 0, context_of(1)));
  drive_all();
  pair.a->asleep = true;
  const struct iovec piece = {out->bytes, 8};
  const struct fi_msg message = {&piece, &out->desc, 1, 0, context_of(2), 0};
  assert_ok(fi_sendmsg(pair.a->ep, &message, FI_MORE));
  assert_returns(fi_inject(pair.a->ep, blank(4096), 4096, 0), -FI_EMSGSIZE);
  expect_completion(pair.b->rx_cq, context_of(1));
  assert_pattern(in->bytes, 8, 1);
}
