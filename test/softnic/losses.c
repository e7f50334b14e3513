/* softnic's late writes, lost responses and lost CM messages, and what a program can do to start
 * up quickly: rdma_notify and paths of its own. */
#include <arpa/inet.h>
#include <infiniband/sa.h>

#include "rig.h"

static const char HOUR[] = "3600000000";

static void expect_unplaced_write(struct rig* rig, uint64_t id) {
  post_write(rig, id);
  expect(&rig->a, id, IBV_WC_SUCCESS);
  rig->a.buffer[id] = 0; /* The completion has given the buffer back. */
  assert_int_equal(rig->b.buffer[id], 0);
}

static void a_read_an_atomic_or_a_send_places_a_late_write(void** state) {
  struct rig* rig = *state;
  set_fault("write_delay", HOUR);
  post_receive(&rig->b, 0, 64, 8);
  const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_SEND};
  for (int i = 0; i < 3; ++i) {
    expect_unplaced_write(rig, i);
    struct ibv_sge sge = slice(&rig->a, 64, 8);
    post(&rig->a, request(opcodes[i], 9, &sge, &rig->b));
    expect(&rig->a, 9, IBV_WC_SUCCESS);
    assert_int_equal(rig->b.buffer[i], 1);
  }
}

static void an_empty_read_or_another_write_does_not(void** state) {
  struct rig* rig = *state;
  set_fault("write_delay", HOUR);
  expect_unplaced_write(rig, 0);
  post_read(rig, 9, 0);
  expect(&rig->a, 9, IBV_WC_SUCCESS);
  set_fault("write_delay", "0");
  expect_unplaced_write(rig, 1);
  assert_zero(rig->b.buffer, 2);
  post_read(rig, 9, 2);
  expect(&rig->a, 9, IBV_WC_SUCCESS);
  assert_memory_equal(rig->a.buffer + BUFFER_SIZE - 2, "\1\1", 2);
}

static void a_late_write_lands_by_itself(void** state) {
  struct rig* rig = *state;
  set_fault("write_delay", "2000");
  post_write(rig, 0);
  const double deadline = seconds() + 30;
  const volatile uint8_t* target = rig->b.buffer;
  while (*target == 0 && seconds() < deadline) continue;
  assert_int_equal(*target, 1);
}

static void an_acknowledged_write_outlives_its_link(void** state) {
  struct rig* rig = *state;
  set_fault("write_delay", HOUR);
  expect_unplaced_write(rig, 0);
  set_fault("break", "now");
  assert_int_equal(rig->b.buffer[0], 1);
}

static void requests_overtake_a_lost_response_unless_they_are_fenced(void** state) {
  struct rig* rig = *state;
  set_fault("lose_response", "2");
  set_fault("hold", "1");
  rig->b.buffer[0] = rig->a.buffer[4] = 7;
  post_read(rig, 0, 1);
  post_read(rig, 1, 2);
  post_write(rig, 2);
  struct ibv_sge sge = slice(&rig->a, 4, 1);
  struct ibv_send_wr fenced = request(IBV_WR_RDMA_WRITE, 3, &sge, &rig->b);
  fenced.wr.rdma.remote_addr += 3;
  fenced.send_flags |= IBV_SEND_FENCE;
  post(&rig->a, fenced);
  set_fault("hold", "0");
  expect(&rig->a, 0, IBV_WC_SUCCESS);
  expect(&rig->a, 1, IBV_WC_RETRY_EXC_ERR);
  expect(&rig->a, 2, IBV_WC_WR_FLUSH_ERR);
  expect(&rig->a, 3, IBV_WC_WR_FLUSH_ERR);
  assert_memory_equal(rig->a.buffer + BUFFER_SIZE - 2, "\0\7", 2);
  assert_memory_equal(rig->b.buffer + 2, "\1\0", 2);
  assert_int_equal(counters().faults, 1);
}

static void lost_cm_messages_are_sent_again(void** state) {
  struct rig* rig = *state;
  set_fault("cm_loss", "50");
  set_fault("cm_retransmit", "1000");
  for (int round = 0; round < 20; ++round) {
    connect_rig(rig);
    assert_ok(rdma_disconnect(rig->a.id));
    expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
    assert_ok(rdma_disconnect(rig->b.id));
    assert_int_equal(expect_event(rig->a.events, RDMA_CM_EVENT_DISCONNECTED).cm.status, 0);
    drop_id(&rig->a);
    drop_id(&rig->b);
  }
  assert_in_range(counters().faults, 30, 300);
}

static void a_request_that_is_always_lost_times_out(void** state) {
  struct rig* rig = *state;
  set_fault("cm_loss", "100");
  set_fault("cm_retransmit", "1000");
  set_fault("cm_timeout", "20000");
  start_listening(rig);
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  assert_int_equal(expect_event(rig->a.events, RDMA_CM_EVENT_UNREACHABLE).cm.status, -ETIMEDOUT);
  assert_false(readable(rig->b.events->fd));
}

static void connect_without_ready(struct rig* rig) {
  set_fault("lose_ready", "1");
  set_fault("cm_retransmit", HOUR);
  start_listening(rig);
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  take_request(rig);
  assert_fails(rdma_notify(rig->b.id, IBV_EVENT_COMM_EST) == -1, EINVAL);
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
}

static void notifying_makes_up_for_a_lost_confirmation(void** state) {
  struct rig* rig = *state;
  connect_without_ready(rig);
  post_receive(&rig->b, 1, 0, 8);
  post_send(&rig->a, 2, 8);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  assert_false(readable(rig->b.events->fd));
  assert_ok(rdma_notify(rig->b.id, IBV_EVENT_COMM_EST));
  expect_event(rig->b.events, RDMA_CM_EVENT_ESTABLISHED);
  assert_fails(rdma_notify(rig->b.id, IBV_EVENT_COMM_EST) == -1, EISCONN);
}

static void a_disconnection_can_overtake_the_confirmation(void** state) {
  struct rig* rig = *state;
  connect_without_ready(rig);
  assert_ok(rdma_disconnect(rig->a.id));
  expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
}

static void a_lost_confirmation_is_sent_again(void** state) {
  set_fault("lose_ready", "1");
  set_fault("cm_retransmit", "1000");
  connect_rig(*state);
  assert_int_equal(counters().faults, 1);
}

/* Gives `a` a new id with its address resolved, and returns the old one's path. */
static struct ibv_path_data path_for_new_id(struct rig* rig) {
  start_listening(rig);
  find_route(rig);
  assert_int_equal(rig->a.id->route.num_paths, 1);
  const struct ibv_sa_path_rec found = *rig->a.id->route.path_rec;
  drop_id(&rig->a);
  assert_ok(rdma_create_id(rig->a.events, &rig->a.id, NULL, RDMA_PS_TCP));
  assert_ok(rdma_resolve_addr(rig->a.id, NULL, (struct sockaddr*)&rig->address, 5000));
  expect_event(rig->a.events, RDMA_CM_EVENT_ADDR_RESOLVED);
  return (struct ibv_path_data){
      .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
      .path = {.dgid = found.dgid,
               .sgid = found.sgid,
               .dlid = found.dlid,
               .slid = found.slid,
               .pkey = found.pkey,
               .mtu = found.mtu_selector << 6 | found.mtu}};
}

static int set_path(struct rig* rig, struct ibv_path_data* path, size_t size) {
  return rdma_set_option(rig->a.id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, path, size);
}

static void a_given_path_needs_no_lookup_and_sets_the_service_level(void** state) {
  struct rig* rig = *state;
  struct ibv_path_data paths[2] = {{.flags = IBV_PATH_FLAG_ALTERNATE}, path_for_new_id(rig)};
  paths[1].path.qosclass_sl = htons(5);
  assert_fails(set_path(rig, paths, sizeof *paths) == -1, EINVAL);
  assert_fails(set_path(rig, paths, sizeof paths - 1) == -1, EINVAL);
  assert_ok(set_path(rig, paths, sizeof paths));
  expect_event(rig->a.events, RDMA_CM_EVENT_ROUTE_RESOLVED);
  assert_fails(set_path(rig, paths, sizeof paths) == -1, EINVAL);
  equip(rig, &rig->a);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  take_request(rig);
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
  assert_int_equal(attributes_of(rig->a.id->qp).ah_attr.sl, 5);
  assert_int_equal(attributes_of(rig->b.id->qp).ah_attr.sl, 5);
  assert_int_equal(rig->b.id->route.path_rec->sl, 5);
  assert_int_equal(counters().route_lookups, 1);
}

static void a_path_to_nowhere_does_not_connect(void** state) {
  struct rig* rig = *state;
  struct ibv_path_data path = path_for_new_id(rig);
  ++path.path.dgid.raw[15];
  assert_ok(set_path(rig, &path, sizeof path));
  equip(rig, &rig->a);
  assert_fails(rdma_connect(rig->a.id, &rig->parameters) == -1, EINVAL);
}

static void a_request_that_waits_for_a_receive_is_counted_once(void** state) {
  struct rig* rig = *state;
  post_send(&rig->a, 1, 8);
  for (int poll = 0; poll < 10; ++poll) expect_nothing(&rig->a);
  for (int id = 0; id < 2; ++id) post_receive(&rig->b, id, 0, 8);
  post_send(&rig->a, 2, 8);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  expect(&rig->a, 2, IBV_WC_SUCCESS);
  assert_int_equal(counters().rnr_waits, 1);
}

static void peaks_outlast_their_objects_until_a_reset(void** state) {
  struct rig* rig = *state;
  need_softnic("needs softnic's counters")->reset();
  set_fault("cm_loss", "100");
  start_listening(rig);
  struct end waiting[3];
  for (int i = 0; i < 3; ++i) {
    find_route(rig);
    assert_ok(rdma_connect(rig->a.id, &rig->parameters));
    waiting[i] = rig->a;
    rig->a.id = NULL;
  }
  for (int i = 0; i < 3; ++i) drop_id(&waiting[i]);
  set_fault("cm_loss", "0");
  connect_rig(rig);
  assert_int_equal(counters().peak_connecting, 3);
  assert_int_equal(counters().peak_queue_pairs, 3);
  softnic_find()->reset();
  assert_int_equal(counters().peak_connecting, 0);
  assert_int_equal(counters().peak_queue_pairs, 2);
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      CONNECTED_TEST(a_read_an_atomic_or_a_send_places_a_late_write),
      CONNECTED_TEST(an_empty_read_or_another_write_does_not),
      CONNECTED_TEST(a_late_write_lands_by_itself),
      CONNECTED_TEST(an_acknowledged_write_outlives_its_link),
      CONNECTED_TEST(requests_overtake_a_lost_response_unless_they_are_fenced),
      TEST(lost_cm_messages_are_sent_again),
      TEST(a_request_that_is_always_lost_times_out),
      TEST(notifying_makes_up_for_a_lost_confirmation),
      TEST(a_disconnection_can_overtake_the_confirmation),
      TEST(a_lost_confirmation_is_sent_again),
      TEST(a_given_path_needs_no_lookup_and_sets_the_service_level),
      TEST(a_path_to_nowhere_does_not_connect),
      CONNECTED_TEST(a_request_that_waits_for_a_receive_is_counted_once),
      TEST(peaks_outlast_their_objects_until_a_reset),
  };
  return RUN_TESTS(tests, argc, argv);
}
