// Which way a pair on one host takes, and what the statistics say of it.
#include <unistd.h>

#include "../support/model.h"
#include "local.h"

static void pass_each_protocol(struct pair pair) {
  FOR_EACH_PROTOCOL(size) {
    pass_message(pair.a, pair.b, size);
    pass_message(pair.b, pair.a, size);
  }
}

static void expect_the_device(struct pair pair) {
  pair.a->peer = insert_node(pair.a, pair.b);
  pair.b->peer = insert_node(pair.b, pair.a);
  capture_log();
  pass_each_protocol(pair);
  assert_sessions(pair.a, 0, 1);
  assert_sessions(pair.b, 0, 1);
  assert_int_equal(statistics_of(pair.a).shm_sent.messages, 0);
  assert_int_equal(statistics_of(pair.b).shm_sent.messages, 0);
  assert_int_equal(count_mappings("weft-pair"), 0);
  assert_int_equal(warnings_logged(), 0);
  expect_no_event(pair.a->eq);
}

LOCAL_TEST(peers_on_one_host_share_memory_with_no_setting) {
  const struct pair pair = open_pair(OPTIONS());
  pass_each_protocol(pair);
  assert_sessions(pair.a, 1, 0);
  assert_sessions(pair.b, 1, 0);
  const struct fi_weft_traffic sent = statistics_of(pair.a).shm_sent;
  assert_int_equal(sent.messages, COUNT_OF(kSizeOfEachProtocol));
  assert_int_equal(sent.bytes, kInlineSize + kBufferedSize + kSegmentedSize + kRendezvousSize);
}

LOCAL_TEST(an_endpoint_reaches_itself_through_memory) {
  struct node* node = open_node(OPTIONS());
  node->peer = insert_node(node, node);
  FOR_EACH_PROTOCOL(size) pass_message(node, node, size);
  assert_sessions(node, 1, 0);
}

LOCAL_TEST(a_long_message_takes_one_copy_and_no_registration) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  const struct process* child = start_local_peer(node);
  if (!can_read_memory_of(child)) skip_because("the kernel forbids process_vm_readv");
  const struct fi_weft_statistics statistics = statistics_of(node);
  assert_in_range(statistics.shm_single_copy.messages, 1, 2);
  assert_true(statistics.shm_single_copy.bytes >= kRendezvousSize);
  assert_int_equal(statistics.cache_hits + statistics.cache_misses, 0);
}

LOCAL_TEST(the_setting_turns_it_off_at_the_caller) {
  struct node* caller = open_remote_node(OPTIONS());
  assert_int_equal(count_mappings("weft-commons"), 0);
  expect_the_device((struct pair){caller, open_node(OPTIONS())});
}

LOCAL_TEST(the_setting_turns_it_off_at_the_one_called) {
  struct node* caller = open_node(OPTIONS());
  expect_the_device((struct pair){caller, open_remote_node(OPTIONS())});
}

LOCAL_TEST(the_option_turns_it_off_at_either_end_before_or_after_enabling) {
  for (int variant = 0; variant < 4; ++variant) {
    const bool is_early = variant & 1;
    struct node* node = open_node(OPTIONS(.disabled = is_early));
    forbid_shared_memory(node);
    if (is_early) assert_ok(fi_enable(node->ep));
    struct node* other = open_node(OPTIONS());
    expect_the_device(variant & 2 ? (struct pair){node, other} : (struct pair){other, node});
    clean_up();
  }
}

static void cross_first_sends(struct process* other) {
  struct node* node = open_resources(OPTIONS(.caps = EVERY_CAPABILITY));
  for (size_t round = 0; round < scaled(20, 500); ++round) {
    open_endpoint(node, node->info);
    meet(other, node);
    synchronize(other);
    exchange_each_protocol(node);
    AWAIT(statistics_of(node).sessions == 1 && count_mappings("weft-pair") == 1);
    assert_sessions(node, 1, 0);
    synchronize(other);
    CLOSE(node->ep);
    assert_ok(fi_av_remove(node->av, &node->peer, 1, 0));
  }
}

LOCAL_TEST(first_sends_that_cross_make_one_session) {
  struct process* child = start_child(cross_first_sends);
  cross_first_sends(child);
  join_child(child);
}

LOCAL_TEST(traffic_of_every_kind_keeps_its_order_among_many_busy_peers) {
  enum { kNodes = 8 };  // More than a worker polls without being rung.
  struct model* model = open_model(kNodes, OPTIONS(), 1);
  send_all_to_all(model);
  run_model(model, scaled(3000, 100000));
  settle_model(model);
  for (size_t i = 0; i < kNodes; ++i) {
    const struct fi_weft_statistics statistics = statistics_of(model_node(model, i));
    assert_in_range(statistics.shm_sessions, kNodes - 1, kNodes);
    assert_int_equal(statistics.sessions, statistics.shm_sessions);
  }
}

LOCAL_TEST(none_of_many_busy_senders_is_overlooked) {
  enum { kSenders = 7, kBurst = 20 };
  struct node* hub = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  struct node* senders[kSenders];
  for (size_t i = 0; i < kSenders; ++i) link_to_hub(hub, senders[i] = open_node(OPTIONS()));
  uint64_t seed = 1;
  for (uint64_t number = 0; number < scaled(20000, 1000000);) {
    const size_t index = next_random(&seed) % kSenders;
    for (uint64_t left = next_random(&seed) % kBurst; left-- > 0; ++number) {
      uint64_t got = 0;
      POST(fi_trecv(hub->ep, &got, sizeof got, NULL, FI_ADDR_UNSPEC, 0, 0, &got));
      POST(fi_tinject(senders[index]->ep, &number, sizeof number, senders[index]->peer, 0));
      // A tick would find it too, but only after many more polls.
      struct completion completion;
      for (int polls = 0; !poll_completion(hub->rx_cq, &completion); ++polls)
        assert_in_range(polls, 0, 10);
      assert_int_equal(completion.source, index);
      assert_int_equal(got, number);
    }
  }
}

LOCAL_TEST(a_call_that_is_declined_hands_what_waits_to_the_device_in_order) {
  enum { kCount = 24 };
  const struct pair pair = open_pair(OPTIONS(.caps = EVERY_CAPABILITY, .order = FI_ORDER_SAS));
  const struct region* region = expose(pair.b, sizeof(uint64_t));
  const int listener = take_socket_of(pair.b);

  const uint64_t one = 1;
  uint64_t old[kCount];
  for (size_t i = 0; i < kCount; ++i) {
    const size_t size = kSizeOfEachProtocol[i % COUNT_OF(kSizeOfEachProtocol)];
    POST(fi_tsend(pair.a->ep, patterned(size, i), size, NULL, pair.a->peer, 0, context_of(2 * i)));
    POST(fetch_and_add(pair.a, &one, &old[i], region, context_of(2 * i + 1)));
  }
  expect_no_completion(pair.a->tx_cq);
  assert_ok(close(accept(listener, NULL, NULL)));
  for (size_t i = 0; i < kCount; ++i) {
    char* bytes = blank(kRendezvousSize);
    POST(fi_trecv(pair.b->ep, bytes, kRendezvousSize, NULL, FI_ADDR_UNSPEC, 0, 0, bytes));
    const size_t size = expect_completion(pair.b->rx_cq, bytes).len;
    assert_int_equal(size, kSizeOfEachProtocol[i % COUNT_OF(kSizeOfEachProtocol)]);
    assert_pattern(bytes, size, i);
  }
  assert_int_equal(expect_each_to_end_once(pair.a->tx_cq, 2 * (size_t)kCount), 0);
  for (size_t i = 0; i < kCount; ++i) assert_int_equal(old[i], i);
  assert_sessions(pair.a, 0, 1);
  expect_no_event(pair.a->eq);
}
