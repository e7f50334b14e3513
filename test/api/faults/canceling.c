// fi_cancel of a send that has started: both ends must agree on its fate.
#include "../support/faults.h"
#include "../support/traffic.h"

static void cancel(struct message* message) {
  assert_ok(fi_cancel(&message->node->ep->fid, message));
}

/// The buffer is the application's again, and it reuses it.
static void expect_unknown_fate(struct message* send) {
  assert_int_equal(expect_error(send->node->tx_cq, send, FI_ECANCELED).prov_errno,
                   FI_WEFT_E_FATE_UNKNOWN);
  memset(send->bytes, 1, send->size);
}

/// Long enough for a link to come up on a busy machine.
static void set_short_timeout(void) {
  set_variable("FI_WEFT_PEER_TIMEOUT", on_softnic() ? "700ms" : "3s");
}

ENGINE_TEST(a_send_that_was_received_is_not_cancelled_though_the_news_is_behind_other_messages) {
  const struct pair pair = open_linked_pair(OPTIONS(.type = type));
  pair.a->asleep = true;
  struct message* send = post_send(pair.a, pair.a->peer, 1, MIB);
  // A MSG endpoint has fewer buffers, and so has a link with a receive queue of its own.
  const int count = (type == FI_EP_RDM ? 100 : 40) / (links_own_their_receives() ? 4 : 1);
  for (int i = 0; i < count; ++i) POST(fi_tinject(pair.b->ep, "", 1, pair.b->peer, 2));
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 1, MIB));
  cancel(send);
  expect_sent(send);
}

TEST(a_cancel_is_not_timed_out_while_its_answer_waits_to_be_polled) {
  set_short_timeout();
  const struct pair pair = open_linked_pair(OPTIONS());
  pair.a->asleep = true;
  struct message* send = post_send(pair.a, pair.a->peer, 1, MIB);
  cancel(send);
  for (int left = links_own_their_receives() ? 40 : 100; left != 0; --left)
    POST(fi_tinject(pair.b->ep, "", 1, pair.b->peer, 2));
  drive_for(on_softnic() ? 1000 : 3000);
  assert_int_equal(expect_error(pair.a->tx_cq, send, FI_ECANCELED).prov_errno, FI_WEFT_E_CANCELED);
}

/// The cancel comes after `steps` turns of each end. The receive takes either that send, or else
/// the next one.
static void race(const struct pair* pair, uint64_t tag, uint64_t steps, bool posts_late) {
  struct message* receive = posts_late ? NULL : post_receive(pair->b, FI_ADDR_UNSPEC, tag, MIB);
  struct message* send = post_send(pair->a, pair->a->peer, tag, MIB);
  for (uint64_t i = 0; i < steps; ++i) fi_cq_read((i % 2 ? pair->a : pair->b)->rx_cq, NULL, 0);
  cancel(send);
  if (steps % 2) drive_all();
  if (posts_late) receive = post_receive(pair->b, FI_ADDR_UNSPEC, tag, MIB);
  const struct completion outcome = next_completion(pair->a->tx_cq);
  assert_ptr_equal(outcome.context, send);
  memset(send->bytes, 1, send->size);
  if (outcome.err) {
    assert_int_equal(outcome.prov_errno, FI_WEFT_E_CANCELED);
    assert_blank(receive->bytes, receive->size);
    expect_sent(post_send(pair->a, pair->a->peer, tag, MIB));
  }
  expect_received(receive);
  assert_int_equal(peek(pair->b, FI_ADDR_UNSPEC, tag, 0, NULL).err, FI_ENOMSG);
}

TEST(either_the_cancel_or_the_message_succeeds_whenever_the_cancel_comes) {
  const struct pair pair = open_linked_pair(OPTIONS());
  for (uint64_t round = 0; round < 12; ++round) race(&pair, round, round / 2, round % 2);
}

TEST(the_same_holds_where_the_payload_must_be_pulled) {
  const struct pair pair = open_linked_pair(OPTIONS());
  set_fault("fail", "ibv_reg_mr:1-");
  for (uint64_t round = 0; round < 12; ++round) race(&pair, round, round / 2, round % 2);
}

TEST(a_message_that_a_peek_has_claimed_is_not_cancelled) {
  set_short_timeout();
  const struct pair pair = open_linked_pair(OPTIONS());
  struct message* send = post_send(pair.a, pair.a->peer, 1, kRendezvousSize);
  await_unmatched(pair.b, 1);
  struct fi_context claim;
  assert_int_equal(peek(pair.b, FI_ADDR_UNSPEC, 1, FI_CLAIM, &claim).err, 0);
  cancel(send);
  drive_for(on_softnic() ? 1200 : 3000);  // The peer has answered, so the cancel doesn't time out.
  const struct iovec part = {blank(kRendezvousSize), kRendezvousSize};
  POST(fi_trecvmsg(pair.b->ep, &(struct fi_msg_tagged){&part, NULL, 1, .context = &claim},
                   FI_CLAIM));
  expect_completion(pair.b->rx_cq, &claim);
  assert_pattern(part.iov_base, kRendezvousSize, 1);
  expect_sent(send);
}

TEST(a_cancel_that_the_peer_does_not_answer_ends_with_an_unknown_fate) {
  set_short_timeout();
  const struct pair pair = open_linked_pair(OPTIONS(.tx_flags = FI_DELIVERY_COMPLETE));
  pair.b->asleep = true;
  struct message* sends[COUNT_OF(kSizeOfEachProtocol)];
  for (size_t i = 0; i < COUNT_OF(sends); ++i) {
    sends[i] = post_send(pair.a, pair.a->peer, i, kSizeOfEachProtocol[i]);
    cancel(sends[i]);
    expect_unknown_fate(sends[i]);
  }
  pair.b->asleep = false;
  pass_message(pair.a, pair.b, kInlineSize);
  // The peer's device had all but the rendezvous.
  for (size_t i = 0; i < COUNT_OF(sends) - 1; ++i) {
    expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, i, sends[i]->size));
  }
  assert_int_equal(peek(pair.b, FI_ADDR_UNSPEC, COUNT_OF(sends) - 1, 0, NULL).err, FI_ENOMSG);
  expect_no_completion(pair.a->tx_cq);
}

TEST(an_entry_of_unknown_fate_keeps_the_err_data_pointer_of_its_caller) {
  set_short_timeout();
  const struct pair pair = open_linked_pair(OPTIONS());
  pair.b->asleep = true;
  cancel(post_send(pair.a, pair.a->peer, 1, kRendezvousSize));
  char own[16];
  struct fi_cq_err_entry entry = {.err_data = own, .err_data_size = sizeof own};
  struct fi_cq_tagged_entry unused;
  AWAIT(fi_cq_read(pair.a->tx_cq, &unused, 1) == -FI_EAVAIL);
  assert_returns(fi_cq_readerr(pair.a->tx_cq, &entry, 0), 1);
  assert_int_equal(entry.prov_errno, FI_WEFT_E_FATE_UNKNOWN);
  assert_ptr_equal(entry.err_data, own);
  assert_int_equal(entry.err_data_size, 0);
}

TEST(a_half_sent_message_of_unknown_fate_arrives_as_it_was_posted) {
  set_short_timeout();
  set_variable("FI_WEFT_SEND_QUEUE", "4");
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  if (is_shared_memory_run()) set_variable("FI_WEFT_EAGER_LIMIT", "1m");  // More than a lane holds.
  const struct pair pair = open_linked_pair(OPTIONS());
  pair.b->asleep = true;
  struct message* send =
      post_send(pair.a, pair.a->peer, 1, is_shared_memory_run() ? MIB : 128 * KIB);
  cancel(send);
  expect_unknown_fate(send);
  pair.b->asleep = false;
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 1, send->size));
  pass_message(pair.a, pair.b, kSegmentedSize);
}

/// The withdrawal waits behind a full link, so only the loss of the key can stop the peer's read.
TEST(a_cancel_of_unknown_fate_takes_a_shared_key_and_spares_the_other_send) {
  set_short_timeout();
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  const struct pair pair = open_linked_pair(OPTIONS());
  struct node* other = open_node(OPTIONS());
  const fi_addr_t other_address = insert_node(pair.a, other);
  struct message* whole = post_send(pair.a, other_address, 1, 4 * (size_t)kRendezvousSize);
  await_unmatched(other, 1);
  struct message part = {.node = pair.a, .bytes = whole->bytes, .size = kRendezvousSize};
  POST(fi_tsend(pair.a->ep, part.bytes, part.size, NULL, pair.a->peer, 1 << 20, &part));
  await_unmatched(pair.b, 1 << 20);
  pair.b->asleep = true;
  fill_link(pair.a);
  cancel(&part);
  assert_int_equal(expect_error(pair.a->tx_cq, &part, FI_ECANCELED).prov_errno,
                   FI_WEFT_E_FATE_UNKNOWN);

  pair.a->asleep = true;
  pair.b->asleep = false;
  const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1 << 20, part.size);
  drive_for(20);
  pair.a->asleep = false;
  expect_error(pair.b->rx_cq, receive, FI_ECANCELED);
  assert_blank(receive->bytes, receive->size);
  expect_received(post_receive(other, FI_ADDR_UNSPEC, 1, whole->size));
  expect_sent(whole);
}

TEST(a_close_does_not_wait_for_a_stalled_peer_to_hear_of_a_cancel) {
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  set_variable("FI_WEFT_SEND_QUEUE", "4");
  set_variable("FI_WEFT_LINGER", "20s");
  const struct pair pair = open_linked_pair(OPTIONS());
  pair.b->asleep = true;
  struct message* send = post_send(pair.a, pair.a->peer, 1, kRendezvousSize);
  for (int i = 0; i < 20; ++i) post_send(pair.a, pair.a->peer, 2, kInlineSize);
  drive_for(20);
  cancel(send);
  capture_log();
  CLOSE(pair.a->ep);
  assert_int_equal(times_logged("undelivered"), 0);
}
