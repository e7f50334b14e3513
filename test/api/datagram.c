// DGRAM endpoints, alone and on a shared receive context.
#include "../../util/softnic/softnic.h"
#include "support.h"

enum { kSize = 64 };

#define DGRAM(...) OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG, __VA_ARGS__)

static char* receive(struct fid_ep* ep, size_t size, size_t number) {
  char* buffer = blank(size + 1);
  POST(fi_recv(ep, buffer, size, NULL, FI_ADDR_UNSPEC, context_of(number)));
  return buffer;
}

static void post_send(struct node* node, fi_addr_t peer, size_t size, size_t number) {
  POST(fi_send(node->ep, patterned(size + 1, number), size, NULL, peer, context_of(number)));
}

static void send_and_wait(struct node* node, fi_addr_t peer, size_t size, size_t number) {
  post_send(node, peer, size, number);
  assert_int_equal(expect_completion(node->tx_cq, context_of(number)).flags, FI_MSG | FI_SEND);
}

static void pass(struct node* from, fi_addr_t peer, struct node* to, size_t size) {
  const char* in = receive(to->ep, size, size);
  send_and_wait(from, peer, size, size);
  const struct completion entry = expect_completion(to->rx_cq, context_of(size));
  assert_int_equal(entry.flags, FI_MSG | FI_RECV);
  assert_int_equal(entry.len, size);
  assert_pattern(in, size, size);
  assert_blank(in + size, 1);
}

TEST(datagrams_of_every_size_pass_both_ways_between_unregistered_buffers) {
  const struct pair pair = open_pair(DGRAM());
  const size_t limit = pair.a->info->ep_attr->max_msg_size;
  const size_t sizes[] = {0, 1, 255, 256, 257, limit};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    pass(pair.a, pair.a->peer, pair.b, sizes[i]);
    pass(pair.b, pair.b->peer, pair.a, sizes[i]);
  }
  assert_returns(fi_send(pair.a->ep, blank(limit + 1), limit + 1, NULL, pair.a->peer, NULL),
                 -FI_EMSGSIZE);
}

TEST(datagrams_pass_over_ipv6) {
  const char* address = getenv("WEFT_ADDRESS6");
  if (!address) skip_because("the device has no IPv6 address in WEFT_ADDRESS6");
  const struct pair pair = open_pair(DGRAM(.address = address));
  pass(pair.a, pair.a->peer, pair.b, kSize);
}

TEST(an_endpoint_sends_to_itself) {
  struct node* node = open_node(DGRAM());
  pass(node, insert_node(node, node), node, kSize);
}

TEST(pieces_and_cq_data_arrive) {
  const struct pair pair = open_pair(DGRAM());
  char* out = patterned(kSize, 1);
  char* in = blank(kSize);
  const struct iovec gathered[] = {{out, 5}, {NULL, 0}, {out + 5, kSize - 5}};
  const struct iovec scattered[] = {{in, 9}, {in + 9, kSize - 9}};
  const struct fi_msg message = {gathered, NULL, 3, pair.a->peer, context_of(1), 0x01020304};
  POST(fi_recvv(pair.b->ep, scattered, NULL, 2, FI_ADDR_UNSPEC, context_of(1)));
  POST(fi_sendmsg(pair.a->ep, &message, FI_REMOTE_CQ_DATA));
  const struct completion entry = expect_completion(pair.b->rx_cq, context_of(1));
  assert_int_equal(entry.flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA);
  assert_int_equal(entry.data, 0x01020304);
  assert_pattern(in, kSize, 1);
}

TEST(early_datagrams_wait_for_their_receives_in_order) {
  enum { kCount = 20 };
  const struct pair pair = open_pair(DGRAM());
  for (size_t i = 0; i < kCount; ++i) post_send(pair.a, pair.a->peer, kSize, i);
  expect_completions(pair.a->tx_cq, kCount);
  expect_no_completion(pair.b->rx_cq);
  for (size_t i = 0; i < kCount; ++i) {
    const char* in = receive(pair.b->ep, kSize, i);
    expect_completion(pair.b->rx_cq, context_of(i));
    assert_pattern(in, kSize, i);
  }
}

TEST(every_posted_receive_is_filled_while_the_receiver_sleeps) {
  const struct pair pair = open_pair(DGRAM());
  const size_t count = scaled(300, pair.b->info->rx_attr->size);
  for (size_t i = 0; i < count; ++i) receive(pair.b->ep, kSize, i);
  pair.b->asleep = true;
  for (size_t i = 0; i < count; ++i) send_and_wait(pair.a, pair.a->peer, kSize, i);
  expect_completions(pair.b->rx_cq, count);
}

TEST(a_flood_is_dropped_and_the_endpoint_goes_on) {
  const struct pair pair = open_pair(DGRAM());
  const size_t depth = pair.b->info->rx_attr->size;
  for (size_t i = 0; i < depth + 100; ++i) send_and_wait(pair.a, pair.a->peer, 1, i);
  drive_for(50);
  size_t held = 0;
  for (struct completion entry;; ++held) {
    receive(pair.b->ep, kSize, held);
    if (!poll_completion(pair.b->rx_cq, &entry)) break;
  }
  assert_in_range(held, 1, depth);
  send_and_wait(pair.a, pair.a->peer, kSize, 0);
  assert_int_equal(expect_completion(pair.b->rx_cq, context_of(held)).len, kSize);
}

TEST(a_datagram_too_long_for_its_receive_is_cut) {
  const struct pair pair = open_pair(DGRAM(.counters = true));
  const char* in = receive(pair.b->ep, 10, 1);
  send_and_wait(pair.a, pair.a->peer, kSize, 1);
  const struct completion entry = expect_error(pair.b->rx_cq, context_of(1), FI_ETRUNC);
  assert_int_equal(entry.len, 10);
  assert_int_equal(entry.olen, kSize - 10);
  assert_pattern(in, 10, 1);
  assert_blank(in + 10, 1);
  assert_int_equal(fi_cntr_readerr(pair.b->counters.recv), 1);
  pass(pair.a, pair.a->peer, pair.b, kSize);
}

TEST(without_completions_everything_is_still_counted) {
  const struct pair pair = open_pair(DGRAM(.selective = true, .counters = true));
  receive(pair.b->ep, kSize, 1);
  receive(pair.b->ep, kSize, 2);
  post_send(pair.a, pair.a->peer, kSize, 1);
  POST(fi_inject(pair.a->ep, "x", 1, pair.a->peer));
  expect_count(pair.a->counters.send, 2);
  expect_count(pair.b->counters.recv, 2);
  expect_no_completion(pair.a->tx_cq);
  expect_no_completion(pair.b->rx_cq);
}

TEST(an_inject_is_sent_though_the_endpoint_closes_at_once) {
  const struct pair pair = open_pair(DGRAM());
  const char* in = receive(pair.b->ep, kSize, 1);
  POST(fi_inject(pair.a->ep, patterned(kSize, 1), kSize, pair.a->peer));
  CLOSE(pair.a->ep);
  expect_completion(pair.b->rx_cq, context_of(1));
  assert_pattern(in, kSize, 1);
}

TEST(a_canceled_receive_gets_nothing) {
  const struct pair pair = open_pair(DGRAM());
  const char* canceled = receive(pair.b->ep, kSize, 1);
  assert_ok(fi_cancel(&pair.b->ep->fid, context_of(1)));
  expect_error(pair.b->rx_cq, context_of(1), FI_ECANCELED);
  pass(pair.a, pair.a->peer, pair.b, kSize);
  assert_blank(canceled, kSize);
}

TEST(a_send_needs_an_entry_of_the_address_vector) {
  struct pair pair = open_pair(DGRAM());
  pass(pair.a, pair.a->peer, pair.b, kSize);
  assert_returns(fi_inject(pair.a->ep, "x", 1, pair.a->peer + 1), -FI_EINVAL);
  assert_returns(fi_inject(pair.a->ep, "x", 1, FI_ADDR_UNSPEC), -FI_EINVAL);
  assert_ok(fi_av_remove(pair.a->av, &pair.a->peer, 1, 0));
  assert_returns(fi_inject(pair.a->ep, "x", 1, pair.a->peer), -FI_EINVAL);
  struct node* next = open_node(DGRAM());
  pass(pair.a, insert_node(pair.a, next), next, kSize);
}

TEST(an_endpoint_needs_an_address_vector) {
  struct node* node = open_resources(DGRAM());
  assert_ok(fi_endpoint(node->domain, node->info, &node->ep, NULL));
  assert_ok(fi_ep_bind(node->ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV));
  assert_returns(fi_enable(node->ep), -FI_ENOAV);
}

TEST(sends_to_nobody_fail_until_somebody_is_there) {
  const struct pair pair = open_pair(DGRAM());
  const struct name name = name_of(pair.b);
  close_node(pair.b);
  post_send(pair.a, pair.a->peer, kSize, 1);
  expect_error(pair.a->tx_cq, context_of(1), FI_ECONNREFUSED);
  assert_returns(RETRY(fi_inject(pair.a->ep, "x", 1, pair.a->peer)), -FI_ECONNREFUSED);
  pass(pair.a, pair.a->peer, open_node(DGRAM(.name = &name)), kSize);
}

static void receive_and_wait(struct process* parent) {
  struct node* node = open_node(DGRAM());
  const struct name name = name_of(node);
  tell(parent, name);
  receive(node->ep, kSize, 1);
  expect_completion(node->rx_cq, context_of(1));
  synchronize(parent);
  serve_forever();
}

TEST(the_successor_of_a_killed_peer_is_found_in_time) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "1");
  struct node* node = open_node(DGRAM());
  struct process* child = start_child(receive_and_wait);
  struct name name;
  hear(child, name);
  const fi_addr_t peer = insert_name(node, &name);
  send_and_wait(node, peer, kSize, 1);
  synchronize(child);
  kill_child(child);

  struct node* successor = open_node(DGRAM(.name = &name));
  receive(successor->ep, kSize, 2);
  struct completion entry;
  AWAIT((fi_inject(node->ep, "x", 1, peer), poll_completion(successor->rx_cq, &entry)));
  assert_int_equal(entry.err, 0);
}

TEST(setname_moves_an_endpoint_until_it_is_enabled) {
  struct node* holder = open_node(DGRAM());
  struct name name = name_of(holder);
  struct node* node = open_node(DGRAM(.disabled = true));
  struct name old = name_of(node);
  assert_returns(fi_setname(&node->ep->fid, &name.address, name.size), -FI_EADDRINUSE);
  close_node(holder);
  assert_ok(fi_setname(&node->ep->fid, &name.address, name.size));
  assert_ok(fi_enable(node->ep));
  assert_returns(fi_setname(&node->ep->fid, &old.address, old.size), -FI_EOPBADSTATE);
  pass(node, insert_name(node, &name), node, kSize);
}

static void send_after_a_word(struct process* parent) {
  struct node* node = open_node(DGRAM(.wait = FI_WAIT_UNSPEC));
  post_send(node, meet(parent, node), kSize, 1);
  // This sleeps through the lookup too.
  struct fi_cq_tagged_entry entry;
  assert_returns(fi_cq_sread(node->tx_cq, &entry, 1, NULL, 60000), 1);
}

TEST(blocking_reads_wake_for_lookups_and_datagrams) {
  struct node* node = open_node(DGRAM(.wait = FI_WAIT_UNSPEC));
  struct process* child = start_child(send_after_a_word);
  receive(node->ep, kSize, 1);
  meet(child, node);
  struct fi_cq_tagged_entry entry;
  assert_returns(fi_cq_sread(node->rx_cq, &entry, 1, NULL, 60000), 1);
  join_child(child);
}

static void ask_for_sharing(struct fi_info* hints) {
  hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
}

static void close_context(void* context) { assert_ok(fi_close(&((struct fid_ep*)context)->fid)); }

static struct node* open_member(struct node* owner, struct fid_ep* shared, bool selective) {
  struct node* node = open_node(
      DGRAM(.adjust = ask_for_sharing, .sibling = owner, .selective = selective, .disabled = true));
  assert_ok(fi_ep_bind(node->ep, &shared->fid, 0));
  assert_ok(fi_enable(node->ep));
  return node;
}

TEST(shared_receives_end_on_the_endpoint_that_was_addressed) {
  struct node* owner = open_resources(DGRAM(.adjust = ask_for_sharing));
  struct fid_ep* shared = NULL;
  assert_ok(fi_srx_context(owner->domain, owner->info->rx_attr, &shared, NULL));
  defer(close_context, shared);
  const char* in[] = {receive(shared, kSize, 0), receive(shared, kSize, 1),
                      receive(shared, kSize, 2)};
  struct node* members[] = {open_member(owner, shared, false), open_member(owner, shared, false),
                            open_member(owner, shared, true)};
  struct node* sender = open_node(DGRAM());
  for (size_t i = 0; i < COUNT_OF(members); ++i) {
    send_and_wait(sender, insert_node(sender, members[i]), kSize, i);
    AWAIT(has_pattern(in[i], kSize, i));
  }
  expect_completion(members[0]->rx_cq, context_of(0));
  expect_completion(members[1]->rx_cq, context_of(1));
  expect_no_completion(members[2]->rx_cq);
  assert_returns(fi_recv(members[0]->ep, NULL, 0, NULL, 0, NULL), -FI_EOPNOTSUPP);
  assert_returns(fi_close(&shared->fid), -FI_EBUSY);

  // An early datagram goes with its endpoint.
  send_and_wait(sender, 0, kSize, 3);
  expect_no_completion(members[0]->rx_cq);
  close_node(members[0]);
  send_and_wait(sender, 1, kSize, 4);
  const char* last = receive(shared, kSize, 4);
  expect_completion(members[1]->rx_cq, context_of(4));
  assert_pattern(last, kSize, 4);
}

static void lose_the_device(struct process* parent) {
  (void)parent;
  const struct pair pair = open_pair(DGRAM());
  pass(pair.a, pair.a->peer, pair.b, kSize);
  receive(pair.a->ep, kSize, 1);
  assert_ok(softnic_find()->set("hold", "1"));
  post_send(pair.a, pair.a->peer, kSize, 2);
  assert_ok(softnic_find()->set("removed", "1"));
  assert_ptr_equal(expect_event_error(pair.a->eq).fid, &pair.a->ep->fid);
  expect_failure(pair.a->rx_cq, context_of(1));
  expect_failure(pair.a->tx_cq, context_of(2));
  expect_no_completion(pair.a->tx_cq);
  expect_no_event(pair.a->eq);
  assert_true(RETRY(fi_inject(pair.a->ep, "x", 1, pair.a->peer)) < 0);
}

TEST(removing_the_device_ends_each_operation_once) {
  require_datagrams();
  require_softnic();
  join_child(start_child(lose_the_device));
}
