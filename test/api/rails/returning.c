// Rails that come back, and what a bound EQ hears of their going and coming.
#include "hosts.h"

/// Passes an inject, which takes no memory however often it is called.
static bool has_moved(struct pair pair, uint64_t times) {
  POST(fi_trecv(pair.b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
  POST(fi_tinject(pair.a->ep, NULL, 0, pair.a->peer, 0));
  expect_completion(pair.b->rx_cq, NULL);
  return statistics_of(pair.a).failovers >= times && statistics_of(pair.b).failovers >= times;
}

static void expect_ordered_link_on(struct node* from, struct node* to, unsigned rail) {
  const uint64_t before = bytes_on(from, rail);
  pass_message(from, to, kSegmentedSize);
  assert_true(bytes_on(from, rail) >= before + kSegmentedSize);
}

static void expect_link_on(struct pair pair, enum host host, unsigned rail) {
  expect_ordered_link_on(node_on(pair, host), node_on(pair, 1 - host), rail);
}

/// The variants mostly wait, so they run side by side.
static void run_together(rail_test* body, const struct variant* variants, size_t count) {
  struct process** children = blank(count * sizeof(struct process*));
  for (size_t i = 0; i < count; ++i) children[i] = start_variant(body, variants[i]);
  for (size_t i = 0; i < count; ++i) {
    if (children[i]) join_child(children[i]);
  }
}

static void leave_and_return(struct variant variant) {
  const struct pair pair = open_hosts(OPTIONS(.type = variant.type));
  struct node* loser = node_on(pair, variant.host);
  struct node* other = node_on(pair, 1 - variant.host);
  await_stripe_on(other, loser, 1);
  lose_rail(variant);
  // Without an event, only the end that uses a link finds it dead.
  const struct message* send = post_send(loser, loser->peer, 1, kBufferedSize);
  expect_received(post_receive(other, FI_ADDR_UNSPEC, 1, kBufferedSize));
  expect_sent(send);
  pass_message(other, loser, kStripedSize);
  expect_rail_event(loser, FI_WEFT_RAIL_DOWN | variant.rail);
  expect_no_event(loser->eq);

  restore_rail(variant);
  const uint64_t moves = variant.rail == 0 ? 2 : 0;
  AWAIT(has_moved(pair, moves));
  expect_link_on(pair, variant.host, 0);
  await_stripe_on(other, loser, variant.rail);
  await_stripe_on(other, loser, 1);
  expect_rail_event(loser, FI_WEFT_RAIL_UP | variant.rail);
  expect_no_event(loser->eq);
  assert_int_equal(statistics_of(loser).failovers, moves);
}

TEST(a_rail_that_returns_is_used_again_and_each_change_is_reported_once) {
  const struct variant variants[] = {
      {FI_EP_RDM, kPortDown, kHostA, 0}, {FI_EP_RDM, kPortDown, kHostB, 0},
      {FI_EP_RDM, kCut, kHostB, 0},      {FI_EP_MSG, kPortDown, kHostB, 0},
      {FI_EP_MSG, kCut, kHostA, 0},      {FI_EP_RDM, kPortDown, kHostA, 1},
      {FI_EP_RDM, kCut, kHostB, 1}};
  run_together(leave_and_return, variants, COUNT_OF(variants));
}

RAIL_TEST(an_endpoint_with_no_peer_hears_of_its_own_ports) {
  struct node* node = open_node(on_host(kHostA, 3, OPTIONS()));
  for (variant.rail = 0; variant.rail < 3; ++variant.rail) {
    lose_rail(variant);
    expect_rail_event(node, FI_WEFT_RAIL_DOWN | variant.rail);
    restore_rail(variant);
    expect_rail_event(node, FI_WEFT_RAIL_UP | variant.rail);
  }
  lose_rail(VARIANT(.host = kHostB));
  expect_no_event(node->eq);
}

static void stay_removed(struct variant variant) {
  const struct pair pair = open_hosts(OPTIONS());
  await_stripe_on(pair.b, pair.a, 1);
  lose_rail(variant);
  expect_rail_event(pair.a, FI_WEFT_RAIL_DOWN | variant.rail);
  introduce(pair);
  restore_rail(variant);
  const uint64_t before = bytes_on(pair.a, variant.rail);
  drive_for((int64_t)scaled(0, 4000));
  pass_message(pair.b, pair.a, kStripedSize);
  assert_int_equal(bytes_on(pair.a, variant.rail), before);
  expect_no_event(pair.a->eq);
}

TEST(a_removed_device_is_reported_once_and_does_not_return) {
  const struct variant variants[] = {{.loss = kRemoval, .rail = 0}, {.loss = kRemoval, .rail = 1}};
  run_together(stay_removed, variants, COUNT_OF(variants));
}

static void flap(struct variant variant) {
  const struct pair pair = open_hosts(OPTIONS());
  fail_over(pair, variant);
  const int64_t start = now_ms();
  int64_t longest_up = 0;
  while (now_ms() - start < (int64_t)scaled(200, 6000)) {
    const int64_t restored = now_ms();
    restore_rail(variant);
    introduce(pair);
    drive_for(10);
    lose_rail(variant);
    if (now_ms() - restored > longest_up) longest_up = now_ms() - restored;
    introduce(pair);
    drive_for(10);
  }
  // A busy machine may leave the port up for long enough to be trusted.
  if (longest_up < 1000) assert_int_equal(statistics_of(pair.a).failovers, 1);
  expect_link_on(pair, variant.host, 1);
}

TEST(a_session_stays_away_from_a_port_that_flaps) {
  const struct variant variants[] = {{.host = kHostA}, {.host = kHostB}};
  run_together(flap, variants, COUNT_OF(variants));
}

static void relapse(struct variant variant) {
  const struct pair pair = open_hosts(OPTIONS());
  for (uint64_t round = 0; round < 3; ++round) {
    fail_over(pair, variant);
    const int64_t restored = now_ms();
    restore_rail(variant);
    AWAIT(has_moved(pair, 2 * round + 2));
    print_message("home again after %d ms\n", (int)(now_ms() - restored));
    assert_true(now_ms() - restored >= 1000 << round);
  }
}

TEST(each_relapse_doubles_the_wait_before_a_return) {
  if (!scaled(false, true)) skip_because("takes many seconds, so only the long suite runs it");
  run_variant(relapse, VARIANT());
}

LOSS_TEST(a_session_that_is_away_goes_home_without_a_wait) {
  const struct pair pair = open_hosts(OPTIONS());
  const struct variant home = {.host = variant.host};
  fail_over(pair, home);
  restore_rail(home);
  variant.rail = 1;
  lose_rail(variant);
  FOR_EACH_PROTOCOL(size) pass_message(pair.a, pair.b, size);
  expect_link_on(pair, variant.host, 0);
  expect_only_rail_events(pair.a);
}
