// Giving up: cancelling sends, closing, and exiting without closing.
#include "../support/faults.h"
#include "../support/traffic.h"

enum { kCount = 600 };  // More than the receiver has buffers for.

static size_t size_of(size_t number) { return kSizeOfEachProtocol[number % 20 ? number % 3 : 3]; }

/// Its last calls are injects, behind sends that have only just completed.
static struct node* send_everything(struct process* parent) {
  struct node* node = open_node(OPTIONS(.tx_flags = FI_INJECT_COMPLETE));
  meet(parent, node);
  for (size_t i = 0; i < kCount; ++i) post_send(node, node->peer, i, size_of(i));
  expect_completions(node->tx_cq, kCount);
  for (size_t i = kCount; i < 2 * kCount; ++i) {
    POST(fi_tinject(node->ep, patterned(kInlineSize, i), kInlineSize, node->peer, i));
  }
  return node;
}

static void send_and_close(struct process* parent) { close_node(send_everything(parent)); }

static void send_and_exit(struct process* parent) {
  send_everything(parent);
  exit(0);
}

static void receive_everything(void (*sender)(struct process*)) {
  struct node* node = open_node(OPTIONS());
  struct process* child = start_child(sender);
  meet(child, node);
  for (size_t i = 0; i < 2 * kCount; ++i) {
    const size_t size = i < kCount ? size_of(i) : kInlineSize;
    expect_received(post_receive(node, FI_ADDR_UNSPEC, i, size));
  }
  join_child(child);
}

TEST(a_sender_may_close_right_after_its_completions_and_injects) {
  receive_everything(send_and_close);
}

TEST(a_sender_may_exit_right_after_its_completions_and_injects) {
  receive_everything(send_and_exit);
}

enum { kThrottledSize = 100, kThrottledCount = 50 };

/// The first inject spends the receiver's budget, so it keeps the payloads of the others.
static struct node* inject_while_throttled(struct process* parent) {
  struct node* node = open_node(OPTIONS(.tx_flags = FI_DELIVERY_COMPLETE));
  meet(parent, node);
  for (size_t i = 0; i < kThrottledCount; ++i) {
    POST(fi_tinject(node->ep, patterned(kThrottledSize, i), kThrottledSize, node->peer, i));
    // In shared memory the first acknowledgement may come just before the throttle.
    for (int trip = 0; i == 0 && trip < 2; ++trip)
      expect_sent(post_send(node, node->peer, kThrottledCount, 0));
  }
  assert_int_equal(statistics_of(node).sent_rendezvous.messages, kThrottledCount - 1);
  synchronize(parent);
  return node;
}

static void inject_and_close(struct process* parent) { close_node(inject_while_throttled(parent)); }

static void inject_and_exit(struct process* parent) {
  inject_while_throttled(parent);
  exit(0);
}

TEST(injects_whose_payloads_stayed_with_the_sender_survive_its_close_or_exit) {
  set_variable("FI_WEFT_UNMATCHED_LIMIT", "0");
  for (int exits = 0; exits < 2; ++exits) {
    struct node* node = open_node(OPTIONS());
    struct process* child = start_child(exits ? inject_and_exit : inject_and_close);
    meet(child, node);
    synchronize(child);
    drive_for(100);
    for (size_t i = 0; i < kThrottledCount; ++i) {
      expect_received(post_receive(node, FI_ADDR_UNSPEC, i, kThrottledSize));
    }
    join_child(child);
  }
}

TEST(what_a_leaving_sender_owes_survives_link_breaks) {
  require_softnic();
  set_variable("WEFT_SOFTNIC_BREAK_RATE", "60");
  receive_everything(send_and_close);
  receive_everything(send_and_exit);
}

static struct node* receive_one_of_each(struct process* parent) {
  struct node* node = open_node(OPTIONS());
  meet(parent, node);
  FOR_EACH_PROTOCOL(size) expect_received(post_receive(node, FI_ADDR_UNSPEC, size, size));
  return node;
}

static void receive_and_close(struct process* parent) { close_node(receive_one_of_each(parent)); }

static void receive_and_exit(struct process* parent) {
  receive_one_of_each(parent);
  exit(0);
}

static void send_one_of_each(void (*receiver)(struct process*)) {
  struct node* node = open_node(OPTIONS(.tx_flags = FI_DELIVERY_COMPLETE));
  struct process* child = start_child(receiver);
  meet(child, node);
  FOR_EACH_PROTOCOL(size) post_send(node, node->peer, size, size);
  expect_completions(node->tx_cq, COUNT_OF(kSizeOfEachProtocol));
  join_child(child);
}

TEST(a_receiver_may_close_right_after_its_last_receive) { send_one_of_each(receive_and_close); }

TEST(a_receiver_may_exit_right_after_its_last_receive) { send_one_of_each(receive_and_exit); }

TEST(a_receiver_may_close_before_the_sender_polls_again) {
  const struct pair pair = open_linked_pair(OPTIONS(.tx_flags = FI_DELIVERY_COMPLETE));
  pair.a->asleep = true;
  FOR_EACH_PROTOCOL(size) post_send(pair.a, pair.a->peer, size, size);
  FOR_EACH_PROTOCOL(size) expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, size, size));
  close_node(pair.b);
  expect_completions(pair.a->tx_cq, COUNT_OF(kSizeOfEachProtocol));
  expect_no_event(pair.a->eq);
}

TEST(a_sender_may_close_before_the_receiver_polls_again) {
  const struct pair pair = open_linked_pair(OPTIONS());
  pair.b->asleep = true;
  POST(fi_tinject(pair.a->ep, patterned(kInlineSize, 1), kInlineSize, pair.a->peer, 1));
  expect_sent(post_send(pair.a, pair.a->peer, 2, kSegmentedSize));
  close_node(pair.a);
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 2, kSegmentedSize));
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 1, kInlineSize));
  expect_no_event(pair.b->eq);
}

static void wait_and_close(struct process* parent) {
  struct node* node = open_node(OPTIONS());
  meet(parent, node);
  await_unmatched(node, 1 << 20);
  node->asleep = true;
  synchronize(parent);
  synchronize(parent);
  close_node(node);
}

TEST(a_close_is_not_held_up_by_a_peer_that_closes_without_receiving) {
  require_device_retries();
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  struct node* node = open_node(OPTIONS());
  struct process* child = start_child(wait_and_close);
  meet(child, node);
  expect_sent(post_send(node, node->peer, 1 << 20, kInlineSize));
  synchronize(child);
  assert_true(fill_link(node) > 4);
  synchronize(child);
  close_node(node);
  join_child(child);
}

TEST(linger_bounds_a_close_that_a_sleeping_peer_holds_up) {
  require_device_lane("an inject is with the peer at once, so closing does not wait for it");
  require_device_retries();
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  set_variable("FI_WEFT_LINGER", "100ms");
  const struct pair pair = open_linked_pair(OPTIONS());
  pair.b->asleep = true;
  assert_true(fill_link(pair.a) > 4);
  capture_log();
  const int64_t start = now_ms();
  CLOSE(pair.a->ep);
  assert_true(now_ms() - start >= 99);
  assert_true(times_logged("undelivered") > 0);
}

static void inject_with_a_counter_and_close(struct process* parent) {
  struct node* node = open_node(OPTIONS(.counters = true));
  meet(parent, node);
  expect_sent(post_send(node, node->peer, 1 << 20, kInlineSize));
  const size_t count = fill_link(node);
  tell(parent, count);
  close_node(node);
}

TEST(injects_that_a_counter_counts_outlive_their_senders_close) {
  require_device_retries();
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  struct node* node = open_node(OPTIONS());
  struct process* child = start_child(inject_with_a_counter_and_close);
  node->asleep = true;
  meet(child, node);
  size_t count = 0;
  hear(child, count);
  assert_true(count > 4);
  drive_for(700);  // A close that wrongly gave up would have done so by now.
  node->asleep = false;
  for (size_t i = 0; i < count; ++i) {
    expect_received(post_receive(node, FI_ADDR_UNSPEC, i, kInlineSize));
  }
  join_child(child);
}

static bool inject_is_throttled(struct node* node, fi_addr_t self, uint64_t tag) {
  POST(fi_tinject(node->ep, patterned(kThrottledSize, tag), kThrottledSize, self, tag));
  await_unmatched(node, tag);
  return statistics_of(node).sent_rendezvous.messages != 0;
}

TEST(a_close_does_not_wait_for_throttled_injects_that_only_it_could_receive) {
  set_variable("FI_WEFT_UNMATCHED_LIMIT", "0");
  set_variable("FI_WEFT_LINGER", "20s");
  struct node* node = open_node(OPTIONS());
  const fi_addr_t self = insert_node(node, node);
  uint64_t tag = 0;
  AWAIT(inject_is_throttled(node, self, tag++));
  capture_log();
  CLOSE(node->ep);
  assert_int_equal(times_logged("undelivered"), 0);
}

static void stream_until_refused(struct process* parent) {
  struct node* node = open_node(OPTIONS(.tx_flags = FI_DELIVERY_COMPLETE));
  meet(parent, node);
  const char* bytes = patterned(kInlineSize, 1);
  for (int window = 64;; ++window) {
    for (; window > 0; --window)
      POST(fi_tsend(node->ep, bytes, kInlineSize, NULL, node->peer, 1, NULL));
    if (next_completion(node->tx_cq).err != 0) return;
  }
}

TEST(a_close_does_not_wait_for_a_peer_to_stop_sending) {
  set_variable("FI_WEFT_LINGER", "20s");
  struct node* node = open_node(OPTIONS());
  struct process* child = start_child(stream_until_refused);
  meet(child, node);
  AWAIT(statistics_of(node).unmatched_peak > 1000);
  capture_log();
  CLOSE(node->ep);
  assert_int_equal(times_logged("undelivered"), 0);
  join_child(child);
}

TEST(a_cancelled_receive_counts_as_an_error_however_it_was_posted) {
  struct node* node =
      open_node(OPTIONS(.caps = FI_MSG | FI_TAGGED | FI_MULTI_RECV, .counters = true));
  for (uint64_t count = 1; count <= 3; ++count) {
    struct message* receive = post_receive(node, FI_ADDR_UNSPEC, 1, kInlineSize);
    assert_ok(fi_cancel(&node->ep->fid, receive));
    expect_error(node->rx_cq, receive, FI_ECANCELED);
    assert_int_equal(fi_cntr_readerr(node->counters.recv), count);
  }
  const struct iovec piece = {blank(1000), 1000};
  const struct fi_msg shared = {.msg_iov = &piece, .iov_count = 1, .context = node};
  assert_ok(fi_recvmsg(node->ep, &shared, FI_MULTI_RECV));
  assert_ok(fi_cancel(&node->ep->fid, node));
  expect_error(node->rx_cq, node, FI_ECANCELED);
  assert_int_equal(fi_cntr_readerr(node->counters.recv), 4);
}

TEST(closing_drops_unfinished_operations_and_their_buffers) {
  const struct pair pair = open_linked_pair(OPTIONS());
  const struct message* send = post_send(pair.a, pair.a->peer, 1, kRendezvousSize);
  post_receive(pair.a, FI_ADDR_UNSPEC, 2, kInlineSize);
  await_unmatched(pair.b, 1);
  CLOSE(pair.a->ep);
  fill_pattern(send->bytes, send->size, 9);
  expect_no_completion(pair.a->tx_cq);
  expect_no_completion(pair.a->rx_cq);
  const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kRendezvousSize);
  expect_failure(pair.b->rx_cq, receive);
  assert_blank(receive->bytes, receive->size);
}

TEST(a_send_that_waits_for_a_link_can_be_cancelled) {
  allow_device_lane();
  struct node* node = open_node(OPTIONS());
  struct node* late = open_node(OPTIONS(.disabled = true));
  node->peer = insert_node(node, late);
  FOR_EACH_PROTOCOL(size) {
    struct message* send = post_send(node, node->peer, 1, size);
    assert_ok(fi_cancel(&node->ep->fid, send));
    assert_int_equal(expect_error(node->tx_cq, send, FI_ECANCELED).flags, FI_TAGGED | FI_SEND);
  }
  assert_ok(fi_enable(late->ep));
  pass_message(node, late, kInlineSize);
  assert_int_equal(peek(late, FI_ADDR_UNSPEC, 1, 0, NULL).err, FI_ENOMSG);
}

ENGINE_TEST(a_send_behind_a_full_link_can_be_cancelled_and_the_rest_arrive) {
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  const struct pair pair = open_linked_pair(OPTIONS(.type = type));
  pair.b->asleep = true;
  const size_t count = fill_link(pair.a);
  struct message* cancelled = post_send(pair.a, pair.a->peer, count, kBufferedSize);
  const struct message* kept = post_send(pair.a, pair.a->peer, count, kSegmentedSize);
  assert_ok(fi_cancel(&pair.a->ep->fid, cancelled));
  expect_error(pair.a->tx_cq, cancelled, FI_ECANCELED);

  pair.b->asleep = false;
  for (size_t i = 0; i <= count; ++i) {
    const size_t size = i < count ? kInlineSize : kSegmentedSize;
    expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, i, size));
  }
  expect_sent(kept);
}

/// Receives with tag 1 once it is told to. The cancelled message may fail that receive or be gone,
/// but its buffer's new contents must never show.
static void try_to_receive(struct process* parent) {
  struct node* node = open_node(OPTIONS());
  meet(parent, node);
  await_unmatched(node, 1);
  node->asleep = true;
  synchronize(parent);
  synchronize(parent);
  const struct message* receive = post_receive(node, FI_ADDR_UNSPEC, 1, kRendezvousSize);
  node->asleep = false;
  const struct completion outcome = next_completion(node->rx_cq);
  if (outcome.err) {
    assert_int_equal(outcome.err, FI_ECANCELED);
    assert_blank(receive->bytes, receive->size);
    expect_received(post_receive(node, FI_ADDR_UNSPEC, 1, kInlineSize));
  } else {
    assert_int_equal(outcome.len, kInlineSize);
    assert_blank(receive->bytes + kInlineSize, receive->size - kInlineSize);
  }
}

TEST(an_unmatched_rendezvous_can_be_cancelled_while_the_peer_is_stopped) {
  struct node* node = open_node(OPTIONS());
  struct process* child = start_child(try_to_receive);
  meet(child, node);
  struct message* send = post_send(node, node->peer, 1, kRendezvousSize);
  synchronize(child);
  stop_child(child);
  assert_ok(fi_cancel(&node->ep->fid, send));
  expect_error(node->tx_cq, send, FI_ECANCELED);
  fill_pattern(send->bytes, send->size, 9);

  node->asleep = true;  // So that the peer may try to read before it hears more.
  resume_child(child);
  synchronize(child);
  drive_for(20);
  node->asleep = false;
  expect_sent(post_send(node, node->peer, 1, kInlineSize));
  join_child(child);
}

ENGINE_TEST(a_cancelled_rendezvous_leaves_the_unmatched_messages) {
  const struct pair pair = open_linked_pair(OPTIONS(.type = type));
  struct message* send = post_send(pair.a, pair.a->peer, 1, kRendezvousSize);
  const struct message* kept = post_send(pair.a, pair.a->peer, 2, kRendezvousSize);
  await_unmatched(pair.b, 2);
  assert_ok(fi_cancel(&pair.a->ep->fid, send));
  expect_error(pair.a->tx_cq, send, FI_ECANCELED);
  AWAIT(peek(pair.b, FI_ADDR_UNSPEC, 1, 0, NULL).err == FI_ENOMSG);
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 2, kRendezvousSize));
  expect_sent(kept);
}

TEST(a_cancel_that_races_with_the_receiver_ends_the_send_once) {
  const struct pair pair = open_linked_pair(OPTIONS());
  for (uint64_t round = 0; round < 12; ++round) {
    struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, round, kRendezvousSize);
    struct message* send = post_send(pair.a, pair.a->peer, round, kRendezvousSize);
    for (uint64_t i = 0; i < round % 4; ++i) fi_cq_read(pair.b->rx_cq, NULL, 0);
    fi_cancel(&pair.a->ep->fid, send);
    const struct completion sent = next_completion(pair.a->tx_cq);
    assert_ptr_equal(sent.context, send);
    fill_pattern(send->bytes, send->size, 99);

    expect_sent(post_send_with(pair.a, pair.a->peer, 99, 0, FI_DELIVERY_COMPLETE));
    if (sent.err) fi_cancel(&pair.b->ep->fid, receive);
    const struct completion received = next_completion(pair.b->rx_cq);
    assert_ptr_equal(received.context, receive);
    if (sent.err) assert_int_equal(sent.err, FI_ECANCELED);
    if (!sent.err) assert_int_equal(received.err, 0);
    if (!received.err) assert_pattern(receive->bytes, receive->size, round);
  }
}
