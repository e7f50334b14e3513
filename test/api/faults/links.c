// Links that break, at chosen points and at random, under sessions that go on.
#include <inttypes.h>
#include <stdio.h>

#include "../support/faults.h"
#include "../support/model.h"
#include "../support/traffic.h"

/// Runs the same traffic with a break at each of its work requests in turn.
static void break_at_every_request(struct options options, const char* when) {
  require_softnic();
  for (int request = 1;; ++request) {
    struct model* model = open_model(2, options, 5);
    set_fault("break", "%d:%s", request, when);
    // Over shared memory only the writes and reads make requests.
    run_model(model,
              scaled(24, 100) * (is_shared_memory_run() && options.type != FI_EP_MSG ? 4 : 1));
    settle_model(model);
    const bool struck = device_counters().faults > 0;
    calm_model(model);
    clean_up();
    if (struck) continue;
    assert_true(request > 24);
    return;
  }
}

ENGINE_TEST(a_break_before_any_request_lands_is_not_seen) {
  break_at_every_request(OPTIONS(.type = type), "before");
}

ENGINE_TEST(a_lost_acknowledgement_of_any_request_is_not_seen) {
  break_at_every_request(OPTIONS(.type = type), "after");
}

TEST(a_break_under_rma_that_travels_as_messages_is_not_seen) {
  require_device_lane("a message needs no link");
  break_at_every_request(OPTIONS(.caps = FI_RMA_EVENT), "after");
}

TEST(a_second_break_at_any_point_of_recovery_is_not_seen) {
  require_softnic();
  struct model* model = open_model(2, OPTIONS(), 6);
  for (int request = 1; request <= 40; ++request) {
    run_model(model, 20);
    set_fault("break", "now");
    set_fault("break", "%d:%s", (request + 1) / 2, request % 2 ? "before" : "after");
    run_model(model, 20);
    settle_model(model);
  }
  assert_true(statistics_of(model_node(model, 0)).reconnects >= 40);
  calm_model(model);
}

ENGINE_TEST(an_idle_link_that_breaks_is_made_again_when_it_is_needed) {
  const struct pair pair = open_linked_pair(OPTIONS(.type = type));
  FOR_EACH_PROTOCOL(size) {
    set_fault("break", "now");
    pass_message(pair.a, pair.b, size);
    set_fault("break", "now");
    drive_for(5);
    pass_message(pair.b, pair.a, size);
  }
  expect_no_event(pair.a->eq);
  expect_no_event(pair.b->eq);
}

TEST(an_inject_that_a_break_swallows_arrives_though_nothing_follows_it) {
  require_device_lane("a message needs no link");
  const struct pair pair = open_linked_pair(OPTIONS());
  set_fault("break", "1:before");
  POST(fi_tinject(pair.a->ep, patterned(kInlineSize, 1), kInlineSize, pair.a->peer, 1));
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 1, kInlineSize));
  assert_int_equal(statistics_of(pair.a).reconnects, 1);
  assert_true(statistics_of(pair.a).replays >= 1);
}

TEST(a_lost_connection_event_only_delays_things) {
  static const char* const kEvents[] = {"DISCONNECTED", "TIMEWAIT_EXIT"};
  for (size_t i = 0; i < COUNT_OF(kEvents); ++i) {
    require_softnic();
    struct model* model = open_model(2, OPTIONS(), i);
    run_model(model, 50);
    set_fault("cm_drop", "%s:1-", kEvents[i]);
    set_fault("break", "3:after");
    run_model(model, 50);
    settle_model(model);
    calm_model(model);
    clean_up();
  }
}

TEST(with_write_after_write_order_a_write_of_unknown_fate_fails_and_is_not_repeated) {
  const struct pair pair =
      open_linked_pair(OPTIONS(.caps = FI_TAGGED | FI_RMA, .order = FI_ORDER_RMA_WAW));
  const struct region* polled = expose(pair.b, kInlineSize);
  const struct region* behind = expose(pair.b, kInlineSize);
  link_for_rma(pair.a, polled);
  drive_for(5);  // So that no acknowledgement takes the break.
  set_fault("hold", "1");
  set_fault("break", "1:after");
  POST(write_with(pair.a, patterned(kInlineSize, 1), kInlineSize, polled, context_of(0), 0));
  POST(write_with(pair.a, patterned(kInlineSize, 2), kInlineSize, behind, context_of(1), 0));
  pair.a->asleep = true;
  set_fault("hold", "0");
  AWAIT(has_pattern(polled->bytes, kInlineSize, 1));
  memset(polled->bytes, 0, kInlineSize);
  pair.a->asleep = false;

  assert_int_equal(expect_failure(pair.a->tx_cq, context_of(0)).prov_errno, FI_WEFT_E_FATE_UNKNOWN);
  expect_failure(pair.a->tx_cq, context_of(1));
  pass_message(pair.a, pair.b, kInlineSize);
  assert_blank(polled->bytes, kInlineSize);
  assert_blank(behind->bytes, kInlineSize);
}

/// Each seed has its own settings, endpoints and faults.
static uint64_t run_chaos(uint64_t seed, uint64_t breaks) {
  static const char* const kSendQueues[] = {"128", "2", "16"};
  static const char* const kReceiveQueues[] = {"256", "16", "2", "64", "256"};
  uint64_t random = seed;
  set_variable("FI_WEFT_SEND_QUEUE", kSendQueues[seed % COUNT_OF(kSendQueues)]);
  set_variable("FI_WEFT_RECEIVE_QUEUE", kReceiveQueues[seed % COUNT_OF(kReceiveQueues)]);
  if (next_random(&random) % 3 == 0) set_variable("FI_WEFT_UNMATCHED_LIMIT", "16k");
  if (next_random(&random) % 3 == 0) set_variable("FI_WEFT_CACHE_SIZE", "0");
  const bool connected = seed % 7 == 6;
  // Over shared memory that would leave no link to break.
  const bool rma_by_message = seed % 4 == 3 && (connected || !is_shared_memory_run());
  const struct options options = {
      .type = connected ? FI_EP_MSG : FI_EP_RDM,
      .caps = rma_by_message ? FI_RMA_EVENT : 0,
      .progress = next_random(&random) % 5 == 0 ? FI_PROGRESS_AUTO : FI_PROGRESS_UNSPEC};
  struct model* model = open_model(connected ? 2 : 4, options, seed);
  if (seed % 2) spoil_keys(model, 100);

  set_fault("seed", "%" PRIu64, seed);
  set_fault("break_rate", "%d", 20 << next_random(&random) % 4);
  if (next_random(&random) % 4 == 0) set_fault("send_delay", "50");
  if (next_random(&random) % 4 == 0) set_fault("completion_delay", "50");
  if (next_random(&random) % 4 == 0) set_fault("cm_delay", "200");
  while (device_counters().faults < breaks) run_model(model, 100);
  settle_model(model);
  assert_true(statistics_of(model_node(model, 0)).replays > 0);
  const uint64_t struck = device_counters().faults;
  calm_model(model);
  clean_up();
  return struck;
}

TEST(chaos_loses_repeats_and_reorders_nothing) {
  require_softnic();
  const char* first = getenv("WEFT_TEST_SEED");
  uint64_t breaks = 0;
  for (uint64_t seed = first ? strtoull(first, NULL, 0) : 0; breaks < scaled(800, 100000); ++seed) {
    print_message("seed %" PRIu64 ", after %" PRIu64 " breaks\n", seed, breaks);
    breaks += run_chaos(seed, scaled(100, 500));
  }
  print_message("%" PRIu64 " breaks\n", breaks);
}
