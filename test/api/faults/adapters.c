// The limits and habits of real adapters, and the settings that their fabrics need.
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>

#include "../support/connected.h"
#include "../support/faults.h"
#include "../support/model.h"
#include "../support/traffic.h"

// The program stands in front of librdmacm, to look at the queue pairs and to shrink them.
static _Atomic(struct ibv_qp*) newest_queue_pair;
static atomic_bool grants_too_little;

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int rdma_create_qp(struct rdma_cm_id* id, struct ibv_pd* pd, struct ibv_qp_init_attr* attr) {
  if (grants_too_little) attr->cap.max_send_wr /= 2;
  const int result = ((__typeof__(&rdma_create_qp))dlsym(RTLD_NEXT, __func__))(id, pd, attr);
  newest_queue_pair = id->qp;
  return result;
}

static struct ibv_qp_attr newest_link(void) {
  struct ibv_qp_attr attr;
  struct ibv_qp_init_attr init;
  assert_ok(ibv_query_qp(newest_queue_pair, &attr, IBV_QP_AV | IBV_QP_TIMEOUT, &init));
  return attr;
}

static void pass_every_size(struct pair pair) {
  for (size_t size = 0; size <= 300; size += 10) pass_message(pair.a, pair.b, size);
  FOR_EACH_PROTOCOL(size) pass_message(pair.b, pair.a, size);
}

PROFILE_TEST("hns", a_device_that_grants_less_inline_data_than_was_asked_is_believed) {
  assert_int_equal(open_resources(direct_options())->info->tx_attr->inject_size, 32);
  pass_every_size(open_pair(OPTIONS()));
}

PROFILE_TEST("hfi1", a_device_that_grants_no_inline_data_is_believed) {
  const struct pair plain = open_pair(direct_options());
  const size_t size = plain.a->info->tx_attr->inject_size;
  assert_int_equal(size, 64);
  const struct region* sink = register_memory(plain.b, blank(size), size, FI_RECV);
  char* bytes = patterned(size, 1);
  POST(fi_inject(plain.a->ep, bytes, size, 0));
  memset(bytes, 0, size);
  POST(fi_recv(plain.b->ep, sink->bytes, size, sink->desc, 0, NULL));
  expect_completion(plain.b->rx_cq, NULL);
  assert_pattern(sink->bytes, size, 1);
  pass_every_size(open_pair(OPTIONS()));
}

PROFILE_TEST("", a_queue_pair_that_is_smaller_than_was_asked_is_an_error_that_says_so) {
  capture_log();
  set_variable("FI_WEFT_PEER_TIMEOUT", "100ms");
  const struct pair pair = open_pair(OPTIONS());
  grants_too_little = true;
  expect_failure(pair.a->tx_cq, post_send(pair.a, pair.a->peer, 1, kInlineSize));
  expect_logged("the device granted a queue pair 64 sends");
}

PROFILE_TEST("", a_request_that_the_device_always_refuses_ends_in_that_error) {
  const struct pair pair = open_linked_pair(OPTIONS(.caps = FI_TAGGED | FI_RMA));
  const struct region* region = expose(pair.b, kBufferedSize);
  set_fault("max_sge_rd", "0");
  POST(
      read_with(pair.a, blank(kBufferedSize), kBufferedSize, region, context_of(0), FI_COMPLETION));
  assert_int_equal(expect_failure(pair.a->tx_cq, context_of(0)).prov_errno, FI_WEFT_E_POST_SEND);
}

PROFILE_TEST("irdma", a_request_with_no_pieces_names_no_stale_one) {
  const struct pair pair = open_pair(direct_options());
  const struct region* from = register_memory(pair.a, patterned(KIB, 1), KIB, FI_SEND | FI_WRITE);
  const struct region* to = expose(pair.b, KIB);
  POST(fi_write(pair.a->ep, from->bytes, KIB, from->desc, 0, to->address, to->key, context_of(0)));
  expect_completion(pair.a->tx_cq, context_of(0));
  memset(to->bytes, 0, KIB);
  // A read is never inline. With the write's piece it would fail, since that region is read-only.
  POST(fi_read(pair.a->ep, NULL, 0, NULL, 0, to->address, to->key, context_of(1)));
  expect_completion(pair.a->tx_cq, context_of(1));
  assert_pattern(from->bytes, KIB, 1);
}

PROFILE_TEST("bnxt_re", a_bad_key_is_not_blamed_on_an_earlier_write) {
  const struct pair pair = open_linked_pair(OPTIONS(.caps = FI_TAGGED | FI_RMA));
  const struct region* good = expose(pair.b, kInlineSize);
  struct region bad = *good;
  bad.key ^= 1 << 30;
  void* bytes = patterned(kInlineSize, 1);
  POST(fi_tinject(pair.a->ep, bytes, kInlineSize, pair.a->peer, 1));
  POST(fi_inject_write(pair.a->ep, bytes, kInlineSize, pair.a->peer, good->address, good->key));
  POST(fi_tinject(pair.a->ep, patterned(kInlineSize, 2), kInlineSize, pair.a->peer, 2));
  POST(write_with(pair.a, bytes, kInlineSize, &bad, context_of(0), FI_COMPLETION));
  assert_int_equal(expect_failure(pair.a->tx_cq, context_of(0)).prov_errno,
                   FI_WEFT_E_REMOTE_ACCESS);
  for (uint64_t tag = 1; tag <= 2; ++tag)
    expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, tag, kInlineSize));
  expect_no_completion(pair.a->tx_cq);
  assert_pattern(good->bytes, kInlineSize, 1);
}

PROFILE_TEST("bnxt_re", broken_links_lose_no_receive_buffer) {
  set_variable("FI_WEFT_RECEIVE_QUEUE", "2");
  const struct pair pair = open_linked_pair(OPTIONS());
  for (int i = 0; i < 50; ++i) {
    set_fault("break", "now");
    pass_message(pair.a, pair.b, kInlineSize);
  }
}

TEST(a_write_at_delivery_level_is_in_the_target_when_it_completes) {
  const struct pair pair = open_linked_pair(OPTIONS(.caps = FI_TAGGED | FI_RMA));
  pair.b->asleep = true;
  set_fault("write_delay", "60000000");
  FOR_EACH_PROTOCOL(size) {
    const struct region* region = register_memory(pair.b, blank(size), size, FI_REMOTE_WRITE);
    POST(write_with(pair.a, patterned(size, size), size, region, context_of(size),
                    FI_COMPLETION | FI_DELIVERY_COMPLETE));
    expect_completion(pair.a->tx_cq, context_of(size));
    assert_pattern(region->bytes, size, size);
  }
}

PROFILE_TEST("", a_read_whose_response_is_lost_is_repeated_though_later_frames_arrived) {
  const struct pair pair = open_linked_pair(OPTIONS(.caps = FI_TAGGED | FI_RMA));
  const struct region* region = expose(pair.b, kSegmentedSize);
  fill_pattern(region->bytes, kSegmentedSize, 1);
  void* bytes = blank(kSegmentedSize);
  set_fault("lose_response", "1");
  POST(read_with(pair.a, bytes, kSegmentedSize, region, context_of(0), FI_COMPLETION));
  POST(fi_tinject(pair.a->ep, patterned(kInlineSize, 2), kInlineSize, pair.a->peer, 2));
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 2, kInlineSize));
  expect_completion(pair.a->tx_cq, context_of(0));
  assert_pattern(bytes, kSegmentedSize, 1);
  assert_int_equal(statistics_of(pair.a).reconnects, 1);
  assert_int_equal(peek(pair.b, FI_ADDR_UNSPEC, 2, 0, context_of(1)).err, FI_ENOMSG);
}

PROFILE_TEST("", a_fence_waits_for_a_short_read_whose_response_is_lost) {
  const struct pair pair = open_linked_pair(OPTIONS(.caps = FI_TAGGED | FI_RMA | FI_FENCE));
  const struct region* region = expose(pair.b, kInlineSize);
  fill_pattern(region->bytes, kInlineSize, 1);
  void* bytes = blank(kInlineSize);
  set_fault("lose_response", "1-3");
  POST(read_with(pair.a, bytes, kInlineSize, region, context_of(0), FI_COMPLETION));
  POST(write_with(pair.a, patterned(kInlineSize, 2), kInlineSize, region, context_of(1),
                  FI_COMPLETION | FI_FENCE));
  // Its acknowledgement is a frame behind the fence's flush, which the peer then counts.
  expect_sent(post_send_with(pair.b, pair.b->peer, 3, kInlineSize, FI_DELIVERY_COMPLETE));
  expect_completion(pair.a->tx_cq, context_of(0));
  assert_pattern(bytes, kInlineSize, 1);
  expect_completion(pair.a->tx_cq, context_of(1));
  assert_pattern(region->bytes, kInlineSize, 2);
}

PROFILE_TEST("", a_link_whose_last_handshake_message_is_lost_is_established_by_its_data) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "1h");
  set_fault("cm_timeout", "3600000000");
  set_fault("cm_retransmit", "3600000000");
  set_fault("lose_ready", "1-");
  const struct pair pair = open_pair(OPTIONS());
  pass_message(pair.a, pair.b, kRendezvousSize);
  assert_int_equal(device_counters().faults, 1);
}

PROFILE_TEST("mlx5", the_fabric_settings_reach_the_queue_pairs) {
  open_linked_pair(OPTIONS());
  assert_int_equal(newest_link().timeout, 18);  // 1.07 s
  assert_int_equal(newest_link().ah_attr.sl, 0);
  assert_int_equal(newest_link().ah_attr.grh.traffic_class, 0);

  set_variable("FI_WEFT_PEER_TIMEOUT", "2s");
  open_linked_pair(OPTIONS());
  assert_int_equal(newest_link().timeout, 16);  // 268 ms

  set_variable("FI_WEFT_ACK_TIMEOUT", "4s");
  set_variable("FI_WEFT_SERVICE_LEVEL", "5");
  set_variable("FI_WEFT_TRAFFIC_CLASS", "106");
  const enum fi_ep_type types[] = {FI_EP_RDM, FI_EP_MSG};
  for (size_t i = 0; i < COUNT_OF(types); ++i) {
    open_linked_pair(OPTIONS(.type = types[i]));
    assert_int_equal(newest_link().timeout, 20);  // 4.3 s
    assert_int_equal(newest_link().ah_attr.sl, 5);
    assert_int_equal(newest_link().ah_attr.grh.traffic_class, 106);
  }
}

PROFILE_TEST("erdma", on_iwarp_the_end_that_accepted_can_send_first) {
  const struct pair pair = open_pair(OPTIONS(.type = FI_EP_MSG));
  pair.a->asleep = true;
  expect_sent(post_send(pair.b, 0, 1, kInlineSize));
}

PROFILE_TEST("erdma", on_iwarp_a_send_that_never_arrived_is_not_reported_as_sent) {
  const struct pair pair = open_linked_pair(OPTIONS());
  pair.b->asleep = true;
  set_fault("break", "1:before");
  const struct message* send = post_send(pair.a, pair.a->peer, 1, kInlineSize);
  expect_no_completion(pair.a->tx_cq);
  pair.b->asleep = false;
  expect_sent(send);
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 1, kInlineSize));
}

static void run_with_bad_keys(struct process* parent) {
  (void)parent;
  struct model* model = open_model(3, OPTIONS(), 1);
  spoil_keys(model, 50);
  run_model(model, 600);
  settle_model(model);
}

TEST(every_kind_of_traffic_works_on_each_profile) {
  static const char* const kProfiles[] = {"mlx5", "irdma", "bnxt_re", "hns",
                                          "hfi1", "erdma", "worst"};
  for (size_t i = 0; i < COUNT_OF(kProfiles); ++i) run_on_profile(kProfiles[i], run_with_bad_keys);
}
