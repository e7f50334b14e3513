/* softnic's profiles, and the habits that they are made of. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

static struct ibv_device_attr limits(struct ibv_context* context) {
  struct ibv_device_attr attributes;
  assert_ok(ibv_query_device(context, &attributes));
  return attributes;
}

/* Makes and destroys a queue pair. Returns the inline size granted, or minus the errno. */
static int try_qp(struct rig* rig, uint32_t send_sges, uint32_t receive_sges, uint32_t size) {
  equip(rig, &rig->a);
  struct ibv_qp_init_attr init = {.send_cq = rig->a.cq,
                                  .recv_cq = rig->a.cq,
                                  .cap = {1, 1, send_sges, receive_sges, size},
                                  .qp_type = IBV_QPT_RC};
  struct ibv_qp* qp = ibv_create_qp(rig->pd, &init);
  if (!qp) return -errno;
  assert_int_equal(attributes_of(qp).cap.max_inline_data, init.cap.max_inline_data);
  assert_ok(ibv_destroy_qp(qp));
  return (int)init.cap.max_inline_data;
}

static void each_profile_reports_its_adapter(void** state) {
  struct rig* rig = *state;
  const struct {
    const char* name;
    uint32_t vendor;
    bool ethernet, iwarp, srq, atomics, resizes;
    int sges, read_sges, granted_of_128;
  } cases[] = {
      {"mlx5", 0x02c9, false, false, true, true, true, 30, 30, 128},
      {" IRDMA\t", 0x8086, true, false, false, false, true, 13, 13, -EINVAL},
      {"bnxt_re", 0x14e4, true, false, true, true, true, 6, 6, -EINVAL},
      {"hns", 0x19e5, true, false, true, true, false, 32, 32, 32},
      {"hfi1", 0x1175, false, false, true, true, true, 32, 32, 0},
      {"erdma", 0x1ded, true, true, false, false, false, 1, 1, -EINVAL},
      {"Worst", 0x027765, true, true, false, false, false, 1, 1, 0},
      {"", 0x027765, false, false, true, true, true, 32, 32, 128},
  };
  for (size_t i = 0; i < sizeof cases / sizeof *cases; ++i) {
    set_fault("profile", cases[i].name);
    const struct ibv_device_attr device = limits(rig->context);
    struct ibv_port_attr port;
    assert_ok(ibv_query_port(rig->context, 1, &port));
    assert_int_equal(device.vendor_id, cases[i].vendor);
    assert_int_equal(port.link_layer == IBV_LINK_LAYER_ETHERNET, cases[i].ethernet);
    assert_int_equal(rig->context->device->transport_type == IBV_TRANSPORT_IWARP, cases[i].iwarp);
    assert_int_equal(rig->context->device->node_type == IBV_NODE_RNIC, cases[i].iwarp);
    assert_int_equal(device.max_srq != 0, cases[i].srq);
    assert_int_equal(device.atomic_cap != IBV_ATOMIC_NONE, cases[i].atomics);
    assert_int_equal(device.max_sge, cases[i].sges);
    assert_int_equal(device.max_sge_rd, cases[i].read_sges);
    assert_int_equal(try_qp(rig, 1, 1, 128), cases[i].granted_of_128);
    assert_int_equal(ibv_resize_cq(rig->a.cq, 512), cases[i].resizes ? 0 : EOPNOTSUPP);
  }
  assert_int_equal(softnic_find()->set("profile", "mlx"), EINVAL);
  assert_int_equal(softnic_find()->set("transport", "ib, roce"), EINVAL);
}

/* The part of the next test that needs an environment of its own. */
static int check_environment(void) {
  struct ibv_context** contexts = rdma_get_devices(NULL);
  if (!contexts) return 2;
  struct ibv_context* context = contexts[0];
  rdma_free_devices(contexts);
  for (int round = 0; round < 2; ++round) {
    const struct ibv_device_attr device = limits(context);
    if (device.vendor_id != 0x8086 || device.max_srq != 7 || device.max_sge != 20) return 1;
    softnic_find()->set("profile", "hns");
    softnic_find()->reset();
  }
  return 0;
}

static int status_with(char* first, char* second, char* third) {
  const pid_t child = fork();
  assert_true(child >= 0);
  if (child == 0) {
    if (putenv(first) == 0 && putenv(second) == 0 && putenv(third) == 0)
      execl("/proc/self/exe", program_invocation_name, "--environment", NULL);
    _exit(127);
  }
  int status = 0;
  assert_int_equal(waitpid(child, &status, 0), child);
  assert_true(WIFEXITED(status));
  return WEXITSTATUS(status);
}

static void variables_outrank_the_profile_in_any_order_and_after_a_reset(void** state) {
  (void)state;
  need_softnic("needs softnic's profiles");
  char* srq = "WEFT_SOFTNIC_MAX_SRQ=7";
  char* sge = "WEFT_SOFTNIC_MAX_SGE=20";
  assert_ok(status_with(srq, "WEFT_SOFTNIC_PROFILE= Irdma ", sge));
  assert_int_equal(status_with(srq, "WEFT_SOFTNIC_PROFILE=e810", sge), 2);
}

static void sends_receives_and_reads_have_their_own_sge_limits(void** state) {
  struct rig* rig = *state;
  set_fault("max_sge", "4");
  set_fault("max_recv_sge", "2");
  set_fault("max_sge_rd", "3");
  assert_int_equal(limits(rig->context).max_sge, 2);
  assert_int_equal(try_qp(rig, 5, 2, 0), -EINVAL);
  assert_int_equal(try_qp(rig, 4, 3, 0), -EINVAL);
  rig->cap.max_recv_sge = 2;
  connect_rig(rig);
  struct ibv_sge sges[4];
  for (int i = 0; i < 4; ++i) sges[i] = slice(&rig->a, i, 1);
  struct ibv_send_wr read = request(IBV_WR_RDMA_READ, 2, sges, &rig->b);
  struct ibv_send_wr write = request(IBV_WR_RDMA_WRITE, 1, sges, &rig->b);
  write.num_sge = read.num_sge = 4;
  write.next = &read;
  struct ibv_send_wr* bad = NULL;
  assert_int_equal(ibv_post_send(rig->a.id->qp, &write, &bad), EINVAL);
  assert_ptr_equal(bad, &read);
  read.num_sge = 3;
  post(&rig->a, read);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  expect(&rig->a, 2, IBV_WC_SUCCESS);
}

static void a_lowered_inline_size_is_enforced(void** state) {
  struct rig* rig = *state;
  set_fault("profile", "hns");
  connect_rig(rig);
  assert_int_equal(rig->a.cap.max_inline_data, 32);
  struct ibv_sge sge = slice(&rig->a, 0, 33);
  struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 1, &sge, &rig->b);
  wr.send_flags |= IBV_SEND_INLINE;
  assert_int_equal(try_post(&rig->a, wr), EINVAL);
  sge.length = 32;
  post(&rig->a, wr);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
}

static void atomics_can_be_missing(void** state) {
  struct rig* rig = *state;
  set_fault("atomics", "0");
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  assert_int_equal(try_post(&rig->a, request(IBV_WR_ATOMIC_FETCH_AND_ADD, 1, &sge, &rig->b)),
                   EINVAL);
}

static void a_stale_list_is_used_although_it_has_no_entries(void** state) {
  struct rig* rig = *state;
  set_fault("reads_first_sge", "1");
  round_trip(&rig->a); /* A null list is safe. */
  struct ibv_sge target = slice(&rig->b, 0, 8);
  assert_ok(try_receive(&rig->b, 1, &target, 0));
  struct ibv_sge source = slice(&rig->a, 0, 8);
  struct ibv_send_wr wr = request(IBV_WR_SEND, 2, &source, NULL);
  wr.num_sge = 0;
  post(&rig->a, wr);
  assert_int_equal(expect(&rig->b, 1, IBV_WC_SUCCESS).byte_len, 8);
}

static void the_rnr_timer_can_be_ignored(void** state) {
  struct rig* rig = *state;
  set_fault("ignores_rnr_timer", "1");
  connect_rig(rig);
  assert_int_equal(attributes_of(rig->b.id->qp).min_rnr_timer, 0);
}

static void post_unsignalled(struct rig* rig, uint64_t id) {
  struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, id, NULL, NULL);
  wr.send_flags = 0;
  post(&rig->a, wr);
}

static void the_oldest_unretired_request_takes_the_blame(void** state) {
  struct rig* rig = *state;
  set_fault("blames_oldest", "1");
  post_unsignalled(rig, 1);
  round_trip(&rig->a);
  post_unsignalled(rig, 2);
  post_unsignalled(rig, 3);
  struct ibv_sge sge = slice(&rig->a, 0, 8);
  struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 4, &sge, &rig->b);
  ++wr.wr.rdma.rkey;
  post(&rig->a, wr);
  expect(&rig->a, 2, IBV_WC_REM_ACCESS_ERR);
  expect(&rig->a, 3, IBV_WC_WR_FLUSH_ERR);
  expect(&rig->a, 4, IBV_WC_WR_FLUSH_ERR);
  expect_nothing(&rig->a);
}

static void unretired_requests_are_flushed_although_they_succeeded(void** state) {
  struct rig* rig = *state;
  set_fault("blames_oldest", "1");
  post_unsignalled(rig, 1);
  assert_ok(move_to(rig->a.id->qp, IBV_QPS_ERR));
  expect(&rig->a, 1, IBV_WC_WR_FLUSH_ERR);
  expect_nothing(&rig->a);
}

/* Fails a's queue pair, connects afresh, and returns whether the last-WQE event came. */
static bool fail_and_reconnect(struct rig* rig, bool cleanly) {
  if (cleanly) {
    assert_ok(move_to(rig->a.id->qp, IBV_QPS_ERR));
  } else {
    set_fault("break", "1:before");
    post_write(rig, 0);
    expect(&rig->a, 0, IBV_WC_RETRY_EXC_ERR);
  }
  const bool raised = readable(rig->context->async_fd);
  if (raised) expect_async(rig->context, IBV_EVENT_QP_LAST_WQE_REACHED);
  drop_id(&rig->b);
  drop_id(&rig->a);
  connect_rig(rig);
  return raised;
}

static void the_last_wqe_event_comes_always_or_after_a_clean_failure_or_never(void** state) {
  struct rig* rig = *state;
  rig->shared_receives = true;
  connect_rig(rig);
  const char* settings[] = {"always", "clean", "never"};
  for (int i = 0; i < 3; ++i) {
    set_fault("last_wqe_event", settings[i]);
    assert_int_equal(fail_and_reconnect(rig, true), i < 2);
    assert_int_equal(fail_and_reconnect(rig, false), i < 1);
  }
}

static void only_an_unclean_failure_swallows_a_shared_receive(void** state) {
  struct rig* rig = *state;
  set_fault("profile", "bnxt_re");
  rig->shared_receives = true;
  connect_rig(rig);
  for (int id = 0; id < DEPTH; ++id) post_receive(&rig->a, id, 0, 8);
  fail_and_reconnect(rig, true);
  assert_int_equal(try_receive(&rig->a, DEPTH, NULL, 0), ENOMEM);
  fail_and_reconnect(rig, false);
  assert_ok(try_receive(&rig->a, DEPTH, NULL, 0));
  post_send(&rig->b, 9, 8);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
}

static void roce_needs_a_global_route_and_rdma_cm_gives_one(void** state) {
  struct rig* rig = *state;
  set_fault("transport", "roce");
  assert_fails(!ibv_create_ah(rig->pd, &(struct ibv_ah_attr){.dlid = 1, .port_num = 1}), EINVAL);
  rig->port_space = RDMA_PS_UDP;
  connect_rig(rig);
  post_receive(&rig->b, 1, 0, HEADER + 8);
  post_send(&rig->a, 2, 8);
  assert_true(expect(&rig->b, 1, IBV_WC_SUCCESS).wc_flags & IBV_WC_GRH);
}

int main(int argc, char** argv) {
  if (argc > 1 && strcmp(argv[1], "--environment") == 0) return check_environment();
  const struct CMUnitTest tests[] = {
      TEST(each_profile_reports_its_adapter),
      TEST(variables_outrank_the_profile_in_any_order_and_after_a_reset),
      TEST(sends_receives_and_reads_have_their_own_sge_limits),
      TEST(a_lowered_inline_size_is_enforced),
      CONNECTED_TEST(atomics_can_be_missing),
      CONNECTED_TEST(a_stale_list_is_used_although_it_has_no_entries),
      TEST(the_rnr_timer_can_be_ignored),
      CONNECTED_TEST(the_oldest_unretired_request_takes_the_blame),
      CONNECTED_TEST(unretired_requests_are_flushed_although_they_succeeded),
      TEST(the_last_wqe_event_comes_always_or_after_a_clean_failure_or_never),
      TEST(only_an_unclean_failure_swallows_a_shared_receive),
      TEST(roce_needs_a_global_route_and_rdma_cm_gives_one),
  };
  return RUN_TESTS(tests, argc, argv);
}
