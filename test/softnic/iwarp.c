/* iWARP, on softnic or on the guest's siw. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

static int open_iwarp(void** state) {
  if (softnic_find()) set_fault("transport", "iwarp");
  return open_rig(state);
}

static int open_connected_iwarp(void** state) {
  if (open_iwarp(state) != 0) return -1;
  connect_rig(*state);
  return 0;
}

#define IWARP_TEST(name) cmocka_unit_test_setup_teardown(name, open_iwarp, close_rig)
#define CONNECTED_IWARP_TEST(name) \
  cmocka_unit_test_setup_teardown(name, open_connected_iwarp, close_rig)

static void expect_disconnection(struct rig* rig) {
  expect_event(rig->a.events, RDMA_CM_EVENT_DISCONNECTED);
  expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
}

static void the_device_has_no_datagrams_atomics_or_immediate_data(void** state) {
  struct rig* rig = *state;
  struct ibv_device_attr device;
  assert_ok(ibv_query_device(rig->context, &device));
  assert_int_equal(rig->context->device->transport_type, IBV_TRANSPORT_IWARP);
  assert_int_equal(device.atomic_cap, IBV_ATOMIC_NONE);
  assert_int_equal(device.max_sge_rd, 1);
  assert_int_equal(rig->a.id->route.num_paths, 0);
  struct ibv_qp_init_attr init = {
      .send_cq = rig->a.cq, .recv_cq = rig->a.cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_UD};
  assert_fails(!ibv_create_qp(rig->pd, &init), EOPNOTSUPP);
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  const enum ibv_wr_opcode missing[] = {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM,
                                        IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD};
  for (int i = 0; i < 4; ++i) {
    assert_int_equal(try_post(&rig->a, request(missing[i], 1, &sge, &rig->b)), EINVAL);
  }
}

static void private_data_is_not_padded_and_accepting_establishes(void** state) {
  struct rig* rig = *state;
  uint8_t data[251]; /* siw adds 4 bytes of its own to a length of one byte. */
  fill(data, sizeof data, 1);
  start_listening(rig);
  find_route(rig);
  rig->parameters.private_data = data;
  rig->parameters.private_data_len = sizeof data;
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  struct event event = take_request(rig);
  assert_int_equal(event.size, sizeof data);
  assert_filled(event.data, event.size, 1);
  rig->parameters.private_data_len = 3;
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  expect_event(rig->b.events, RDMA_CM_EVENT_ESTABLISHED);
  assert_ok(rdma_notify(rig->b.id, IBV_EVENT_COMM_EST));
  assert_int_equal(expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED).size, 3);
}

static void expect_rejection(struct rig* rig, int status) {
  start_listening(rig);
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  take_request(rig);
  assert_ok(rdma_reject(rig->b.id, "no", 2));
  const struct event event = expect_event(rig->a.events, RDMA_CM_EVENT_REJECTED);
  assert_int_equal(event.cm.status, status);
  assert_int_equal(event.size, 2);
  assert_memory_equal(event.data, "no", 2);
}

static void a_rejection_is_a_refused_connection_with_its_data(void** state) {
  need_softnic("siw reports a rejection as a reset");
  expect_rejection(*state, -ECONNREFUSED);
}

static void a_rejection_can_look_like_a_reset(void** state) {
  if (softnic_find()) set_fault("rejects_by_reset", "1");
  expect_rejection(*state, -ECONNRESET);
}

static void a_port_with_no_listener_refuses_with_no_data(void** state) {
  struct rig* rig = *state;
  start_listening(rig);
  find_route(rig);
  assert_ok(rdma_destroy_id(rig->listener));
  rig->listener = NULL;
  if (!softnic_find()) { /* siw makes its TCP connection within the call. */
    assert_fails(rdma_connect(rig->a.id, &rig->parameters) == -1, ECONNREFUSED);
    return;
  }
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  const struct event event = expect_event(rig->a.events, RDMA_CM_EVENT_REJECTED);
  assert_int_equal(event.cm.status, -ECONNREFUSED);
  assert_int_equal(event.size, 0);
}

static void a_read_follows_the_writes_and_sends_before_it(void** state) {
  struct rig* rig = *state;
  if (softnic_find()) set_fault("write_delay", "3600000000");
  post_write(rig, 1);
  post_read(rig, 2, softnic_find() ? 0 : 1);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  expect(&rig->a, 2, IBV_WC_SUCCESS);
  assert_int_equal(rig->b.buffer[1], 1);
}

static void a_send_that_finds_no_receive_succeeds_and_ends_the_connection(void** state) {
  struct rig* rig = *state;
  post_receive(&rig->a, 2, 0, 8);
  post_send(&rig->a, 1, 8);
  expect_disconnection(rig);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  expect(&rig->a, 2, IBV_WC_WR_FLUSH_ERR);
}

static void a_refused_write_succeeds_and_ends_the_connection(void** state) {
  struct rig* rig = *state;
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 1, &sge, &rig->b);
  wr.wr.rdma.remote_addr += BUFFER_SIZE;
  post(&rig->a, wr);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  expect_disconnection(rig);
  expect_async(rig->context, IBV_EVENT_QP_ACCESS_ERR);
}

static void a_refused_read_is_flushed(void** state) {
  struct rig* rig = *state;
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  struct ibv_send_wr wr = request(IBV_WR_RDMA_READ, 1, &sge, &rig->b);
  wr.wr.rdma.remote_addr += BUFFER_SIZE;
  post(&rig->a, wr);
  expect(&rig->a, 1, IBV_WC_WR_FLUSH_ERR);
  expect_disconnection(rig);
}

static void a_failed_queue_pair_closes_the_connection(void** state) {
  struct rig* rig = *state;
  post_receive(&rig->a, 1, 0, 8);
  assert_ok(move_to(rig->b.id->qp, IBV_QPS_ERR));
  expect_disconnection(rig);
  expect(&rig->a, 1, IBV_WC_WR_FLUSH_ERR);
}

static void a_destroyed_queue_pair_closes_the_connection(void** state) {
  struct rig* rig = *state;
  rdma_destroy_qp(rig->a.id);
  expect_disconnection(rig);
}

static void a_disconnection_needs_no_answer(void** state) {
  struct rig* rig = *state;
  post_receive(&rig->b, 1, 0, 8);
  assert_ok(rdma_disconnect(rig->a.id));
  expect_disconnection(rig);
  expect(&rig->b, 1, IBV_WC_WR_FLUSH_ERR);
}

static void the_end_that_accepted_waits_for_the_first_request(void** state) {
  struct rig* rig = *state;
  need_softnic("siw lets either end send first");
  post_receive(&rig->a, 1, 0, 8);
  post_send(&rig->b, 2, 8);
  expect_nothing(&rig->b);
  expect_nothing(&rig->a);
  round_trip(&rig->a);
  expect(&rig->b, 2, IBV_WC_SUCCESS);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
}

static void a_read_takes_one_buffer_which_the_peer_may_write(void** state) {
  struct rig* rig = *state;
  need_softnic("siw checks the list later, and needs only the right to write locally");
  struct ibv_mr* local = ibv_reg_mr(rig->pd, rig->a.buffer, 8, IBV_ACCESS_LOCAL_WRITE);
  struct ibv_sge sges[] = {{(uintptr_t)local->addr, 8, local->lkey}, slice(&rig->a, 8, 8)};
  struct ibv_send_wr wr = request(IBV_WR_RDMA_READ, 1, sges, &rig->b);
  for (wr.num_sge = 0; wr.num_sge <= 2; ++wr.num_sge) {
    assert_int_equal(try_post(&rig->a, wr), wr.num_sge == 1 ? 0 : EINVAL);
  }
  expect(&rig->a, 1, IBV_WC_LOC_PROT_ERR);
  expect_disconnection(rig);
  assert_ok(ibv_dereg_mr(local));
}

static void a_write_that_a_break_loses_succeeds(void** state) {
  struct rig* rig = *state;
  set_fault("break", "2:before");
  for (int id = 0; id < 3; ++id) post_write(rig, id);
  expect(&rig->a, 0, IBV_WC_SUCCESS);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  expect(&rig->a, 2, IBV_WC_WR_FLUSH_ERR);
  assert_memory_equal(rig->b.buffer, ((uint8_t[]){1, 0, 0}), 3);
  expect_disconnection(rig);
}

static void a_break_loses_the_writes_that_were_not_placed(void** state) {
  struct rig* rig = *state;
  set_fault("write_delay", "3600000000");
  post_write(rig, 0);
  expect(&rig->a, 0, IBV_WC_SUCCESS);
  set_fault("break", "now");
  expect_disconnection(rig);
  assert_int_equal(rig->b.buffer[0], 0);
}

static void a_lost_response_flushes_its_read_and_what_landed_after_it(void** state) {
  struct rig* rig = *state;
  set_fault("lose_response", "1");
  set_fault("hold", "1");
  post_read(rig, 0, 8);
  post_write(rig, 1);
  set_fault("hold", "0");
  expect(&rig->a, 0, IBV_WC_WR_FLUSH_ERR);
  expect(&rig->a, 1, IBV_WC_WR_FLUSH_ERR);
  assert_int_equal(rig->b.buffer[1], 1);
  expect_disconnection(rig);
}

static void no_last_wqe_event_comes(void** state) {
  struct rig* rig = *state;
  rig->shared_receives = true;
  connect_rig(rig);
  assert_ok(rdma_disconnect(rig->a.id));
  expect_disconnection(rig);
  assert_false(readable(rig->context->async_fd));
}

static void a_queue_pair_named_by_its_number_is_moved_by_the_kernel(void** state) {
  struct rig* rig = *state;
  start_listening(rig);
  find_route(rig);
  struct ibv_qp* qp = rig->a.id->qp;
  rig->a.id->qp = NULL;
  rig->parameters.qp_num = qp->qp_num;
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  take_request(rig);
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
  rig->a.id->qp = qp;
  post_read(rig, 1, 8);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
}

static void a_killed_peer_closes_the_connection(void** state) {
  struct rig* rig = *state;
  need_softnic("a child can use what it inherits only on softnic");
  start_listening(rig);
  const pid_t child = fork();
  if (child == 0) {
    rig->a.events = rdma_create_event_channel();
    find_route(rig);
    assert_ok(rdma_connect(rig->a.id, &rig->parameters));
    expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
    post_send(&rig->a, 1, 8);
    expect(&rig->a, 1, IBV_WC_SUCCESS);
    raise(SIGKILL);
  }
  take_request(rig);
  post_receive(&rig->b, 1, 0, 8);
  post_receive(&rig->b, 2, 0, 8);
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  expect_event(rig->b.events, RDMA_CM_EVENT_ESTABLISHED);
  expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  expect(&rig->b, 2, IBV_WC_WR_FLUSH_ERR);
  assert_int_equal(waitpid(child, NULL, 0), child);
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      CONNECTED_IWARP_TEST(the_device_has_no_datagrams_atomics_or_immediate_data),
      IWARP_TEST(private_data_is_not_padded_and_accepting_establishes),
      IWARP_TEST(a_rejection_is_a_refused_connection_with_its_data),
      IWARP_TEST(a_rejection_can_look_like_a_reset),
      IWARP_TEST(a_port_with_no_listener_refuses_with_no_data),
      CONNECTED_IWARP_TEST(a_read_follows_the_writes_and_sends_before_it),
      CONNECTED_IWARP_TEST(a_send_that_finds_no_receive_succeeds_and_ends_the_connection),
      CONNECTED_IWARP_TEST(a_refused_write_succeeds_and_ends_the_connection),
      CONNECTED_IWARP_TEST(a_refused_read_is_flushed),
      CONNECTED_IWARP_TEST(a_failed_queue_pair_closes_the_connection),
      CONNECTED_IWARP_TEST(a_destroyed_queue_pair_closes_the_connection),
      CONNECTED_IWARP_TEST(a_disconnection_needs_no_answer),
      CONNECTED_IWARP_TEST(the_end_that_accepted_waits_for_the_first_request),
      CONNECTED_IWARP_TEST(a_read_takes_one_buffer_which_the_peer_may_write),
      CONNECTED_IWARP_TEST(a_write_that_a_break_loses_succeeds),
      CONNECTED_IWARP_TEST(a_break_loses_the_writes_that_were_not_placed),
      CONNECTED_IWARP_TEST(a_lost_response_flushes_its_read_and_what_landed_after_it),
      IWARP_TEST(no_last_wqe_event_comes),
      IWARP_TEST(a_queue_pair_named_by_its_number_is_moved_by_the_kernel),
      IWARP_TEST(a_killed_peer_closes_the_connection),
  };
  return RUN_TESTS(tests, argc, argv);
}
