// What is particular to a MSG endpoint that runs on the engine.
#include "../support/traffic.h"

static const struct options kConnected = {.type = FI_EP_MSG};

static size_t connection_data_limit(struct fid* fid) {
  size_t limit = 0;
  size_t size = sizeof limit;
  assert_ok(fi_getopt(fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &limit, &size));
  return limit;
}

TEST(connection_data_travels_both_ways) {
  struct node* listener = open_listener(kConnected);
  assert_int_equal(listener->info->ep_attr->protocol, FI_WEFT_PROTO_ENGINE);
  const struct name name = name_of(listener);
  const size_t size = connection_data_limit(&listener->pep->fid);
  struct node* caller = open_caller(kConnected, &name, patterned(size, 1), size);

  const struct event request = expect_event(listener->eq, FI_CONNREQ);
  assert_int_equal(request.size, size);
  assert_pattern(request.data, size, 1);
  open_endpoint(listener, request.info);
  assert_int_equal(connection_data_limit(&listener->ep->fid), size);
  assert_ok(fi_accept(listener->ep, patterned(size, 2), size));

  const struct event answer = expect_event(caller->eq, FI_CONNECTED);
  assert_ptr_equal(answer.fid, &caller->ep->fid);
  assert_int_equal(answer.size, size);
  assert_pattern(answer.data, size, 2);
  assert_ptr_equal(expect_event(listener->eq, FI_CONNECTED).fid, &listener->ep->fid);
}

TEST(a_rejection_carries_its_data) {
  struct node* listener = open_listener(kConnected);
  const struct name name = name_of(listener);
  struct node* caller = open_caller(kConnected, &name, NULL, 0);
  assert_ok(fi_reject(listener->pep, expect_event(listener->eq, FI_CONNREQ).info->handle, "no", 3));
  const struct event refusal = expect_event_error(caller->eq);
  assert_int_equal(refusal.err, FI_ECONNREFUSED);
  assert_int_equal(refusal.size, 3);
  assert_string_equal(refusal.data, "no");
}

TEST(connecting_to_nobody_is_refused) {
  struct node* listener = open_listener(kConnected);
  const struct name name = name_of(listener);
  close_node(listener);
  struct node* caller = open_caller(kConnected, &name, NULL, 0);
  assert_int_equal(expect_event_error(caller->eq).err, FI_ECONNREFUSED);
}

TEST(a_receive_may_be_posted_before_the_connection_is_made) {
  struct node* listener = open_listener(kConnected);
  const struct name name = name_of(listener);
  struct node* caller = open_caller(kConnected, &name, NULL, 0);
  const struct message* receive = post_receive(caller, FI_ADDR_UNSPEC, 1, kBufferedSize);
  accept_caller(listener);
  expect_event(listener->eq, FI_CONNECTED);
  post_send(listener, FI_ADDR_UNSPEC, 1, kBufferedSize);
  expect_received(receive);
}

TEST(each_end_knows_the_others_address) {
  const struct pair pair = open_pair(kConnected);
  struct name peer = {.size = sizeof peer.address};
  assert_ok(fi_getpeer(pair.b->ep, &peer.address, &peer.size));
  const struct name caller = name_of(pair.a);
  assert_int_equal(peer.size, caller.size);
  assert_memory_equal(&peer.address, &caller.address, caller.size);
  assert_ok(fi_getpeer(pair.a->ep, &peer.address, &peer.size));
}

TEST(a_connection_outlives_its_passive_endpoint) {
  const struct pair pair = open_pair(kConnected);
  CLOSE(pair.b->pep);
  FOR_EACH_PROTOCOL(size) pass_message(pair.a, pair.b, size);
}

TEST(a_shutdown_reaches_the_peer_after_all_that_was_sent) {
  const struct pair pair = open_linked_pair(kConnected);
  POST(fi_tinject(pair.a->ep, patterned(kInlineSize, 1), kInlineSize, FI_ADDR_UNSPEC, 1));
  expect_sent(post_send(pair.a, FI_ADDR_UNSPEC, 2, kSegmentedSize));
  assert_ok(fi_shutdown(pair.a->ep, 0));
  assert_ptr_equal(expect_event(pair.b->eq, FI_SHUTDOWN).fid, &pair.b->ep->fid);
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 1, kInlineSize));
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 2, kSegmentedSize));
  expect_no_event(pair.b->eq);
}

TEST(closing_one_end_ends_the_others_operations) {
  const struct pair pair = open_linked_pair(kConnected);
  const struct message* send = post_send(pair.a, FI_ADDR_UNSPEC, 1, kRendezvousSize);
  await_unmatched(pair.b, 1);
  close_node(pair.b);
  expect_event(pair.a->eq, FI_SHUTDOWN);
  expect_failure(pair.a->tx_cq, send);
  assert_true(RETRY(fi_tinject(pair.a->ep, "", 1, FI_ADDR_UNSPEC, 1)) < 0);
}

TEST(unlike_endpoints_refuse_each_other_and_say_why) {
  require_plain_connections();
  const struct options plain = {.type = FI_EP_MSG, .caps = FI_MSG, .mr_mode = FI_MR_LOCAL};
  struct node* rdm = open_node(OPTIONS());
  const struct name names[] = {name_of(open_listener(plain)), name_of(open_listener(kConnected)),
                               name_of(rdm), name_of(rdm)};
  const struct options callers[] = {kConnected, plain, kConnected, plain};
  for (size_t i = 0; i < COUNT_OF(names); ++i) {
    const struct event refusal =
        expect_event_error(open_caller(callers[i], &names[i], NULL, 0)->eq);
    assert_int_equal(refusal.prov_errno, FI_WEFT_E_PROTOCOL_MISMATCH);
  }
  for (size_t i = 0; i < 2; ++i) {
    const struct message* send = post_send(rdm, insert_name(rdm, &names[i]), 1, kInlineSize);
    assert_int_equal(expect_failure(rdm->tx_cq, send).prov_errno, FI_WEFT_E_PROTOCOL_MISMATCH);
  }
}
