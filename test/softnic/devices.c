/* softnic with several devices: what each has of its own, and how one can be slowed or lost. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <stdio.h>

#include "rig.h"

enum { DEVICES = 3, BRIEF_TIMEOUT = 10 /* Seven tries of 4 ms. */, MEGABYTE = 1000 * 1000 };

static const char HOUR[] = "3600000000";

/* A rig on each device. */
static struct rig* on[DEVICES];

static int open_rigs(const char* const addresses[DEVICES]) {
  set_fault("devices", "3");
  for (int i = 0; i < DEVICES; ++i) on[i] = open_rig_at(addresses[i]);
  return 0;
}

static int open_shared(void** state) {
  (void)state;
  return open_rigs((const char*[]){"127.77.0.1", "127.77.1.1", "127.77.2.1"});
}

static int open_separate(void** state) {
  (void)state;
  set_fault("subnets", "separate");
  return open_rigs((const char*[]){"127.77.0.1", "127.78.0.1", "127.79.0.1"});
}

static int close_rigs(void** state) {
  (void)state;
  for (int i = 0; i < DEVICES; ++i) close_rig((void**)&on[i]);
  return 0;
}

#define SHARED_TEST(name) cmocka_unit_test_setup_teardown(name, open_shared, close_rigs)
#define SEPARATE_TEST(name) cmocka_unit_test_setup_teardown(name, open_separate, close_rigs)

static struct sockaddr_storage without_port(struct sockaddr_storage address) {
  ((struct sockaddr_in*)&address)->sin_port = 0;
  return address;
}

/* Has `from`'s end a call `to`'s listener. */
static void call(struct rig* from, struct rig* to) {
  if (!to->listener) start_listening(to);
  const struct sockaddr_storage own = from->address;
  from->source = without_port(own);
  from->address = to->address;
  find_route(from);
  from->address = own;
  assert_ok(rdma_connect(from->a.id, &from->parameters));
}

static void answer(struct rig* from, struct rig* to) {
  take_request(to);
  assert_ok(rdma_accept(to->b.id, &to->parameters));
  expect_event(from->a.events, RDMA_CM_EVENT_ESTABLISHED);
  expect_event(to->b.events, RDMA_CM_EVENT_ESTABLISHED);
}

static void link_up(struct rig* from, struct rig* to) {
  call(from, to);
  answer(from, to);
}

static void post_transfer(enum ibv_wr_opcode opcode, struct end* from, const struct end* to,
                          uint64_t id, uint32_t length) {
  struct ibv_sge sge = slice(from, 0, length);
  post(from, request(opcode, id, &sge, to));
}

static void write_one(struct end* from, const struct end* to, uint64_t id) {
  from->buffer[0] = 1;
  post_transfer(IBV_WR_RDMA_WRITE, from, to, id, 1);
}

static struct ibv_port_attr port_of(const struct rig* rig) {
  struct ibv_port_attr port;
  assert_ok(ibv_query_port(rig->context, 1, &port));
  return port;
}

/* The names of the devices, then those of the interfaces with their IPv4 addresses. */
static void assert_listed(const char* expected) {
  char text[256] = "";
  FILE* out = fmemopen(text, sizeof text, "w");
  int count = 0;
  int opened = 0;
  struct ibv_device** devices = ibv_get_device_list(&count);
  struct ibv_context** contexts = rdma_get_devices(&opened);
  assert_int_equal(opened, count);
  for (int i = 0; i < count; ++i) {
    assert_ptr_equal(contexts[i]->device, devices[i]);
    fprintf(out, "%s ", ibv_get_device_name(devices[i]));
  }
  rdma_free_devices(contexts);
  ibv_free_device_list(devices);
  struct ifaddrs* list = NULL;
  assert_ok(getifaddrs(&list));
  for (const struct ifaddrs* each = list; each; each = each->ifa_next) {
    if (!strstr(each->ifa_name, "softnic") || each->ifa_addr->sa_family != AF_INET) continue;
    char host[INET_ADDRSTRLEN];
    inet_ntop(AF_INET, &((struct sockaddr_in*)each->ifa_addr)->sin_addr, host, sizeof host);
    fprintf(out, "%s=%s ", each->ifa_name, host);
  }
  freeifaddrs(list);
  fclose(out);
  assert_string_equal(text, expected);
}

static void each_device_has_its_own_names(void** state) {
  (void)state;
  assert_listed(
      "softnic0 softnic1 softnic2 softnic0=127.77.0.1 softnic1=127.77.1.1 softnic2=127.77.2.1 ");
  union ibv_gid gids[DEVICES];
  for (int i = 0; i < DEVICES; ++i) {
    assert_int_equal(on[i]->context->device->name[7], '0' + i);
    assert_int_equal(port_of(on[i]).lid, 1 + i);
    assert_ok(ibv_query_gid(on[i]->context, 1, 0, &gids[i]));
    assert_int_equal(gids[i].global.interface_id, ibv_get_device_guid(on[i]->context->device));
    assert_int_equal(gids[i].global.subnet_prefix, gids[0].global.subnet_prefix);
    if (i > 0) assert_true(gids[i].global.interface_id != gids[i - 1].global.interface_id);
  }
}

static int try_to_bind(struct sockaddr_storage address) {
  struct rdma_cm_id* id = NULL;
  assert_ok(rdma_create_id(on[0]->a.events, &id, NULL, RDMA_PS_TCP));
  const int error = rdma_bind_addr(id, (struct sockaddr*)&address) == 0 ? 0 : errno;
  assert_ok(rdma_destroy_id(id));
  return error;
}

static void a_hidden_device_is_neither_listed_nor_bound(void** state) {
  (void)state;
  set_fault("hidden.0", "1");
  assert_listed("softnic1 softnic2 softnic1=127.77.1.1 softnic2=127.77.2.1 ");
  assert_int_equal(try_to_bind(on[0]->address), EADDRNOTAVAIL);
  assert_fails(!ibv_open_device(on[0]->context->device), ENODEV);
  assert_int_equal(try_to_bind(parse_address("127.77.3.1")), EADDRNOTAVAIL);
}

static void the_environment_sets_one_device_or_all(void** state) {
  (void)state;
  const char* variables[][2] = {
      {"WEFT_SOFTNIC_PORT_1", "up"}, {"WEFT_SOFTNIC_PORT", "down"}, {"WEFT_SOFTNIC_DEVICES", "2"}};
  for (int i = 0; i < 3; ++i) setenv(variables[i][0], variables[i][1], 1);
  softnic_find()->reset();
  for (int i = 0; i < 3; ++i) unsetenv(variables[i][0]);
  assert_listed("softnic0 softnic1 softnic0=127.77.0.1 softnic1=127.77.1.1 ");
  assert_int_equal(port_of(on[0]).state, IBV_PORT_DOWN);
  assert_int_equal(port_of(on[1]).state, IBV_PORT_ACTIVE);
}

static void a_speed_is_reported_as_the_nearest_width_and_speed(void** state) {
  (void)state;
  const struct {
    const char* gigabits;
    int width, speed;
  } cases[] = {{"100", 2, 32}, {"200", 2, 64}, {"50", 1, 64}, {"24", 1, 32}, {"10", 2, 1}};
  for (size_t i = 0; i < sizeof cases / sizeof *cases; ++i) {
    set_fault("speed.1", cases[i].gigabits);
    assert_int_equal(port_of(on[1]).active_width, cases[i].width);
    assert_int_equal(port_of(on[1]).active_speed, cases[i].speed);
    assert_int_equal(port_of(on[0]).active_speed, 32);
  }
}

static struct sockaddr_storage at_port_of(const char* host, const struct rig* listening) {
  struct sockaddr_storage address = parse_address(host);
  ((struct sockaddr_in*)&address)->sin_port = rdma_get_src_port(listening->listener);
  return address;
}

static void each_address_has_its_own_ports(void** state) {
  (void)state;
  start_listening(on[0]);
  on[1]->address = at_port_of("127.77.1.1", on[0]);
  start_listening(on[1]);
  assert_int_equal(try_to_bind(on[1]->address), EADDRINUSE);
  assert_int_equal(try_to_bind(at_port_of("0.0.0.0", on[0])), EADDRINUSE);
  link_up(on[2], on[1]);
  assert_false(readable(on[0]->b.events->fd));
  on[0]->address = at_port_of("127.77.2.1", on[0]);
  call(on[1], on[0]);
  assert_int_equal(expect_event(on[1]->a.events, RDMA_CM_EVENT_REJECTED).cm.status, NO_LISTENER);
}

static void a_wildcard_listener_is_called_on_any_device(void** state) {
  (void)state;
  on[1]->address = parse_address("0.0.0.0");
  start_listening(on[1]);
  on[1]->address = at_port_of("127.77.1.1", on[1]);
  assert_int_equal(try_to_bind(at_port_of("127.77.2.1", on[1])), EADDRINUSE);
  link_up(on[0], on[1]);
  assert_ptr_equal(on[1]->b.id->verbs, on[1]->context);
}

static void any_device_reaches_any_and_counts_its_own_bytes(void** state) {
  (void)state;
  set_fault("count", "1");
  link_up(on[1], on[2]);
  assert_int_equal(attributes_of(on[1]->a.id->qp).ah_attr.dlid, 3);
  assert_int_equal(attributes_of(on[2]->b.id->qp).ah_attr.dlid, 2);
  fill(on[1]->a.buffer, 100, 1);
  post_transfer(IBV_WR_RDMA_WRITE, &on[1]->a, &on[2]->b, 1, 100);
  post_transfer(IBV_WR_RDMA_READ, &on[2]->b, &on[1]->a, 2, 30);
  expect(&on[1]->a, 1, IBV_WC_SUCCESS);
  expect(&on[2]->b, 2, IBV_WC_SUCCESS);
  assert_filled(on[2]->b.buffer, 100, 1);
  assert_memory_equal(counters().device_bytes, ((uint64_t[]){0, 100, 30, 0}), 4 * sizeof(uint64_t));
}

static void a_datagram_names_its_device_and_is_lost_in_a_cut(void** state) {
  (void)state;
  struct end* a = &on[1]->a;
  struct end* b = &on[2]->b;
  on[1]->port_space = on[2]->port_space = RDMA_PS_UDP;
  call(on[1], on[2]);
  take_request(on[2]);
  assert_ok(rdma_accept(b->id, &on[2]->parameters));
  struct event reply = expect_event(a->events, RDMA_CM_EVENT_ESTABLISHED);
  a->ah = ibv_create_ah(on[1]->pd, &reply.cm.param.ud.ah_attr);
  a->remote_qp = reply.cm.param.ud.qp_num;
  post_receive(b, 9, 0, HEADER + 8);
  const char* cuts[] = {"cut.1", "cut.2", "cut.0"};
  for (int i = 0; i < 3; ++i) {
    expect_nothing(b);
    set_fault(cuts[i], "on");
    post_send(a, i, 8);
    expect(a, i, IBV_WC_SUCCESS);
    set_fault(cuts[i], "off");
  }
  assert_int_equal(expect(b, 9, IBV_WC_SUCCESS).slid, 2);
}

static void objects_of_different_devices_do_not_mix(void** state) {
  (void)state;
  equip(on[0], &on[0]->a);
  connect_rig(on[1]);
  struct end* ours = &on[1]->a;
  struct end* foreign = &on[0]->a;
  assert_fails(!ibv_create_cq(on[1]->context, 1, NULL, foreign->channel, 0), EINVAL);
  struct ibv_qp_init_attr init = {
      .send_cq = foreign->cq, .recv_cq = foreign->cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
  assert_fails(!ibv_create_qp(on[1]->pd, &init), EINVAL);

  find_route(on[2]);
  rdma_destroy_qp(on[2]->a.id);
  assert_fails(rdma_create_qp(on[2]->a.id, on[0]->pd, &init), EINVAL);
  assert_fails(rdma_connect(on[2]->a.id, &(struct rdma_conn_param){.qp_num = ours->id->qp->qp_num}),
               EINVAL);

  write_one(ours, foreign, 1);
  expect(ours, 1, IBV_WC_REM_ACCESS_ERR);
  assert_zero(foreign->buffer, 1);
  connect_rig(on[0]);
  struct ibv_sge sge = slice(ours, 0, 1);
  post(foreign, request(IBV_WR_RDMA_WRITE, 2, &sge, &on[0]->b));
  expect(foreign, 2, IBV_WC_LOC_PROT_ERR);
}

static void separate_subnets_reach_only_themselves(void** state) {
  (void)state;
  assert_listed(
      "softnic0 softnic1 softnic2 softnic0=127.77.0.1 softnic1=127.78.0.1 softnic2=127.79.0.1 ");
  connect_rig(on[1]);
  round_trip(&on[1]->a);
  struct rdma_cm_id** id = &on[0]->a.id;
  struct sockaddr* second = (struct sockaddr*)&on[1]->address;
  assert_ok(rdma_create_id(on[0]->a.events, id, NULL, RDMA_PS_TCP));
  assert_fails(rdma_resolve_addr(*id, (struct sockaddr*)&on[0]->address, second, 0), ENETUNREACH);
  drop_id(&on[0]->a);
  set_fault("hidden.1", "1");
  assert_ok(rdma_create_id(on[0]->a.events, id, NULL, RDMA_PS_TCP));
  assert_fails(rdma_resolve_addr(*id, NULL, second, 0), ENETUNREACH);
}

/* Only the least time is certain, so the tests of rates ask for nothing else. */
static void a_rate_is_shared_by_all_that_passes_one_way(void** state) {
  (void)state;
  link_up(on[0], on[1]);
  link_up(on[1], on[2]);
  set_fault("rate.1", "40");
  const double start = seconds();
  post_transfer(IBV_WR_RDMA_WRITE, &on[0]->a, &on[1]->b, 1, MEGABYTE);
  post_transfer(IBV_WR_RDMA_READ, &on[1]->a, &on[2]->b, 2, MEGABYTE);
  expect(&on[0]->a, 1, IBV_WC_SUCCESS);
  expect(&on[1]->a, 2, IBV_WC_SUCCESS);
  assert_true(seconds() - start > 0.0499);
}

static void a_limited_request_holds_up_nothing_else(void** state) {
  (void)state;
  link_up(on[0], on[1]);
  link_up(on[1], on[0]);
  connect_rig(on[2]);
  set_fault("rate.0", "1");
  /* Each of these takes a second. */
  for (int id = 0; id < DEPTH; ++id) {
    post_transfer(IBV_WR_RDMA_WRITE, &on[0]->a, &on[1]->b, id, MEGABYTE);
  }
  post_transfer(IBV_WR_RDMA_WRITE, &on[2]->a, &on[2]->b, 1, MEGABYTE); /* Another device. */
  post_transfer(IBV_WR_RDMA_WRITE, &on[1]->a, &on[0]->b, 2, 5000);     /* The other direction. */
  post_transfer(IBV_WR_RDMA_WRITE, &on[0]->b, &on[1]->a, 3, 100);      /* A single packet. */
  expect(&on[2]->a, 1, IBV_WC_SUCCESS);
  expect(&on[1]->a, 2, IBV_WC_SUCCESS);
  expect(&on[0]->b, 3, IBV_WC_SUCCESS);
  expect_nothing(&on[0]->a);
}

static void a_limited_request_completes_while_its_poster_sleeps(void** state) {
  (void)state;
  connect_rig(on[1]);
  set_fault("rate", "100");
  assert_ok(ibv_req_notify_cq(on[1]->a.cq, 0));
  post_transfer(IBV_WR_RDMA_WRITE, &on[1]->a, &on[1]->b, 1, MEGABYTE);
  await_readable(on[1]->a.channel->fd);
  expect(&on[1]->a, 1, IBV_WC_SUCCESS);
}

static void a_port_goes_down_alone(void** state) {
  (void)state;
  connect_rig(on[0]);
  link_up(on[2], on[1]);
  set_fault("port.1", "down");
  expect_async(on[1]->context, IBV_EVENT_PORT_ERR);
  assert_int_equal(port_of(on[1]).state, IBV_PORT_DOWN);
  write_one(&on[2]->a, &on[1]->b, 1);
  assert_ok(rdma_disconnect(on[0]->a.id));
  expect_event(on[0]->b.events, RDMA_CM_EVENT_DISCONNECTED);
  expect_nothing(&on[2]->a);
  set_fault("port.1", "up");
  expect_async(on[1]->context, IBV_EVENT_PORT_ACTIVE);
  expect(&on[2]->a, 1, IBV_WC_SUCCESS);
  assert_false(readable(on[0]->context->async_fd) || readable(on[2]->context->async_fd));
}

static void expect_no_answer(struct rig* from, struct rig* to) {
  set_fault("cm_timeout", "30000");
  call(from, to);
  assert_int_equal(expect_event(from->a.events, RDMA_CM_EVENT_UNREACHABLE).cm.status, -ETIMEDOUT);
}

static void a_device_is_removed_alone_and_in_silence(void** state) {
  (void)state;
  on[0]->ack_timeout = BRIEF_TIMEOUT;
  link_up(on[0], on[1]);
  post_receive(&on[1]->b, 1, 0, 8);
  post_receive(&on[1]->b, 2, 8, 8);
  fill(on[0]->a.buffer, 8, 1);
  post_send(&on[0]->a, 3, 8);
  expect(&on[0]->a, 3, IBV_WC_SUCCESS);

  set_fault("removed.1", "1");
  expect_async(on[1]->context, IBV_EVENT_DEVICE_FATAL);
  expect_event(on[1]->b.events, RDMA_CM_EVENT_DEVICE_REMOVAL);
  expect(&on[1]->b, 1, IBV_WC_SUCCESS);
  assert_filled(on[1]->b.buffer, 8, 1);
  expect(&on[1]->b, 2, IBV_WC_WR_FLUSH_ERR);
  assert_fails(!ibv_alloc_pd(on[1]->context), EIO);
  assert_listed("softnic0 softnic2 softnic0=127.77.0.1 softnic2=127.77.2.1 ");

  post_send(&on[0]->a, 4, 8);
  expect(&on[0]->a, 4, IBV_WC_RETRY_EXC_ERR);
  assert_ok(rdma_destroy_id(on[1]->listener));
  expect_no_answer(on[2], on[1]);
  on[1]->listener = NULL;
  assert_false(readable(on[0]->a.events->fd) || readable(on[0]->context->async_fd));
}

static void a_cut_fails_requests_after_their_retries_and_raises_no_event(void** state) {
  (void)state;
  on[0]->ack_timeout = on[1]->ack_timeout = BRIEF_TIMEOUT;
  link_up(on[0], on[1]);
  link_up(on[1], on[0]);
  connect_rig(on[2]);
  set_fault("cut.1", "on");
  const double start = seconds();
  write_one(&on[0]->a, &on[1]->b, 1);
  write_one(&on[1]->a, &on[0]->b, 2);
  round_trip(&on[2]->a);
  expect(&on[0]->a, 1, IBV_WC_RETRY_EXC_ERR);
  expect(&on[1]->a, 2, IBV_WC_RETRY_EXC_ERR);
  assert_true(seconds() - start > 0.029);
  assert_false(on[0]->b.buffer[0] || on[1]->b.buffer[0]);
  assert_int_equal(port_of(on[1]).state, IBV_PORT_ACTIVE);
  assert_false(readable(on[1]->context->async_fd));
}

static void requests_and_calls_go_on_when_a_cut_ends(void** state) {
  (void)state;
  set_fault("cm_retransmit", "1000");
  link_up(on[0], on[1]);
  set_fault("cut.0", "on");
  write_one(&on[0]->a, &on[1]->b, 1);
  call(on[2], on[0]);
  expect_no_answer(on[1], on[0]);
  set_fault("cm_timeout", HOUR);
  expect_nothing(&on[0]->a);
  assert_false(readable(on[0]->b.events->fd));
  set_fault("cut.0", "off");
  expect(&on[0]->a, 1, IBV_WC_SUCCESS);
  answer(on[2], on[0]);
}

static void a_cut_loses_the_acknowledgement_of_what_has_landed(void** state) {
  (void)state;
  on[0]->ack_timeout = BRIEF_TIMEOUT;
  link_up(on[0], on[1]);
  set_fault("completion_delay", HOUR);
  write_one(&on[0]->a, &on[1]->b, 1);
  set_fault("cut.1", "on");
  expect(&on[0]->a, 1, IBV_WC_RETRY_EXC_ERR);
  assert_int_equal(on[1]->b.buffer[0], 1);
}

static void a_cut_loses_a_rejection_and_a_disconnection(void** state) {
  (void)state;
  set_fault("cm_retransmit", "1000");
  link_up(on[0], on[1]);
  set_fault("cm_timeout", "200000");
  call(on[1], on[2]);
  take_request(on[2]);
  set_fault("cut", "on");
  assert_ok(rdma_reject(on[2]->b.id, NULL, 0));
  assert_ok(rdma_disconnect(on[0]->a.id));
  drop_id(&on[0]->a);
  set_fault("cut.0", "off");
  set_fault("cut.1", "off");
  expect_event(on[1]->a.events, RDMA_CM_EVENT_UNREACHABLE);
  assert_false(readable(on[1]->b.events->fd));
  assert_int_equal(state_of(on[1]->b.id->qp), IBV_QPS_RTS);
}

static void leave_a_stray(const char* longest) {
  set_fault("stray_writes", longest);
  on[0]->ack_timeout = BRIEF_TIMEOUT;
  link_up(on[0], on[1]);
  set_fault("cut.1", "on");
  write_one(&on[0]->a, &on[1]->b, 1);
  post_send(&on[0]->a, 2, 8);
  write_one(&on[0]->a, &on[1]->b, 3);
  expect(&on[0]->a, 1, IBV_WC_RETRY_EXC_ERR);
  on[0]->a.buffer[0] = 2; /* The completion has given the buffer back. */
  drop_id(&on[0]->a);
  assert_int_equal(counters().strays_left, 1);
}

static void a_stray_write_lands_when_the_cut_ends(void** state) {
  (void)state;
  leave_a_stray(HOUR);
  assert_int_equal(on[1]->b.buffer[0], 0);
  set_fault("cut.1", "off");
  assert_int_equal(on[1]->b.buffer[0], 1);
  assert_int_equal(counters().strays_landed, 1);
}

static void a_stray_write_lands_after_its_delay(void** state) {
  (void)state;
  leave_a_stray("2000");
  const double deadline = seconds() + 30;
  while (counters().strays_landed == 0 && seconds() < deadline) continue;
  assert_int_equal(on[1]->b.buffer[0], 1);
}

static void a_failed_queue_pair_refuses_a_stray_write(void** state) {
  (void)state;
  leave_a_stray(HOUR);
  assert_ok(move_to(on[1]->b.id->qp, IBV_QPS_ERR));
  set_fault("cut.1", "off");
  assert_int_equal(on[1]->b.buffer[0], 0);
  assert_int_equal(counters().strays_refused, 1);
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      SHARED_TEST(each_device_has_its_own_names),
      SHARED_TEST(a_hidden_device_is_neither_listed_nor_bound),
      SHARED_TEST(the_environment_sets_one_device_or_all),
      SHARED_TEST(a_speed_is_reported_as_the_nearest_width_and_speed),
      SHARED_TEST(each_address_has_its_own_ports),
      SHARED_TEST(a_wildcard_listener_is_called_on_any_device),
      SHARED_TEST(any_device_reaches_any_and_counts_its_own_bytes),
      SHARED_TEST(a_datagram_names_its_device_and_is_lost_in_a_cut),
      SHARED_TEST(objects_of_different_devices_do_not_mix),
      SEPARATE_TEST(separate_subnets_reach_only_themselves),
      SHARED_TEST(a_rate_is_shared_by_all_that_passes_one_way),
      SHARED_TEST(a_limited_request_holds_up_nothing_else),
      SHARED_TEST(a_limited_request_completes_while_its_poster_sleeps),
      SHARED_TEST(a_port_goes_down_alone),
      SHARED_TEST(a_device_is_removed_alone_and_in_silence),
      SHARED_TEST(a_cut_fails_requests_after_their_retries_and_raises_no_event),
      SHARED_TEST(requests_and_calls_go_on_when_a_cut_ends),
      SHARED_TEST(a_cut_loses_the_acknowledgement_of_what_has_landed),
      SHARED_TEST(a_cut_loses_a_rejection_and_a_disconnection),
      SHARED_TEST(a_stray_write_lands_when_the_cut_ends),
      SHARED_TEST(a_stray_write_lands_after_its_delay),
      SHARED_TEST(a_failed_queue_pair_refuses_a_stray_write),
  };
  return RUN_TESTS(tests, argc, argv);
}
