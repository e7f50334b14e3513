/* Verbs conformance: unreliable datagrams, the UDP port space and multicast. */
#include "rig.h"

static void resolve(struct rig* rig) {
  rig->port_space = RDMA_PS_UDP;
  connect_rig(rig);
}

static void send_datagram(struct end* from, uint32_t size) {
  fill(from->buffer, size, size);
  post_send(from, 0, size);
  expect(from, 0, IBV_WC_SUCCESS);
}

static struct ibv_wc expect_datagram(struct end* end, uint64_t id, uint32_t size) {
  const struct ibv_wc wc = expect(end, id, IBV_WC_SUCCESS);
  assert_int_equal(wc.opcode, IBV_WC_RECV);
  assert_int_equal(wc.byte_len, HEADER + size);
  assert_filled(end->buffer + HEADER, size, size);
  return wc;
}

static void a_datagram_lands_after_its_route_header_and_can_be_answered(void** state) {
  struct rig* rig = *state;
  resolve(rig);
  post_receive(&rig->b, 1, 0, HEADER + 1024);
  send_datagram(&rig->a, 1024);
  struct ibv_wc wc = expect_datagram(&rig->b, 1, 1024);
  assert_int_equal(wc.src_qp, rig->a.id->qp->qp_num);

  rig->b.ah = ibv_create_ah_from_wc(rig->pd, &wc, (struct ibv_grh*)rig->b.buffer, 1);
  assert_non_null(rig->b.ah);
  rig->b.remote_qp = wc.src_qp;
  post_receive(&rig->a, 2, 0, HEADER + 10);
  send_datagram(&rig->b, 10);
  expect_datagram(&rig->a, 2, 10);
}

static void a_datagram_with_the_wrong_qkey_is_lost(void** state) {
  struct rig* rig = *state;
  resolve(rig);
  post_receive(&rig->b, 1, 0, 100);
  struct ibv_send_wr wr = request(IBV_WR_SEND, 2, NULL, NULL);
  wr.wr.ud.remote_qkey = RDMA_UDP_QKEY + 1;
  post(&rig->a, wr);
  expect(&rig->a, 2, IBV_WC_SUCCESS);
  send_datagram(&rig->a, 5);
  expect_datagram(&rig->b, 1, 5);
}

static void a_datagram_that_nobody_takes_still_completes(void** state) {
  struct rig* rig = *state;
  resolve(rig);
  send_datagram(&rig->a, 5);
  expect_nothing(&rig->b);
  drop_id(&rig->b);
  send_datagram(&rig->a, 5);
  rig->a.remote_qp = 0xabcdef;
  send_datagram(&rig->a, 5);
}

static void a_datagram_longer_than_the_mtu_fails(void** state) {
  struct rig* rig = *state;
  need_softnic("Soft-RoCE drops it and reports success");
  resolve(rig);
  post_send(&rig->a, 1, 4097);
  expect(&rig->a, 1, IBV_WC_LOC_LEN_ERR);
}

static void a_datagram_needs_room_for_its_route_header(void** state) {
  struct rig* rig = *state;
  resolve(rig);
  post_receive(&rig->b, 1, 0, HEADER + 9);
  send_datagram(&rig->a, 10);
  const struct ibv_wc wc = next_completion(rig->b.cq);
  assert_int_equal(wc.wr_id, 1);
  assert_int_not_equal(wc.status, IBV_WC_SUCCESS);
  assert_zero(rig->b.buffer + HEADER + 9, 1);
}

static void private_data_travels_both_ways(void** state) {
  struct rig* rig = *state;
  uint8_t data[181];
  fill(data, sizeof data, 1);
  rig->port_space = RDMA_PS_UDP;
  start_listening(rig);
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &(struct rdma_conn_param){data, 180}));
  const struct event asked = take_request(rig);
  assert_int_equal(asked.size, 180);
  assert_filled(asked.data, 180, 1);
  assert_ok(rdma_accept(rig->b.id, &(struct rdma_conn_param){data, 3}));
  const struct event reply = expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
  assert_int_equal(reply.size, 136);
  assert_filled(reply.data, 3, 1);
  assert_zero(reply.data + 3, 133);
  assert_int_equal(reply.cm.param.ud.qp_num, rig->b.id->qp->qp_num);
  assert_int_equal(reply.cm.param.ud.qkey, RDMA_UDP_QKEY);
}

static void a_refused_or_absent_service_is_unreachable(void** state) {
  struct rig* rig = *state;
  rig->port_space = RDMA_PS_UDP;
  start_listening(rig);
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  take_request(rig);
  assert_ok(rdma_reject(rig->b.id, NULL, 0));
  assert_int_equal(expect_event(rig->a.events, RDMA_CM_EVENT_UNREACHABLE).cm.status, 2);

  drop_id(&rig->a);
  assert_ok(rdma_destroy_id(rig->listener));
  rig->listener = NULL;
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  assert_int_equal(expect_event(rig->a.events, RDMA_CM_EVENT_UNREACHABLE).cm.status, 1);
}

static void a_group_can_be_joined_and_left(void** state) {
  struct rig* rig = *state;
  struct sockaddr_storage group = join_group(rig, &rig->a, "239.77.0.1");
  assert_int_equal(ibv_destroy_qp(rig->a.id->qp), EBUSY);
  assert_ok(rdma_leave_multicast(rig->a.id, (struct sockaddr*)&group));
  assert_fails(rdma_leave_multicast(rig->a.id, (struct sockaddr*)&group), EADDRNOTAVAIL);
}

static void a_groups_datagram_reaches_its_members_and_nobody_else(void** state) {
  struct rig* rig = *state;

  struct sockaddr_storage group = join_group(rig, &rig->a, "239.77.0.2");
  join_group(rig, &rig->b, "239.77.0.2");
  post_receive(&rig->b, 1, 0, 100);
  post_receive(&rig->b, 2, 0, 100);
  send_datagram(&rig->a, 7);
  assert_true(expect_datagram(&rig->b, 1, 7).wc_flags & IBV_WC_GRH);
  assert_ok(rdma_leave_multicast(rig->b.id, (struct sockaddr*)&group));

  post_receive(&rig->a, 3, 0, 100);
  send_datagram(&rig->b, 8);
  expect_datagram(&rig->a, 3, 8);
  expect_nothing(&rig->b);
  assert_ok(rdma_leave_multicast(rig->a.id, (struct sockaddr*)&group));
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      TEST(a_datagram_lands_after_its_route_header_and_can_be_answered),
      TEST(a_datagram_with_the_wrong_qkey_is_lost),
      TEST(a_datagram_that_nobody_takes_still_completes),
      TEST(a_datagram_longer_than_the_mtu_fails),
      TEST(a_datagram_needs_room_for_its_route_header),
      TEST(private_data_travels_both_ways),
      TEST(a_refused_or_absent_service_is_unreachable),
      TEST(a_group_can_be_joined_and_left),
      TEST(a_groups_datagram_reaches_its_members_and_nobody_else),
  };
  return RUN_TESTS(tests, argc, argv);
}
