// Too much at once: small queues, small devices, many ranks, and ends whose settings differ.
#include "../support/faults.h"
#include "../support/model.h"
#include "../support/traffic.h"

static void run_traffic(size_t node_count, struct options options, size_t operations) {
  struct model* model = open_model(node_count, options, operations);
  run_model(model, on_softnic() ? operations : operations / 10);
  settle_model(model);
}

TEST(random_traffic_of_every_kind_does_what_the_model_says) { run_traffic(4, OPTIONS(), 5000); }

TEST(random_traffic_does_the_same_under_automatic_progress) {
  run_traffic(3, OPTIONS(.progress = FI_PROGRESS_AUTO), 2000);
}

TEST(sixteen_ranks_that_all_start_at_once_make_one_link_a_pair) {
  enum { kRanks = 16 };
  for (size_t round = 0; round < scaled(on_softnic() ? 3 : 1, 50); ++round) {
    set_variable("FI_WEFT_RECEIVE_QUEUE", "32");
    struct model* model = open_model(kRanks, OPTIONS(), round);
    for (int i = 0; i < 3; ++i) send_all_to_all(model);
    settle_model(model);
    for (size_t i = 0; i < kRanks; ++i) {
      const struct fi_weft_statistics statistics = statistics_of(model_node(model, i));
      assert_int_equal(statistics.sessions, kRanks - 1);
      assert_int_equal(statistics.reconnects, 0);
    }
    const uint64_t queue_pairs = is_shared_memory_run() ? 0 : kRanks * (kRanks - 1);
    if (on_softnic()) AWAIT(device_counters().queue_pairs == queue_pairs);
    clean_up();
  }
}

/// Both ends post everything before either reads a completion.
static void flood_both_ways(struct options options, size_t count) {
  const struct pair pair = open_pair(options);
  struct node* nodes[] = {pair.a, pair.b};
  struct message** receives = blank(2 * count * sizeof(struct message*));
  for (size_t i = 0; i < 2 * count; ++i) {
    const size_t size = kSizeOfEachProtocol[i % 101 < 6 ? i % 101 / 2 + 1 : 0];
    post_send(nodes[i % 2], nodes[i % 2]->peer, i, size);
    receives[i] = post_receive(nodes[1 - i % 2], FI_ADDR_UNSPEC, i, size);
  }
  for (size_t i = 0; i < 2; ++i) {
    expect_completions(nodes[i]->rx_cq, count);
    expect_completions(nodes[i]->tx_cq, count);
    expect_no_completion(nodes[i]->rx_cq);
  }
  for (size_t i = 0; i < 2 * count; ++i) assert_pattern(receives[i]->bytes, receives[i]->size, i);
}

TEST(a_sixteen_entry_cq_takes_thousands_of_operations) {
  flood_both_ways(OPTIONS(.cq_size = 16), on_softnic() ? 4000 : 1000);
}

static void set_smallest_queues(void) {
  set_variable("FI_WEFT_SEND_QUEUE", "2");
  set_variable("FI_WEFT_RECEIVE_QUEUE", "2");
  set_variable("FI_WEFT_BUFFER_SIZE", "4k");
}

ENGINE_TEST(a_two_way_flood_finishes_with_the_smallest_queues) {
  set_smallest_queues();
  flood_both_ways(OPTIONS(.type = type, .cq_size = 1, .tx_flags = FI_DELIVERY_COMPLETE),
                  on_softnic() ? 1000 : 100);
}

TEST(every_kind_of_traffic_finishes_with_the_smallest_queues) {
  set_smallest_queues();
  set_variable("FI_WEFT_UNMATCHED_LIMIT", "0");
  run_traffic(4, OPTIONS(.cq_size = 1), 1500);
  run_traffic(2, OPTIONS(.caps = FI_RMA_EVENT), 1000);
}

TEST(retrying_an_inject_is_all_the_progress_that_it_needs) {
  set_smallest_queues();
  const struct pair pair = open_unlike_pair(OPTIONS(), OPTIONS(.progress = FI_PROGRESS_AUTO));
  pair.a->asleep = pair.b->asleep = true;
  for (uint64_t i = 0; i < 200; ++i) POST(fi_tinject(pair.a->ep, "", 1, pair.a->peer, i));
  await_unmatched(pair.b, 199);
}

static void run_child_traffic(struct process* parent) {
  (void)parent;
  run_traffic(4, OPTIONS(), 1500);
}

TEST(every_kind_of_traffic_works_on_a_small_device) {
  require_softnic();
  // In a child, since a process asks a device for its limits only once.
  set_variable("WEFT_SOFTNIC_MAX_SGE", "1");
  set_variable("WEFT_SOFTNIC_MAX_QP_RD_ATOM", "1");
  set_variable("WEFT_SOFTNIC_MAX_CQE", "300");
  set_variable("WEFT_SOFTNIC_MAX_MSG_SZ", "16384");
  join_child(start_child(run_child_traffic));
  set_variable("WEFT_SOFTNIC_MAX_INLINE_DATA", "0");
  set_variable("WEFT_SOFTNIC_MAX_QP_WR", "8");
  set_variable("WEFT_SOFTNIC_MAX_SRQ_WR", "4");
  join_child(start_child(run_child_traffic));
}

TEST(transfers_go_through_buffers_when_nothing_more_can_be_registered) {
  require_softnic();
  struct model* model = open_model(2, OPTIONS(), 1);
  set_fault("fail", "ibv_reg_mr:1-");
  run_model(model, 1000);
  settle_model(model);
  assert_true(device_counters().faults > 0);
}

TEST(ends_with_different_settings_agree_on_terms) {
  static const char* const kNames[] = {"FI_WEFT_BUFFER_SIZE", "FI_WEFT_EAGER_LIMIT",
                                       "FI_WEFT_SEND_QUEUE", "FI_WEFT_RECEIVE_QUEUE",
                                       "FI_WEFT_UNMATCHED_LIMIT"};
  static const char* const kValues[][COUNT_OF(kNames)] = {{"4k", "16M", "4096", "2", "0"},
                                                          {"1M", "1k", "2", "8", "1G"},
                                                          {"5000", "64k", "7", "300", "10k"}};
  struct node* nodes[COUNT_OF(kValues)];
  for (size_t i = 0; i < COUNT_OF(nodes); ++i) {
    for (size_t j = 0; j < COUNT_OF(kNames); ++j) set_variable(kNames[j], kValues[i][j]);
    nodes[i] = open_node(OPTIONS());
  }
  for (size_t i = 0; i < COUNT_OF(nodes) * COUNT_OF(nodes); ++i) {
    struct node* from = nodes[i / COUNT_OF(nodes)];
    struct node* to = nodes[i % COUNT_OF(nodes)];
    const fi_addr_t destination = insert_node(from, to);
    FOR_EACH_PROTOCOL(size) pass_message_to(from, destination, to, size);
  }
}

TEST(an_operation_that_the_peer_has_no_capability_for_fails_alone) {
  const struct pair pair =
      open_unlike_pair(OPTIONS(.caps = FI_TAGGED | FI_ATOMIC), OPTIONS(.caps = FI_TAGGED));
  const struct region* region = expose(pair.b, 8);
  uint64_t value = 1;
  POST(fetch_and_add(pair.a, &value, &value, region, &value));
  assert_int_equal(expect_failure(pair.a->tx_cq, &value).prov_errno, FI_WEFT_E_PEER_UNSUPPORTED);
  assert_blank(region->bytes, 8);
  pass_message(pair.a, pair.b, kInlineSize);
}

TEST(sleeping_peers_with_full_queues_do_not_stop_traffic_to_another) {
  enum { kSleepers = 80 };  // Their links could hold every slot of the sender's hardware CQ.
  struct node* node = open_node(OPTIONS());
  set_variable("FI_WEFT_RECEIVE_QUEUE", "2");
  for (int i = 0; i < kSleepers; ++i) {
    struct node* sleeper = open_node(OPTIONS());
    const fi_addr_t address = insert_node(node, sleeper);
    pass_message_to(node, address, sleeper, kInlineSize);
    sleeper->asleep = true;
    for (int tries = 0; tries < 200; ++tries) {
      const ssize_t result = fi_tinject(node->ep, "filling", kInlineSize, address, 0);
      assert_true(result == 0 || result == -FI_EAGAIN);
    }
  }
  struct node* awake = open_node(OPTIONS());
  const fi_addr_t address = insert_node(node, awake);
  FOR_EACH_PROTOCOL(size) pass_message_to(node, address, awake, size);
}
