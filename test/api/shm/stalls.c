// Local peers that take nothing out of their rings, and the canceling of what waits for them.
#include "../../seccomp.h"
#include "local.h"

/// It bounds the wait for the answer to a cancel. Settings are read when a node opens.
static void set_short_timeout(void) {
  set_variable("FI_WEFT_PEER_TIMEOUT", on_softnic() ? "1s" : "5s");
}

/// Sends with tag 0 until one doesn't complete, and returns that one. `count` gets all the others.
static struct message* fill_ring(struct node* node, fi_addr_t peer, size_t size, size_t* count) {
  for (*count = 0;; ++*count) {
    assert_in_range(*count, 0, 10000);
    struct message* send = post_send(node, peer, 0, size);
    struct completion completion;
    if (!poll_completion(node->tx_cq, &completion)) return send;
    assert_int_equal(completion.err, 0);
  }
}

static void use_every_operation(struct node* hub, fi_addr_t address, struct node* other) {
  FOR_EACH_PROTOCOL(size) {
    pass_message_to(hub, address, other, size);
    pass_message(other, hub, size);
  }
  // The longest atomic, in both directions, since its answer is as long.
  size_t count = 0;
  assert_ok(fi_fetch_atomicvalid(hub->ep, FI_UINT64, FI_SUM, &count));
  const size_t size = count * sizeof(uint64_t);
  for (int is_hubs = 0; is_hubs < 2; ++is_hubs) {
    struct node* from = is_hubs ? hub : other;
    const struct region* region = expose(is_hubs ? other : hub, size);
    char* old = patterned(size, 1);
    POST(fi_fetch_atomic(from->ep, patterned(size, 2), count, NULL, old, NULL,
                         is_hubs ? address : other->peer, region->address, region->key, FI_UINT64,
                         FI_SUM, old));
    expect_completion(from->tx_cq, old);
    assert_blank(old, size);
    assert_pattern(region->bytes, size, 2);
  }
}

static void receive_as_many_as_told(struct process* parent) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  meet(parent, node);
  exchange_each_protocol(node);
  synchronize(parent);
  size_t count = 0;
  hear(parent, count);
  while (count-- > 0) expect_received(post_receive(node, FI_ADDR_UNSPEC, 0, kInlineSize));
  expect_received(post_receive(node, FI_ADDR_UNSPEC, 1, kInlineSize));
  assert_int_equal(peek(node, FI_ADDR_UNSPEC, 0, 0, NULL).err, FI_ENOMSG);
}

LOCAL_TEST(only_traffic_to_a_stopped_peer_waits_and_it_can_be_cancelled) {
  struct node* hub = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  struct process* child = start_child(receive_as_many_as_told);
  meet(child, hub);
  exchange_each_protocol(hub);
  synchronize(child);
  stop_child(child);
  size_t count = 0;
  struct message* waiting[1 + COUNT_OF(kSizeOfEachProtocol)];
  waiting[0] = fill_ring(hub, hub->peer, kInlineSize, &count);
  for (size_t i = 1; i < COUNT_OF(waiting); ++i)
    waiting[i] = post_send(hub, hub->peer, 0, kSizeOfEachProtocol[i - 1]);

  struct node* other = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  use_every_operation(hub, link_to_hub(hub, other), other);
  for (size_t i = 0; i < COUNT_OF(waiting); ++i) {
    assert_ok(fi_cancel(&hub->ep->fid, waiting[i]));
    assert_int_equal(expect_error(hub->tx_cq, waiting[i], FI_ECANCELED).prov_errno,
                     FI_WEFT_E_CANCELED);
  }
  const struct message* last = post_send(hub, hub->peer, 1, kInlineSize);
  resume_child(child);
  tell(child, count);
  expect_sent(last);
  join_child(child);
}

LOCAL_TEST(a_peer_whose_injects_are_refused_keeps_no_other_waiting) {
  const struct pair pair = open_local_pair(OPTIONS(.caps = EVERY_CAPABILITY));
  struct node* other = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  const fi_addr_t address = link_to_hub(pair.a, other);
  pair.b->asleep = true;
  uint64_t count = 0;
  while (fi_tinject(pair.a->ep, &count, sizeof count, pair.a->peer, 0) == 0)
    assert_in_range(++count, 0, 1000000);
  use_every_operation(pair.a, address, other);
  pair.b->asleep = false;
  for (uint64_t i = 0, got = 0; i < count; ++i) {
    POST(fi_trecv(pair.b->ep, &got, sizeof got, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
    expect_completion(pair.b->rx_cq, NULL);
    assert_int_equal(got, i);
  }
}

LOCAL_TEST(peers_that_hold_all_of_the_senders_buffers_keep_no_other_waiting) {
  enum { kStalled = 10, kSize = 8000 };  // Each takes half of the buffers that are left.
  struct node* hub = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  struct node* stalled[kStalled];
  size_t counts[kStalled];
  for (size_t i = 0; i < kStalled; ++i) link_to_hub(hub, stalled[i] = open_node(OPTIONS()));
  for (size_t i = 0; i < kStalled; ++i) {
    stalled[i]->asleep = true;
    fill_ring(hub, i, kSize, &counts[i]);
  }
  assert_true(counts[kStalled - 1] <= 1);

  struct node* other = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  use_every_operation(hub, link_to_hub(hub, other), other);
  for (size_t i = kStalled; i-- > 0;) {
    stalled[i]->asleep = false;
    for (size_t j = 0; j <= counts[i]; ++j)
      expect_received(post_receive(stalled[i], FI_ADDR_UNSPEC, 0, kSize));
    expect_completions(hub->tx_cq, 1);
  }
}

LOCAL_TEST(the_buffers_of_a_dead_peer_come_back) {
  struct node* hub = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  size_t first = 0;
  for (int round = 0; round < 3; ++round) {
    struct process* child = start_local_peer(hub);
    stop_child(child);
    size_t count = 0;
    const struct message* waiting = fill_ring(hub, hub->peer, 8000, &count);
    if (round == 0) first = count;
    assert_true(count > first * 3 / 4);
    kill_child(child);
    expect_failure(hub->tx_cq, waiting);
    assert_ok(fi_av_remove(hub->av, &hub->peer, 1, 0));
  }
}

LOCAL_TEST(a_long_eager_send_completes_without_its_receiver_and_its_buffer_may_be_reused) {
  const size_t size = 100000;
  const struct pair pair = open_local_pair(OPTIONS());
  // From now on the sender knows that its memory can be read.
  pass_message(pair.a, pair.b, kRendezvousSize);
  pass_message(pair.a, pair.b, size);
  pair.b->asleep = true;
  const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, size);
  const struct message* send = post_send(pair.a, pair.a->peer, 1, size);
  expect_sent(send);
  memset(send->bytes, 1, size);
  CLOSE(pair.a->ep);
  expect_received(receive);
}

// The receiver reads the sender's memory without asking, and hasn't heard of the cancel.
LOCAL_TEST(a_cancelled_rendezvous_whose_buffer_is_reused_is_not_delivered_and_spares_the_others) {
  set_short_timeout();
  const struct pair pair = open_local_pair(OPTIONS());
  struct message* send = post_send(pair.a, pair.a->peer, 1, kRendezvousSize);
  const struct message* spared = post_send(pair.a, pair.a->peer, 2, kRendezvousSize);
  await_unmatched(pair.b, 2);
  pair.b->asleep = true;
  size_t count = 0;
  fill_ring(pair.a, pair.a->peer, kInlineSize, &count);
  assert_ok(fi_cancel(&pair.a->ep->fid, send));
  assert_int_equal(expect_error(pair.a->tx_cq, send, FI_ECANCELED).prov_errno,
                   FI_WEFT_E_FATE_UNKNOWN);
  memset(send->bytes, 1, send->size);

  pair.a->asleep = true;
  pair.b->asleep = false;
  const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kRendezvousSize);
  expect_no_completion(pair.b->rx_cq);
  pair.a->asleep = false;
  expect_error(pair.b->rx_cq, receive, FI_ECANCELED);
  assert_blank(receive->bytes, receive->size);
  expect_completions(pair.a->tx_cq, 1);
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 2, kRendezvousSize));
  expect_sent(spared);
}

LOCAL_TEST(the_rendezvous_of_a_closed_endpoint_is_not_read_from_its_reused_buffer) {
  set_variable("FI_WEFT_LINGER", "100ms");
  const struct pair pair = open_local_pair(OPTIONS());
  struct message* send = post_send(pair.a, pair.a->peer, 1, kRendezvousSize);
  await_unmatched(pair.b, 1);
  struct fi_context claim;
  assert_int_equal(peek(pair.b, FI_ADDR_UNSPEC, 1, FI_CLAIM, &claim).err, 0);
  CLOSE(pair.a->ep);
  memset(send->bytes, 1, send->size);
  const struct iovec part = {blank(kRendezvousSize), kRendezvousSize};
  POST(fi_trecvmsg(pair.b->ep, &(struct fi_msg_tagged){&part, NULL, 1, .context = &claim},
                   FI_CLAIM));
  expect_failure(pair.b->rx_cq, &claim);
  assert_blank(part.iov_base, part.iov_len);
}

/// The cancel comes after `turns` turns of each end. The receive takes that send, or else the next.
static void race_cancels(struct process* parent) {
  bool may_read = false;
  hear(parent, may_read);
  if (!may_read) assert_ok(deny_system_call(SYS_process_vm_readv));
  const struct pair pair = open_local_pair(OPTIONS());
  for (uint64_t turns = 0; turns < 12; ++turns) {
    const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, turns, MIB);
    struct message* send = post_send(pair.a, pair.a->peer, turns, MIB);
    for (uint64_t i = 0; i < turns; ++i) fi_cq_read((i % 2 ? pair.b : pair.a)->rx_cq, NULL, 0);
    assert_ok(fi_cancel(&pair.a->ep->fid, send));
    const struct completion outcome = next_completion(pair.a->tx_cq);
    memset(send->bytes, 1, send->size);
    if (outcome.err) expect_sent(post_send(pair.a, pair.a->peer, turns, MIB));
    expect_received(receive);
    assert_int_equal(peek(pair.b, FI_ADDR_UNSPEC, turns, 0, NULL).err, FI_ENOMSG);
  }
}

LOCAL_TEST(either_the_cancel_or_the_message_succeeds_with_one_copy_or_two) {
  for (int may_read = 0; may_read < 2; ++may_read) {
    struct process* child = start_child(race_cancels);
    tell(child, (bool){may_read});
    join_child(child);
  }
}

LOCAL_TEST(a_first_send_is_not_timed_out_by_its_senders_own_computing) {
  set_short_timeout();
  const struct pair pair = open_pair(OPTIONS());
  const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kInlineSize);
  pair.a->asleep = true;
  const struct message* send = post_send(pair.a, pair.a->peer, 1, kInlineSize);
  drive_for(on_softnic() ? 1300 : 5500);
  expect_sent(send);
  expect_received(receive);
  assert_sessions(pair.a, 1, 0);
}
