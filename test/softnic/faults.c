/* softnic's faults, limits and counters. */
#include "rig.h"

static int allocation_error(struct rig* rig) {
  struct ibv_pd* pd = ibv_alloc_pd(rig->context);
  return pd ? ibv_dealloc_pd(pd) : errno;
}

static void the_chosen_calls_fail_and_no_others(void** state) {
  struct rig* rig = *state;
  const struct {
    const char* setting;
    int errors[4];
  } cases[] = {
      {"ibv_alloc_pd:2", {0, ENOMEM, 0, 0}},
      {"ibv_alloc_pd:2-3:EIO", {0, EIO, EIO, 0}},
      {"ibv_alloc_pd:3-", {0, 0, ENOMEM, ENOMEM}},
      {"ibv_alloc_pd:1:EPERM,ibv_reg_mr:2,ibv_alloc_pd:4", {EPERM, 0, 0, ENOMEM}},
      {"", {0, 0, 0, 0}},
  };
  for (size_t i = 0; i < sizeof cases / sizeof *cases; ++i) {
    set_fault("fail", cases[i].setting);
    for (int call = 0; call < 4; ++call) {
      assert_int_equal(allocation_error(rig), cases[i].errors[call]);
    }
  }
  assert_int_equal(counters().faults, 7);
}

static void each_call_fails_in_its_own_way_and_does_nothing(void** state) {
  struct rig* rig = *state;
  set_fault("fail",
            "ibv_post_send:1:EIO,ibv_post_recv:1:EIO,ibv_poll_cq:1:EIO,ibv_req_notify_cq:1:EIO,"
            "ibv_modify_qp:1:EIO,rdma_disconnect:1:EIO");
  struct ibv_wc wc;
  assert_int_equal(try_post(&rig->a, request(IBV_WR_SEND, 1, NULL, NULL)), EIO);
  assert_int_equal(try_receive(&rig->b, 2, NULL, 0), EIO);
  assert_int_equal(ibv_poll_cq(rig->a.cq, 1, &wc), -EIO);
  assert_int_equal(ibv_req_notify_cq(rig->a.cq, 0), EIO);
  assert_int_equal(move_to(rig->a.id->qp, IBV_QPS_ERR), EIO);
  assert_fails(rdma_disconnect(rig->a.id) == -1, EIO);
  round_trip(&rig->a);
}

static void bad_settings_are_refused(void** state) {
  struct rig* rig = *state;
  const struct softnic_controls* softnic = need_softnic("needs softnic's faults");
  const char* bad[][2] = {
      {"nonsense", "1"},
      {"max_sge", "33"},
      {"max_sge", "-1"},
      {"max_sge", "4x"},
      {"max_sge", ""},
      {"seed", "99999999999999999999"},
      {"fail", "ibv_nonsense:1"},
      {"fail", "malloc:1"},
      {"fail", "stat:1"},
      {"fail", "ibv_ack_cq_events:1"},
      {"fail", "ibv_reg_mr"},
      {"fail", "ibv_reg_mr:0"},
      {"fail", "ibv_reg_mr:3-2"},
      {"fail", "ibv_reg_mr:1:EWHAT"},
      {"fail", "ibv_alloc_pd:1,x"},
      {"break", "1:during"},
      {"cm_drop", "PARTY:1"},
      {"port", "sideways"},
      {"port", NULL},
      {"port.8", "down"},
      {"port.", "down"},
      {"port.01", "down"},
      {"hold.1", "1"},
      {"cut.1", "1"},
      {"devices", "0"},
      {"devices", "9"},
      {"speed.0", "0"},
      {"subnets", "many"},
  };
  for (size_t i = 0; i < sizeof bad / sizeof *bad; ++i) {
    assert_int_equal(softnic->set(bad[i][0], bad[i][1]), EINVAL);
  }
  assert_ok(allocation_error(rig));
}

static void expect_break_at_second(struct rig* rig, const char* setting, uint8_t lands) {
  set_fault("break", setting);
  for (int id = 0; id < 3; ++id) post_write(rig, id);
  expect(&rig->a, 0, IBV_WC_SUCCESS);
  expect(&rig->a, 1, IBV_WC_RETRY_EXC_ERR);
  expect(&rig->a, 2, IBV_WC_WR_FLUSH_ERR);
  assert_memory_equal(rig->b.buffer, ((uint8_t[]){1, lands, 0}), 3);
  /* The other end learns of it only by trying. */
  assert_int_equal(state_of(rig->b.id->qp), IBV_QPS_RTS);
  post(&rig->b, request(IBV_WR_RDMA_WRITE, 3, NULL, NULL));
  expect(&rig->b, 3, IBV_WC_RETRY_EXC_ERR);
}

static void a_link_can_break_before_the_data_lands(void** state) {
  struct rig* rig = *state;
  expect_break_at_second(rig, "2:before", 0);
}

static void a_link_can_break_with_only_the_acknowledgement_lost(void** state) {
  struct rig* rig = *state;
  expect_break_at_second(rig, "2:after", 1);
}

static void a_break_loses_every_acknowledgement_that_was_on_its_way(void** state) {
  struct rig* rig = *state;
  set_fault("completion_delay", "3000000000");
  set_fault("break", "3:before");
  for (int id = 0; id < 3; ++id) post_write(rig, id);
  expect(&rig->a, 0, IBV_WC_RETRY_EXC_ERR);
  for (int id = 1; id < 3; ++id) expect(&rig->a, id, IBV_WC_WR_FLUSH_ERR);
  assert_memory_equal(rig->b.buffer, ((uint8_t[]){1, 1, 0}), 3);
}

static void idle_links_can_be_broken(void** state) {
  struct rig* rig = *state;
  post_receive(&rig->b, 1, 0, 8);
  set_fault("break", "now");
  expect_async(rig->context, IBV_EVENT_QP_FATAL);
  expect(&rig->b, 1, IBV_WC_WR_FLUSH_ERR);
  assert_int_equal(state_of(rig->a.id->qp), IBV_QPS_ERR);
}

static int requests_until_a_break(struct rig* rig, const char* seed) {
  connect_rig(rig);
  set_fault("seed", seed);
  set_fault("break_rate", "200");
  int count = 0;
  do {
    post_write(rig, ++count);
  } while (next_completion(rig->a.cq).status == IBV_WC_SUCCESS);
  drop_id(&rig->a);
  drop_id(&rig->b);
  return count;
}

static void random_breaks_follow_their_seed(void** state) {
  struct rig* rig = *state;
  const int first = requests_until_a_break(rig, "5");
  assert_int_not_equal(requests_until_a_break(rig, "6"), first);
  assert_int_equal(requests_until_a_break(rig, "5"), first);
}

static void a_held_send_reads_its_buffer_late(void** state) {
  struct rig* rig = *state;
  set_fault("hold", "1");
  post_receive(&rig->b, 1, 0, 8);
  post_send(&rig->a, 2, 8);
  expect_nothing(&rig->b);
  fill(rig->a.buffer, 8, 1);
  set_fault("hold", "0");
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  assert_filled(rig->b.buffer, 8, 1);
}

static void a_long_delay_keeps_a_request_from_landing(void** state) {
  struct rig* rig = *state;
  set_fault("send_delay", "3000000000");
  post_write(rig, 0);
  expect_nothing(&rig->a);
  assert_zero(rig->b.buffer, 1);
}

static void delayed_requests_keep_their_order(void** state) {
  struct rig* rig = *state;
  set_fault("send_delay", "2000");
  set_fault("completion_delay", "2000");
  for (int id = 0; id < DEPTH; ++id) {
    post_receive(&rig->b, id, 0, DEPTH);
    post_send(&rig->a, id, id);
  }
  for (int id = 0; id < DEPTH; ++id) {
    expect(&rig->a, id, IBV_WC_SUCCESS);
    assert_int_equal(expect(&rig->b, id, IBV_WC_SUCCESS).byte_len, id);
  }
}

static void a_dropped_request_times_out(void** state) {
  struct rig* rig = *state;
  start_listening(rig);
  find_route(rig);
  set_fault("cm_drop", "CONNECT_REQUEST:1");
  set_fault("cm_timeout", "10000");
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  assert_int_equal(expect_event(rig->a.events, RDMA_CM_EVENT_UNREACHABLE).cm.status, -ETIMEDOUT);
  assert_false(readable(rig->b.events->fd));
}

static void a_dropped_disconnection_times_out(void** state) {
  struct rig* rig = *state;
  set_fault("cm_drop", "DISCONNECTED:1");
  set_fault("cm_timeout", "200000");
  assert_ok(rdma_disconnect(rig->a.id));
  assert_int_equal(expect_event(rig->a.events, RDMA_CM_EVENT_DISCONNECTED).cm.status, -ETIMEDOUT);
  assert_false(readable(rig->b.events->fd));
}

static void delayed_events_come_late_and_in_order(void** state) {
  struct rig* rig = *state;
  set_fault("cm_delay", "3000");
  connect_rig(rig);
  set_fault("cm_delay", "3000000000");
  drop_id(&rig->a);
  assert_ok(rdma_create_id(rig->a.events, &rig->a.id, NULL, RDMA_PS_TCP));
  assert_ok(rdma_resolve_addr(rig->a.id, NULL, (struct sockaddr*)&rig->address, 0));
  assert_false(readable(rig->a.events->fd));
}

static void traffic_waits_while_the_port_is_down(void** state) {
  struct rig* rig = *state;
  set_fault("port", "down");
  assert_int_equal(expect_async(rig->context, IBV_EVENT_PORT_ERR).element.port_num, 1);
  struct ibv_port_attr port;
  assert_ok(ibv_query_port(rig->context, 1, &port));
  assert_int_equal(port.state, IBV_PORT_DOWN);
  post_write(rig, 0);
  expect_nothing(&rig->a);
  set_fault("port", "up");
  expect_async(rig->context, IBV_EVENT_PORT_ACTIVE);
  expect(&rig->a, 0, IBV_WC_SUCCESS);

  set_fault("port", "down");
  drop_id(&rig->a);
  assert_ok(rdma_create_id(rig->a.events, &rig->a.id, NULL, RDMA_PS_TCP));
  assert_ok(rdma_resolve_addr(rig->a.id, NULL, (struct sockaddr*)&rig->address, 0));
  expect_event(rig->a.events, RDMA_CM_EVENT_ADDR_ERROR);
  assert_false(readable(rig->b.events->fd));
  set_fault("port", "up");
  expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
}

static void a_request_fails_if_the_port_stays_down(void** state) {
  struct rig* rig = *state;
  rig->ack_timeout = 8;
  connect_rig(rig);
  set_fault("port", "down");
  post_write(rig, 0);
  expect(&rig->a, 0, IBV_WC_RETRY_EXC_ERR);
}

static void a_removed_device_flushes_and_then_only_lets_go(void** state) {
  struct rig* rig = *state;
  post_receive(&rig->a, 1, 0, 8);
  set_fault("removed", "1");
  expect_async(rig->context, IBV_EVENT_DEVICE_FATAL);
  assert_ptr_equal(expect_event(rig->a.events, RDMA_CM_EVENT_DEVICE_REMOVAL).cm.id, rig->a.id);
  expect(&rig->a, 1, IBV_WC_WR_FLUSH_ERR);
  assert_int_equal(allocation_error(rig), EIO);
  assert_fails(rdma_disconnect(rig->a.id), ENODEV);
  int count = -1;
  ibv_free_device_list(ibv_get_device_list(&count));
  assert_int_equal(count, 0);
  drop_id(&rig->a);
}

static void locked_memory_is_capped_in_whole_pages(void** state) {
  struct rig* rig = *state;
  static _Alignas(4096) uint8_t pages[3 * 4096];
  set_fault("memlock", "12288");
  struct ibv_mr* straddling = ibv_reg_mr(rig->pd, pages + 4095, 2, 0);
  assert_int_equal(counters().registered_bytes, 8192);
  assert_fails(!ibv_reg_mr(rig->pd, pages, 4097, 0), ENOMEM);
  assert_ok(ibv_dereg_mr(straddling));
  struct ibv_mr* all = ibv_reg_mr(rig->pd, pages, sizeof pages, 0);
  assert_non_null(all);
  assert_ok(ibv_dereg_mr(all));
}

static void shrunken_limits_are_reported_and_enforced(void** state) {
  struct rig* rig = *state;
  const char* counted[] = {"max_qp", "max_cq", "max_mr"}; /* The rig has two of each. */
  for (int i = 0; i < 3; ++i) set_fault(counted[i], "2");
  set_fault("max_pd", "1");
  set_fault("max_ah", "0");
  set_fault("max_srq", "0");
  set_fault("max_msg_sz", "100");
  struct ibv_device_attr device;
  assert_ok(ibv_query_device(rig->context, &device));
  assert_true(device.max_qp == 2 && device.max_cq == 2 && device.max_mr == 2);
  struct ibv_qp_init_attr init = {
      .send_cq = rig->a.cq, .recv_cq = rig->a.cq, .cap = {5, 5, 2, 2, 9}, .qp_type = IBV_QPT_RC};
  assert_fails(!ibv_create_qp(rig->pd, &init), ENOMEM);
  assert_fails(!ibv_create_cq(rig->context, 1, NULL, NULL, 0), ENOMEM);
  assert_fails(!ibv_reg_mr(rig->pd, &device, sizeof device, 0), ENOMEM);
  assert_fails(!ibv_create_ah(rig->pd, &(struct ibv_ah_attr){.port_num = 1}), ENOMEM);
  assert_fails(!ibv_create_srq(rig->pd, &(struct ibv_srq_init_attr){.attr = {1, 1}}), EOPNOTSUPP);
  assert_int_equal(allocation_error(rig), ENOMEM);
  post_send(&rig->a, 1, 101);
  expect(&rig->a, 1, IBV_WC_LOC_LEN_ERR);

  const char* sizes[][2] = {{"max_qp_wr", "4"}, {"max_sge", "1"}, {"max_inline_data", "8"}};
  for (int i = 0; i < 3; ++i) {
    softnic_find()->reset();
    set_fault(sizes[i][0], sizes[i][1]);
    assert_fails(!ibv_create_qp(rig->pd, &init), EINVAL);
  }
  set_fault("max_cqe", "4");
  set_fault("max_mr_size", "4");
  assert_fails(!ibv_create_cq(rig->context, 5, NULL, NULL, 0), EINVAL);
  assert_fails(!ibv_reg_mr(rig->pd, &device, 5, 0), EINVAL);
}

static void counters_count_only_when_asked(void** state) {
  struct rig* rig = *state;
  round_trip(&rig->a);
  assert_int_equal(counters().sends, 0);
  set_fault("count", "1");
  post_receive(&rig->b, 1, 0, 100);
  struct ibv_sge sge = slice(&rig->a, 0, 30);
  struct ibv_send_wr send = request(IBV_WR_SEND, 2, &sge, NULL);
  struct ibv_send_wr write = request(IBV_WR_RDMA_WRITE, 3, &sge, &rig->b);
  write.send_flags = 0;
  write.next = &send;
  post(&rig->a, write);
  expect(&rig->a, 2, IBV_WC_SUCCESS);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  const struct softnic_counters expected = {.sends = 2,
                                            .send_doorbells = 1,
                                            .receives = 1,
                                            .recv_doorbells = 1,
                                            .completions = 2,
                                            .wire_bytes = 60,
                                            .queue_pairs = 2,
                                            .registered_bytes = 2 * BUFFER_SIZE};
  const struct softnic_counters actual = counters();
  assert_memory_equal(&actual, &expected, offsetof(struct softnic_counters, rnr_waits));
}

/* Uses receives of an SRQ whose CQ holds two completions, and destroys that CQ unpolled. */
static void expect_a_whole_srq_after(struct rig* rig, int receives) {
  rig->shared_receives = true;
  rig->cq_size = 2;
  connect_rig(rig);
  for (int id = 0; id < receives; ++id) {
    post_receive(&rig->b, id, 0, 8);
    post(&rig->a, request(IBV_WR_RDMA_WRITE_WITH_IMM, id, NULL, NULL));
    expect(&rig->a, id, IBV_WC_SUCCESS);
  }
  drop_id(&rig->b);
  assert_ok(ibv_destroy_cq(rig->b.cq));
  rig->b.cq = NULL;
  for (int id = 0; id < DEPTH; ++id) post_receive(&rig->b, id, 0, 8);
  assert_int_equal(try_receive(&rig->b, DEPTH, NULL, 0), ENOMEM);
}

static void a_destroyed_cq_gives_an_srq_its_slots_back(void** state) {
  need_softnic("Soft-RoCE rounds the sizes of queues up");
  expect_a_whole_srq_after(*state, 2);
}

static void an_overrun_costs_an_srq_no_slot(void** state) {
  need_softnic("Soft-RoCE rounds the sizes of queues up");
  expect_a_whole_srq_after(*state, 3);
}

static void accepting_a_datagram_request_synchronously_releases_the_listener(void** state) {
  struct rig* rig = *state;
  rig->port_space = RDMA_PS_UDP;
  struct rdma_cm_id* listener = NULL;
  assert_ok(rdma_create_id(NULL, &listener, NULL, RDMA_PS_UDP));
  assert_ok(rdma_bind_addr(listener, (struct sockaddr*)&rig->address));
  assert_ok(rdma_listen(listener, 0));
  rig->address = listener->route.addr.src_storage;
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  assert_ok(rdma_get_request(listener, &rig->b.id));
  equip(rig, &rig->b);
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
  assert_null(rig->b.id->event);
  rdma_destroy_ep(listener);
}

static void gid_queries_fail_under_the_names_that_programs_use(void** state) {
  struct rig* rig = *state;
  set_fault("fail", "ibv_query_gid_ex:1:EIO,ibv_query_gid_table:1:EIO");
  struct ibv_gid_entry entry;
  assert_int_equal(ibv_query_gid_ex(rig->context, 1, 0, &entry, 0), EIO);
  assert_int_equal(ibv_query_gid_table(rig->context, &entry, 1, 0), -EIO);
}

static void leaving_a_group_cancels_its_delayed_event(void** state) {
  struct rig* rig = *state;
  struct sockaddr_storage group = parse_address("239.77.0.4");
  assert_ok(rdma_create_id(rig->a.events, &rig->a.id, NULL, RDMA_PS_UDP));
  assert_ok(rdma_bind_addr(rig->a.id, (struct sockaddr*)&rig->address));
  set_fault("cm_delay", "100000");
  assert_ok(rdma_join_multicast(rig->a.id, (struct sockaddr*)&group, NULL));
  assert_ok(rdma_leave_multicast(rig->a.id, (struct sockaddr*)&group));
  set_fault("cm_delay", "200000"); /* So this event is the later one. */
  assert_ok(rdma_create_id(rig->b.events, &rig->b.id, NULL, RDMA_PS_TCP));
  assert_ok(rdma_resolve_addr(rig->b.id, NULL, (struct sockaddr*)&rig->address, 0));
  expect_event(rig->b.events, RDMA_CM_EVENT_ADDR_RESOLVED);
  assert_false(readable(rig->a.events->fd));
}

static void a_link_that_only_receives_can_be_broken(void** state) {
  struct rig* rig = *state;
  start_listening(rig);
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  take_request(rig);
  struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_RTR};
  int mask = 0;
  assert_ok(rdma_init_qp_attr(rig->b.id, &attributes, &mask));
  assert_ok(ibv_modify_qp(rig->b.id->qp, &attributes, mask));
  set_fault("break", "now");
  assert_int_equal(state_of(rig->b.id->qp), IBV_QPS_ERR);
  assert_int_equal(state_of(rig->a.id->qp), IBV_QPS_INIT);
}

static void set_type_of_service(struct rdma_cm_id* id, uint8_t service) {
  assert_ok(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &service, sizeof service));
}

static void both_ends_have_the_callers_traffic_class(void** state) {
  struct rig* rig = *state;
  start_listening(rig);
  set_type_of_service(rig->listener, 32);
  assert_ok(rdma_create_id(rig->a.events, &rig->a.id, NULL, RDMA_PS_TCP));
  set_type_of_service(rig->a.id, 104);
  assert_ok(rdma_resolve_addr(rig->a.id, NULL, (struct sockaddr*)&rig->address, 5000));
  expect_event(rig->a.events, RDMA_CM_EVENT_ADDR_RESOLVED);
  assert_ok(rdma_resolve_route(rig->a.id, 5000));
  expect_event(rig->a.events, RDMA_CM_EVENT_ROUTE_RESOLVED);
  equip(rig, &rig->a);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  take_request(rig);
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
  struct ibv_qp* qps[] = {rig->a.id->qp, rig->b.id->qp};
  for (int i = 0; i < 2; ++i) {
    struct ibv_qp_attr attributes;
    struct ibv_qp_init_attr init;
    assert_ok(ibv_query_qp(qps[i], &attributes, IBV_QP_AV, &init));
    assert_int_equal(attributes.ah_attr.grh.traffic_class, 104);
  }
  round_trip(&rig->a);
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      TEST(the_chosen_calls_fail_and_no_others),
      CONNECTED_TEST(each_call_fails_in_its_own_way_and_does_nothing),
      TEST(bad_settings_are_refused),
      CONNECTED_TEST(a_link_can_break_before_the_data_lands),
      CONNECTED_TEST(a_link_can_break_with_only_the_acknowledgement_lost),
      CONNECTED_TEST(a_break_loses_every_acknowledgement_that_was_on_its_way),
      CONNECTED_TEST(idle_links_can_be_broken),
      TEST(random_breaks_follow_their_seed),
      CONNECTED_TEST(a_held_send_reads_its_buffer_late),
      CONNECTED_TEST(a_long_delay_keeps_a_request_from_landing),
      CONNECTED_TEST(delayed_requests_keep_their_order),
      TEST(a_dropped_request_times_out),
      CONNECTED_TEST(a_dropped_disconnection_times_out),
      TEST(delayed_events_come_late_and_in_order),
      CONNECTED_TEST(traffic_waits_while_the_port_is_down),
      TEST(a_request_fails_if_the_port_stays_down),
      CONNECTED_TEST(a_removed_device_flushes_and_then_only_lets_go),
      TEST(locked_memory_is_capped_in_whole_pages),
      CONNECTED_TEST(shrunken_limits_are_reported_and_enforced),
      CONNECTED_TEST(counters_count_only_when_asked),
      TEST(a_destroyed_cq_gives_an_srq_its_slots_back),
      TEST(an_overrun_costs_an_srq_no_slot),
      TEST(accepting_a_datagram_request_synchronously_releases_the_listener),
      TEST(gid_queries_fail_under_the_names_that_programs_use),
      TEST(leaving_a_group_cancels_its_delayed_event),
      TEST(a_link_that_only_receives_can_be_broken),
      TEST(both_ends_have_the_callers_traffic_class),
  };
  return RUN_TESTS(tests, argc, argv);
}
