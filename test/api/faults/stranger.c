#include "stranger.h"

#include <fcntl.h>

enum { kReceives = 32, kSends = 32, kReceiveSize = 8192 };

void put(struct bytes* bytes, uint64_t value, size_t width) {
  assert_true(bytes->size + width <= sizeof bytes->data);
  for (size_t i = 0; i < width; ++i, value >>= 8) bytes->data[bytes->size++] = (uint8_t)value;
}

static struct bytes copy_of(const void* data, size_t size) {
  struct bytes bytes = {size < sizeof bytes.data ? size : sizeof bytes.data};
  if (size > 0) memcpy(bytes.data, data, bytes.size);
  return bytes;
}

static bool poll_cm(struct stranger* stranger, enum rdma_cm_event_type* type) {
  struct rdma_cm_event* event;
  if (rdma_get_cm_event(stranger->channel, &event) != 0) return false;
  *type = event->event;
  stranger->answer = copy_of(event->param.conn.private_data, event->param.conn.private_data_len);
  assert_ok(rdma_ack_cm_event(event));
  return true;
}

static enum rdma_cm_event_type next_cm_event(struct stranger* stranger) {
  enum rdma_cm_event_type type;
  AWAIT(poll_cm(stranger, &type));
  return type;
}

static struct ibv_sge slot(const struct stranger* stranger, uint64_t index, size_t size) {
  return (struct ibv_sge){(uintptr_t)stranger->mr->addr + index * kReceiveSize, size,
                          stranger->mr->lkey};
}

static void post_slot(struct stranger* stranger, uint64_t index) {
  struct ibv_sge piece = slot(stranger, index, kReceiveSize);
  struct ibv_recv_wr request = {.wr_id = index, .sg_list = &piece, .num_sge = 1};
  struct ibv_recv_wr* refused;
  assert_ok(ibv_post_recv(stranger->id->qp, &request, &refused));
}

static void create_queue_pair(struct stranger* stranger) {
  const size_t size = (size_t)(kReceives + kSends) * kReceiveSize;
  stranger->pd = ibv_alloc_pd(stranger->id->verbs);
  stranger->cq = ibv_create_cq(stranger->id->verbs, 4 * kReceives, NULL, NULL, 0);
  if (!stranger->pd || !stranger->cq) FAIL("the stranger has no PD or no CQ");
  stranger->mr = ibv_reg_mr(stranger->pd, blank(size), size, IBV_ACCESS_LOCAL_WRITE);
  if (!stranger->mr) FAIL("the stranger can't register memory");
  struct ibv_qp_init_attr attr = {.send_cq = stranger->cq,
                                  .recv_cq = stranger->cq,
                                  .cap = {kSends, kReceives, 1, 1},
                                  .qp_type = IBV_QPT_RC};
  assert_ok(rdma_create_qp(stranger->id, stranger->pd, &attr));
  for (uint64_t i = 0; i < kReceives; ++i) post_slot(stranger, i);
}

void dismiss(struct stranger* stranger) {
  if (stranger->id && stranger->id->qp) rdma_destroy_qp(stranger->id);
  if (stranger->mr) ibv_dereg_mr(stranger->mr);
  if (stranger->cq) ibv_destroy_cq(stranger->cq);
  if (stranger->pd) ibv_dealloc_pd(stranger->pd);
  if (stranger->id) rdma_destroy_id(stranger->id);
  if (stranger->channel) rdma_destroy_event_channel(stranger->channel);
  *stranger = (struct stranger){0};
}

static void dismiss_deferred(void* stranger) { dismiss(stranger); }

struct stranger* call_node(const struct node* node, struct bytes private_data) {
  enum { kResolveMs = 10000 };
  struct stranger* stranger = blank(sizeof *stranger);
  defer(dismiss_deferred, stranger);
  stranger->channel = rdma_create_event_channel();
  if (!stranger->channel) FAIL("the stranger has no event channel");
  assert_ok(fcntl(stranger->channel->fd, F_SETFL, O_NONBLOCK));
  assert_ok(rdma_create_id(stranger->channel, &stranger->id, NULL, RDMA_PS_TCP));

  struct name name = name_of(node);
  assert_ok(rdma_resolve_addr(stranger->id, NULL, (struct sockaddr*)&name.address, kResolveMs));
  assert_int_equal(next_cm_event(stranger), RDMA_CM_EVENT_ADDR_RESOLVED);
  assert_ok(rdma_resolve_route(stranger->id, kResolveMs));
  assert_int_equal(next_cm_event(stranger), RDMA_CM_EVENT_ROUTE_RESOLVED);
  create_queue_pair(stranger);

  struct rdma_conn_param terms = {.private_data = private_data.data,
                                  .private_data_len = private_data.size,
                                  .responder_resources = 1,
                                  .initiator_depth = 1,
                                  .retry_count = 6,
                                  .rnr_retry_count = 7};
  assert_ok(rdma_connect(stranger->id, &terms));
  const enum rdma_cm_event_type outcome = next_cm_event(stranger);
  stranger->accepted = outcome == RDMA_CM_EVENT_ESTABLISHED;
  if (!stranger->accepted) assert_int_equal(outcome, RDMA_CM_EVENT_REJECTED);
  if (stranger->accepted && on_iwarp()) say(stranger, (struct bytes){0});
  return stranger;
}

void say(struct stranger* stranger, struct bytes frame) {
  assert_true(stranger->said < kSends);
  struct ibv_sge piece = slot(stranger, kReceives + stranger->said++, frame.size);
  memcpy((void*)(uintptr_t)piece.addr, frame.data, frame.size);
  struct ibv_send_wr request = {
      .sg_list = &piece, .num_sge = frame.size > 0, .opcode = IBV_WR_SEND};
  struct ibv_send_wr* refused;
  assert_ok(ibv_post_send(stranger->id->qp, &request, &refused));
}

struct bytes listen_to(struct stranger* stranger) {
  struct ibv_wc completion;
  AWAIT(ibv_poll_cq(stranger->cq, 1, &completion) == 1);
  assert_int_equal(completion.status, IBV_WC_SUCCESS);
  const struct bytes frame =
      copy_of((void*)(uintptr_t)slot(stranger, completion.wr_id, 0).addr, completion.byte_len);
  post_slot(stranger, completion.wr_id);
  return frame;
}

bool was_hung_up_on(struct stranger* stranger) {
  enum rdma_cm_event_type type;
  return poll_cm(stranger, &type) && type == RDMA_CM_EVENT_DISCONNECTED;
}
