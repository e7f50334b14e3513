// Triggered operations and the deferred work queue.
#include <rdma/fi_trigger.h>

#include "support.h"

static struct pair open_triggered(void) {
  return open_pair(
      OPTIONS(.caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_TRIGGER, .counters = true));
}

/// A counter that is closed after the endpoints, whose waiting work holds it.
static struct fid_cntr* gate_of(struct node* node) { return node->counters.read; }

static void* when(struct fid_cntr* counter, size_t threshold) {
  struct fi_triggered_context* context = blank(sizeof *context);
  context->event_type = FI_TRIGGER_THRESHOLD;
  context->trigger.threshold = (struct fi_trigger_threshold){counter, threshold};
  return context;
}

static long send_tagged(struct node* node, void* buffer, uint64_t tag, void* context,
                        uint64_t flags) {
  const struct iovec piece = {buffer, 8};
  const struct fi_msg_tagged message = {
      .msg_iov = &piece, .iov_count = 1, .addr = node->peer, .tag = tag, .context = context};
  return fi_tsendmsg(node->ep, &message, flags | FI_TRIGGER);
}

static uint64_t next_tag(struct node* node, void* buffer) {
  POST(fi_trecv(node->ep, buffer, 8, NULL, FI_ADDR_UNSPEC, 0, UINT64_MAX, context_of(0)));
  return expect_completion(node->rx_cq, context_of(0)).tag;
}

TEST(a_triggered_send_reads_its_buffer_only_at_the_threshold) {
  const struct pair p = open_triggered();
  char* source = blank(8);
  void* context = when(gate_of(p.a), 2);
  assert_ok(send_tagged(p.a, source, 1, context, 0));
  assert_ok(fi_cntr_add(gate_of(p.a), 1));
  assert_ok(fi_cntr_adderr(gate_of(p.a), 1));
  expect_no_completion(p.a->tx_cq);
  fill_pattern(source, 8, 1);
  assert_ok(fi_cntr_add(gate_of(p.a), 1));
  void* target = blank(8);
  assert_int_equal(next_tag(p.b, target), 1);
  assert_pattern(target, 8, 1);
  assert_int_equal(expect_completion(p.a->tx_cq, context).flags, FI_TAGGED | FI_SEND);
  expect_count(p.a->counters.send, 1);
}

TEST(operations_start_by_threshold_and_then_by_age) {
  const struct pair p = open_triggered();
  const size_t thresholds[] = {3, 1, 2, 1, 3, 2};
  for (size_t i = 0; i < 6; ++i)
    assert_ok(send_tagged(p.a, blank(8), i, when(gate_of(p.a), thresholds[i]), 0));
  assert_ok(fi_cntr_set(gate_of(p.a), 3));
  assert_ok(fi_cntr_set(gate_of(p.a), 0));
  const uint64_t order[] = {1, 3, 2, 5, 0, 4};
  for (size_t i = 0; i < 6; ++i) assert_int_equal(next_tag(p.b, blank(8)), order[i]);
}

TEST(more_than_the_endpoint_has_room_for_start_in_order) {
  const struct pair p = open_triggered();
  const size_t count = p.a->info->tx_attr->size + 100;
  void* buffer = blank(8);
  void* context = when(gate_of(p.a), 1);
  for (size_t i = 0; i < count; ++i) assert_ok(send_tagged(p.a, buffer, i, context, 0));
  assert_ok(fi_cntr_set(gate_of(p.a), 1));
  void* target = blank(8);
  for (size_t i = 0; i < count; ++i) assert_int_equal(next_tag(p.b, target), i);
  expect_count(p.a->counters.send, count);
}

TEST(a_triggered_inject_frees_its_buffer_at_once) {
  const struct pair p = open_triggered();
  void* source = patterned(8, 1);
  assert_ok(send_tagged(p.a, source, 1, when(gate_of(p.a), 1), FI_INJECT));
  memset(source, 0, 8);
  assert_ok(fi_cntr_add(gate_of(p.a), 1));
  next_tag(p.b, source);
  assert_pattern(source, 8, 1);
}

static long wait_for_send(void* node) {
  return fi_cntr_wait(((struct node*)node)->counters.send, 1, -1);
}

TEST(a_receive_triggers_its_own_forwarding_while_the_application_sleeps) {
  const struct pair p = open_triggered();
  void* relay = blank(8);
  POST(fi_recv(p.b->ep, relay, 8, NULL, FI_ADDR_UNSPEC, NULL));
  assert_ok(send_tagged(p.b, relay, 5, when(p.b->counters.recv, 1), 0));
  p.b->asleep = true;
  struct worker* waiter = start_worker(wait_for_send, p.b);
  await_sleep(waiter);
  POST(fi_inject(p.a->ep, patterned(8, 1), 8, p.a->peer));
  void* echo = blank(8);
  assert_int_equal(next_tag(p.a, echo), 5);
  assert_pattern(echo, 8, 1);
  assert_ok(join_worker(waiter));
}

TEST(an_alias_can_make_every_call_triggered) {
  const struct pair p = open_triggered();
  struct region* target = expose(p.b, 8);
  struct fid_ep** alias = closed_at_end();
  assert_ok(fi_ep_alias(p.a->ep, alias, FI_TRANSMIT | FI_TRIGGER | FI_DELIVERY_COMPLETE));
  void* write = when(gate_of(p.a), 1);
  void* send = when(gate_of(p.a), 2);
  assert_ok(fi_tsend(*alias, NULL, 0, NULL, p.a->peer, 1, send));
  assert_ok(
      fi_write(*alias, patterned(8, 1), 8, NULL, p.a->peer, target->address, target->key, write));
  CLOSE(*alias);
  expect_no_completion(p.a->tx_cq);
  assert_ok(fi_cntr_add(gate_of(p.a), 1));
  expect_completion(p.a->tx_cq, write);
  assert_pattern(target->bytes, 8, 1);
}

TEST(a_waiting_operation_can_be_canceled) {
  const struct pair p = open_triggered();
  void* canceled = when(gate_of(p.a), 1);
  assert_ok(send_tagged(p.a, blank(8), 1, canceled, 0));
  assert_ok(send_tagged(p.a, blank(8), 2, when(gate_of(p.a), 1), 0));
  assert_ok(fi_cancel(&p.a->ep->fid, canceled));
  expect_error(p.a->tx_cq, canceled, FI_ECANCELED);
  assert_ok(fi_cntr_add(gate_of(p.a), 1));
  assert_int_equal(next_tag(p.b, blank(8)), 2);
}

TEST(one_that_cannot_start_fails_with_an_entry) {
  const struct pair p = open_triggered();
  void* context = when(gate_of(p.a), 1);
  assert_ok(send_tagged(p.a, blank(8), 1, context, 0));
  assert_ok(fi_av_remove(p.a->av, &p.a->peer, 1, 0));
  assert_ok(fi_cntr_add(gate_of(p.a), 1));
  expect_failure(p.a->tx_cq, context);
  assert_int_equal(fi_cntr_readerr(p.a->counters.send), 1);
}

TEST(waiting_work_holds_its_counter_until_its_endpoint_closes) {
  const struct pair p = open_triggered();
  struct fid_cntr** gate = extra_counter(p.a, FI_WAIT_NONE);
  assert_ok(send_tagged(p.a, blank(8), 1, when(*gate, 1), 0));
  assert_returns(fi_close(&(*gate)->fid), -FI_EBUSY);
  CLOSE(p.a->ep);
  assert_ok(fi_cntr_add(*gate, 1));
  CLOSE(*gate);
  expect_no_completion(p.a->tx_cq);
}

TEST(a_bad_trigger_is_refused) {
  const struct pair p = open_triggered();
  assert_returns(send_tagged(p.a, blank(8), 1, NULL, 0), -FI_EINVAL);
  assert_returns(send_tagged(p.a, blank(8), 1, when(NULL, 1), 0), -FI_EINVAL);
  assert_returns(send_tagged(p.a, blank(8), 1, when(gate_of(p.b), 1), 0), -FI_EINVAL);
  struct fi_triggered_context xpu = {.event_type = FI_TRIGGER_XPU};
  assert_returns(send_tagged(p.a, blank(8), 1, &xpu, 0), -FI_ENOSYS);
}

static struct fi_deferred_work* work_of(struct fid_cntr* gate, uint64_t threshold,
                                        enum fi_op_type type, void* operation) {
  struct fi_deferred_work* work = blank(sizeof *work);
  *work = (struct fi_deferred_work){
      .threshold = threshold, .triggering_cntr = gate, .op_type = type, .op.msg = operation};
  return work;
}

static long control(struct node* node, int command, void* argument) {
  return fi_control(&node->domain->fid, command, argument);
}

static struct fi_deferred_work* queue_counting(struct node* node, struct fid_cntr* gate,
                                               uint64_t threshold, enum fi_op_type type,
                                               struct fi_op_cntr change) {
  struct fi_deferred_work* work =
      work_of(gate, threshold, type, memcpy(blank(sizeof change), &change, sizeof change));
  assert_ok(control(node, FI_QUEUE_WORK, work));
  return work;
}

/// Runs one deferred operation to its end.
static void run(struct node* node, enum fi_op_type type, void* operation) {
  struct fid_cntr* gate = *extra_counter(node, FI_WAIT_NONE);
  struct fi_deferred_work* work = work_of(gate, 1, type, operation);
  work->completion_cntr = *extra_counter(node, FI_WAIT_NONE);
  assert_ok(control(node, FI_QUEUE_WORK, work));
  assert_int_equal(fi_cntr_read(work->completion_cntr), 0);
  assert_ok(fi_cntr_adderr(gate, 1));
  expect_count(work->completion_cntr, 1);
}

TEST(deferred_messages_count_only_on_their_own_counter) {
  const struct pair p = open_triggered();
  const struct iovec out = {patterned(8, 1), 8};
  for (int tagged = 0; tagged < 2; ++tagged) {
    const struct iovec in = {blank(8), 8};
    struct fi_op_msg send = {p.a->ep, {.msg_iov = &out, .iov_count = 1, .addr = p.a->peer}};
    struct fi_op_msg receive = {p.b->ep, {.msg_iov = &in, .iov_count = 1, .addr = FI_ADDR_UNSPEC}};
    struct fi_op_tagged tagged_send = {p.a->ep, {&out, NULL, 1, p.a->peer, .tag = 3}};
    struct fi_op_tagged tagged_receive = {p.b->ep, {&in, NULL, 1, FI_ADDR_UNSPEC, .tag = 3}};
    run(p.a, tagged ? FI_OP_TSEND : FI_OP_SEND, tagged ? (void*)&tagged_send : &send);
    run(p.b, tagged ? FI_OP_TRECV : FI_OP_RECV, tagged ? (void*)&tagged_receive : &receive);
    assert_pattern(in.iov_base, 8, 1);
  }
  expect_no_completion(p.a->tx_cq);
  expect_no_completion(p.b->rx_cq);
  assert_int_equal(fi_cntr_read(p.a->counters.send) + fi_cntr_read(p.b->counters.recv), 0);
}

TEST(deferred_work_that_asks_for_a_completion_counts_at_the_endpoint_too) {
  const struct pair p = open_triggered();
  struct fi_op_msg send = {p.a->ep, {.addr = p.a->peer, .context = &send}, FI_COMPLETION};
  struct fi_op_msg receive = {p.b->ep, {.addr = FI_ADDR_UNSPEC, .context = &send}, FI_COMPLETION};
  for (uint64_t count = 1; count <= 2; ++count) {
    run(p.a, FI_OP_SEND, &send);
    run(p.b, FI_OP_RECV, &receive);
    expect_completion(p.a->tx_cq, &send);
    expect_completion(p.b->rx_cq, &send);
    assert_int_equal(fi_cntr_read(p.a->counters.send), count);
    assert_int_equal(fi_cntr_read(p.b->counters.recv), count);
  }

  struct fi_deferred_work* work = work_of(gate_of(p.b), 0, FI_OP_RECV, &receive);
  work->completion_cntr = *extra_counter(p.b, FI_WAIT_NONE);
  assert_ok(control(p.b, FI_QUEUE_WORK, work));
  assert_ok(fi_cancel(&p.b->ep->fid, &send));
  expect_error(p.b->rx_cq, &send, FI_ECANCELED);
  assert_int_equal(fi_cntr_readerr(work->completion_cntr), 1);
  assert_int_equal(fi_cntr_readerr(p.b->counters.recv), 1);
}

TEST(a_deferred_receive_without_a_counter_leaves_no_trace) {
  const enum fi_ep_type types[] = {FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM};
  for (size_t i = 0; i < COUNT_OF(types); ++i) {
    const struct pair p = open_pair(OPTIONS(.type = types[i], .caps = FI_MSG, .counters = true));
    const struct iovec in = {blank(8), 8};
    struct fi_op_msg receive = {p.b->ep, {.msg_iov = &in, .iov_count = 1, .addr = FI_ADDR_UNSPEC}};
    assert_ok(control(p.b, FI_QUEUE_WORK, work_of(p.b->counters.send, 0, FI_OP_RECV, &receive)));
    POST(fi_inject(p.a->ep, patterned(8, 1), 8, p.a->peer));
    AWAIT(has_pattern(in.iov_base, 8, 1));
    expect_no_completion(p.b->rx_cq);
    assert_int_equal(fi_cntr_read(p.b->counters.recv), 0);
  }
}

TEST(deferred_rma_and_atomics_act_on_the_target) {
  const struct pair p = open_triggered();
  struct region* target = expose(p.b, 8);
  uint64_t operand = 40;
  uint64_t result = 0;
  uint64_t expected = 44;
  const struct fi_rma_iov bytes = {target->address, 8, target->key};
  struct fi_op_rma rma = {
      p.a->ep, {&(struct iovec){&operand, 8}, NULL, 1, p.a->peer, &bytes, 1}, FI_DELIVERY_COMPLETE};
  run(p.a, FI_OP_WRITE, &rma);

  operand = 2;
  const struct fi_ioc operands = {&operand, 1};
  const struct fi_rma_ioc elements = {target->address, 1, target->key};
  struct fi_msg_atomic message = {&operands, NULL, 1, p.a->peer, &elements, 1, FI_UINT64, FI_SUM};
  const struct fi_msg_fetch fetch = {&(struct fi_ioc){&result, 1}, NULL, 1};
  const struct fi_msg_compare compare = {&(struct fi_ioc){&expected, 1}, NULL, 1};
  run(p.a, FI_OP_ATOMIC, &(struct fi_op_atomic){p.a->ep, message});
  run(p.a, FI_OP_FETCH_ATOMIC, &(struct fi_op_fetch_atomic){p.a->ep, message, fetch});
  assert_int_equal(result, 42);
  message.op = FI_CSWAP;
  operand = 7;
  run(p.a, FI_OP_COMPARE_ATOMIC, &(struct fi_op_compare_atomic){p.a->ep, message, fetch, compare});
  assert_int_equal(result, 44);

  operand = 0;
  rma.flags = FI_COMPLETION;
  rma.msg.context = context_of(1);
  run(p.a, FI_OP_READ, &rma);
  assert_int_equal(operand, 7);
  expect_completion(p.a->tx_cq, context_of(1));
}

TEST(a_completion_counter_may_close_with_its_work_in_flight) {
  const struct pair p = open_triggered();
  struct fid_cntr** done = extra_counter(p.b, FI_WAIT_FD);
  struct fi_op_msg receive = {
      p.b->ep, {.addr = FI_ADDR_UNSPEC, .context = context_of(1)}, FI_COMPLETION};
  struct fi_deferred_work* work = work_of(gate_of(p.b), 0, FI_OP_RECV, &receive);
  work->completion_cntr = *done;
  assert_ok(control(p.b, FI_QUEUE_WORK, work));
  CLOSE(*done);
  POST(fi_inject(p.a->ep, NULL, 0, p.a->peer));
  expect_completion(p.b->rx_cq, context_of(1));
}

TEST(counter_work_chains_as_far_as_it_goes) {
  enum { kLinks = 100000 };
  struct node* node = open_resources(OPTIONS());
  struct fid_cntr* chain = *extra_counter(node, FI_WAIT_NONE);
  struct fid_cntr* end = *extra_counter(node, FI_WAIT_NONE);
  struct fi_op_cntr step = {chain, 1};
  struct fi_deferred_work* links = blank(kLinks * sizeof *links);
  for (size_t i = 1; i < kLinks; ++i) {
    links[i] = (struct fi_deferred_work){
        .threshold = i, .triggering_cntr = chain, .op_type = FI_OP_CNTR_ADD, .op.cntr = &step};
    assert_ok(control(node, FI_QUEUE_WORK, &links[i]));
  }
  queue_counting(node, chain, kLinks, FI_OP_CNTR_SET, (struct fi_op_cntr){end, 42});
  assert_int_equal(fi_cntr_read(end), 0);
  assert_ok(fi_cntr_add(chain, 1));
  assert_int_equal(fi_cntr_read(end), 42);
  assert_int_equal(fi_cntr_read(chain), kLinks);
}

TEST(work_is_canceled_singly_by_counter_or_altogether) {
  struct node* node = open_resources(OPTIONS());
  struct fid_cntr* first = *extra_counter(node, FI_WAIT_NONE);
  struct fid_cntr* second = *extra_counter(node, FI_WAIT_NONE);
  struct fid_cntr* sum = *extra_counter(node, FI_WAIT_NONE);
  void* canceled = queue_counting(node, first, 1, FI_OP_CNTR_ADD, (struct fi_op_cntr){sum, 1});
  void* started = queue_counting(node, first, 1, FI_OP_CNTR_ADD, (struct fi_op_cntr){sum, 2});
  queue_counting(node, second, 1, FI_OP_CNTR_ADD, (struct fi_op_cntr){sum, 4});
  queue_counting(node, first, 2, FI_OP_CNTR_ADD, (struct fi_op_cntr){sum, 8});
  assert_ok(control(node, FI_CANCEL_WORK, canceled));
  assert_ok(control(node, FI_FLUSH_WORK, second));
  assert_ok(fi_cntr_add(first, 1));
  assert_ok(fi_cntr_add(second, 1));
  assert_returns(control(node, FI_CANCEL_WORK, started), -FI_ENOENT);
  assert_returns(fi_close(&sum->fid), -FI_EBUSY);
  assert_ok(control(node, FI_FLUSH_WORK, NULL));
  assert_ok(fi_cntr_add(first, 1));
  assert_int_equal(fi_cntr_read(sum), 2);
}

TEST(bad_work_is_refused) {
  struct node* node = open_resources(OPTIONS());
  struct fid_cntr* gate = *extra_counter(node, FI_WAIT_NONE);
  struct fi_op_cntr change = {gate, 1};
  struct fi_deferred_work* counted = work_of(gate, 1, FI_OP_CNTR_ADD, &change);
  counted->completion_cntr = gate;
  struct fi_deferred_work* refused[] = {NULL, counted, work_of(NULL, 1, FI_OP_CNTR_ADD, &change),
                                        work_of(gate, 1, FI_OP_SEND, NULL),
                                        work_of(gate, 1, FI_OP_SEND, &(struct fi_op_msg){0})};
  for (size_t i = 0; i < COUNT_OF(refused); ++i)
    assert_returns(control(node, FI_QUEUE_WORK, refused[i]), -FI_EINVAL);
  assert_returns(control(node, FI_QUEUE_WORK, work_of(gate, 1, 99, &change)), -FI_ENOSYS);
}
