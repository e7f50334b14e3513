// Which rails carry a long message, and how much of it each.
#include "hosts.h"

enum { kMessages = 4 };

/// Holds each of the receiver's rails to its percentage of some long messages, by weft's count and
/// by the device's. Node b is the receiver.
static void expect_shares(struct pair pair, const unsigned percentages[kRailsPerHost]) {
  for (unsigned rail = 0; rail < kRailsPerHost; ++rail) {
    if (percentages[rail] != 0) await_stripe_on(pair.a, pair.b, rail);
  }
  set_fault("count", "1");
  const struct fi_weft_statistics before = statistics_of(pair.b);
  const struct softnic_counters counted = device_counters();
  for (int i = 0; i < kMessages; ++i) pass_message(pair.a, pair.b, kStripedSize);
  const struct fi_weft_statistics after = statistics_of(pair.b);
  for (unsigned rail = 0; rail < after.rail_count; ++rail) {
    const unsigned device = after.rails[rail].name[strlen("softnic")] - '0';
    const uint64_t expected = percentages[rail] * kMessages * kStripedSize / 100;
    const uint64_t slack = expected == 0 ? 0 : kMessages * kStripedSize / 50;
    assert_in_range(after.rails[rail].bytes - before.rails[rail].bytes, expected - slack,
                    expected + slack);
    assert_in_range(device_counters().device_bytes[device] - counted.device_bytes[device],
                    expected - slack, expected + slack);
  }
}
#define EXPECT_SHARES(pair, ...) expect_shares(pair, (unsigned[kRailsPerHost]){__VA_ARGS__})

/// Long enough for a second queue pair to come up, if one were being made.
static void invite_striping(struct pair pair) {
  pass_message(pair.a, pair.b, kStripedSize);
  drive_for(30);
}

static void set_speed(enum host host, unsigned rail, const char* gigabits) {
  set_device_fault("speed", device_of(host, rail), gigabits);
}

static void share_equally(struct variant variant) {
  const struct pair pair = open_hosts(OPTIONS(.type = variant.type));
  const struct fi_weft_statistics statistics = statistics_of(pair.a);
  assert_int_equal(statistics.rail_count, 2);
  assert_string_equal(statistics.rails[0].name, "softnic0");
  assert_string_equal(statistics.rails[1].name, "softnic1");
  assert_int_equal(statistics.rails[1].speed, 100000000000);
  EXPECT_SHARES(pair, 50, 50);
  EXPECT_SHARES(((struct pair){pair.b, pair.a}), 50, 50);
  assert_int_equal(statistics_of(pair.a).failovers, 0);
  expect_no_event(pair.a->eq);
}

ENGINE_TEST(equal_rails_carry_equal_shares) { run_variant(share_equally, VARIANT(.type = type)); }

static void share_by_speed(struct variant variant) {
  set_speed(variant.host, 1, "50");
  EXPECT_SHARES(open_hosts(OPTIONS()), 67, 33);
}

TEST(shares_follow_the_speed_of_each_rails_slower_end) {
  run_at_either_end(share_by_speed, VARIANT());
}

RAIL_TEST(a_port_that_is_four_times_slower_still_has_a_share) {
  set_speed(kHostB, 1, "25");
  EXPECT_SHARES(open_hosts(OPTIONS()), 80, 20);
}

static void keep_for_failover(struct variant variant) {
  set_speed(variant.host, 1, "10");
  const struct pair pair = open_hosts(OPTIONS());
  invite_striping(pair);
  EXPECT_SHARES(pair, 100, 0);
  fail_over(pair, variant);
  pass_message(pair.a, pair.b, kStripedSize);
  assert_true(bytes_on(node_on(pair, variant.host), 1) > 0);
}

TEST(a_much_slower_port_is_kept_for_failover) { run_at_either_end(keep_for_failover, VARIANT()); }

RAIL_TEST(with_one_rail_asked_for_no_other_is_touched) {
  set_variable("FI_WEFT_RAILS", "1");
  const struct pair pair = open_hosts(OPTIONS());
  assert_int_equal(statistics_of(pair.b).rail_count, 1);
  const uint64_t queue_pairs = device_counters().queue_pairs;
  invite_striping(pair);
  EXPECT_SHARES(pair, 100);
  assert_int_equal(device_counters().queue_pairs, queue_pairs);
}

RAIL_TEST(by_default_only_the_best_other_port_is_used) {
  set_fault("speed", "50");
  for (enum host host = kHostA; host <= kHostB; ++host) {
    set_speed(host, 0, "100");
    set_speed(host, 2, "100");
  }
  const struct pair pair = open_unlike_hosts(4, 4, OPTIONS());
  invite_striping(pair);
  const struct fi_weft_statistics statistics = statistics_of(pair.b);
  unsigned percentages[kRailsPerHost] = {50};
  for (unsigned rail = 1; rail < statistics.rail_count; ++rail) {
    if (strcmp(statistics.rails[rail].name, "softnic6") == 0) percentages[rail] = 50;
  }
  expect_shares(pair, percentages);
}

RAIL_TEST(a_number_of_rails_can_be_asked_for) {
  set_variable("FI_WEFT_RAILS", "4");
  EXPECT_SHARES(open_unlike_hosts(4, 4, OPTIONS()), 25, 25, 25, 25);
}

RAIL_TEST(a_list_names_the_only_ports_to_use) {
  set_variable("FI_WEFT_RAILS", "softnic2,softnic3");
  struct pair pair = {open_node(on_host(kHostA, 4, OPTIONS()))};
  set_variable("FI_WEFT_RAILS", "softnic4,softnic5,softnic7");
  pair.b = open_node(on_host(kHostB, 4, OPTIONS()));
  pair.a->peer = insert_node(pair.a, pair.b);
  pair.b->peer = insert_node(pair.b, pair.a);
  introduce(pair);
  const struct fi_weft_statistics statistics = statistics_of(pair.a);
  assert_int_equal(statistics.rail_count, 3);
  for (unsigned rail = 0; rail < 3; ++rail) {
    assert_string_not_equal(statistics.rails[rail].name, "softnic1");
  }
  EXPECT_SHARES(pair, 33, 33, 33);
}

RAIL_TEST(hosts_stripe_over_as_many_rails_as_both_have) {
  set_variable("FI_WEFT_RAILS", "4");
  const struct pair pair = open_unlike_hosts(3, 2, OPTIONS());
  EXPECT_SHARES(pair, 50, 50);
  const struct pair lopsided = open_unlike_hosts(1, 2, OPTIONS());
  invite_striping(lopsided);
  EXPECT_SHARES(lopsided, 100, 0);
}

RAIL_TEST(rails_on_separate_subnets_are_paired_by_subnet) {
  set_fault("subnets", "separate");
  // Each has a port on a subnet that the other lacks.
  const struct pair pair = open_unlike_pair(OPTIONS(.interfaces = "softnic0,softnic1,softnic2"),
                                            OPTIONS(.interfaces = "softnic0,softnic2,softnic3"));
  introduce(pair);
  const struct fi_weft_statistics statistics = statistics_of(pair.b);
  const unsigned common = strcmp(statistics.rails[1].name, "softnic2") == 0 ? 1 : 2;
  await_stripe_on(pair.a, pair.b, common);
  pass_message(pair.a, pair.b, kStripedSize);
  assert_true(bytes_on(pair.b, common) > kStripedSize / 3);
  assert_int_equal(bytes_on(pair.b, 3 - common), 0);
  expect_no_event(pair.b->eq);
}

RAIL_TEST(messages_of_awkward_sizes_arrive_whole) {
  set_speed(kHostA, 1, "40");
  const struct pair pair = open_hosts(OPTIONS());
  await_stripe_on(pair.a, pair.b, 1);
  const uint64_t before = bytes_on(pair.b, 1);
  pass_message(pair.a, pair.b, 128 * KIB);
  assert_int_equal(bytes_on(pair.b, 1), before);
  static const size_t kSizes[] = {128 * KIB + 1, 256 * KIB - 1, 300007, MIB + 4097, 5 * MIB + 3};
  for (size_t i = 0; i < COUNT_OF(kSizes); ++i) pass_message(pair.a, pair.b, kSizes[i]);
  assert_true(bytes_on(pair.b, 1) > before + MIB);
}

RAIL_TEST(a_striped_message_fills_scattered_and_short_receives) {
  const struct pair pair = open_hosts(OPTIONS());
  await_stripe_on(pair.a, pair.b, 1);
  char* bytes = blank(kStripedSize);
  const struct iovec parts[] = {
      {bytes, 1}, {bytes + 1, 700000}, {bytes + 700001, kStripedSize - 700001}};
  POST(fi_trecvv(pair.b->ep, parts, NULL, COUNT_OF(parts), FI_ADDR_UNSPEC, 1, 0, NULL));
  expect_sent(post_send(pair.a, pair.a->peer, 1, kStripedSize));
  expect_completion(pair.b->rx_cq, NULL);
  assert_pattern(bytes, kStripedSize, 1);

  const size_t room = kStripedSize * 3 / 4 + 1;
  bytes = blank(kStripedSize);
  POST(fi_trecv(pair.b->ep, bytes, room, NULL, FI_ADDR_UNSPEC, 2, 0, NULL));
  expect_sent(post_send(pair.a, pair.a->peer, 2, kStripedSize));
  assert_int_equal(expect_error(pair.b->rx_cq, NULL, FI_ETRUNC).olen, kStripedSize - room);
  assert_pattern(bytes, room, 2);
  assert_blank(bytes + room, kStripedSize - room);
}

RAIL_TEST(a_message_arrives_though_the_second_rail_can_register_nothing) {
  const struct pair pair = open_hosts(OPTIONS());
  await_stripe_on(pair.a, pair.b, 1);
  for (int call = 1; call <= 4; ++call) {
    set_fault("fail", "ibv_reg_mr:%d", call);
    pass_message(pair.a, pair.b, kStripedSize);
  }
  assert_true(device_counters().faults >= 3);
}

/// What the devices hold for a pair that has done everything but pass a long message.
static struct softnic_counters cost_with(unsigned rails, enum fi_ep_type type) {
  const struct pair pair =
      open_unlike_hosts(rails, rails, OPTIONS(.type = type, .caps = FI_TAGGED | FI_RMA));
  assert_int_equal(statistics_of(pair.a).rail_count, rails);
  pass_message(pair.a, pair.b, kSegmentedSize);
  const struct region* near = expose(pair.a, MIB);
  const struct region* far = expose(pair.b, MIB);
  POST(fi_write(pair.a->ep, near->bytes, MIB, near->desc, pair.a->peer, far->address, far->key,
                NULL));
  expect_completion(pair.a->tx_cq, NULL);
  drive_for(30);
  const struct softnic_counters held = device_counters();
  clean_up();
  return held;
}

static void compare_costs(struct variant variant) {
  const struct softnic_counters one = cost_with(1, variant.type);
  const struct softnic_counters four = cost_with(4, variant.type);
  assert_int_equal(four.queue_pairs, one.queue_pairs);
  // The buffers are not aligned, so each may span a page more or less.
  assert_in_range(four.registered_bytes, one.registered_bytes - 8 * KIB,
                  one.registered_bytes + 8 * KIB);
}

ENGINE_TEST(an_unused_rail_has_no_queue_pair_and_pins_nothing) {
  run_variant(compare_costs, VARIANT(.type = type));
}
