// What all endpoints share: binding, default flags, aliases and options.
#include "support.h"

static struct fid_ep* unbound_endpoint(struct node* node) {
  assert_ok(fi_endpoint(node->domain, node->info, &node->ep, NULL));
  return node->ep;
}

static uint64_t flags_of(struct fid_ep* ep, uint64_t direction) {
  assert_ok(fi_control(&ep->fid, FI_GETOPSFLAG, &direction));
  return direction;
}

static long set_flags(struct fid_ep* ep, uint64_t flags) {
  return fi_control(&ep->fid, FI_SETOPSFLAG, &flags);
}

TEST(objects_of_another_domain_are_refused_and_not_held) {
  struct fid_ep* ep = unbound_endpoint(open_resources(OPTIONS()));
  struct node* other = open_resources(OPTIONS(.counters = true));
  assert_returns(fi_ep_bind(ep, &other->tx_cq->fid, FI_TRANSMIT), -FI_EINVAL);
  assert_returns(fi_ep_bind(ep, &other->counters.send->fid, FI_SEND), -FI_EINVAL);
  assert_returns(fi_ep_bind(ep, &other->av->fid, 0), -FI_EINVAL);
  assert_returns(fi_ep_bind(ep, &other->eq->fid, 0), -FI_EINVAL);
  assert_returns(fi_ep_bind(ep, &other->domain->fid, 0), -FI_EINVAL);
  assert_returns(fi_ep_bind(ep, NULL, 0), -FI_EINVAL);
  struct fid another_providers = {FI_CLASS_CQ, NULL, &(struct fi_ops){0}};
  assert_returns(fi_ep_bind(ep, &another_providers, FI_RECV), -FI_EINVAL);
  close_node(other);
}

TEST(a_refused_binding_changes_nothing) {
  struct node* node = open_resources(OPTIONS(.counters = true));
  struct fid_ep* ep = unbound_endpoint(node);
  assert_returns(fi_ep_bind(ep, &node->tx_cq->fid, FI_SELECTIVE_COMPLETION), -FI_EBADFLAGS);
  assert_returns(fi_ep_bind(ep, &node->tx_cq->fid, FI_TRANSMIT | FI_INJECT), -FI_EBADFLAGS);
  assert_returns(fi_ep_bind(ep, &node->counters.send->fid, 0), -FI_EBADFLAGS);
  assert_ok(fi_ep_bind(ep, &node->rx_cq->fid, FI_RECV));
  assert_ok(fi_ep_bind(ep, &node->counters.recv->fid, FI_RECV));
  assert_ok(fi_ep_bind(ep, &node->av->fid, 0));
  assert_returns(fi_ep_bind(ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV), -FI_EINVAL);
  assert_returns(fi_ep_bind(ep, &node->counters.send->fid, FI_SEND | FI_RECV), -FI_EINVAL);
  assert_returns(fi_ep_bind(ep, &node->av->fid, 0), -FI_EINVAL);
  CLOSE(node->counters.send);
  assert_ok(fi_ep_bind(ep, &node->tx_cq->fid, FI_TRANSMIT));
  assert_ok(fi_enable(ep));
  assert_ok(fi_enable(ep));
  assert_returns(fi_ep_bind(ep, &node->counters.recv->fid, FI_SEND), -FI_EOPBADSTATE);
}

TEST(an_fi_info_that_weft_did_not_offer_is_refused) {
  struct node* node = open_resources(OPTIONS());
  struct fi_info info = *node->info;
  info.caps |= FI_HMEM;
  assert_returns(fi_endpoint(node->domain, &info, &node->ep, NULL), -FI_EINVAL);
  info = *node->info;
  info.tx_attr = &(struct fi_tx_attr){.op_flags = FI_COMMIT_COMPLETE};
  assert_returns(fi_endpoint(node->domain, &info, &node->ep, NULL), -FI_EBADFLAGS);
  info = *node->info;
  info.domain_attr = &(struct fi_domain_attr){.name = "another"};
  assert_returns(fi_endpoint(node->domain, &info, &node->ep, NULL), -FI_EINVAL);
  info = *node->info;
  info.ep_attr = &(struct fi_ep_attr){.type = FI_EP_UNSPEC};
  assert_returns(fi_endpoint(node->domain, &info, &node->ep, NULL), -FI_ENOSYS);
  info.ep_attr = NULL;
  assert_returns(fi_endpoint(node->domain, &info, &node->ep, NULL), -FI_EINVAL);
}

TEST(attributes_left_out_are_the_domains) {
  struct node* node = open_resources(OPTIONS());
  struct fi_info info = {.caps = FI_MSG, .ep_attr = node->info->ep_attr};
  open_endpoint(node, &info);
  POST(fi_recv(node->ep, blank(4), 4, NULL, FI_ADDR_UNSPEC, context_of(0)));
  POST(fi_inject(node->ep, "self", 4, insert_node(node, node)));
  expect_completion(node->rx_cq, context_of(0));
}

TEST(default_flags_are_read_and_set_for_one_direction) {
  struct fid_ep* ep = open_node(OPTIONS(.tx_flags = FI_DELIVERY_COMPLETE))->ep;
  assert_int_equal(flags_of(ep, FI_TRANSMIT), FI_DELIVERY_COMPLETE);
  assert_ok(set_flags(ep, FI_RECV | FI_COMPLETION));
  assert_returns(set_flags(ep, FI_COMPLETION), -FI_EINVAL);
  assert_returns(set_flags(ep, FI_TRANSMIT | FI_RECV), -FI_EINVAL);
  assert_returns(set_flags(ep, FI_TRANSMIT | FI_PEEK), -FI_EBADFLAGS);
  assert_returns(set_flags(ep, FI_TRANSMIT | FI_TRIGGER), -FI_EBADFLAGS);
  assert_int_equal(flags_of(ep, FI_RECV), FI_COMPLETION);
  assert_int_equal(flags_of(ep, FI_TRANSMIT), FI_DELIVERY_COMPLETE);
}

TEST(an_alias_has_flags_of_its_own_even_if_opened_before_enabling) {
  struct node* node = open_node(OPTIONS(.selective = true, .counters = true, .disabled = true));
  struct fid_ep** loud = closed_at_end();
  struct fid_ep** second = closed_at_end();
  assert_ok(fi_ep_alias(node->ep, loud, FI_TRANSMIT | FI_COMPLETION));
  assert_returns(fi_ep_alias(node->ep, second, FI_COMPLETION), -FI_EINVAL);
  assert_returns(fi_send(*loud, NULL, 0, NULL, 0, NULL), -FI_EOPBADSTATE);
  assert_ok(fi_enable(node->ep));
  assert_ok(fi_ep_alias(*loud, second, FI_RECV | FI_COMPLETION));
  assert_int_equal(flags_of(*second, FI_TRANSMIT), FI_COMPLETION);

  const fi_addr_t self = insert_node(node, node);
  POST(fi_send(node->ep, NULL, 0, NULL, self, context_of(0)));
  POST(fi_send(*loud, NULL, 0, NULL, self, context_of(1)));
  assert_ok(set_flags(*loud, FI_TRANSMIT));
  POST(fi_send(*loud, NULL, 0, NULL, self, context_of(2)));
  POST(fi_recv(*loud, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(3)));
  POST(fi_recv(*second, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(4)));
  expect_count(node->counters.send, 3);
  expect_completion(node->tx_cq, context_of(1));
  expect_completion(node->rx_cq, context_of(4));
  expect_no_completion(node->tx_cq);
}

TEST(connection_events_go_to_the_domains_queue_if_none_is_bound) {
  struct node* listener = open_listener(OPTIONS());
  const struct name name = name_of(listener);
  struct node* caller = open_resources(OPTIONS(.type = FI_EP_MSG));
  assert_ok(fi_domain_bind(caller->domain, &caller->eq->fid, 0));
  struct fid_ep* ep = unbound_endpoint(caller);
  assert_ok(fi_ep_bind(ep, &caller->tx_cq->fid, FI_TRANSMIT | FI_RECV));
  assert_ok(fi_connect(ep, &name.address, NULL, 0));
  accept_caller(listener);
  assert_ptr_equal(expect_event(caller->eq, FI_CONNECTED).fid, &ep->fid);
}

TEST(size_options_stay_within_the_endpoints_limits) {
  enum { kMaxMsgSize = 12, kInjectMsgSize = 16 };  // Newer than 1.17's headers.
  struct node* node = open_resources(OPTIONS());
  struct fid* fid = &unbound_endpoint(node)->fid;
  size_t value = 0;
  size_t size = 1;
  assert_returns(fi_getopt(fid, FI_OPT_ENDPOINT, kMaxMsgSize, &value, &size), -FI_ETOOSMALL);
  assert_ok(fi_getopt(fid, FI_OPT_ENDPOINT, kMaxMsgSize, &value, &size));
  assert_int_equal(value, node->info->ep_attr->max_msg_size);
  value = node->info->tx_attr->inject_size + 1;
  assert_returns(fi_setopt(fid, FI_OPT_ENDPOINT, kInjectMsgSize, &value, size), -FI_EINVAL);
  assert_ok(fi_setopt(fid, FI_OPT_ENDPOINT, kInjectMsgSize, &(size_t){8}, size));
  assert_ok(fi_getopt(fid, FI_OPT_ENDPOINT, kInjectMsgSize, &value, &size));
  assert_int_equal(value, 8);
  assert_returns(fi_getopt(fid, FI_OPT_ENDPOINT, 9999, &value, &size), -FI_ENOPROTOOPT);
  assert_returns(fi_setopt(fid, 5, kMaxMsgSize, &value, size), -FI_ENOPROTOOPT);
}

TEST(the_atomic_size_option_is_what_an_atomic_can_carry) {
  enum { kMaxAtomicSize = 15 };
  struct fid_ep* ep = unbound_endpoint(open_resources(OPTIONS(.caps = FI_ATOMIC)));
  size_t count = 0;
  assert_ok(fi_atomicvalid(ep, FI_UINT8, FI_SUM, &count));
  size_t value = 0;
  assert_ok(fi_getopt(&ep->fid, FI_OPT_ENDPOINT, kMaxAtomicSize, &value, &(size_t){sizeof value}));
  assert_int_equal(value, count);
  ++value;
  assert_returns(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, kMaxAtomicSize, &value, sizeof value),
                 -FI_EINVAL);
}

TEST(a_context_gives_back_the_attributes_that_it_has) {
  struct node* node = open_resources(OPTIONS(.caps = FI_MSG | FI_NAMED_RX_CTX));
  assert_ok(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
  struct fi_tx_attr transmit = {.op_flags = FI_COMPLETION, .inject_size = MIB};
  struct fi_rx_attr receive = {0};
  assert_ok(fi_tx_context(node->ep, 0, &transmit, closed_at_end(), NULL));
  assert_ok(fi_rx_context(node->ep, 0, &receive, closed_at_end(), NULL));
  assert_int_equal(transmit.inject_size, node->info->tx_attr->inject_size);
  assert_int_equal(transmit.op_flags, FI_COMPLETION);
  assert_int_equal(receive.caps, node->info->rx_attr->caps);
  assert_int_equal(receive.iov_limit, node->info->rx_attr->iov_limit);
}

TEST(getname_gives_the_length_that_it_needs) {
  struct node* node = open_node(OPTIONS());
  size_t size = 0;
  assert_returns(fi_getname(&node->ep->fid, NULL, &size), -FI_ETOOSMALL);
  assert_int_equal(size, name_of(node).size);
}
