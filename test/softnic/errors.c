/* Verbs conformance: what is refused, what fails, and what is flushed afterwards. */
#include "rig.h"

/* Posts a request that must fail as `status`, and take its queue pair and the next with it. */
static void expect_failure(struct rig* rig, struct ibv_send_wr wr, enum ibv_wc_status status) {
  struct ibv_send_wr next = request(IBV_WR_RDMA_WRITE, wr.wr_id + 1, NULL, NULL);
  next.send_flags = wr.send_flags = 0;
  wr.next = &next;
  post(&rig->a, wr);
  expect(&rig->a, wr.wr_id, status);
  expect(&rig->a, next.wr_id, IBV_WC_WR_FLUSH_ERR);
  await_state(rig->a.id->qp, IBV_QPS_ERR);
}

static void expect_access_error(struct rig* rig, enum ibv_wr_opcode opcode, struct end target) {
  fill(rig->a.buffer, 8, 1);
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  struct ibv_send_wr wr = request(opcode, 1, &sge, &target);
  if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) wr.wr.atomic.compare_add = 1;
  expect_failure(rig, wr, IBV_WC_REM_ACCESS_ERR);
  await_state(rig->b.id->qp, IBV_QPS_ERR);
  assert_filled(rig->a.buffer, 8, 1);
  assert_zero(rig->b.buffer, BUFFER_SIZE);
}

static void expect_refusal_without(struct rig* rig, enum ibv_wr_opcode opcode, int right) {
  assert_ok(ibv_dereg_mr(rig->b.mr));
  rig->b.mr = ibv_reg_mr(rig->pd, rig->b.buffer, BUFFER_SIZE, ALL_ACCESS & ~right);
  expect_access_error(rig, opcode, rig->b);
}

static void a_write_needs_the_right_to_write(void** state) {
  struct rig* rig = *state;
  expect_refusal_without(rig, IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE);
}

static void a_read_needs_the_right_to_read(void** state) {
  struct rig* rig = *state;
  expect_refusal_without(rig, IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ);
}

static void an_atomic_needs_the_right_to_atomics(void** state) {
  struct rig* rig = *state;
  expect_refusal_without(rig, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC);
}

static void a_write_may_not_end_past_its_region(void** state) {
  struct rig* rig = *state;
  expect_access_error(rig, IBV_WR_RDMA_WRITE,
                      (struct end){.mr = rig->b.mr, .buffer = rig->b.buffer + BUFFER_SIZE - 7});
}

static void a_read_may_not_start_before_its_region(void** state) {
  struct rig* rig = *state;
  uint8_t* before = (uint8_t*)((uintptr_t)rig->b.buffer - 1);
  expect_access_error(rig, IBV_WR_RDMA_READ, (struct end){.mr = rig->b.mr, .buffer = before});
}

static void a_key_dies_with_its_region(void** state) {
  struct rig* rig = *state;
  struct ibv_mr old = *rig->b.mr;
  assert_ok(ibv_dereg_mr(rig->b.mr));
  rig->b.mr = ibv_reg_mr(rig->pd, rig->b.buffer, BUFFER_SIZE, ALL_ACCESS);
  expect_access_error(rig, IBV_WR_RDMA_WRITE, (struct end){.mr = &old, .buffer = rig->b.buffer});
}

static void a_key_of_another_protection_domain_grants_nothing(void** state) {
  struct rig* rig = *state;
  struct ibv_pd* other = ibv_alloc_pd(rig->context);
  struct ibv_mr* mr = ibv_reg_mr(other, rig->b.buffer, BUFFER_SIZE, ALL_ACCESS);
  expect_access_error(rig, IBV_WR_RDMA_WRITE, (struct end){.mr = mr, .buffer = rig->b.buffer});
  assert_ok(ibv_dereg_mr(mr));
  assert_ok(ibv_dealloc_pd(other));
}

static void an_access_error_flushes_the_responder_and_raises_an_event(void** state) {
  struct rig* rig = *state;
  need_softnic("Soft-RoCE raises no event for it");
  post_receive(&rig->b, 7, 0, 8);
  expect_refusal_without(rig, IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE);
  assert_ptr_equal(expect_async(rig->context, IBV_EVENT_QP_ACCESS_ERR).element.qp, rig->b.id->qp);
  expect(&rig->b, 7, IBV_WC_WR_FLUSH_ERR);
}

static void a_read_needs_a_responder_that_agreed_to_reads(void** state) {
  struct rig* rig = *state;
  rig->parameters.initiator_depth = rig->parameters.responder_resources = 1;
  connect_rig(rig);
  struct ibv_qp_attr writes_only = {.qp_access_flags = IBV_ACCESS_REMOTE_WRITE};
  assert_ok(ibv_modify_qp(rig->b.id->qp, &writes_only, IBV_QP_ACCESS_FLAGS));
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  expect_failure(rig, request(IBV_WR_RDMA_READ, 1, &sge, &rig->b), IBV_WC_REM_INV_REQ_ERR);
}

static void a_misaligned_atomic_fails(void** state) {
  struct rig* rig = *state;
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  struct ibv_send_wr wr = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 1, &sge, &rig->b);
  wr.wr.atomic.remote_addr += 4;
  need_softnic("Soft-RoCE's driver refuses to post it");
  expect_failure(rig, wr, IBV_WC_REM_INV_REQ_ERR);
}

static void a_send_from_outside_its_region_fails_and_spares_the_responder(void** state) {
  struct rig* rig = *state;
  post_receive(&rig->b, 7, 0, 8);
  struct ibv_sge sge = slice(&rig->a, BUFFER_SIZE - 7, 8);
  expect_failure(rig, request(IBV_WR_SEND, 1, &sge, NULL), IBV_WC_LOC_PROT_ERR);
  assert_int_equal(state_of(rig->b.id->qp), IBV_QPS_RTS);
  expect_nothing(&rig->b);
}

static void a_read_into_read_only_memory_fails(void** state) {
  struct rig* rig = *state;
  assert_ok(ibv_dereg_mr(rig->a.mr));
  rig->a.mr = ibv_reg_mr(rig->pd, rig->a.buffer, BUFFER_SIZE, 0);
  fill(rig->b.buffer, 8, 1);
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  expect_failure(rig, request(IBV_WR_RDMA_READ, 1, &sge, &rig->b), IBV_WC_LOC_PROT_ERR);
  assert_zero(rig->a.buffer, 8);
}

/* Soft-RoCE's statuses for a bad receive depend on the kernel, and are not the specification's. */
static void expect_bad_receive(struct rig* rig, struct ibv_sge sge, enum ibv_wc_status at_sender,
                               enum ibv_wc_status at_receiver) {
  fill(rig->a.buffer, 9, 1);
  assert_ok(try_receive(&rig->b, 1, &sge, 1));
  post_receive(&rig->b, 2, 0, 100);
  post_send(&rig->a, 3, 9);
  const struct ibv_wc sent = next_completion(rig->a.cq);
  const struct ibv_wc received = next_completion(rig->b.cq);

  assert_int_equal(received.wr_id, 1);
  assert_true(sent.status == at_sender || (!softnic_find() && sent.status == IBV_WC_REM_OP_ERR));
  assert_true(received.status == at_receiver ||
              (!softnic_find() && received.status == IBV_WC_LOC_QP_OP_ERR));
  expect(&rig->b, 2, IBV_WC_WR_FLUSH_ERR);
  assert_zero(rig->b.buffer + 8, 100);
}

static void a_send_longer_than_its_receive_fails_both_ends(void** state) {
  struct rig* rig = *state;
  expect_bad_receive(rig, slice(&rig->b, 0, 8), IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR);
}

static void a_receive_with_a_bad_key_fails_both_ends(void** state) {
  struct rig* rig = *state;
  struct ibv_sge sge = slice(&rig->b, 0, 100);
  sge.lkey ^= 0x55;
  expect_bad_receive(rig, sge, IBV_WC_REM_OP_ERR, IBV_WC_LOC_PROT_ERR);
}

static void receiver_not_ready_retries_can_run_out(void** state) {
  struct rig* rig = *state;
  rig->parameters.rnr_retry_count = 2;
  connect_rig(rig);
  expect_failure(rig, request(IBV_WR_SEND, 1, NULL, NULL), IBV_WC_RNR_RETRY_EXC_ERR);
  assert_int_equal(state_of(rig->b.id->qp), IBV_QPS_RTS);
}

static void a_request_to_a_failed_queue_pair_times_out(void** state) {
  struct rig* rig = *state;
  rig->ack_timeout = 10; /* 4 ms */
  connect_rig(rig);
  assert_ok(move_to(rig->b.id->qp, IBV_QPS_ERR));
  expect_failure(rig, request(IBV_WR_RDMA_WRITE, 1, NULL, NULL), IBV_WC_RETRY_EXC_ERR);
}

static void a_request_to_a_destroyed_queue_pair_times_out(void** state) {
  struct rig* rig = *state;
  rig->ack_timeout = 10; /* 4 ms */
  connect_rig(rig);
  rdma_destroy_qp(rig->b.id);
  expect_failure(rig, request(IBV_WR_SEND, 1, NULL, NULL), IBV_WC_RETRY_EXC_ERR);
}

static void the_error_state_flushes_all_that_is_outstanding_in_order(void** state) {
  struct rig* rig = *state;
  for (int id = 0; id < 4; ++id) {
    struct ibv_send_wr wr = request(IBV_WR_SEND, id, NULL, NULL);
    if (id % 2 == 0) wr.send_flags = 0;
    post(&rig->a, wr);
  }
  assert_ok(move_to(rig->a.id->qp, IBV_QPS_ERR));
  post_send(&rig->a, 4, 0);
  for (int id = 0; id <= 4; ++id) expect(&rig->a, id, IBV_WC_WR_FLUSH_ERR);
  expect_nothing(&rig->a);

  rdma_destroy_qp(rig->a.id); /* So that no retry can take one of the receives. */
  for (int id = 0; id < 3; ++id) post_receive(&rig->b, id, 0, 8);
  assert_ok(move_to(rig->b.id->qp, IBV_QPS_ERR));
  for (int id = 0; id < 3; ++id) expect(&rig->b, id, IBV_WC_WR_FLUSH_ERR);
}

static void a_receive_posted_in_the_error_state_is_flushed(void** state) {
  struct rig* rig = *state;
  need_softnic("Soft-RoCE leaves it in the queue");
  assert_ok(move_to(rig->b.id->qp, IBV_QPS_ERR));
  post_receive(&rig->b, 1, 0, 8);
  expect(&rig->b, 1, IBV_WC_WR_FLUSH_ERR);
}

static void a_failed_queue_pair_leaves_shared_receives_to_the_others(void** state) {
  struct rig* rig = *state;
  rig->shared_receives = true;
  connect_rig(rig);
  post_receive(&rig->b, 1, 0, 8);
  assert_ok(move_to(rig->b.id->qp, IBV_QPS_ERR));
  if (softnic_find()) { /* Soft-RoCE raises none. */
    const struct ibv_async_event last = expect_async(rig->context, IBV_EVENT_QP_LAST_WQE_REACHED);
    assert_ptr_equal(last.element.qp, rig->b.id->qp);
  }
  drop_id(&rig->b);
  expect_event(rig->a.events, RDMA_CM_EVENT_DISCONNECTED);
  drop_id(&rig->a);
  connect_rig(rig);
  post_send(&rig->a, 2, 8);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
}

static void requests_past_the_queue_pairs_limits_are_not_posted(void** state) {
  struct rig* rig = *state;
  struct ibv_sge sges[64];
  for (int i = 0; i < 64; ++i) sges[i] = slice(&rig->a, i, 1);
  struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 1, sges, &rig->b);
  wr.num_sge = (int)rig->a.cap.max_send_sge + 1;
  assert_int_equal(try_post(&rig->a, wr), EINVAL);
  assert_int_equal(try_receive(&rig->a, 2, sges, (int)rig->a.cap.max_recv_sge + 1), EINVAL);
  sges[0].length = rig->a.cap.max_inline_data + 1;
  wr.num_sge = 1;
  wr.send_flags |= IBV_SEND_INLINE;
  assert_int_equal(try_post(&rig->a, wr), EINVAL);

  struct ibv_send_wr good = request(IBV_WR_RDMA_WRITE, 3, NULL, NULL);
  struct ibv_send_wr* bad = NULL;
  good.next = &wr;
  assert_int_not_equal(ibv_post_send(rig->a.id->qp, &good, &bad), 0);
  assert_ptr_equal(bad, &wr);
  expect(&rig->a, 3, IBV_WC_SUCCESS);
  round_trip(&rig->a);
}

static void full_queues_refuse_more(void** state) {
  struct rig* rig = *state;
  const int spare = softnic_find() ? 0 : DEPTH; /* Soft-RoCE's are larger than it reports. */
  for (uint32_t i = 0; i < rig->a.cap.max_send_wr; ++i) post_send(&rig->a, i, 0);
  for (int i = 0; i < spare; ++i) try_post(&rig->a, request(IBV_WR_SEND, 0, NULL, NULL));
  assert_int_equal(try_post(&rig->a, request(IBV_WR_SEND, 0, NULL, NULL)), ENOMEM);
  for (uint32_t i = 0; i < rig->a.cap.max_recv_wr; ++i) post_receive(&rig->a, i, 0, 8);
  for (int i = 0; i < spare; ++i) try_receive(&rig->a, 0, NULL, 0);
  assert_int_equal(try_receive(&rig->a, 0, NULL, 0), ENOMEM);
}

static void slots_are_freed_only_by_a_polled_completion(void** state) {
  struct rig* rig = *state;
  need_softnic("Soft-RoCE's queues are larger than it reports");
  for (int i = 0; i < DEPTH; ++i) {
    struct ibv_send_wr wr = request(IBV_WR_SEND, i, NULL, NULL);
    if (i != 1) wr.send_flags = 0;
    post_receive(&rig->b, i, 0, 8);
    post(&rig->a, wr);
  }
  const struct ibv_send_wr more = request(IBV_WR_RDMA_WRITE, 0, NULL, NULL);
  assert_int_equal(try_post(&rig->a, more), ENOMEM);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  post(&rig->a, more);
  post(&rig->a, more);
  assert_int_equal(try_post(&rig->a, more), ENOMEM);

  assert_int_equal(try_receive(&rig->b, 0, NULL, 0), ENOMEM);
  expect(&rig->b, 0, IBV_WC_SUCCESS);
  assert_ok(try_receive(&rig->b, 0, NULL, 0));
}

static void a_cq_overrun_is_reported(void** state) {
  struct rig* rig = *state;
  rig->cq_size = 3;
  connect_rig(rig);
  const int capacity = rig->a.cq->cqe;
  for (int i = 0; i <= capacity; ++i) post(&rig->a, request(IBV_WR_RDMA_WRITE, i, NULL, NULL));
  assert_ptr_equal(expect_async(rig->context, IBV_EVENT_CQ_ERR).element.cq, rig->a.cq);
  if (!softnic_find()) return; /* Soft-RoCE raises no event for the queue pair. */
  assert_ptr_equal(expect_async(rig->context, IBV_EVENT_QP_FATAL).element.qp, rig->a.id->qp);
  for (int i = 0; i < capacity; ++i) expect(&rig->a, i, IBV_WC_SUCCESS);
  struct ibv_wc wc;
  assert_true(ibv_poll_cq(rig->a.cq, 1, &wc) < 0);
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      CONNECTED_TEST(a_write_needs_the_right_to_write),
      CONNECTED_TEST(a_read_needs_the_right_to_read),
      CONNECTED_TEST(an_atomic_needs_the_right_to_atomics),
      CONNECTED_TEST(a_write_may_not_end_past_its_region),
      CONNECTED_TEST(a_read_may_not_start_before_its_region),
      CONNECTED_TEST(a_key_dies_with_its_region),
      CONNECTED_TEST(a_key_of_another_protection_domain_grants_nothing),
      CONNECTED_TEST(an_access_error_flushes_the_responder_and_raises_an_event),
      TEST(a_read_needs_a_responder_that_agreed_to_reads),
      CONNECTED_TEST(a_misaligned_atomic_fails),
      CONNECTED_TEST(a_send_from_outside_its_region_fails_and_spares_the_responder),
      CONNECTED_TEST(a_read_into_read_only_memory_fails),
      CONNECTED_TEST(a_send_longer_than_its_receive_fails_both_ends),
      CONNECTED_TEST(a_receive_with_a_bad_key_fails_both_ends),
      TEST(receiver_not_ready_retries_can_run_out),
      TEST(a_request_to_a_failed_queue_pair_times_out),
      TEST(a_request_to_a_destroyed_queue_pair_times_out),
      CONNECTED_TEST(the_error_state_flushes_all_that_is_outstanding_in_order),
      CONNECTED_TEST(a_receive_posted_in_the_error_state_is_flushed),
      TEST(a_failed_queue_pair_leaves_shared_receives_to_the_others),
      CONNECTED_TEST(requests_past_the_queue_pairs_limits_are_not_posted),
      CONNECTED_TEST(full_queues_refuse_more),
      CONNECTED_TEST(slots_are_freed_only_by_a_polled_completion),
      TEST(a_cq_overrun_is_reported),
  };
  return RUN_TESTS(tests, argc, argv);
}
