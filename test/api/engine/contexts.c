// Endpoints with several contexts, and contexts with several endpoints.
#include "../support/traffic.h"

enum { kContexts = 3, kContextBits = 2 };

/// Context i of each direction is presented as two nodes, which share everything else.
struct scalable {
  struct node* node;
  struct node transmit[kContexts];
  struct node receive[kContexts];
};

static void ask_for_contexts(struct fi_info* hints) {
  hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = kContexts;
}

static void close_contexts(void* argument) {
  struct scalable* scalable = argument;
  for (int i = 0; i < kContexts; ++i) {
    CLOSE(scalable->transmit[i].ep);
    CLOSE(scalable->receive[i].ep);
  }
}

static void close_queues(void* argument) {
  struct scalable* scalable = argument;
  CLOSE(scalable->node->ep);
  for (int i = 0; i < kContexts; ++i) CLOSE(scalable->receive[i].rx_cq);
}

static struct scalable* open_scalable(void) {
  struct scalable* scalable = blank(sizeof *scalable);
  struct node* node = scalable->node =
      open_resources(OPTIONS(.caps = FI_TAGGED | FI_RMA | FI_SOURCE | FI_NAMED_RX_CTX,
                             .adjust = ask_for_contexts));
  defer(close_queues, scalable);
  defer(close_contexts, scalable);
  CLOSE(node->av);
  struct fi_av_attr av_attr = {.type = FI_AV_TABLE, .rx_ctx_bits = kContextBits};
  assert_ok(fi_av_open(node->domain, &av_attr, &node->av, NULL));
  assert_ok(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
  assert_ok(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));

  for (int i = 0; i < kContexts; ++i) {
    struct node* transmit = &scalable->transmit[i];
    struct node* receive = &scalable->receive[i];
    transmit->tx_cq = node->tx_cq;
    receive->rx_cq = open_cq(node);
    assert_ok(fi_tx_context(node->ep, i, NULL, &transmit->ep, NULL));
    assert_ok(fi_rx_context(node->ep, i, NULL, &receive->ep, NULL));
    assert_ok(fi_ep_bind(transmit->ep, &transmit->tx_cq->fid, FI_TRANSMIT));
    assert_ok(fi_ep_bind(receive->ep, &receive->rx_cq->fid, FI_RECV));
    assert_ok(fi_enable(transmit->ep));
    assert_ok(fi_enable(receive->ep));
  }
  assert_ok(fi_enable(node->ep));
  return scalable;
}

static void pass_between_all_contexts(struct scalable* from, struct scalable* to) {
  const fi_addr_t destination = insert_node(from->node, to->node);
  const fi_addr_t source = from == to ? destination : insert_node(to->node, from->node);
  for (int i = 0; i < kContexts; ++i) {
    for (int j = 0; j < kContexts; ++j) {
      FOR_EACH_PROTOCOL(size) {
        const struct completion got = pass_message_to(
            &from->transmit[i], fi_rx_addr(destination, j, kContextBits), &to->receive[j], size);
        assert_int_equal(got.source, source);
      }
    }
  }
}

TEST(every_transmit_context_reaches_every_receive_context) {
  struct scalable* from = open_scalable();
  pass_between_all_contexts(from, open_scalable());
}

TEST(a_scalable_endpoints_contexts_reach_each_other) {
  struct scalable* scalable = open_scalable();
  pass_between_all_contexts(scalable, scalable);
}

TEST(a_message_matches_only_in_the_context_that_it_names) {
  struct scalable* scalable = open_scalable();
  const fi_addr_t self = insert_node(scalable->node, scalable->node);
  post_receive(&scalable->receive[0], FI_ADDR_UNSPEC, 1, kInlineSize);
  post_send(&scalable->transmit[0], fi_rx_addr(self, 2, kContextBits), 1, kInlineSize);
  await_unmatched(&scalable->receive[2], 1);
  expect_no_completion(scalable->receive[0].rx_cq);
}

TEST(a_plain_endpoint_talks_to_context_zero) {
  struct scalable* scalable = open_scalable();
  struct node* plain = open_node(OPTIONS());
  pass_message_to(plain, insert_node(plain, scalable->node), &scalable->receive[0], kInlineSize);
  pass_message_to(&scalable->transmit[2], insert_node(scalable->node, plain), plain, kInlineSize);
}

TEST(a_writes_data_goes_to_the_named_context) {
  struct scalable* from = open_scalable();
  struct scalable* to = open_scalable();
  const struct region* region = expose(to->node, 8);
  const fi_addr_t destination = fi_rx_addr(insert_node(from->node, to->node), 1, kContextBits);
  POST(fi_inject_writedata(from->transmit[2].ep, "text", 5, 9, destination, region->address,
                           region->key));
  assert_int_equal(expect_completion(to->receive[1].rx_cq, NULL).data, 9);
  assert_string_equal(region->bytes, "text");
}

TEST(closing_a_transmit_context_leaves_its_receive_contexts_messages_alone) {
  struct scalable* scalable = open_scalable();
  struct node* plain = open_node(OPTIONS());
  pass_message_to(&scalable->transmit[0], insert_node(scalable->node, plain), plain, kInlineSize);
  const struct message* send =
      post_send(plain, insert_node(plain, scalable->node), 1, kRendezvousSize);
  await_unmatched(&scalable->receive[0], 1);
  CLOSE(scalable->transmit[0].ep);
  expect_received(post_receive(&scalable->receive[0], FI_ADDR_UNSPEC, 1, kRendezvousSize));
  expect_sent(send);
}

TEST(a_closed_transmit_context_reports_nothing_of_its_unfinished_sends) {
  struct scalable* scalable = open_scalable();
  struct node* plain = open_node(OPTIONS());
  post_send(&scalable->transmit[0], insert_node(scalable->node, plain), 1, kRendezvousSize);
  await_unmatched(plain, 1);
  CLOSE(scalable->transmit[0].ep);
  expect_no_completion(scalable->node->tx_cq);
}

TEST(a_send_to_a_context_that_does_not_exist_fails) {
  struct scalable* from = open_scalable();
  const fi_addr_t destination = insert_node(from->node, open_scalable()->node);
  const struct message* send =
      post_send(&from->transmit[0], fi_rx_addr(destination, kContexts, kContextBits), 1, 8);
  assert_int_equal(expect_failure(from->node->tx_cq, send).prov_errno, FI_WEFT_E_NO_SUCH_CONTEXT);
}

TEST(a_scalable_endpoint_outlives_its_contexts_and_has_no_more_than_it_asked_for) {
  struct scalable* scalable = open_scalable();
  struct fid_ep* extra = NULL;
  assert_returns(fi_tx_context(scalable->node->ep, kContexts, NULL, &extra, NULL), -FI_EINVAL);
  assert_returns(fi_rx_context(scalable->node->ep, -1, NULL, &extra, NULL), -FI_EINVAL);
  assert_returns(fi_close(&scalable->node->ep->fid), -FI_EBUSY);
}

/// Two endpoints on one transmit context and one receive context, each with CQs of its own.
struct sharing {
  struct node* owner;
  struct fid_stx* transmit;
  struct fid_ep* receive;
  struct node* members[2];
  struct node* clients[2];
};

static void ask_for_sharing(struct fi_info* hints) {
  hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
}

static void close_shared_contexts(void* argument) {
  struct sharing* sharing = argument;
  CLOSE(sharing->transmit);
  CLOSE(sharing->receive);
}

static void join(struct sharing* sharing, struct node* member, struct fi_info* info) {
  open_endpoint(member, info);
  assert_ok(fi_ep_bind(member->ep, &sharing->transmit->fid, 0));
  assert_ok(fi_ep_bind(member->ep, &sharing->receive->fid, 0));
  assert_ok(fi_enable(member->ep));
}

static struct sharing* open_sharing(enum fi_ep_type type) {
  struct sharing* sharing = blank(sizeof *sharing);
  struct options options = {.type = type, .adjust = ask_for_sharing, .disabled = true};
  struct node* owner = options.sibling = sharing->owner = open_resources(options);
  defer(close_shared_contexts, sharing);
  assert_ok(fi_stx_context(owner->domain, owner->info->tx_attr, &sharing->transmit, NULL));
  assert_ok(fi_srx_context(owner->domain, owner->info->rx_attr, &sharing->receive, NULL));

  for (int i = 0; i < 2; ++i) {
    struct node* member = type == FI_EP_MSG ? open_listener(options) : open_resources(options);
    struct node* client;
    if (type == FI_EP_MSG) {
      const struct name name = name_of(member);
      client = open_caller(OPTIONS(), &name, NULL, 0);
      join(sharing, member, expect_event(member->eq, FI_CONNREQ).info);
      assert_ok(fi_accept(member->ep, NULL, 0));
      expect_event(member->eq, FI_CONNECTED);
      expect_event(client->eq, FI_CONNECTED);
    } else {
      join(sharing, member, member->info);
      client = open_node(OPTIONS());
      client->peer = insert_node(client, member);
      member->peer = insert_node(member, client);
    }
    sharing->members[i] = member;
    sharing->clients[i] = client;
  }
  return sharing;
}

/// A receive is posted to the shared context, and completes where its message arrived.
static struct node* receiver_for(const struct sharing* sharing, int member) {
  struct node* receiver = blank(sizeof *receiver);
  receiver->ep = sharing->receive;
  receiver->rx_cq = sharing->members[member]->rx_cq;
  return receiver;
}

ENGINE_TEST(endpoints_take_receives_from_their_shared_context) {
  const struct sharing* sharing = open_sharing(type);
  FOR_EACH_PROTOCOL(size) {
    for (int i = 0; i < 2; ++i) {
      pass_message(sharing->clients[i], receiver_for(sharing, i), size);
      pass_message(sharing->members[i], sharing->clients[i], size);
    }
  }
}

ENGINE_TEST(a_shared_receive_outlives_an_endpoint_of_its_context) {
  const struct sharing* sharing = open_sharing(type);
  pass_message(sharing->clients[0], receiver_for(sharing, 0), kInlineSize);
  const struct message* receive =
      post_receive(receiver_for(sharing, 1), FI_ADDR_UNSPEC, 1, kRendezvousSize);
  close_node(sharing->members[0]);
  assert_returns(fi_close(&sharing->receive->fid), -FI_EBUSY);
  assert_returns(fi_close(&sharing->transmit->fid), -FI_EBUSY);
  post_send(sharing->clients[1], sharing->clients[1]->peer, 1, kRendezvousSize);
  expect_received(receive);
}

ENGINE_TEST(a_closed_endpoints_unmatched_messages_do_not_reach_its_queues) {
  const struct sharing* sharing = open_sharing(type);
  struct node* client = sharing->clients[0];
  expect_sent(post_send_with(client, client->peer, 1, kInlineSize, FI_DELIVERY_COMPLETE));
  close_node(sharing->members[0]);
  post_receive(receiver_for(sharing, 1), FI_ADDR_UNSPEC, 1, kInlineSize);
  pass_message(sharing->clients[1], receiver_for(sharing, 1), kInlineSize);
}
