#include "rig.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/mman.h>
#include <time.h>

enum { PATIENCE = 30 /* seconds */, SHORTEST_RNR_TIMER = 1, BARRIER_ID = 0xba44 };

struct sockaddr_storage parse_address(const char* text) {
  struct sockaddr_storage address = {.ss_family = strchr(text, ':') ? AF_INET6 : AF_INET};
  void* host = address.ss_family == AF_INET ? (void*)&((struct sockaddr_in*)&address)->sin_addr
                                            : (void*)&((struct sockaddr_in6*)&address)->sin6_addr;
  assert_int_equal(inet_pton(address.ss_family, text, host), 1);
  return address;
}

struct rig* open_rig_at(const char* address) {
  struct rig* rig = malloc(sizeof *rig);
  *rig = (struct rig){
      .port_space = RDMA_PS_TCP,
      .address = parse_address(address),
      .parameters = {.responder_resources = 4,
                     .initiator_depth = 4,
                     .retry_count = 6,
                     .rnr_retry_count = 7},
      .cap = {DEPTH, DEPTH, SGES, SGES, INLINE_SIZE},
      .cq_size = 256,
      .a.events = rdma_create_event_channel(),
      .b.events = rdma_create_event_channel(),
  };
  struct rdma_cm_id* probe = NULL;
  assert_ok(rdma_create_id(rig->a.events, &probe, NULL, RDMA_PS_TCP));
  assert_ok(rdma_bind_addr(probe, (struct sockaddr*)&rig->address));
  rig->context = probe->verbs;
  assert_ok(rdma_destroy_id(probe));
  rig->pd = ibv_alloc_pd(rig->context);
  assert_non_null(rig->pd);
  return rig;
}

int open_rig(void** state) {
  const char* address = getenv("WEFT_ADDRESS");
  if (!address) {
    print_error("WEFT_ADDRESS is not set: run this under weft-run\n");
    return -1;
  }
  *state = open_rig_at(address);
  return 0;
}

int open_connected_rig(void** state) {
  if (open_rig(state) != 0) return -1;
  connect_rig(*state);
  return 0;
}

void drop_id(struct end* end) {
  if (end->id && end->id->qp) rdma_destroy_qp(end->id);
  if (end->id) assert_ok(rdma_destroy_id(end->id));
  end->id = NULL;
}

static void close_end(struct end* end) {
  drop_id(end);
  if (end->ah) assert_ok(ibv_destroy_ah(end->ah));
  if (end->srq) assert_ok(ibv_destroy_srq(end->srq));
  if (end->cq) assert_ok(ibv_destroy_cq(end->cq));
  if (end->channel) assert_ok(ibv_destroy_comp_channel(end->channel));
  if (end->mr) assert_ok(ibv_dereg_mr(end->mr));
  if (end->buffer) munmap(end->buffer, BUFFER_SIZE);
  rdma_destroy_event_channel(end->events);
}

int close_rig(void** state) {
  struct rig* rig = *state;
  if (softnic_find()) softnic_find()->reset();
  if (rig->listener) assert_ok(rdma_destroy_id(rig->listener));
  close_end(&rig->a);
  close_end(&rig->b);
  assert_ok(ibv_dealloc_pd(rig->pd));
  struct ibv_async_event event;
  while (readable(rig->context->async_fd) && ibv_get_async_event(rig->context, &event) == 0) {
    ibv_ack_async_event(&event);
  }
  free(rig);
  return 0;
}

const struct softnic_controls* need_softnic(const char* reason) {
  const struct softnic_controls* softnic = softnic_find();
  if (softnic) return softnic;
  print_message("%s\n", reason);
  skip();
  abort(); /* skip() does not return. */
}

void set_fault(const char* name, const char* value) {
  assert_ok(need_softnic("needs softnic's faults")->set(name, value));
}

struct softnic_counters counters(void) {
  struct softnic_counters now;
  need_softnic("needs softnic's counters")->read_counters(&now);
  return now;
}

void start_listening(struct rig* rig) {
  assert_ok(rdma_create_id(rig->b.events, &rig->listener, rig, rig->port_space));
  assert_ok(rdma_bind_addr(rig->listener, (struct sockaddr*)&rig->address));
  assert_ok(rdma_listen(rig->listener, 0));
  rig->address = rig->listener->route.addr.src_storage;
}

static void make_resources(struct rig* rig, struct end* end) {
  end->buffer = mmap(NULL, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  end->mr = ibv_reg_mr(rig->pd, end->buffer, BUFFER_SIZE, ALL_ACCESS);
  end->channel = ibv_create_comp_channel(rig->context);
  end->cq = ibv_create_cq(rig->context, rig->cq_size, end, end->channel, 0);
  assert_true(end->mr && end->channel && end->cq);
  if (!rig->shared_receives) return;
  struct ibv_srq_init_attr init = {.attr = {.max_wr = DEPTH, .max_sge = SGES}};
  end->srq = ibv_create_srq(rig->pd, &init);
  assert_non_null(end->srq);
}

void equip(struct rig* rig, struct end* end) {
  if (!end->buffer) make_resources(rig, end);
  if (!end->id) return;
  struct ibv_qp_init_attr init = {
      .send_cq = end->cq,
      .recv_cq = end->cq,
      .srq = end->srq,
      .cap = rig->cap,
      .qp_type = end->id->qp_type,
  };
  assert_ok(rdma_create_qp(end->id, rig->pd, &init));
  end->cap = init.cap;
}

void find_route(struct rig* rig) {
  struct end* a = &rig->a;
  assert_ok(rdma_create_id(a->events, &a->id, NULL, rig->port_space));
  if (rig->ack_timeout) {
    assert_ok(
        rdma_set_option(a->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &rig->ack_timeout, 1));
  }
  struct sockaddr* source = rig->source.ss_family ? (struct sockaddr*)&rig->source : NULL;
  assert_ok(rdma_resolve_addr(a->id, source, (struct sockaddr*)&rig->address, 5000));
  expect_event(a->events, RDMA_CM_EVENT_ADDR_RESOLVED);
  assert_ok(rdma_resolve_route(a->id, 5000));
  expect_event(a->events, RDMA_CM_EVENT_ROUTE_RESOLVED);
  equip(rig, a);
}

struct event take_request(struct rig* rig) {
  struct event event = expect_event(rig->b.events, RDMA_CM_EVENT_CONNECT_REQUEST);
  rig->b.id = event.cm.id;
  equip(rig, &rig->b);
  return event;
}

void connect_rig(struct rig* rig) {
  if (!rig->listener) start_listening(rig);
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  take_request(rig);
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  struct event reply = expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
  if (rig->port_space == RDMA_PS_UDP) {
    rig->a.ah = ibv_create_ah(rig->pd, &reply.cm.param.ud.ah_attr);
    assert_non_null(rig->a.ah);
    rig->a.remote_qp = reply.cm.param.ud.qp_num;
    return;
  }
  expect_event(rig->b.events, RDMA_CM_EVENT_ESTABLISHED);
  /* rdma_cm's own choice is 655 ms. */
  struct ibv_qp_attr quick = {.min_rnr_timer = SHORTEST_RNR_TIMER};
  assert_ok(ibv_modify_qp(rig->b.id->qp, &quick, IBV_QP_MIN_RNR_TIMER));
}

struct sockaddr_storage join_group(struct rig* rig, struct end* end, const char* address) {
  struct sockaddr_storage group = parse_address(address);
  assert_ok(rdma_create_id(end->events, &end->id, NULL, RDMA_PS_UDP));
  assert_ok(rdma_bind_addr(end->id, (struct sockaddr*)&rig->address));
  equip(rig, end);
  assert_ok(rdma_join_multicast(end->id, (struct sockaddr*)&group, end));
  struct event joined = expect_event(end->events, RDMA_CM_EVENT_MULTICAST_JOIN);
  assert_ptr_equal(joined.cm.param.ud.private_data, end);
  assert_int_equal(joined.cm.param.ud.qp_num, 0xffffff);
  end->ah = ibv_create_ah(rig->pd, &joined.cm.param.ud.ah_attr);
  assert_non_null(end->ah);
  end->remote_qp = joined.cm.param.ud.qp_num;
  return group;
}

double seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

bool readable(int fd) { return poll(&(struct pollfd){fd, POLLIN}, 1, 0) == 1; }

void await_readable(int fd) {
  assert_int_equal(poll(&(struct pollfd){fd, POLLIN}, 1, PATIENCE * 1000), 1);
}

struct event expect_event(struct rdma_event_channel* events, enum rdma_cm_event_type type) {
  struct event copy;
  do {
    struct rdma_cm_event* event = NULL;
    await_readable(events->fd);
    assert_ok(rdma_get_cm_event(events, &event));
    copy = (struct event){.cm = *event, .size = event->param.conn.private_data_len};
    if (copy.size) memcpy(copy.data, event->param.conn.private_data, copy.size);
    assert_ok(rdma_ack_cm_event(event));
  } while (copy.cm.event == RDMA_CM_EVENT_TIMEWAIT_EXIT && type != RDMA_CM_EVENT_TIMEWAIT_EXIT);
  assert_string_equal(rdma_event_str(copy.cm.event), rdma_event_str(type));
  return copy;
}

struct ibv_async_event expect_async(struct ibv_context* context, enum ibv_event_type type) {
  struct ibv_async_event event;
  do {
    await_readable(context->async_fd);
    assert_ok(ibv_get_async_event(context, &event));
    ibv_ack_async_event(&event);
  } while (event.event_type != type);
  return event;
}

struct ibv_wc next_completion(struct ibv_cq* cq) {
  const double deadline = seconds() + PATIENCE;
  struct ibv_wc wc;
  int count = 0;
  while ((count = ibv_poll_cq(cq, 1, &wc)) == 0 && seconds() < deadline) continue;
  assert_int_equal(count, 1);
  return wc;
}

struct ibv_wc expect(struct end* end, uint64_t id, enum ibv_wc_status status) {
  const struct ibv_wc wc = next_completion(end->cq);
  assert_string_equal(ibv_wc_status_str(wc.status), ibv_wc_status_str(status));
  assert_int_equal(wc.wr_id, id);
  if (end->id && end->id->qp) assert_int_equal(wc.qp_num, end->id->qp->qp_num);
  return wc;
}

void expect_nothing(struct end* end) {
  struct ibv_wc wc;
  assert_int_equal(ibv_poll_cq(end->cq, 1, &wc), 0);
}

void round_trip(struct end* from) {
  post(from, request(IBV_WR_RDMA_WRITE, BARRIER_ID, NULL, NULL));
  expect(from, BARRIER_ID, IBV_WC_SUCCESS);
}

struct ibv_sge slice(const struct end* end, size_t offset, uint32_t length) {
  return (struct ibv_sge){(uintptr_t)end->buffer + offset, length, end->mr->lkey};
}

struct ibv_send_wr request(enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge* sge,
                           const struct end* to) {
  struct ibv_send_wr wr = {.wr_id = id,
                           .sg_list = sge,
                           .num_sge = sge ? 1 : 0,
                           .opcode = opcode,
                           .send_flags = IBV_SEND_SIGNALED};
  if (to && opcode >= IBV_WR_ATOMIC_CMP_AND_SWP) {
    wr.wr.atomic.remote_addr = (uintptr_t)to->buffer;
    wr.wr.atomic.rkey = to->mr->rkey;
  } else if (to) {
    wr.wr.rdma.remote_addr = (uintptr_t)to->buffer;
    wr.wr.rdma.rkey = to->mr->rkey;
  }
  return wr;
}

int try_post(struct end* from, struct ibv_send_wr wr) {
  if (from->ah) {
    wr.wr.ud.ah = from->ah;
    wr.wr.ud.remote_qpn = from->remote_qp;
    if (!wr.wr.ud.remote_qkey) wr.wr.ud.remote_qkey = RDMA_UDP_QKEY;
  }
  struct ibv_send_wr* bad = NULL;
  const int error = ibv_post_send(from->id->qp, &wr, &bad);

  return abs(error); /* Some drivers negate it. */
}

void post(struct end* from, struct ibv_send_wr wr) { assert_ok(try_post(from, wr)); }

void post_send(struct end* from, uint64_t id, uint32_t length) {
  struct ibv_sge sge = slice(from, 0, length);
  post(from, request(IBV_WR_SEND, id, length ? &sge : NULL, NULL));
}

void post_write(struct rig* rig, uint64_t id) {
  rig->a.buffer[id] = 1;
  struct ibv_sge sge = slice(&rig->a, id, 1);
  struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, id, &sge, &rig->b);
  wr.wr.rdma.remote_addr += id;
  post(&rig->a, wr);
}

void post_read(struct rig* rig, uint64_t id, uint32_t length) {
  struct ibv_sge sge = slice(&rig->a, BUFFER_SIZE - length, length);
  post(&rig->a, request(IBV_WR_RDMA_READ, id, &sge, &rig->b));
}

int try_receive(struct end* end, uint64_t id, struct ibv_sge* sges, int count) {
  struct ibv_recv_wr wr = {.wr_id = id, .sg_list = sges, .num_sge = count};
  struct ibv_recv_wr* bad = NULL;
  const int error =
      end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad) : ibv_post_recv(end->id->qp, &wr, &bad);
  if (error) assert_ptr_equal(bad, &wr);
  return abs(error);
}

void post_receive(struct end* end, uint64_t id, size_t offset, uint32_t length) {
  struct ibv_sge sge = slice(end, offset, length);
  assert_ok(try_receive(end, id, &sge, 1));
}

struct ibv_qp_attr attributes_of(struct ibv_qp* qp) {
  struct ibv_qp_attr attributes;
  struct ibv_qp_init_attr init;
  assert_ok(ibv_query_qp(qp, &attributes, IBV_QP_STATE | IBV_QP_AV | IBV_QP_CAP, &init));
  return attributes;
}

enum ibv_qp_state state_of(struct ibv_qp* qp) { return attributes_of(qp).qp_state; }

void await_state(struct ibv_qp* qp, enum ibv_qp_state state) {
  const double deadline = seconds() + PATIENCE;
  while (state_of(qp) != state && seconds() < deadline) continue;
  assert_int_equal(state_of(qp), state);
}

int move_to(struct ibv_qp* qp, enum ibv_qp_state state) {
  return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

static uint8_t pattern(size_t index, unsigned seed) { return 1 + (index + seed * 7) % 251; }

void fill(uint8_t* bytes, size_t size, unsigned seed) {
  for (size_t i = 0; i < size; ++i) bytes[i] = pattern(i, seed);
}

void assert_filled(const uint8_t* bytes, size_t size, unsigned seed) {
  size_t same = 0;
  while (same < size && bytes[same] == pattern(same, seed)) ++same;
  assert_int_equal(same, size);
}

void assert_zero(const uint8_t* bytes, size_t size) {
  size_t zeros = 0;
  while (zeros < size && bytes[zeros] == 0) ++zeros;
  assert_int_equal(zeros, size);
}
