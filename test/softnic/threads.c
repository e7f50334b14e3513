/* Verbs conformance: many threads on the same objects. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "rig.h"

enum { THREADS = 3, MESSAGES = 600 /* from each */, ADDITIONS = 200 /* by each */ };

/* cmocka's assertions are for its own thread, so the others count what goes wrong. */
struct crew {
  struct rig* rig;
  double deadline;
  atomic_uint next_sender;
  atomic_uint completed;
  atomic_uint received;
  atomic_uint failures;
  atomic_uchar seen[THREADS * MESSAGES];
};

static bool carries_on(struct crew* crew) {
  if (seconds() > crew->deadline) ++crew->failures;
  return crew->failures == 0;
}

static void reap_sends(struct crew* crew) {
  struct ibv_wc wc[4];
  const int count = ibv_poll_cq(crew->rig->a.cq, 4, wc);
  for (int i = 0; i < count; ++i) crew->failures += wc[i].status != IBV_WC_SUCCESS;
  crew->completed += count;
  if (count == 0) sched_yield();
}

static void post_patiently(struct crew* crew, struct ibv_send_wr wr) {
  struct ibv_send_wr* bad = NULL;
  while (ibv_post_send(crew->rig->a.id->qp, &wr, &bad) != 0 && carries_on(crew)) reap_sends(crew);
  reap_sends(crew);
}

static void* send_numbers(void* argument) {
  struct crew* crew = argument;
  const uint32_t first = crew->next_sender++ * MESSAGES;
  for (uint32_t number = first; number < first + MESSAGES; ++number) {
    struct ibv_sge sge = {(uintptr_t)&number, sizeof number};
    struct ibv_send_wr wr = request(IBV_WR_SEND, 0, &sge, NULL);
    wr.send_flags |= IBV_SEND_INLINE;
    post_patiently(crew, wr);
  }
  while (crew->completed < THREADS * MESSAGES && carries_on(crew)) reap_sends(crew);
  return NULL;
}

static void* receive_numbers(void* argument) {
  struct crew* crew = argument;
  struct end* end = &crew->rig->b;
  while (crew->received < THREADS * MESSAGES && carries_on(crew)) {
    struct ibv_wc wc;
    if (ibv_poll_cq(end->cq, 1, &wc) != 1) {
      sched_yield();
      continue;
    }
    ++crew->seen[((uint32_t*)end->buffer)[wc.wr_id] % (THREADS * MESSAGES)];
    ++crew->received;
    struct ibv_sge sge = slice(end, wc.wr_id * 4, 4);
    struct ibv_recv_wr wr = {.wr_id = wc.wr_id, .sg_list = &sge, .num_sge = 1};
    struct ibv_recv_wr* bad = NULL;
    crew->failures += wc.status != IBV_WC_SUCCESS || ibv_post_srq_recv(end->srq, &wr, &bad) != 0;
  }
  return NULL;
}

static void* add_ones(void* argument) {
  struct crew* crew = argument;
  struct ibv_sge sge = slice(&crew->rig->a, 0, 8);
  struct ibv_send_wr wr = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, &sge, &crew->rig->b);
  wr.wr.atomic.compare_add = 1;
  for (int i = 0; i < ADDITIONS; ++i) post_patiently(crew, wr);
  while (crew->completed < THREADS * ADDITIONS && carries_on(crew)) reap_sends(crew);
  return NULL;
}

static void start(pthread_t* threads, void* (*body)(void*), struct crew* crew) {
  for (int i = 0; i < THREADS; ++i) assert_ok(pthread_create(&threads[i], NULL, body, crew));
}

static void finish(const pthread_t* threads) {
  for (int i = 0; i < THREADS; ++i) assert_ok(pthread_join(threads[i], NULL));
}

static void every_message_arrives_once_while_other_objects_come_and_go(void** state) {
  struct rig* rig = *state;
  rig->shared_receives = true;
  connect_rig(rig);
  for (int id = 0; id < DEPTH; ++id) post_receive(&rig->b, id, id * 4, 4);
  struct crew crew = {rig, seconds() + 120};
  pthread_t senders[THREADS];
  pthread_t receivers[THREADS];
  start(senders, send_numbers, &crew);
  start(receivers, receive_numbers, &crew);
  struct ibv_qp_init_attr init = {.send_cq = rig->a.cq,
                                  .recv_cq = rig->b.cq,
                                  .srq = rig->b.srq,
                                  .cap = {1},
                                  .qp_type = IBV_QPT_RC};
  for (int i = 0; i < 50; ++i) {
    struct ibv_mr* mr = ibv_reg_mr(rig->pd, rig->a.buffer, 1, ALL_ACCESS);
    struct ibv_qp* qp = ibv_create_qp(rig->pd, &init);
    crew.failures += !mr || !qp || ibv_dereg_mr(mr) != 0 || ibv_destroy_qp(qp) != 0;
  }
  finish(senders);
  finish(receivers);
  assert_int_equal(crew.failures, 0);
  for (int i = 0; i < THREADS * MESSAGES; ++i) assert_int_equal(crew.seen[i], 1);
}

static void no_atomic_addition_is_lost(void** state) {
  struct rig* rig = *state;
  struct crew crew = {rig, seconds() + 120};
  pthread_t threads[THREADS];
  start(threads, add_ones, &crew);
  finish(threads);
  assert_int_equal(crew.failures, 0);
  assert_int_equal(*(uint64_t*)rig->b.buffer, THREADS * ADDITIONS);
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      TEST(every_message_arrives_once_while_other_objects_come_and_go),
      CONNECTED_TEST(no_atomic_addition_is_lost),
  };
  return RUN_TESTS(tests, argc, argv);
}
