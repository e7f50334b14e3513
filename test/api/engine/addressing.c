// How RDM endpoints find each other, and what they know of a message's source.
#include "../support/traffic.h"

static const struct options kSourced = {.caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE};

TEST(an_endpoint_can_send_to_itself) {
  struct node* node = open_node(kSourced);
  node->peer = insert_node(node, node);
  FOR_EACH_PROTOCOL(size) {
    assert_int_equal(pass_message(node, node, size).source, node->peer);
    const struct message* send = post_send_with(node, node->peer, 1, size, FI_DELIVERY_COMPLETE);
    await_unmatched(node, 1);
    expect_received(post_receive(node, node->peer, 1, size));
    expect_sent(send);
  }
}

TEST(an_endpoint_can_reach_its_own_memory) {
  struct node* node = open_node(OPTIONS(.caps = FI_RMA | FI_ATOMIC));
  node->peer = insert_node(node, node);
  const struct region* region = expose(node, kBufferedSize);
  const uint64_t addend = 5;
  uint64_t value = 37;
  POST(write_with(node, &value, sizeof value, region, NULL, FI_DELIVERY_COMPLETE));
  expect_completion(node->tx_cq, NULL);
  POST(fetch_and_add(node, &addend, &value, region, NULL));
  expect_completion(node->tx_cq, NULL);
  assert_int_equal(value, 37);
  POST(read_with(node, &value, sizeof value, region, NULL, 0));
  expect_completion(node->tx_cq, NULL);
  assert_int_equal(value, 42);
}

TEST(endpoints_of_one_domain_can_talk) {
  struct node* a = open_node(OPTIONS());
  struct node* b = open_node(OPTIONS(.sibling = a));
  FOR_EACH_PROTOCOL(size) pass_message_to(a, insert_node(a, b), b, size);
}

TEST(crossed_connects_end_in_one_session_with_nothing_lost) {
  for (int round = 0; round < 10; ++round) {
    const struct pair pair = open_pair(OPTIONS());
    struct node* nodes[] = {round % 2 ? pair.a : pair.b, round % 2 ? pair.b : pair.a};
    for (size_t i = 0; i < 8; ++i) post_send(nodes[i % 2], nodes[i % 2]->peer, i, kInlineSize);
    for (size_t i = 0; i < 8; ++i) {
      expect_received(post_receive(nodes[1 - i % 2], FI_ADDR_UNSPEC, i, kInlineSize));
    }
    for (size_t i = 0; i < 2; ++i) {
      expect_completions(nodes[i]->tx_cq, 4);
      assert_int_equal(statistics_of(nodes[i]).sessions, 1);
    }
    clean_up();
  }
}

TEST(a_message_from_a_stranger_has_no_source) {
  struct node* sender = open_node(OPTIONS());
  struct node* receiver = open_node(kSourced);
  sender->peer = insert_node(sender, receiver);
  FOR_EACH_PROTOCOL(size) {
    assert_int_equal(pass_message(sender, receiver, size).source, FI_ADDR_NOTAVAIL);
  }
  const fi_addr_t known = insert_node(receiver, sender);
  assert_int_equal(pass_message(sender, receiver, kInlineSize).source, known);
  pass_message_to(receiver, known, sender, kInlineSize);
  assert_int_equal(statistics_of(receiver).sessions, 1);
}

TEST(unmatched_messages_gain_a_source_when_their_sender_is_inserted) {
  struct node* sender = open_node(OPTIONS());
  struct node* receiver = open_node(kSourced);
  sender->peer = insert_node(sender, receiver);
  const fi_addr_t other = insert_node(receiver, receiver);
  FOR_EACH_PROTOCOL(size) post_send(sender, sender->peer, size, size);
  await_unmatched(receiver, kRendezvousSize);
  assert_int_equal(peek(receiver, other, kInlineSize, 0, NULL).err, FI_ENOMSG);

  const fi_addr_t known = insert_node(receiver, sender);
  FOR_EACH_PROTOCOL(size) {
    assert_int_equal(expect_received(post_receive(receiver, known, size, size)).source, known);
  }
  expect_completions(sender->tx_cq, COUNT_OF(kSizeOfEachProtocol));
}

TEST(a_rendezvous_that_an_insertion_matches_wakes_the_progress_thread) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "3600s");  // So that no early probe wakes it instead.
  struct node* sender = open_node(OPTIONS());
  struct options automatic = kSourced;
  automatic.progress = FI_PROGRESS_AUTO;
  struct node* receiver = open_node(automatic);
  struct message* send = post_send(sender, insert_node(sender, receiver), 1, kRendezvousSize);
  await_unmatched(receiver, 1);
  struct message* receive = post_receive(receiver, 0, 1, kRendezvousSize);
  receiver->asleep = true;
  assert_int_equal(insert_node(receiver, sender), 0);
  expect_sent(send);
  expect_received(receive);
}

TEST(a_removed_address_is_refused_until_it_is_inserted_again) {
  const struct pair pair = open_linked_pair(kSourced);
  assert_ok(fi_av_remove(pair.a->av, &pair.a->peer, 1, 0));
  assert_returns(fi_tsend(pair.a->ep, "", 1, NULL, pair.a->peer, 0, NULL), -FI_EINVAL);
  assert_int_equal(pass_message(pair.b, pair.a, kInlineSize).source, FI_ADDR_NOTAVAIL);

  pair.a->peer = insert_node(pair.a, pair.b);
  FOR_EACH_PROTOCOL(size) {
    pass_message(pair.a, pair.b, size);
    assert_int_equal(pass_message(pair.b, pair.a, size).source, pair.a->peer);
  }
}

TEST(a_reused_index_means_its_new_peer) {
  const struct pair pair = open_linked_pair(kSourced);
  struct node* newcomer = open_node(kSourced);
  expect_sent(post_send_with(pair.b, pair.b->peer, 1, kInlineSize, FI_DELIVERY_COMPLETE));
  assert_ok(fi_av_remove(pair.a->av, &pair.a->peer, 1, 0));
  assert_int_equal(insert_node(pair.a, newcomer), pair.a->peer);

  assert_int_equal(peek(pair.a, pair.a->peer, 1, 0, NULL).err, FI_ENOMSG);
  pass_message(pair.a, newcomer, kInlineSize);
  const struct message* left = post_receive(pair.a, FI_ADDR_UNSPEC, 1, kInlineSize);
  assert_int_equal(expect_received(left).source, FI_ADDR_NOTAVAIL);
}

TEST(removing_an_address_loses_nothing_that_was_sent_to_it) {
  const struct pair pair = open_pair(OPTIONS());
  FOR_EACH_PROTOCOL(size) post_send(pair.a, pair.a->peer, size, size);
  assert_ok(fi_av_remove(pair.a->av, &pair.a->peer, 1, 0));
  FOR_EACH_PROTOCOL(size) expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, size, size));
  expect_completions(pair.a->tx_cq, COUNT_OF(kSizeOfEachProtocol));
}

TEST(source_errors_give_the_address_of_a_stranger) {
  struct node* sender = open_node(OPTIONS());
  struct node* receiver = open_node(OPTIONS(.caps = FI_TAGGED | FI_SOURCE | FI_SOURCE_ERR));
  sender->peer = insert_node(sender, receiver);
  struct name name = {0};
  FOR_EACH_PROTOCOL(size) {
    const struct message* receive = post_receive(receiver, FI_ADDR_UNSPEC, 1, size);
    const struct message* send = post_send(sender, sender->peer, 1, size);
    const struct completion got = expect_error(receiver->rx_cq, receive, FI_EADDRNOTAVAIL);
    assert_int_equal(got.flags, FI_TAGGED | FI_RECV);
    assert_int_equal(got.len, size);
    assert_int_equal(got.tag, 1);
    assert_pattern(receive->bytes, size, 1);
    assert_int_equal(got.err_data_size, name_of(sender).size);
    memcpy(&name.address, got.err_data, got.err_data_size);
    expect_sent(send);
  }
  receiver->peer = insert_name(receiver, &name);
  assert_int_equal(pass_message(sender, receiver, kInlineSize).source, receiver->peer);
  pass_message(receiver, sender, kInlineSize);
}

TEST(completions_carry_the_user_id_of_their_source) {
  struct node* sender = open_node(OPTIONS());
  struct node* receiver =
      open_node(OPTIONS(.caps = FI_TAGGED | FI_SOURCE | FI_DIRECTED_RECV | FI_AV_USER_ID));
  sender->peer = insert_node(sender, receiver);
  const struct name name = name_of(sender);
  receiver->peer = 0xfeed;
  assert_returns(fi_av_insert(receiver->av, &name.address, 1, &receiver->peer, FI_AV_USER_ID, NULL),
                 1);
  assert_int_equal(receiver->peer, 0);
  FOR_EACH_PROTOCOL(size) {
    const struct message* receive = post_receive(receiver, receiver->peer, 1, size);
    post_send(sender, sender->peer, 1, size);
    assert_int_equal(expect_received(receive).source, 0xfeed);
  }
  pass_message(receiver, sender, kInlineSize);
}

TEST(a_write_with_data_names_its_source) {
  const struct pair pair = open_pair(OPTIONS(.caps = FI_MSG | FI_RMA | FI_SOURCE));
  const struct region* region = expose(pair.b, 8);
  POST(fi_inject_writedata(pair.a->ep, "text", 4, 9, pair.a->peer, region->address, region->key));
  assert_int_equal(expect_completion(pair.b->rx_cq, NULL).source, pair.b->peer);
}

ENGINE_TEST(messages_travel_over_ipv6) {
  const char* address = on_softnic() ? "::1" : getenv("WEFT_ADDRESS6");
  if (!address) skip_because("WEFT_ADDRESS6 names no IPv6 address of the device");
  const struct pair pair = open_pair(OPTIONS(.type = type, .address = address));
  assert_int_equal(name_of(pair.a).address.ss_family, AF_INET6);
  FOR_EACH_PROTOCOL(size) {
    pass_message(pair.a, pair.b, size);
    pass_message(pair.b, pair.a, size);
  }
}
