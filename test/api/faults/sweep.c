// Each call that weft makes to verbs, rdma_cm or the allocator fails in turn, in each scenario.
// Every step must then work or give an error, and nothing may leak. The heap is checked by the run
// under the sanitizers.
#include "../support.h"
#include "../support/faults.h"
#include "allocations.h"
#include "scenarios.h"

static void prepare(bool (*scenario)(void)) {
  require_softnic();
  watch_allocations();
  // So that nothing that waits for a timeout takes long. It outlasts clean_up().
  setenv("FI_WEFT_PEER_TIMEOUT", "500ms", 1);
  setenv("FI_WEFT_RECEIVE_QUEUE", "16", 1);
  setenv("FI_WEFT_EAGER_LIMIT", "32k", 1);  // So that a rendezvous has few pieces to sweep.
  AWAIT(scenario());                        // Also starts what a process keeps for good.
  clean_up();
}

static void run_and_check_for_leaks(bool (*scenario)(void)) {
  const size_t descriptors = open_descriptors();
  const int64_t bytes = bytes_mapped_by_weft();
  scenario();
  assert_int_equal(device_counters().registered_bytes, 0);
  assert_int_equal(device_counters().queue_pairs, 0);
  assert_int_equal(open_descriptors(), descriptors);
  assert_int_equal(bytes_mapped_by_weft(), bytes);
}

/// Returns how many calls it made fail.
static int sweep_call(bool (*scenario)(void), const char* name, int most) {
  int call = 0;
  for (bool struck = true; struck && call < most; call += struck) {
    if (getenv("FI_LOG_LEVEL")) print_message("%s:%d\n", name, call + 1);
    set_fault("fail", "%s:%d", name, call + 1);
    run_and_check_for_leaks(scenario);
    struck = device_counters().faults > ends_broken;
    clean_up();
  }
  if (call != 0) print_message("%s: %d calls\n", name, call);
  return call;
}

static void sweep_calls(bool (*scenario)(void)) {
  static const char* const kCalls[] = {"rdma_get_devices",
                                       "rdma_create_event_channel",
                                       "rdma_create_id",
                                       "rdma_bind_addr",
                                       "rdma_listen",
                                       "rdma_resolve_addr",
                                       "rdma_resolve_route",
                                       "rdma_set_option",
                                       "rdma_create_qp",
                                       "rdma_connect",
                                       "rdma_accept",
                                       "rdma_reject",
                                       "rdma_disconnect",
                                       "rdma_get_cm_event",
                                       "rdma_join_multicast",
                                       "rdma_leave_multicast",
                                       "ibv_query_device",
                                       "ibv_query_port",
                                       "ibv_query_gid",
                                       "ibv_alloc_pd",
                                       "ibv_create_comp_channel",
                                       "ibv_create_cq",
                                       "ibv_create_srq",
                                       "ibv_create_qp",
                                       "ibv_modify_qp",
                                       "ibv_create_ah",
                                       "ibv_attach_mcast",
                                       "ibv_reg_mr",
                                       "ibv_post_send",
                                       "ibv_post_recv",
                                       "ibv_post_srq_recv",
                                       "ibv_req_notify_cq"};
  enum { kPollsSwept = 30 };  // How often it polls depends on timing, and has no end.
  prepare(scenario);
  int calls = 0;
  for (size_t i = 0; i < COUNT_OF(kCalls); ++i) calls += sweep_call(scenario, kCalls[i], INT32_MAX);
  assert_true(calls > 20);
  assert_true(sweep_call(scenario, "ibv_poll_cq", kPollsSwept) > 0);
}

static void sweep_allocations(bool (*scenario)(void)) {
  prepare(scenario);
  int64_t number = 0;
  do {
    if (getenv("FI_LOG_LEVEL")) print_message("allocation %d\n", (int)number + 1);
    fail_allocation(++number);
    run_and_check_for_leaks(scenario);
    clean_up();
  } while (allocation_has_failed());
  fail_allocation(0);
  print_message("%d allocations\n", (int)number - 1);
  assert_true(number > 20);
}

#define SWEEP(name, requirement)                  \
  TEST(any_one_call_may_fail_with_##name) {       \
    requirement();                                \
    sweep_calls(name##_scenario);                 \
  }                                               \
  TEST(any_one_allocation_may_fail_with_##name) { \
    requirement();                                \
    sweep_allocations(name##_scenario);           \
  }

SWEEP(rdm, require_softnic)
SWEEP(engine_msg, require_softnic)
SWEEP(direct, require_plain_connections)
SWEEP(datagram, require_datagrams)
SWEEP(objects, require_softnic)
