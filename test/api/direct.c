// The data calls of a plain MSG endpoint.
#include "support.h"
#include "support/connected.h"

enum { kSmall = 16, kLarge = 8192 };

static const uint64_t kAllLocal = FI_SEND | FI_RECV | FI_READ | FI_WRITE;

static struct region* source(struct node* node, size_t size, uint64_t seed) {
  return register_memory(node, patterned(size, seed), size, kAllLocal);
}

static struct region* sink(struct node* node, size_t size) {
  return register_memory(node, blank(size), size, kAllLocal);
}

static void receive_into(struct node* node, struct region* region, size_t number) {
  POST(fi_recv(node->ep, region->bytes, region->size, region->desc, 0, context_of(number)));
}

static ssize_t send_with(struct node* node, struct region* region, size_t number, uint64_t flags) {
  const struct iovec piece = {region->bytes, region->size};
  const struct fi_msg message = {&piece, &region->desc, 1, 0, context_of(number), 42};
  return fi_sendmsg(node->ep, &message, flags);
}

static ssize_t receive_with(struct node* node, struct region* region, size_t number,
                            uint64_t flags) {
  const struct iovec piece = {region->bytes, region->size};
  const struct fi_msg message = {&piece, &region->desc, 1, 0, context_of(number), 0};
  return fi_recvmsg(node->ep, &message, flags);
}

static struct fi_msg_rma rma_message(struct region* local, struct region* remote, size_t number) {
  struct iovec* piece = blank(sizeof *piece);
  struct fi_rma_iov* target = blank(sizeof *target);
  *piece = (struct iovec){local->bytes, local->size};
  *target = (struct fi_rma_iov){remote->address, local->size, remote->key};
  return (struct fi_msg_rma){piece, &local->desc, 1, 0, target, 1, context_of(number), 0};
}

static void ask_for_short_queues(struct fi_info* hints) {
  ask_for_direct(hints);
  hints->tx_attr->size = hints->rx_attr->size = 8;
}

static struct options short_queues(void) {
  struct options options = direct_options();
  options.adjust = ask_for_short_queues;
  return options;
}

static void send_every_size(enum fi_threading threading) {
  struct options options = direct_options();
  options.threading = threading;
  const struct pair pair = open_pair(options);
  const size_t inject = pair.a->info->tx_attr->inject_size;
  const size_t sizes[] = {0, 1, inject, inject + 1, kLarge, MIB};
  struct region* in = sink(pair.b, MIB + 1);
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    struct region* out = source(pair.a, sizes[i] + 1, i);
    receive_into(pair.b, in, i);
    POST(fi_send(pair.a->ep, out->bytes, sizes[i], out->desc, 0, context_of(i)));
    const struct completion received = expect_completion(pair.b->rx_cq, context_of(i));
    assert_int_equal(received.flags, FI_MSG | FI_RECV);
    assert_int_equal(received.len, sizes[i]);
    assert_pattern(in->bytes, sizes[i], i);
    assert_blank(in->bytes + sizes[i], 1);
    assert_int_equal(expect_completion(pair.a->tx_cq, context_of(i)).flags, FI_MSG | FI_SEND);
  }
}

TEST(messages_of_every_size_arrive_with_a_lock) { send_every_size(FI_THREAD_SAFE); }
TEST(messages_of_every_size_arrive_without_a_lock) { send_every_size(FI_THREAD_DOMAIN); }

TEST(an_empty_message_needs_no_buffer) {
  const struct pair pair = open_pair(direct_options());
  POST(fi_recv(pair.b->ep, NULL, 0, NULL, 0, context_of(1)));
  POST(fi_recvv(pair.b->ep, NULL, NULL, 0, 0, context_of(2)));
  POST(fi_sendv(pair.a->ep, NULL, NULL, 0, 0, context_of(1)));
  POST(fi_send(pair.a->ep, NULL, 0, NULL, 0, context_of(2)));
  assert_int_equal(expect_completion(pair.b->rx_cq, context_of(1)).len, 0);
  assert_int_equal(expect_completion(pair.b->rx_cq, context_of(2)).len, 0);
  expect_completions(pair.a->tx_cq, 2);
}

TEST(pieces_are_gathered_and_scattered) {
  const struct pair pair = open_pair(direct_options());
  const size_t sizes[] = {kSmall, kLarge};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    const size_t size = sizes[i];
    struct region* out = source(pair.a, size, i);
    struct region* first = sink(pair.b, 3);
    struct region* rest = sink(pair.b, size - 3);
    const struct iovec in[] = {{first->bytes, 3}, {NULL, 0}, {rest->bytes, size - 3}};
    void* in_descriptors[] = {first->desc, NULL, rest->desc};
    const struct iovec pieces[] = {{out->bytes, 5}, {out->bytes + 5, size - 5}};
    void* descriptors[] = {out->desc, out->desc};
    POST(fi_recvv(pair.b->ep, in, in_descriptors, 3, 0, context_of(i)));
    POST(fi_sendv(pair.a->ep, pieces, descriptors, 2, 0, context_of(i)));
    assert_int_equal(expect_completion(pair.b->rx_cq, context_of(i)).len, size);
    assert_memory_equal(first->bytes, out->bytes, 3);
    assert_memory_equal(rest->bytes, out->bytes + 3, size - 3);
  }
}

TEST(cq_data_comes_only_with_the_calls_that_carry_it) {
  const struct pair pair = open_pair(direct_options());
  struct region* out = source(pair.a, kSmall, 1);
  struct region* in = sink(pair.b, kSmall);
  for (size_t i = 0; i < 5; ++i) receive_into(pair.b, in, i);
  POST(fi_senddata(pair.a->ep, out->bytes, kSmall, out->desc, 0x01020304, 0, NULL));
  POST(fi_injectdata(pair.a->ep, out->bytes, kSmall, 0xfffffffe, 0));
  POST(send_with(pair.a, out, 0, FI_REMOTE_CQ_DATA));
  POST(send_with(pair.a, out, 0, 0));
  POST(fi_inject(pair.a->ep, out->bytes, kSmall, 0));
  const uint64_t data[] = {0x01020304, 0xfffffffe, 42, 0, 0};
  for (size_t i = 0; i < COUNT_OF(data); ++i) {
    const struct completion received = expect_completion(pair.b->rx_cq, context_of(i));
    assert_int_equal(received.flags, FI_MSG | FI_RECV | (data[i] ? FI_REMOTE_CQ_DATA : 0));
    if (data[i]) assert_int_equal(received.data, data[i]);
  }
}

TEST(an_injected_buffer_is_free_at_once_even_with_more_to_come) {
  const struct pair pair = open_pair(direct_options());
  struct region* out = source(pair.a, kSmall, 1);
  struct region* in = sink(pair.b, kSmall);
  POST(send_with(pair.a, out, 1, FI_INJECT | FI_MORE));
  memset(out->bytes, 0, kSmall);
  receive_into(pair.b, in, 1);
  expect_completion(pair.b->rx_cq, context_of(1));
  assert_pattern(in->bytes, kSmall, 1);
  expect_completion(pair.a->tx_cq, context_of(1));
}

TEST(injects_reclaim_their_slots_without_a_cq_read) {
  const struct pair pair = open_pair(short_queues());
  pair.a->asleep = true;
  struct region* in = sink(pair.b, sizeof(size_t));
  for (size_t i = 0; i < 100; ++i) {
    receive_into(pair.b, in, i);
    POST(fi_inject(pair.a->ep, &i, sizeof i, 0));
    expect_completion(pair.b->rx_cq, context_of(i));
    assert_memory_equal(in->bytes, &i, sizeof i);
  }
  expect_no_completion(pair.a->tx_cq);
}

TEST(a_queue_takes_as_much_as_its_size_and_then_asks_to_try_again) {
  const struct pair pair = open_pair(short_queues());
  struct region* out = source(pair.a, kSmall, 1);
  struct region* in = sink(pair.b, kSmall);
  struct region* unused = sink(pair.a, kSmall);
  const size_t size = pair.a->info->tx_attr->size;
  for (size_t i = 0; i < size; ++i) {
    assert_ok(send_with(pair.a, out, i, 0));
    assert_ok(receive_with(pair.a, unused, i, 0));
  }
  assert_returns(send_with(pair.a, out, size, 0), -FI_EAGAIN);
  assert_returns(receive_with(pair.a, unused, size, 0), -FI_EAGAIN);
  for (size_t i = 0; i < size; ++i) receive_into(pair.b, in, i);
  for (size_t i = 0; i < size; ++i) expect_completion(pair.a->tx_cq, context_of(i));
}

TEST(only_the_chosen_operations_complete_but_all_are_counted) {
  struct options options = direct_options();
  options.selective = options.counters = true;
  const struct pair pair = open_pair(options);
  struct region* out = source(pair.a, kSmall, 1);
  struct region* in = sink(pair.b, kSmall);
  struct region* target = expose(pair.b, kSmall);
  for (size_t i = 0; i < 4; ++i) POST(receive_with(pair.b, in, i, i == 2 ? FI_COMPLETION : 0));
  POST(send_with(pair.a, out, 0, 0));
  POST(send_with(pair.a, out, 1, FI_COMPLETION));
  POST(fi_send(pair.a->ep, out->bytes, kSmall, out->desc, 0, context_of(2)));
  POST(fi_inject(pair.a->ep, out->bytes, kSmall, 0));
  POST(fi_inject_write(pair.a->ep, out->bytes, kSmall, 0, target->address, target->key));
  expect_count(pair.a->counters.write, 1);
  POST(fi_read(pair.a->ep, out->bytes, kSmall, out->desc, 0, target->address, target->key, NULL));
  expect_count(pair.a->counters.read, 1);
  expect_count(pair.a->counters.send, 4);
  expect_count(pair.b->counters.recv, 4);
  expect_completion(pair.a->tx_cq, context_of(1));
  expect_completion(pair.b->rx_cq, context_of(2));
  expect_no_completion(pair.a->tx_cq);
  expect_no_completion(pair.b->rx_cq);
}

TEST(a_chain_keeps_its_order_and_goes_out_even_if_nothing_follows) {
  enum { kCount = 40 };
  const struct pair pair = open_pair(direct_options());
  struct region* in[kCount];
  for (size_t i = 0; i < kCount; ++i) receive_into(pair.b, in[i] = sink(pair.b, kLarge), i);
  for (size_t i = 0; i < kCount; ++i)
    POST(send_with(pair.a, source(pair.a, i % 2 ? kSmall : kLarge, i), i, i == 20 ? 0 : FI_MORE));
  for (size_t i = 0; i < kCount; ++i) {
    expect_completion(pair.a->tx_cq, context_of(i));
    assert_pattern(in[i]->bytes, expect_completion(pair.b->rx_cq, context_of(i)).len, i);
  }
}

TEST(a_receive_cannot_be_canceled_and_says_so) {
  const struct pair pair = open_pair(direct_options());
  receive_into(pair.b, sink(pair.b, kSmall), 1);
  assert_returns(fi_cancel(&pair.b->ep->fid, context_of(1)), -FI_ENOSYS);
}

TEST(every_write_call_lands) {
  const struct pair pair = open_pair(direct_options());
  struct fid_ep* ep = pair.a->ep;
  struct region* out = source(pair.a, kLarge, 1);
  struct region* targets[4];
  for (size_t i = 0; i < COUNT_OF(targets); ++i) targets[i] = expose(pair.b, kLarge);
  const struct iovec pieces[] = {{out->bytes, 5}, {out->bytes + 5, kLarge - 5}};
  void* descriptors[] = {out->desc, out->desc};
  const struct fi_msg_rma message = rma_message(out, targets[3], 3);
  POST(fi_inject_write(ep, out->bytes, kSmall, 0, targets[0]->address, targets[0]->key));
  POST(fi_write(ep, out->bytes, kLarge, out->desc, 0, targets[1]->address, targets[1]->key,
                context_of(1)));
  POST(fi_writev(ep, pieces, descriptors, 2, 0, targets[2]->address, targets[2]->key,
                 context_of(2)));
  POST(fi_writemsg(ep, &message, FI_DELIVERY_COMPLETE));
  for (size_t i = 1; i < COUNT_OF(targets); ++i) {
    assert_int_equal(expect_completion(pair.a->tx_cq, context_of(i)).flags, FI_RMA | FI_WRITE);
    assert_pattern(targets[i]->bytes, kLarge, 1);
  }
  assert_pattern(targets[0]->bytes, kSmall, 1);
  assert_blank(targets[0]->bytes + kSmall, kLarge - kSmall);
  expect_no_completion(pair.b->rx_cq);
}

TEST(every_read_call_fetches_from_either_end) {
  const struct pair pair = open_pair(direct_options());
  struct node* const ends[] = {pair.a, pair.b};
  for (size_t end = 0; end < 2; ++end) {
    struct node* reader = ends[end];
    struct region* from = expose(ends[1 - end], kLarge);
    fill_pattern(from->bytes, kLarge, end);
    struct region* in[] = {sink(reader, kSmall), sink(reader, kLarge), sink(reader, kLarge)};
    const struct iovec pieces[] = {{in[1]->bytes, 5}, {in[1]->bytes + 5, kLarge - 5}};
    void* descriptors[] = {in[1]->desc, in[1]->desc};
    const struct fi_msg_rma message = rma_message(in[2], from, 2);
    POST(fi_read(reader->ep, in[0]->bytes, kSmall, in[0]->desc, 0, from->address, from->key,
                 context_of(0)));
    POST(fi_readv(reader->ep, pieces, descriptors, 2, 0, from->address, from->key, context_of(1)));
    POST(fi_readmsg(reader->ep, &message, 0));
    for (size_t i = 0; i < COUNT_OF(in); ++i) {
      assert_int_equal(expect_completion(reader->tx_cq, context_of(i)).flags, FI_RMA | FI_READ);
      assert_pattern(in[i]->bytes, in[i]->size, end);
    }
  }
}

TEST(a_write_with_cq_data_uses_a_receive_and_always_gets_an_entry) {
  struct options options = direct_options();
  options.selective = options.counters = true;
  const struct pair pair = open_pair(options);
  struct region* out = source(pair.a, kLarge, 1);
  struct region* in = sink(pair.b, kSmall);
  struct region* target = expose(pair.b, kLarge);
  receive_into(pair.b, in, 1);
  receive_into(pair.b, in, 2);
  POST(fi_writedata(pair.a->ep, out->bytes, kLarge, out->desc, 1, 0, target->address, target->key,
                    NULL));
  POST(fi_inject_writedata(pair.a->ep, out->bytes, kSmall, 2, 0, target->address, target->key));
  for (size_t i = 1; i <= 2; ++i) {
    const struct completion entry = expect_completion(pair.b->rx_cq, context_of(i));
    assert_int_equal(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    assert_int_equal(entry.data, i);
    assert_pattern(target->bytes, kLarge, 1);
  }
  assert_blank(in->bytes, kSmall);
  assert_int_equal(fi_cntr_read(pair.b->counters.recv), 0);
}

static void ask_for_fences(struct fi_info* hints) {
  ask_for_direct(hints);
  hints->caps |= FI_FENCE;
}

TEST(a_fenced_write_waits_for_the_read_before_it) {
  struct options options = direct_options();
  options.adjust = ask_for_fences;
  const struct pair pair = open_pair(options);
  struct region* target = expose(pair.b, MIB);
  fill_pattern(target->bytes, MIB, 1);
  struct region* in = sink(pair.a, MIB);
  const struct fi_msg_rma read = rma_message(in, target, 1);
  const struct fi_msg_rma write = rma_message(source(pair.a, MIB, 2), target, 2);
  POST(fi_readmsg(pair.a->ep, &read, FI_MORE));
  POST(fi_writemsg(pair.a->ep, &write, FI_FENCE));
  expect_completions(pair.a->tx_cq, 2);
  assert_pattern(in->bytes, MIB, 1);
  assert_pattern(target->bytes, MIB, 2);
}

TEST(a_wrong_call_is_refused_and_costs_nothing) {
  const struct pair pair = open_pair(direct_options());
  struct fid_ep* ep = pair.a->ep;
  const struct fi_info* info = pair.a->info;
  struct region* out = source(pair.a, kLarge, 1);
  struct region* send_only = register_memory(pair.a, blank(kLarge), kLarge, FI_SEND);
  struct region* target = expose(pair.b, kLarge);
  struct region* in = sink(pair.b, kLarge);
  receive_into(pair.b, in, 1);
  receive_into(pair.b, in, 2);
  POST(send_with(pair.a, out, 1, 0));

  assert_returns(send_with(pair.a, out, 0, 1ULL << 60), -FI_EBADFLAGS);
  assert_returns(send_with(pair.a, out, 0, FI_PEEK), -FI_EBADFLAGS);
  assert_returns(send_with(pair.a, out, 0, FI_COMMIT_COMPLETE), -FI_EBADFLAGS);
  assert_returns(send_with(pair.a, out, 0, FI_MULTICAST), -FI_EOPNOTSUPP);
  assert_returns(receive_with(pair.a, out, 0, FI_MULTI_RECV), -FI_EOPNOTSUPP);
  assert_returns(fi_tinject(ep, "x", 1, 0, 0), -FI_EOPNOTSUPP);
  assert_returns(fi_inject_atomic(ep, "x", 1, 0, 0, 0, FI_UINT8, FI_SUM), -FI_EOPNOTSUPP);
  assert_returns(send_with(pair.a, out, 0, FI_INJECT), -FI_EMSGSIZE);
  assert_returns(fi_inject(ep, out->bytes, info->tx_attr->inject_size + 1, 0), -FI_EMSGSIZE);
  assert_returns(fi_send(ep, out->bytes, info->ep_attr->max_msg_size + 1, out->desc, 0, NULL),
                 -FI_EMSGSIZE);
  assert_returns(fi_send(ep, out->bytes, kLarge, NULL, 0, NULL), -FI_EINVAL);
  assert_returns(fi_recv(ep, out->bytes, kLarge, NULL, 0, NULL), -FI_EINVAL);
  assert_returns(fi_send(ep, out->bytes + 1, kLarge, out->desc, 0, NULL), -FI_EACCES);
  assert_returns(fi_recv(ep, out->bytes + 1, kLarge, out->desc, 0, NULL), -FI_EACCES);
  assert_returns(receive_with(pair.a, send_only, 0, 0), -FI_EACCES);
  const struct iovec pieces[8] = {0};
  assert_returns(fi_sendv(ep, pieces, NULL, info->tx_attr->iov_limit + 1, 0, NULL), -FI_EINVAL);
  assert_returns(fi_recvv(ep, pieces, NULL, info->rx_attr->iov_limit + 1, 0, NULL), -FI_EINVAL);
  assert_returns(fi_sendv(ep, NULL, NULL, 1, 0, NULL), -FI_EINVAL);
  struct fi_msg_rma message = rma_message(out, target, 0);
  const struct fi_rma_iov halves[] = {{target->address, kLarge / 2, target->key},
                                      {target->address, kLarge / 2, target->key}};
  message.rma_iov = halves;
  for (message.rma_iov_count = 0; message.rma_iov_count <= 2; ++message.rma_iov_count)
    assert_returns(fi_writemsg(ep, &message, 0), -FI_EINVAL);
  assert_returns(fi_inject_write(ep, "x", 1, 0, target->address, target->key | 1ULL << 32),
                 -FI_EKEYREJECTED);

  POST(send_with(pair.a, out, 2, 0));
  for (size_t i = 1; i <= 2; ++i) {
    expect_completion(pair.a->tx_cq, context_of(i));
    expect_completion(pair.b->rx_cq, context_of(i));
  }
  expect_no_completion(pair.a->rx_cq);
  assert_blank(target->bytes, kLarge);
}

TEST(an_endpoint_transfers_nothing_until_it_is_enabled) {
  struct options options = direct_options();
  options.disabled = true;
  struct node* node = open_node(options);
  assert_returns(receive_with(node, sink(node, kSmall), 0, 0), -FI_EOPBADSTATE);
  assert_returns(fi_inject(node->ep, "x", 1, 0), -FI_EOPBADSTATE);
}

TEST(an_endpoint_keeps_to_the_direction_that_it_asked_for) {
  struct options sender = direct_options();
  struct options receiver = direct_options();
  sender.caps = FI_MSG | FI_SEND;
  receiver.caps = FI_MSG | FI_RECV;
  const struct pair pair = open_unlike_pair(sender, receiver);
  assert_returns(receive_with(pair.a, sink(pair.a, kSmall), 0, 0), -FI_EOPNOTSUPP);
  assert_returns(fi_inject(pair.b->ep, "x", 1, 0), -FI_EOPNOTSUPP);
  assert_returns(fi_inject_write(pair.a->ep, "x", 1, 0, 0, 0), -FI_EOPNOTSUPP);
  receive_into(pair.b, sink(pair.b, kSmall), 1);
  POST(fi_inject(pair.a->ep, "x", 1, 0));
  expect_completion(pair.b->rx_cq, context_of(1));
}

TEST(a_write_without_the_right_fails_and_ends_the_connection) {
  const struct pair pair = open_pair(direct_options());
  struct region* out = source(pair.a, kLarge, 1);
  struct region* open = expose(pair.b, kLarge);
  struct region* read_only = register_memory(pair.b, blank(kLarge), kLarge, FI_REMOTE_READ);
  receive_into(pair.a, sink(pair.a, kSmall), 9);
  const struct fi_msg_rma messages[] = {rma_message(out, open, 0), rma_message(out, read_only, 1),
                                        rma_message(out, open, 2)};
  for (size_t i = 0; i < COUNT_OF(messages); ++i)
    assert_ok(fi_writemsg(pair.a->ep, &messages[i], i < 2 ? FI_MORE : 0));
  expect_completion(pair.a->tx_cq, context_of(0));
  const struct completion failure = expect_error(pair.a->tx_cq, context_of(1), FI_EACCES);
  assert_int_equal(failure.prov_errno, FI_WEFT_E_REMOTE_ACCESS);
  assert_int_equal(failure.flags, FI_RMA | FI_WRITE);
  expect_error(pair.a->tx_cq, context_of(2), FI_ECANCELED);
  expect_error(pair.a->rx_cq, context_of(9), FI_ECANCELED);
  expect_event(pair.a->eq, FI_SHUTDOWN);
  expect_event(pair.b->eq, FI_SHUTDOWN);
  assert_blank(read_only->bytes, kLarge);
  expect_no_completion(pair.a->tx_cq);
}

TEST(a_message_too_long_for_its_receive_fails_at_both_ends) {
  const struct pair pair = open_pair(direct_options());
  struct region* in = sink(pair.b, kLarge);
  POST(fi_recv(pair.b->ep, in->bytes, kSmall, in->desc, 0, context_of(1)));
  POST(send_with(pair.a, source(pair.a, kLarge, 1), 1, 0));
  expect_failure(pair.b->rx_cq, context_of(1));
  expect_failure(pair.a->tx_cq, context_of(1));
  assert_blank(in->bytes + kSmall, kLarge - kSmall);
  expect_event(pair.a->eq, FI_SHUTDOWN);
  expect_event(pair.b->eq, FI_SHUTDOWN);
}

TEST(a_receive_posted_after_the_peer_has_left_is_canceled) {
  const struct pair pair = open_pair(direct_options());
  struct region* in = sink(pair.b, kSmall);
  pair.b->asleep = true;
  CLOSE(pair.a->ep);
  expect_event(pair.b->eq, FI_SHUTDOWN);
  // Once before the data path has heard, and once after.
  for (size_t i = 0; i < 2; ++i) {
    receive_into(pair.b, in, i);
    expect_error(pair.b->rx_cq, context_of(i), FI_ECANCELED);
  }
}

TEST(shutdown_reports_each_send_once_however_often_the_queue_has_turned) {
  const struct pair pair = open_pair(short_queues());
  struct region* out = source(pair.a, kSmall, 1);
  struct region* in = sink(pair.b, kSmall);
  for (size_t i = 0; i < 20; ++i) {
    receive_into(pair.b, in, i);
    POST(send_with(pair.a, out, i, 0));
    expect_completion(pair.a->tx_cq, context_of(i));
  }
  POST(send_with(pair.a, out, 20, 0));
  assert_ok(fi_shutdown(pair.a->ep, 0));
  expect_error(pair.a->tx_cq, context_of(20), FI_ECANCELED);
  expect_no_completion(pair.a->tx_cq);
}

enum { kInjects = 5 };

static struct node* call_and_inject(struct process* parent) {
  struct name name;
  hear(parent, name);
  struct node* node = open_caller(direct_options(), &name, NULL, 0);
  expect_event(node->eq, FI_CONNECTED);
  for (size_t i = 0; i < kInjects; ++i) POST(fi_inject(node->ep, &i, sizeof i, 0));
  synchronize(parent);
  return node;
}

static void inject_and_close(struct process* parent) {
  struct node* node = call_and_inject(parent);
  CLOSE(node->ep);
}

static void inject_and_exit(struct process* parent) {
  call_and_inject(parent);
  exit(0);
}

static struct node* accept_injector(struct process* child) {
  struct node* node = open_listener(direct_options());
  const struct name name = name_of(node);
  tell(child, name);
  accept_caller(node);
  expect_event(node->eq, FI_CONNECTED);
  return node;
}

static void take_injects_late(void (*injector)(struct process*)) {
  struct process* child = start_child(injector);
  struct node* node = accept_injector(child);
  synchronize(child);
  expect_no_event(node->eq);
  struct region* in = sink(node, sizeof(size_t));
  for (size_t i = 0; i < kInjects; ++i) {
    receive_into(node, in, i);
    expect_completion(node->rx_cq, context_of(i));
    assert_memory_equal(in->bytes, &i, sizeof i);
  }
  expect_event(node->eq, FI_SHUTDOWN);
  join_child(child);
}

TEST(closing_waits_until_the_peer_has_taken_the_injects) { take_injects_late(inject_and_close); }

TEST(exiting_waits_until_the_peer_has_taken_the_injects) { take_injects_late(inject_and_exit); }

/// Returns once the child's exit() is waiting for us to take its injects.
static struct node* accept_exiting_injector(struct process* child) {
  struct node* node = accept_injector(child);
  synchronize(child);
  await_sleep_in_exit(child);
  return node;
}

static int parent_socket;

static long close_when_told(void* ep) {
  char token = 0;
  if (recv(parent_socket, &token, 1, 0) != 1) return -1;
  fi_close(ep);
  return send(parent_socket, &token, 1, MSG_NOSIGNAL);
}

static void exit_beside_a_thread_that_closes(struct process* parent) {
  call_and_inject(parent);
  parent_socket = parent->socket;
  pthread_detach(thread_of(start_worker(close_when_told, open_pair(direct_options()).a->ep)));
  exit_watched(parent);
}

// Or exit would go on to use the endpoint that the thread had freed.
TEST(another_threads_close_waits_until_exit_has_done_with_the_endpoints) {
  struct process* child = start_child(exit_beside_a_thread_that_closes);
  struct node* node = accept_exiting_injector(child);
  char token = 0;
  tell(child, token);
  drive_for(200);
  assert_int_equal(recv(child->socket, &token, 1, MSG_DONTWAIT), -1);
  assert_ok(fi_shutdown(node->ep, 0));
  join_child(child);
}

static void exit_with_a_receive_posted(struct process* parent) {
  struct node* node = call_and_inject(parent);
  receive_into(node, sink(node, kSmall), 0);
  exit_watched(parent);
}

TEST(a_message_does_not_land_in_a_buffer_of_a_process_that_is_exiting) {
  struct process* child = start_child(exit_with_a_receive_posted);
  struct node* node = accept_exiting_injector(child);
  POST(send_with(node, source(node, kSmall, 1), 1, 0));
  expect_failure(node->tx_cq, context_of(1));
  join_child(child);
}

TEST(two_ends_that_close_with_untaken_injects_dont_wait_for_each_other) {
  struct process* child = start_child(inject_and_close);
  struct node* node = accept_injector(child);
  POST(fi_inject(node->ep, "x", 1, 0));
  synchronize(child);
  CLOSE(node->ep);
  join_child(child);
}

TEST(the_linger_setting_bounds_the_wait_for_injects) {
  capture_log();
  set_variable("FI_WEFT_LINGER", "0");
  const struct pair pair = open_pair(direct_options());
  POST(fi_inject(pair.a->ep, "x", 1, 0));
  CLOSE(pair.a->ep);
  expect_logged("within FI_WEFT_LINGER");
  expect_event(pair.b->eq, FI_SHUTDOWN);
}

static void answer_one_message(struct process* parent) {
  struct name name;
  hear(parent, name);
  struct options options = direct_options();
  options.wait = FI_WAIT_UNSPEC;
  struct node* node = open_caller(options, &name, NULL, 0);
  receive_into(node, sink(node, kSmall), 1);
  struct fi_cq_tagged_entry entry;
  assert_returns(fi_cq_sread(node->rx_cq, &entry, 1, NULL, 60000), 1);
  POST(fi_inject(node->ep, "pong", 4, 0));
}

TEST(blocking_reads_wake_for_a_message) {
  struct options options = direct_options();
  options.wait = FI_WAIT_UNSPEC;
  struct node* node = open_listener(options);
  struct process* child = start_child(answer_one_message);
  const struct name name = name_of(node);
  tell(child, name);
  accept_caller(node);
  expect_event(node->eq, FI_CONNECTED);
  struct region* in = sink(node, kSmall);
  receive_into(node, in, 1);
  struct fi_cq_tagged_entry entry;
  assert_returns(fi_cq_sread(node->rx_cq, &entry, 1, NULL, 20), -FI_EAGAIN);
  POST(fi_inject(node->ep, "ping", 4, 0));
  assert_returns(fi_cq_sread(node->rx_cq, &entry, 1, NULL, 60000), 1);
  assert_string_equal(in->bytes, "pong");
  join_child(child);
}
