// Canceling, closing and exiting while a session is away from home or a message is being striped.
#include "hosts.h"

enum { kInjects = 20 };

LOSS_TEST(a_send_can_be_canceled_across_a_failover) {
  const struct pair pair = open_hosts(OPTIONS());
  await_stripe_on(pair.a, pair.b, 1);
  struct message* send = post_send(pair.a, pair.a->peer, 1, kStripedSize);
  await_unmatched(pair.b, 1);
  lose_rail(variant);
  assert_ok(fi_cancel(&pair.a->ep->fid, send));
  assert_int_equal(expect_error(pair.a->tx_cq, send, FI_ECANCELED).prov_errno, FI_WEFT_E_CANCELED);
  assert_int_equal(peek(pair.b, FI_ADDR_UNSPEC, 1, 0, NULL).err, FI_ENOMSG);
  pass_message(pair.a, pair.b, kStripedSize);
}

struct transfer {
  struct message* send;
  struct message* receive;
};

/// Leaves the device holding b's reads of a long message, on both rails.
static struct transfer hold_in_mid_stripe(struct pair pair) {
  await_stripe_on(pair.a, pair.b, 1);
  struct message* send = post_send(pair.a, pair.a->peer, 1, kStripedSize);
  await_unmatched(pair.b, 1);
  const uint64_t before = bytes_on(pair.b, 1);
  set_fault("hold", "1");
  struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kStripedSize);
  AWAIT(bytes_on(pair.b, 1) > before);
  return (struct transfer){send, receive};
}

RAIL_TEST(a_cancel_in_mid_stripe_is_too_late_at_both_ends) {
  const struct pair pair = open_hosts(OPTIONS());
  const struct transfer transfer = hold_in_mid_stripe(pair);
  assert_ok(fi_cancel(&pair.a->ep->fid, transfer.send));
  const ssize_t result = fi_cancel(&pair.b->ep->fid, transfer.receive);
  assert_true(result == 0 || result == -FI_ENOENT);
  set_fault("hold", "0");
  expect_received(transfer.receive);
  expect_sent(transfer.send);
}

static long close_endpoint(void* endpoint) { return fi_close(endpoint); }

/// In another thread, so that this one can drive the peer.
static void close_beside_peer(struct node* node) {
  node->asleep = true;
  struct fid_ep* ep = node->ep;
  node->ep = NULL;
  assert_ok(join_worker(start_worker(close_endpoint, &ep->fid)));
}

static void expect_nothing_held(void) {
  clean_up();
  assert_int_equal(device_counters().queue_pairs, 0);
  assert_int_equal(device_counters().registered_bytes, 0);
}

/// The second rail is so slow that its part of the message is still on its way.
static struct transfer start_slow_stripe(struct pair pair) {
  const struct transfer transfer = hold_in_mid_stripe(pair);
  set_device_fault("rate", device_of(kHostB, 1), "4");
  set_fault("hold", "0");
  return transfer;
}

RAIL_TEST(a_receiver_that_closes_in_mid_stripe_has_its_buffer_back) {
  const struct pair pair = open_hosts(OPTIONS());
  const struct transfer transfer = start_slow_stripe(pair);
  close_beside_peer(pair.b);
  memset(transfer.receive->bytes, 0, kStripedSize);
  assert_ptr_equal(next_completion(pair.a->tx_cq).context, transfer.send);
  drive_for(150);
  assert_blank(transfer.receive->bytes, kStripedSize);
  expect_nothing_held();
}

RAIL_TEST(a_sender_that_closes_in_mid_stripe_is_read_as_posted_or_not_at_all) {
  const struct pair pair = open_hosts(OPTIONS());
  const struct transfer transfer = start_slow_stripe(pair);
  close_beside_peer(pair.a);
  memset(transfer.send->bytes, 0, kStripedSize);
  const struct completion outcome = next_completion(pair.b->rx_cq);
  assert_ptr_equal(outcome.context, transfer.receive);
  if (outcome.err == 0) assert_pattern(transfer.receive->bytes, kStripedSize, 1);
  expect_nothing_held();
}

static void inject_many(struct node* node) {
  for (uint64_t tag = 1; tag <= kInjects; ++tag) {
    POST(fi_tinject(node->ep, patterned(kInlineSize, tag), kInlineSize, node->peer, tag));
  }
}

static void expect_injects(struct node* node) {
  for (uint64_t tag = 1; tag <= kInjects; ++tag) {
    expect_received(post_receive(node, FI_ADDR_UNSPEC, tag, kInlineSize));
  }
}

LOSS_TEST(a_close_fails_over_to_deliver_what_it_owes) {
  const struct pair pair = open_hosts(OPTIONS());
  set_fault("hold", "1");
  inject_many(pair.a);
  lose_rail(variant);
  set_fault("hold", "0");
  close_beside_peer(pair.a);
  expect_injects(pair.b);
  expect_only_rail_events(pair.b);
  expect_nothing_held();
}

static void disconnect_while_away(struct variant variant) {
  const struct pair pair = open_hosts(OPTIONS(.type = FI_EP_MSG));
  fail_over(pair, variant);
  expect_only_rail_events(pair.b);
  inject_many(pair.a);
  close_beside_peer(pair.a);
  expect_injects(pair.b);
  struct event event;
  while ((event = next_event(pair.b->eq)).type == FI_NOTIFY) continue;
  assert_int_equal(event.type, FI_SHUTDOWN);
  expect_nothing_held();
}

TEST(a_connection_that_is_away_from_home_shuts_down_as_usual) {
  run_at_either_end(disconnect_while_away, VARIANT());
}

/// One end's part of introduce(), toward another process.
static void greet(struct node* node) {
  for (int round = 0; round < 2; ++round) {
    const struct message* send = post_send(node, node->peer, 0, kInlineSize);
    expect_received(post_receive(node, FI_ADDR_UNSPEC, 0, kInlineSize));
    expect_sent(send);
  }
}

static struct node* open_toward(struct process* other, enum host host) {
  struct node* node = open_node(on_host(host, 2, OPTIONS()));
  meet(other, node);
  greet(node);
  synchronize(other);
  return node;
}

static void lose_home_and_exit(struct process* parent) {
  struct node* node = open_toward(parent, kHostB);
  struct variant variant;
  hear(parent, variant);
  set_fault("hold", "1");
  inject_many(node);
  lose_rail(variant);
  set_fault("hold", "0");
  exit(0);
}

static void outlive_an_exit(struct variant variant) {
  struct process* child = start_child(lose_home_and_exit);
  struct node* node = open_toward(child, kHostA);
  tell(child, variant);
  expect_injects(node);
  join_child(child);
  assert_true(statistics_of(node).failovers > 0);
  expect_only_rail_events(node);
}

TEST(an_exit_fails_over_to_deliver_what_it_owes) {
  for (enum loss loss = kPortDown; loss <= kRemoval; ++loss) {
    if (loss != kCut || !on_iwarp())
      run_variant(outlive_an_exit, VARIANT(.loss = loss, .host = kHostB));
  }
}

/// Receives long messages until one is striped, and exits in the middle of the next.
static void exit_in_mid_stripe(struct process* parent) {
  struct node* node = open_toward(parent, kHostB);
  for (bool striped = false; !striped;) {
    expect_received(post_receive(node, FI_ADDR_UNSPEC, 1, kRendezvousSize));
    striped = bytes_on(node, 1) > 0;
    tell(parent, striped);
  }
  set_device_fault("rate", device_of(kHostB, 1), "1");
  const uint64_t before = bytes_on(node, 1);
  post_receive(node, FI_ADDR_UNSPEC, 2, kStripedSize);
  AWAIT(bytes_on(node, 1) > before);
  exit(0);
}

RAIL_TEST(a_receiver_that_exits_in_mid_stripe_ends_the_send) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "600s");
  struct process* child = start_child(exit_in_mid_stripe);
  struct node* node = open_toward(child, kHostA);
  for (bool striped = false; !striped;) {
    expect_sent(post_send(node, node->peer, 1, kRendezvousSize));
    hear(child, striped);
  }
  const struct message* send = post_send(node, node->peer, 2, kStripedSize);
  assert_ptr_equal(next_completion(node->tx_cq).context, send);
  join_child(child);
  expect_no_completion(node->tx_cq);
  AWAIT(device_counters().queue_pairs == 0);
}
