/* Verbs conformance: devices, the lives of objects, and a queue pair's states. */
#include <sys/mman.h>

#include "rig.h"

static struct ibv_device_attr limits(struct rig* rig) {
  struct ibv_device_attr device;
  assert_ok(ibv_query_device(rig->context, &device));
  return device;
}

static struct ibv_qp* create_qp(struct rig* rig, struct ibv_qp_cap cap) {
  equip(rig, &rig->a);
  struct ibv_qp_init_attr init = {
      .send_cq = rig->a.cq, .recv_cq = rig->a.cq, .cap = cap, .qp_type = IBV_QPT_RC};
  return ibv_create_qp(rig->pd, &init);
}

enum {
  TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
  TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
  TO_RTS = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
           IBV_QP_MAX_QP_RD_ATOMIC,
};

static int modify(struct ibv_qp* qp, struct ibv_qp_attr attributes, enum ibv_qp_state state,
                  int mask) {
  attributes.qp_state = state;
  return ibv_modify_qp(qp, &attributes, mask);
}

static struct ibv_qp_attr all_attributes(struct ibv_qp* qp) {
  struct ibv_qp_attr attributes;
  struct ibv_qp_init_attr init;
  assert_ok(ibv_query_qp(qp, &attributes, TO_INIT | TO_RTR | TO_RTS, &init));
  attributes.rq_psn = attributes.sq_psn = 0;
  return attributes;
}

static void the_device_is_listed_and_has_an_active_port(void** state) {
  struct rig* rig = *state;
  int count = 0;
  struct ibv_device** list = ibv_get_device_list(&count);
  assert_true(count >= 1);
  assert_null(list[count]);
  int index = 0;
  while (index < count && strcmp(list[index]->name, rig->context->device->name) != 0) ++index;
  assert_true(index < count);
  struct ibv_context* context = ibv_open_device(list[index]);
  assert_int_equal(ibv_get_device_guid(list[index]), limits(rig).node_guid);
  ibv_free_device_list(list);

  struct ibv_port_attr port;
  assert_ok(ibv_query_port(context, 1, &port));
  assert_int_equal(port.state, IBV_PORT_ACTIVE);
  assert_int_equal(ibv_query_port(context, limits(rig).phys_port_cnt + 1, &port), EINVAL);
  struct ibv_device_attr_ex extended;
  assert_ok(ibv_query_device_ex(context, NULL, &extended));
  assert_int_equal(extended.orig_attr.max_qp_wr, limits(rig).max_qp_wr);
  assert_ok(ibv_close_device(context));
}

static void every_way_of_asking_gives_the_same_gid(void** state) {
  struct rig* rig = *state;
  union ibv_gid gid;
  struct ibv_gid_entry entries[16];
  assert_ok(ibv_query_gid(rig->context, 1, 0, &gid));
  assert_int_equal(gid.raw[0], 0xfe);
  assert_ok(ibv_query_gid_ex(rig->context, 1, 0, entries, 0));
  assert_memory_equal(&entries[0].gid, &gid, sizeof gid);
  assert_true(ibv_query_gid_table(rig->context, entries, 16, 0) >= 1);
  assert_memory_equal(&entries[0].gid, &gid, sizeof gid);
  assert_int_not_equal(ibv_query_gid(rig->context, 1, 1 << 20, &gid), 0);
  __be16 key = 0;
  assert_ok(ibv_query_pkey(rig->context, 1, 0, &key));
  assert_int_equal(key, 0xffff);
}

static void objects_in_use_refuse_to_be_destroyed(void** state) {
  struct rig* rig = *state;
  rig->shared_receives = true;
  connect_rig(rig);
  assert_int_equal(ibv_dealloc_pd(rig->pd), EBUSY);
  assert_int_equal(ibv_destroy_cq(rig->a.cq), EBUSY);
  assert_int_equal(ibv_destroy_srq(rig->a.srq), EBUSY);
  assert_int_equal(ibv_destroy_comp_channel(rig->a.channel), EBUSY);
  round_trip(&rig->a);
}

static void sizes_past_the_limits_are_refused(void** state) {
  struct rig* rig = *state;
  const struct ibv_device_attr device = limits(rig);
  assert_fails(!ibv_create_cq(rig->context, 0, NULL, NULL, 0), EINVAL);
  assert_fails(!ibv_create_cq(rig->context, device.max_cqe + 1, NULL, NULL, 0), EINVAL);
  assert_fails(!ibv_create_cq(rig->context, 1, NULL, NULL, rig->context->num_comp_vectors), EINVAL);
  assert_fails(!create_qp(rig, (struct ibv_qp_cap){device.max_qp_wr + 1, 1, 1, 1}), EINVAL);
  assert_fails(!create_qp(rig, (struct ibv_qp_cap){1, device.max_qp_wr + 1, 1, 1}), EINVAL);
  assert_fails(!create_qp(rig, (struct ibv_qp_cap){1, 1, device.max_sge + 1, 1}), EINVAL);
  assert_fails(!create_qp(rig, (struct ibv_qp_cap){1, 1, 1, device.max_sge + 1}), EINVAL);
  assert_fails(!create_qp(rig, (struct ibv_qp_cap){1, 1, 1, 1, 1 << 16}), EINVAL);
  struct ibv_srq_init_attr srq = {.attr = {device.max_srq_wr + 1, 1}};
  assert_fails(!ibv_create_srq(rig->pd, &srq), EINVAL);
  srq.attr = (struct ibv_srq_attr){1, device.max_srq_sge + 1};
  assert_fails(!ibv_create_srq(rig->pd, &srq), EINVAL);
}

static void memory_that_cannot_be_pinned_is_refused(void** state) {
  struct rig* rig = *state;
  uint8_t* pages = mmap(NULL, 8192, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert_fails(!ibv_reg_mr(rig->pd, pages, 8192, IBV_ACCESS_LOCAL_WRITE), EFAULT);
  struct ibv_mr* readable_only = ibv_reg_mr(rig->pd, pages, 8192, IBV_ACCESS_REMOTE_READ);
  assert_non_null(readable_only);
  assert_ok(ibv_dereg_mr(readable_only));
  assert_ok(munmap(pages + 4096, 4096));
  assert_fails(!ibv_reg_mr(rig->pd, pages, 4097, 0), EFAULT);
  assert_ok(munmap(pages, 4096));
}

static void remote_write_access_needs_local_write_access(void** state) {
  struct rig* rig = *state;
  uint64_t word = 0;
  assert_fails(!ibv_reg_mr(rig->pd, &word, sizeof word, IBV_ACCESS_REMOTE_WRITE), EINVAL);
  assert_fails(!ibv_reg_mr(rig->pd, &word, sizeof word, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
}

static void what_the_device_lacks_fails_with_eopnotsupp(void** state) {
  struct rig* rig = *state;
  need_softnic("other devices lack other things");
  uint64_t word = 0;
  equip(rig, &rig->a);
  assert_fails(!ibv_reg_mr(rig->pd, &word, sizeof word, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
  assert_fails(!ibv_reg_mr(rig->pd, &word, sizeof word, IBV_ACCESS_ZERO_BASED), EOPNOTSUPP);
  assert_fails(!ibv_alloc_mw(rig->pd, IBV_MW_TYPE_1), EOPNOTSUPP);
  assert_fails(!ibv_alloc_td(rig->context, &(struct ibv_td_init_attr){0}), EOPNOTSUPP);
  assert_fails(!ibv_create_cq_ex(rig->context, &(struct ibv_cq_init_attr_ex){1}), EOPNOTSUPP);
  assert_fails(!ibv_reg_dmabuf_mr(rig->pd, 0, 1, 0, 0, 0), EOPNOTSUPP);
  struct ibv_qp_init_attr init = {
      .send_cq = rig->a.cq, .recv_cq = rig->a.cq, .qp_type = IBV_QPT_UC};
  assert_fails(!ibv_create_qp(rig->pd, &init), EOPNOTSUPP);
  struct rdma_cm_id* id = NULL;
  assert_fails(rdma_create_id(rig->a.events, &id, NULL, RDMA_PS_IB), EOPNOTSUPP);
}

static void a_change_of_state_needs_exactly_its_attributes(void** state) {
  struct rig* rig = *state;
  struct ibv_qp* qp = rig->a.id->qp;
  struct ibv_qp_attr attributes = all_attributes(qp);
  assert_ok(move_to(qp, IBV_QPS_RESET));
  assert_int_equal(modify(qp, attributes, IBV_QPS_RTR, TO_RTR), EINVAL);
  assert_int_equal(modify(qp, attributes, IBV_QPS_INIT, TO_INIT & ~IBV_QP_PORT), EINVAL);
  assert_int_equal(modify(qp, attributes, IBV_QPS_INIT, TO_INIT | IBV_QP_QKEY), EINVAL);
  assert_int_equal(state_of(qp), IBV_QPS_RESET);
  assert_ok(modify(qp, attributes, IBV_QPS_INIT, TO_INIT));
  assert_int_equal(modify(qp, attributes, IBV_QPS_RTS, TO_RTS), EINVAL);
  assert_int_equal(modify(qp, attributes, IBV_QPS_RTR, TO_RTR & ~IBV_QP_DEST_QPN), EINVAL);
  assert_ok(modify(qp, attributes, IBV_QPS_RTR, TO_RTR));
  attributes.max_rd_atomic = limits(rig).max_qp_init_rd_atom + 1;
  assert_int_equal(modify(qp, attributes, IBV_QPS_RTS, TO_RTS), EINVAL);
  assert_ok(move_to(qp, IBV_QPS_ERR));
  assert_int_equal(modify(qp, attributes, IBV_QPS_INIT, TO_INIT), EINVAL);
}

static void failed_queue_pairs_can_be_reset_and_connected_by_hand(void** state) {
  struct rig* rig = *state;
  struct end* ends[] = {&rig->a, &rig->b};
  post_receive(&rig->b, 1, 0, 8);
  for (int i = 0; i < 2; ++i) {
    struct ibv_qp* qp = ends[i]->id->qp;
    const struct ibv_qp_attr attributes = all_attributes(qp);
    assert_int_equal(attributes.dest_qp_num, ends[1 - i]->id->qp->qp_num);
    assert_ok(move_to(qp, IBV_QPS_ERR));
    if (ends[i] == &rig->b) expect(&rig->b, 1, IBV_WC_WR_FLUSH_ERR);
    assert_ok(move_to(qp, IBV_QPS_RESET));
    assert_ok(modify(qp, attributes, IBV_QPS_INIT, TO_INIT));
    assert_ok(modify(qp, attributes, IBV_QPS_RTR, TO_RTR));
    assert_ok(modify(qp, attributes, IBV_QPS_RTS, TO_RTS));
  }
  post_receive(&rig->b, 2, 0, 8);
  post_send(&rig->a, 3, 8);
  expect(&rig->b, 2, IBV_WC_SUCCESS);
  expect(&rig->a, 3, IBV_WC_SUCCESS);
}

static void nothing_can_be_posted_too_early(void** state) {
  struct rig* rig = *state;

  start_listening(rig);
  find_route(rig);
  assert_int_equal(state_of(rig->a.id->qp), IBV_QPS_INIT);
  assert_int_equal(try_post(&rig->a, request(IBV_WR_SEND, 1, NULL, NULL)), EINVAL);
  assert_ok(try_receive(&rig->a, 2, NULL, 0));
  if (!softnic_find()) return; /* Soft-RoCE's driver posts receives without asking the kernel. */
  assert_ok(move_to(rig->a.id->qp, IBV_QPS_RESET));
  assert_int_equal(try_receive(&rig->a, 3, NULL, 0), EINVAL);
  expect_nothing(&rig->a);
}

static void a_resized_cq_keeps_its_completions(void** state) {
  struct rig* rig = *state;
  fill(rig->a.buffer, 100, 1);
  for (int i = 0; i < 3; ++i) {
    post_receive(&rig->b, i, i * 100, 100);
    post_send(&rig->a, i, 100);
    expect(&rig->a, i, IBV_WC_SUCCESS);
  }
  round_trip(&rig->a);
  assert_int_equal(ibv_resize_cq(rig->b.cq, 1), EINVAL);
  assert_ok(ibv_resize_cq(rig->b.cq, 10000));
  assert_true(rig->b.cq->cqe >= 10000);
  for (int i = 0; i < 3; ++i) {
    expect(&rig->b, i, IBV_WC_SUCCESS);
    assert_filled(rig->b.buffer + i * 100, 100, 1);
  }
  round_trip(&rig->b);
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      TEST(the_device_is_listed_and_has_an_active_port),
      TEST(every_way_of_asking_gives_the_same_gid),
      TEST(objects_in_use_refuse_to_be_destroyed),
      TEST(sizes_past_the_limits_are_refused),
      TEST(memory_that_cannot_be_pinned_is_refused),
      TEST(remote_write_access_needs_local_write_access),
      TEST(what_the_device_lacks_fails_with_eopnotsupp),
      CONNECTED_TEST(a_change_of_state_needs_exactly_its_attributes),
      CONNECTED_TEST(failed_queue_pairs_can_be_reset_and_connected_by_hand),
      TEST(nothing_can_be_posted_too_early),
      CONNECTED_TEST(a_resized_cq_keeps_its_completions),
  };
  return RUN_TESTS(tests, argc, argv);
}
