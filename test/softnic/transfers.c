/* Verbs conformance: what reliable connections carry, in what order, and whom they wake. */
#include <arpa/inet.h>
#include <fcntl.h>

#include "rig.h"

static void expect_cq_event(struct end* end) {
  struct ibv_cq* cq = NULL;
  void* context = NULL;
  await_readable(end->channel->fd);
  assert_ok(ibv_get_cq_event(end->channel, &cq, &context));
  ibv_ack_cq_events(cq, 1);
  assert_ptr_equal(cq, end->cq);
  assert_ptr_equal(context, end);
}

static void deliver(struct rig* rig, uint64_t id, unsigned flags) {
  struct ibv_send_wr wr = request(IBV_WR_SEND, id, NULL, NULL);
  wr.send_flags |= flags;
  post_receive(&rig->b, id, 0, 8);
  post(&rig->a, wr);
  expect(&rig->a, id, IBV_WC_SUCCESS);
  expect(&rig->b, id, IBV_WC_SUCCESS);
}

static void sends_of_every_size_arrive_intact(void** state) {
  struct rig* rig = *state;
  const uint32_t sizes[] = {0, 1, 63, 4096, 4097, 65535, 65536, 65537, BUFFER_SIZE - 1};
  for (unsigned i = 0; i < sizeof sizes / sizeof *sizes; ++i) {
    fill(rig->a.buffer, sizes[i], i);
    post_receive(&rig->b, 100 + i, 0, BUFFER_SIZE);
    post_send(&rig->a, i, sizes[i]);
    assert_int_equal(expect(&rig->a, i, IBV_WC_SUCCESS).opcode, IBV_WC_SEND);
    const struct ibv_wc wc = expect(&rig->b, 100 + i, IBV_WC_SUCCESS);
    assert_int_equal(wc.opcode, IBV_WC_RECV);
    assert_int_equal(wc.byte_len, sizes[i]);
    assert_false(wc.wc_flags & IBV_WC_WITH_IMM);
    assert_filled(rig->b.buffer, sizes[i], i);
    assert_zero(rig->b.buffer + sizes[i], 1);
  }
}

static void messages_wait_intact_for_a_receiver_that_does_not_poll(void** state) {
  struct rig* rig = *state;
  enum { SIZE = BUFFER_SIZE / DEPTH - 24 }; /* Together, more than softnic can stage. */
  for (int round = 0; round < 3; ++round) {
    for (int i = 0; i < DEPTH; ++i) {
      fill(rig->a.buffer, SIZE, round + i);
      post_receive(&rig->b, i, i * SIZE, SIZE);
      post_send(&rig->a, i, SIZE);
      expect(&rig->a, i, IBV_WC_SUCCESS);
    }
    for (int i = 0; i < DEPTH; ++i) {
      expect(&rig->b, i, IBV_WC_SUCCESS);
      assert_filled(rig->b.buffer + i * SIZE, SIZE, round + i);
    }
  }
}

static void a_message_is_gathered_and_scattered(void** state) {
  struct rig* rig = *state;
  for (uint32_t unit = 10; unit <= 100000; unit *= 100) {
    fill(rig->a.buffer, 4 * unit, unit);
    struct ibv_sge from[] = {slice(&rig->a, 0, unit), slice(&rig->a, unit, 3 * unit)};
    struct ibv_sge to[] = {slice(&rig->b, 5 * unit, 2 * unit), slice(&rig->b, 0, 3 * unit)};
    assert_ok(try_receive(&rig->b, 1, to, 2));
    struct ibv_send_wr wr = request(IBV_WR_SEND, 2, from, NULL);
    wr.num_sge = 2;
    post(&rig->a, wr);
    expect(&rig->a, 2, IBV_WC_SUCCESS);
    assert_int_equal(expect(&rig->b, 1, IBV_WC_SUCCESS).byte_len, 4 * unit);
    assert_memory_equal(rig->b.buffer + 5 * unit, rig->a.buffer, 2 * unit);
    assert_memory_equal(rig->b.buffer, rig->a.buffer + 2 * unit, 2 * unit);
    assert_zero(rig->b.buffer + 2 * unit, unit);
  }
}

static void inline_data_needs_no_key_and_is_copied_at_once(void** state) {
  struct rig* rig = *state;
  uint8_t bytes[INLINE_SIZE];
  fill(bytes, sizeof bytes, 1);
  struct ibv_sge sge = {(uintptr_t)bytes, sizeof bytes, 0};
  struct ibv_send_wr wr = request(IBV_WR_SEND, 1, &sge, NULL);
  wr.send_flags |= IBV_SEND_INLINE;
  post(&rig->a, wr);
  explicit_bzero(bytes, sizeof bytes);
  post_receive(&rig->b, 2, 0, sizeof bytes);
  expect(&rig->b, 2, IBV_WC_SUCCESS);
  assert_filled(rig->b.buffer, sizeof bytes, 1);
}

static void immediate_data_reaches_the_receivers_completion(void** state) {
  struct rig* rig = *state;
  const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM};
  const enum ibv_wc_opcode seen_as[] = {IBV_WC_RECV, IBV_WC_RECV_RDMA_WITH_IMM};
  fill(rig->a.buffer, 100, 1);
  for (int i = 0; i < 2; ++i) {
    struct ibv_sge sge = slice(&rig->a, 0, 100);
    struct ibv_send_wr wr = request(opcodes[i], 1, &sge, &rig->b);
    wr.imm_data = htonl(0x01020304 + i);
    post(&rig->a, wr);
    post_receive(&rig->b, 2, 1000, 100);
    const struct ibv_wc wc = expect(&rig->b, 2, IBV_WC_SUCCESS);
    assert_int_equal(wc.opcode, seen_as[i]);
    assert_int_equal(wc.byte_len, 100);
    assert_true(wc.wc_flags & IBV_WC_WITH_IMM);
    assert_int_equal(ntohl(wc.imm_data), 0x01020304 + i);
    assert_filled(rig->b.buffer + (i == 0 ? 1000 : 0), 100, 1);
    expect(&rig->a, 1, IBV_WC_SUCCESS);
  }
}

static void a_read_returns_what_a_write_left(void** state) {
  struct rig* rig = *state;
  enum { SIZE = BUFFER_SIZE / 2 };
  fill(rig->a.buffer, SIZE, 1);
  struct ibv_sge out = slice(&rig->a, 0, SIZE);
  struct ibv_sge in = slice(&rig->a, SIZE, SIZE);
  struct ibv_send_wr read = request(IBV_WR_RDMA_READ, 2, &in, &rig->b);
  struct ibv_send_wr write = request(IBV_WR_RDMA_WRITE, 1, &out, &rig->b);
  write.next = &read;
  post(&rig->a, write);
  assert_int_equal(expect(&rig->a, 1, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_WRITE);
  const struct ibv_wc wc = expect(&rig->a, 2, IBV_WC_SUCCESS);
  assert_int_equal(wc.opcode, IBV_WC_RDMA_READ);
  assert_int_equal(wc.byte_len, SIZE);
  assert_filled(rig->a.buffer + SIZE, SIZE, 1);
  assert_zero(rig->b.buffer + SIZE, SIZE);
  expect_nothing(&rig->b);
}

static void a_region_can_have_an_address_of_its_own(void** state) {
  struct rig* rig = *state;
  struct ibv_mr* mr = ibv_reg_mr_iova(rig->pd, rig->b.buffer + 4096, 4096, 0x10000, ALL_ACCESS);
  fill(rig->a.buffer, 8, 1);
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 1, &sge, NULL);
  wr.wr.rdma.remote_addr = 0x10010;
  wr.wr.rdma.rkey = mr->rkey;
  post(&rig->a, wr);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  assert_ok(ibv_dereg_mr(mr));
  assert_filled(rig->b.buffer + 4096 + 0x10, 8, 1);
}

static uint64_t atomic(struct rig* rig, enum ibv_wr_opcode opcode, uint64_t operand,
                       uint64_t swap) {
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  struct ibv_send_wr wr = request(opcode, 1, &sge, &rig->b);
  wr.wr.atomic.compare_add = operand;
  wr.wr.atomic.swap = swap;
  post(&rig->a, wr);
  assert_int_equal(expect(&rig->a, 1, IBV_WC_SUCCESS).opcode,
                   opcode == IBV_WR_ATOMIC_CMP_AND_SWP ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
  return *(uint64_t*)rig->a.buffer;
}

static void atomics_return_the_old_value(void** state) {
  struct rig* rig = *state;
  uint64_t* target = (uint64_t*)rig->b.buffer;
  *target = 0xffffffff;
  assert_int_equal(atomic(rig, IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0), 0xffffffff);
  assert_int_equal(atomic(rig, IBV_WR_ATOMIC_CMP_AND_SWP, 1, 7), 0x100000001);
  assert_int_equal(atomic(rig, IBV_WR_ATOMIC_CMP_AND_SWP, 0x100000001, 9), 0x100000001);
  assert_int_equal(*target, 9);
}

static void a_send_waits_for_a_receive_and_holds_up_the_write_behind_it(void** state) {
  struct rig* rig = *state;
  fill(rig->a.buffer, 8, 1);
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  post_send(&rig->a, 1, 8);
  post(&rig->a, request(IBV_WR_RDMA_WRITE, 2, &sge, &rig->b));
  round_trip(&rig->b);
  expect_nothing(&rig->a);
  assert_zero(rig->b.buffer, 8);
  /* Nobody polls now, so the device must retry by itself. */
  assert_ok(ibv_req_notify_cq(rig->b.cq, 0));
  post_receive(&rig->b, 3, 100, 8);
  expect_cq_event(&rig->b);
  expect(&rig->b, 3, IBV_WC_SUCCESS);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  expect(&rig->a, 2, IBV_WC_SUCCESS);
  assert_filled(rig->b.buffer, 8, 1);
}

static void one_sided_operations_see_an_earlier_send_that_was_not_polled(void** state) {
  struct rig* rig = *state;
  fill(rig->a.buffer, 8, 1);
  fill(rig->a.buffer + 8, 8, 2);
  struct ibv_sge later = slice(&rig->a, 8, 8);
  struct ibv_sge seen = slice(&rig->a, 16, 8);
  post_receive(&rig->b, 1, 0, 8);
  post_receive(&rig->b, 2, 0, 8);
  post_send(&rig->a, 3, 8);
  post(&rig->a, request(IBV_WR_RDMA_READ, 4, &seen, &rig->b));
  for (int id = 3; id <= 4; ++id) expect(&rig->a, id, IBV_WC_SUCCESS);
  assert_filled(rig->a.buffer + 16, 8, 1);
  post_send(&rig->a, 5, 8);
  post(&rig->a, request(IBV_WR_RDMA_WRITE, 6, &later, &rig->b));
  for (int id = 5; id <= 6; ++id) expect(&rig->a, id, IBV_WC_SUCCESS);
  for (int id = 1; id <= 2; ++id) expect(&rig->b, id, IBV_WC_SUCCESS);
  assert_filled(rig->b.buffer, 8, 2);
}

static void polling_writes_nothing_to_memory_that_was_deregistered(void** state) {
  struct rig* rig = *state;
  fill(rig->a.buffer, 8, 1);
  post_receive(&rig->b, 1, 0, 8);
  post_send(&rig->a, 2, 8);
  expect(&rig->a, 2, IBV_WC_SUCCESS);
  assert_ok(ibv_dereg_mr(rig->b.mr));
  rig->b.mr = NULL;
  assert_filled(rig->b.buffer, 8, 1);
  memset(rig->b.buffer, 0, 8);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  assert_zero(rig->b.buffer, 8);
}

static void only_signalled_requests_complete_and_they_free_the_others_slots(void** state) {
  struct rig* rig = *state;
  for (int i = 1; i <= 10 * DEPTH; ++i) {
    struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, i, NULL, NULL);
    if (i % DEPTH != 0) wr.send_flags = 0;
    post(&rig->a, wr);
    if (i % DEPTH == 0) expect(&rig->a, i, IBV_WC_SUCCESS);
  }
  expect_nothing(&rig->a);
}

static void queue_pairs_take_turns_at_a_shared_receive_queue(void** state) {
  struct rig* rig = *state;
  rig->shared_receives = true;
  connect_rig(rig);
  struct end first_a = rig->a;
  struct end first_b = rig->b;
  connect_rig(rig);
  for (int i = 0; i < 4; ++i) post_receive(&rig->b, i, 0, 8);
  for (int i = 0; i < 4; ++i) {
    post_send(i % 2 ? &first_a : &rig->a, i, i);
    assert_int_equal(expect(i % 2 ? &first_b : &rig->b, i, IBV_WC_SUCCESS).byte_len, i);
  }
  drop_id(&first_a);
  drop_id(&first_b);
}

static void a_shared_receive_queue_reports_its_limit_once(void** state) {
  struct rig* rig = *state;
  rig->shared_receives = true;
  connect_rig(rig);
  for (int i = 0; i < 3; ++i) post_receive(&rig->b, i, 0, 8);
  struct ibv_srq_attr attributes = {.srq_limit = 2};
  assert_ok(ibv_modify_srq(rig->b.srq, &attributes, IBV_SRQ_LIMIT));
  post_send(&rig->a, 0, 8);
  expect(&rig->b, 0, IBV_WC_SUCCESS);
  assert_ok(ibv_query_srq(rig->b.srq, &attributes));
  assert_int_equal(attributes.srq_limit, 2);
  post_send(&rig->a, 1, 8);
  assert_ptr_equal(expect_async(rig->context, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq, rig->b.srq);
  assert_ok(ibv_query_srq(rig->b.srq, &attributes));
  assert_int_equal(attributes.srq_limit, 0);
}

static void an_armed_cq_fires_once(void** state) {
  struct rig* rig = *state;
  const int fd = rig->b.channel->fd;
  deliver(rig, 1, 0);
  assert_false(readable(fd));
  assert_ok(ibv_req_notify_cq(rig->b.cq, 0));
  deliver(rig, 2, 0);
  deliver(rig, 3, 0);
  expect_cq_event(&rig->b);
  assert_ok(fcntl(fd, F_SETFL, O_NONBLOCK));
  struct ibv_cq* cq = NULL;
  void* context = NULL;
  assert_fails(ibv_get_cq_event(rig->b.channel, &cq, &context), EAGAIN);
}

static void a_cq_can_fire_for_solicited_messages_only(void** state) {
  struct rig* rig = *state;
  assert_ok(ibv_req_notify_cq(rig->b.cq, 1));
  deliver(rig, 1, 0);
  round_trip(&rig->b);
  assert_false(readable(rig->b.channel->fd));
  deliver(rig, 2, IBV_SEND_SOLICITED);
  expect_cq_event(&rig->b);
}

static void destroying_a_cq_withdraws_its_unread_event(void** state) {
  struct rig* rig = *state;
  assert_ok(ibv_req_notify_cq(rig->b.cq, 0));
  deliver(rig, 1, 0);
  await_readable(rig->b.channel->fd);
  drop_id(&rig->b);
  assert_ok(ibv_destroy_cq(rig->b.cq));
  rig->b.cq = NULL;
  assert_false(readable(rig->b.channel->fd));
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      CONNECTED_TEST(sends_of_every_size_arrive_intact),
      CONNECTED_TEST(messages_wait_intact_for_a_receiver_that_does_not_poll),
      CONNECTED_TEST(a_message_is_gathered_and_scattered),
      CONNECTED_TEST(inline_data_needs_no_key_and_is_copied_at_once),
      CONNECTED_TEST(immediate_data_reaches_the_receivers_completion),
      CONNECTED_TEST(a_read_returns_what_a_write_left),
      CONNECTED_TEST(a_region_can_have_an_address_of_its_own),
      CONNECTED_TEST(atomics_return_the_old_value),
      CONNECTED_TEST(a_send_waits_for_a_receive_and_holds_up_the_write_behind_it),
      CONNECTED_TEST(one_sided_operations_see_an_earlier_send_that_was_not_polled),
      CONNECTED_TEST(polling_writes_nothing_to_memory_that_was_deregistered),
      CONNECTED_TEST(only_signalled_requests_complete_and_they_free_the_others_slots),
      TEST(queue_pairs_take_turns_at_a_shared_receive_queue),
      TEST(a_shared_receive_queue_reports_its_limit_once),
      CONNECTED_TEST(an_armed_cq_fires_once),
      CONNECTED_TEST(a_cq_can_fire_for_solicited_messages_only),
      CONNECTED_TEST(destroying_a_cq_withdraws_its_unread_event),
  };
  return RUN_TESTS(tests, argc, argv);
}
