/* rdma_cm conformance: addresses, the handshake, rejections and disconnection. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "rig.h"

static void ask(struct rig* rig) {
  if (!rig->listener) start_listening(rig);
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
}

static void expect_rejection(struct end* end, int reason) {
  assert_int_equal(expect_event(end->events, RDMA_CM_EVENT_REJECTED).cm.status, reason);
}

static void assert_padded(const struct event* event, size_t size, size_t room) {
  assert_int_equal(event->size, room);
  assert_filled(event->data, size, 1);
  assert_zero(event->data + size, room - size);
}

static void the_handshake_carries_padded_data_and_both_sides_parameters(void** state) {
  struct rig* rig = *state;
  uint8_t data[200];
  fill(data, sizeof data, 1);
  rig->parameters =
      (struct rdma_conn_param){data, 10, 2, 3, .retry_count = 5, .rnr_retry_count = 4};
  ask(rig);
  const struct event asked = take_request(rig);
  assert_padded(&asked, 10, 56);
  assert_ptr_equal(asked.cm.listen_id, rig->listener);
  assert_ptr_equal(rig->b.id->context, rig);
  assert_ptr_equal(rig->b.id->verbs, rig->context);
  assert_int_equal(asked.cm.param.conn.responder_resources, 3);
  assert_int_equal(asked.cm.param.conn.initiator_depth, 2);
  assert_int_equal(asked.cm.param.conn.qp_num, rig->a.id->qp->qp_num);
  assert_int_equal(rdma_get_dst_port(rig->b.id), rdma_get_src_port(rig->a.id));
  assert_int_equal(rdma_get_src_port(rig->b.id), rdma_get_src_port(rig->listener));

  assert_ok(
      rdma_accept(rig->b.id, &(struct rdma_conn_param){data, 190, 2, 1, .rnr_retry_count = 6}));
  assert_int_equal(state_of(rig->b.id->qp), IBV_QPS_RTS);
  const struct event reply = expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
  assert_padded(&reply, 190, 196);
  assert_int_equal(expect_event(rig->b.events, RDMA_CM_EVENT_ESTABLISHED).size, 0);

  /* Each side's receiver-not-ready count is the one that the other asked for. */
  const struct end* ends[] = {&rig->a, &rig->b};
  const int rnr_retries[] = {6, 4};
  const int reads[] = {2, 1};
  for (int i = 0; i < 2; ++i) {
    struct ibv_qp_attr qp;
    struct ibv_qp_init_attr init;
    assert_ok(ibv_query_qp(ends[i]->id->qp, &qp, IBV_QP_RNR_RETRY | IBV_QP_RETRY_CNT, &init));
    assert_int_equal(qp.rnr_retry, rnr_retries[i]);
    assert_int_equal(qp.retry_cnt, 5);
    assert_int_equal(qp.max_rd_atomic, reads[i]);
  }
}

static void too_much_private_data_is_refused(void** state) {
  struct rig* rig = *state;
  const uint8_t data[200] = {0};
  start_listening(rig);
  find_route(rig);
  assert_fails(rdma_connect(rig->a.id, &(struct rdma_conn_param){data, 57}), EINVAL);
  drop_id(&rig->a);
  ask(rig);
  take_request(rig);
  assert_fails(rdma_reject(rig->b.id, data, 149), EINVAL);
  assert_fails(rdma_accept(rig->b.id, &(struct rdma_conn_param){data, 197}), EINVAL);
}

static void a_rejection_carries_data_and_fails_the_queue_pair(void** state) {
  struct rig* rig = *state;
  uint8_t data[20];
  fill(data, sizeof data, 1);
  ask(rig);
  post_receive(&rig->a, 1, 0, 8);
  take_request(rig);
  assert_ok(rdma_reject(rig->b.id, data, sizeof data));
  const struct event refusal = expect_event(rig->a.events, RDMA_CM_EVENT_REJECTED);
  assert_int_equal(refusal.cm.status, CONSUMER_REJECT);
  assert_padded(&refusal, sizeof data, 148);
  assert_int_equal(state_of(rig->a.id->qp), IBV_QPS_ERR);
}

static void a_port_without_a_listener_rejects(void** state) {
  struct rig* rig = *state;
  assert_ok(rdma_create_id(rig->b.events, &rig->b.id, NULL, RDMA_PS_TCP));
  assert_ok(rdma_bind_addr(rig->b.id, (struct sockaddr*)&rig->address));
  rig->address = rig->b.id->route.addr.src_storage;
  for (int bound = 1; bound >= 0; --bound) {
    find_route(rig);
    if (!bound) drop_id(&rig->b);
    assert_ok(rdma_connect(rig->a.id, &rig->parameters));
    expect_rejection(&rig->a, NO_LISTENER);
    drop_id(&rig->a);
  }
}

static void destroying_a_request_rejects_it(void** state) {
  struct rig* rig = *state;
  ask(rig);
  take_request(rig);
  drop_id(&rig->b);
  expect_rejection(&rig->a, CONSUMER_REJECT);
}

static void destroying_a_listener_rejects_its_unread_requests(void** state) {
  struct rig* rig = *state;
  ask(rig);
  await_readable(rig->b.events->fd);
  assert_ok(rdma_destroy_id(rig->listener));
  rig->listener = NULL;
  assert_false(readable(rig->b.events->fd));
  expect_rejection(&rig->a, CONSUMER_REJECT);
}

static void a_caller_that_gives_up_rejects_the_reply(void** state) {
  struct rig* rig = *state;
  ask(rig);
  take_request(rig);
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  await_readable(rig->a.events->fd);
  drop_id(&rig->a);
  expect_rejection(&rig->b, CONSUMER_REJECT);
}

static void a_request_whose_caller_gave_up_cannot_be_accepted(void** state) {
  struct rig* rig = *state;
  ask(rig);
  take_request(rig);
  drop_id(&rig->a);
  /* An id gets no events until it has been accepted, so there is none to wait for. */
  struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_RTR};
  int mask = 0;
  const double deadline = seconds() + 30;
  while (rdma_init_qp_attr(rig->b.id, &attributes, &mask) == 0) assert_true(seconds() < deadline);
  assert_fails(rdma_accept(rig->b.id, &rig->parameters), EINVAL);
  assert_false(readable(rig->b.events->fd));
}

static void each_side_of_a_disconnection_fails_only_its_own_queue_pair(void** state) {
  struct rig* rig = *state;
  post_receive(&rig->a, 1, 0, 8);
  post_receive(&rig->b, 2, 0, 8);
  assert_ok(rdma_disconnect(rig->a.id));
  expect(&rig->a, 1, IBV_WC_WR_FLUSH_ERR);
  expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
  assert_int_equal(state_of(rig->b.id->qp), IBV_QPS_RTS);
  assert_false(readable(rig->a.events->fd));
  assert_ok(rdma_disconnect(rig->b.id));
  expect(&rig->b, 2, IBV_WC_WR_FLUSH_ERR);
  expect_event(rig->a.events, RDMA_CM_EVENT_DISCONNECTED);
  assert_ok(rdma_disconnect(rig->a.id));
  expect_event(rig->a.events, RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

static void both_sides_may_disconnect_at_once(void** state) {
  struct rig* rig = *state;
  assert_ok(rdma_disconnect(rig->a.id));
  assert_ok(rdma_disconnect(rig->b.id));
  expect_event(rig->a.events, RDMA_CM_EVENT_DISCONNECTED);
  expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
}

static void destroying_an_id_disconnects_after_what_it_sent(void** state) {
  struct rig* rig = *state;
  fill(rig->a.buffer, 8, 1);
  post_receive(&rig->b, 1, 0, 8);
  post_send(&rig->a, 2, 8);
  expect(&rig->a, 2, IBV_WC_SUCCESS);
  drop_id(&rig->a);
  expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  assert_filled(rig->b.buffer, 8, 1);
}

static void a_port_has_one_owner_in_each_port_space(void** state) {
  struct rig* rig = *state;
  start_listening(rig);
  struct sockaddr* taken = (struct sockaddr*)&rig->address;
  assert_ok(rdma_create_id(rig->a.events, &rig->a.id, NULL, RDMA_PS_TCP));
  assert_fails(rdma_bind_addr(rig->a.id, taken), EADDRINUSE);
  assert_ok(rdma_create_id(rig->b.events, &rig->b.id, NULL, RDMA_PS_UDP));
  assert_ok(rdma_bind_addr(rig->b.id, taken));
  assert_ok(rdma_destroy_id(rig->listener));
  rig->listener = NULL;
  assert_ok(rdma_bind_addr(rig->a.id, taken));
}

static void calls_out_of_turn_are_refused(void** state) {
  struct rig* rig = *state;
  struct sockaddr_storage foreign = parse_address("198.51.100.1"); /* Reserved for examples. */
  assert_ok(rdma_create_id(rig->a.events, &rig->a.id, NULL, RDMA_PS_TCP));
  struct rdma_cm_id* id = rig->a.id;
  assert_fails(rdma_bind_addr(id, (struct sockaddr*)&foreign), EADDRNOTAVAIL);
  assert_ok(rdma_bind_addr(id, (struct sockaddr*)&rig->address));
  assert_fails(rdma_resolve_route(id, 1000), EINVAL);
  assert_fails(rdma_bind_addr(id, (struct sockaddr*)&rig->address), EINVAL);
  assert_fails(rdma_connect(id, &rig->parameters), EINVAL);
  assert_fails(rdma_accept(id, &rig->parameters), EINVAL);
  assert_fails(rdma_disconnect(id), EINVAL);
  assert_ok(fcntl(rig->a.events->fd, F_SETFL, O_NONBLOCK));
  struct rdma_cm_event* event = NULL;
  assert_fails(rdma_get_cm_event(rig->a.events, &event), EAGAIN);
}

static void a_wildcard_listener_has_no_device_but_its_requests_do(void** state) {
  struct rig* rig = *state;
  const struct sockaddr_storage device = rig->address;
  rig->address = (struct sockaddr_storage){.ss_family = device.ss_family};
  start_listening(rig);
  assert_null(rig->listener->verbs);
  rig->address = device;
  ((struct sockaddr_in*)&rig->address)->sin_port = rdma_get_src_port(rig->listener);
  connect_rig(rig);
  assert_memory_equal(rdma_get_local_addr(rig->b.id), &rig->address, sizeof(struct sockaddr_in));
  round_trip(&rig->b);
}

static void connections_work_over_ipv6(void** state) {
  struct rig* rig = *state;
  const char* address = softnic_find() ? "::1" : getenv("WEFT_ADDRESS6");
  if (!address) need_softnic("WEFT_ADDRESS6 does not give the device's IPv6 address");
  rig->address = parse_address(address);
  connect_rig(rig);
  assert_int_equal(rdma_get_peer_addr(rig->b.id)->sa_family, AF_INET6);
  round_trip(&rig->a);
}

static void unread_events_move_with_their_id(void** state) {
  struct rig* rig = *state;
  drop_id(&rig->b);
  await_readable(rig->a.events->fd);
  assert_ok(rdma_migrate_id(rig->a.id, rig->b.events));
  assert_false(readable(rig->a.events->fd));
  assert_ptr_equal(expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED).cm.id, rig->a.id);
  drop_id(&rig->a);
}

struct destroyer {
  struct rdma_cm_id* id;
  atomic_bool acknowledged;
};

static void* destroy_and_report(void* argument) {
  struct destroyer* destroyer = argument;
  rdma_destroy_id(destroyer->id);
  return destroyer->acknowledged ? destroyer : NULL;
}

static void destroying_an_id_waits_for_its_events_to_be_acknowledged(void** state) {
  struct rig* rig = *state;
  ask(rig);
  take_request(rig);
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  struct rdma_cm_event* held = NULL;
  assert_ok(rdma_get_cm_event(rig->a.events, &held));
  expect_event(rig->b.events, RDMA_CM_EVENT_ESTABLISHED);
  rdma_destroy_qp(rig->a.id);
  struct destroyer destroyer = {rig->a.id};
  rig->a.id = NULL;
  pthread_t thread;
  assert_ok(pthread_create(&thread, NULL, destroy_and_report, &destroyer));
  expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED); /* So the call is under way. */
  destroyer.acknowledged = true;
  assert_ok(rdma_ack_cm_event(held));
  void* waited = NULL;
  assert_ok(pthread_join(thread, &waited));
  assert_non_null(waited);
}

static void* accept_synchronously(void* listener) {
  struct rdma_cm_id* id = NULL;
  return rdma_get_request(listener, &id) == 0 && rdma_accept(id, NULL) == 0 ? id : NULL;
}

static struct rdma_cm_id* synchronous_endpoint(int flags, unsigned port) {
  char service[8];
  snprintf(service, sizeof service, "%u", port);
  const struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  struct rdma_addrinfo* info = NULL;
  assert_ok(rdma_getaddrinfo(getenv("WEFT_ADDRESS"), service, &hints, &info));
  struct ibv_qp_init_attr init = {.cap = {1, 1, 1, 1}};
  struct rdma_cm_id* id = NULL;
  assert_ok(rdma_create_ep(&id, info, NULL, &init));
  rdma_freeaddrinfo(info);
  return id;
}

static void synchronous_endpoints_connect_with_no_channel(void** state) {
  (void)state;
  struct rdma_cm_id* listener = synchronous_endpoint(RAI_PASSIVE, 0);
  assert_ok(rdma_listen(listener, 0));
  pthread_t thread;
  assert_ok(pthread_create(&thread, NULL, accept_synchronously, listener));
  struct end caller = {.id = synchronous_endpoint(0, be16toh(rdma_get_src_port(listener)))};
  assert_ok(rdma_connect(caller.id, NULL));
  void* accepted = NULL;
  assert_ok(pthread_join(thread, &accepted));
  assert_non_null(accepted);
  caller.cq = caller.id->send_cq;
  round_trip(&caller);
  rdma_destroy_ep(caller.id);
  rdma_destroy_ep(accepted);
  rdma_destroy_ep(listener);
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      TEST(the_handshake_carries_padded_data_and_both_sides_parameters),
      TEST(too_much_private_data_is_refused),
      TEST(a_rejection_carries_data_and_fails_the_queue_pair),
      TEST(a_port_without_a_listener_rejects),
      TEST(destroying_a_request_rejects_it),
      TEST(destroying_a_listener_rejects_its_unread_requests),
      TEST(a_caller_that_gives_up_rejects_the_reply),
      TEST(a_request_whose_caller_gave_up_cannot_be_accepted),
      CONNECTED_TEST(each_side_of_a_disconnection_fails_only_its_own_queue_pair),
      CONNECTED_TEST(both_sides_may_disconnect_at_once),
      CONNECTED_TEST(destroying_an_id_disconnects_after_what_it_sent),
      TEST(a_port_has_one_owner_in_each_port_space),
      TEST(calls_out_of_turn_are_refused),
      TEST(a_wildcard_listener_has_no_device_but_its_requests_do),
      TEST(connections_work_over_ipv6),
      CONNECTED_TEST(unread_events_move_with_their_id),
      TEST(destroying_an_id_waits_for_its_events_to_be_acknowledged),
      TEST(synchronous_endpoints_connect_with_no_channel),
  };
  return RUN_TESTS(tests, argc, argv);
}
