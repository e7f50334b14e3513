// The passive endpoint: what it binds, its address, its requests, and every order of closing.
#include "support.h"
#include "support/connected.h"

static struct node* open_passive(struct options options) {
  struct node* node = open_resources(options);
  assert_ok(fi_passive_ep(node->fabric, node->info, &node->pep, node));
  return node;
}

static struct fid_eq* open_eq(struct node* node) {
  struct fi_eq_attr attr = {0};
  struct fid_eq* eq = NULL;
  assert_ok(fi_eq_open(node->fabric, &attr, &eq, NULL));
  return eq;
}

static struct node* call(struct node* listener) {
  const struct name name = name_of(listener);
  return open_caller(listener->options, &name, NULL, 0);
}

static void expect_refusal(struct node* caller) {
  const struct event error = expect_event_error(caller->eq);
  assert_int_equal(error.err, FI_ECONNREFUSED);
  assert_ptr_equal(error.fid, &caller->ep->fid);
}

static bool has_event(struct fid_eq* eq) {
  uint32_t type = 0;
  struct fi_eq_cm_entry entry;
  return fi_eq_read(eq, &type, &entry, sizeof entry, FI_PEEK) > 0;
}

MSG_TEST(it_opens_with_its_class_and_context_and_holds_its_fabric) {
  struct node* node = open_passive(options);
  assert_int_equal(node->pep->fid.fclass, FI_CLASS_PEP);
  assert_ptr_equal(node->pep->fid.context, node);
  close_node(node);

  struct fi_info* info = get_info(options);
  struct fid_fabric* fabric = NULL;
  struct fid_pep* pep = NULL;
  assert_ok(fi_fabric(info->fabric_attr, &fabric, NULL));
  assert_ok(fi_passive_ep(fabric, info, &pep, NULL));
  fi_freeinfo(info);
  assert_returns(fi_close(&fabric->fid), -FI_EBUSY);
  CLOSE(pep);
  CLOSE(fabric);
}

TEST(only_msg_endpoints_have_a_passive_one) {
  struct node* node = open_resources(OPTIONS(.type = FI_EP_RDM));
  assert_returns(fi_passive_ep(node->fabric, node->info, &node->pep, NULL), -FI_EINVAL);
  assert_returns(fi_passive_ep(node->fabric, NULL, &node->pep, NULL), -FI_EINVAL);
}

MSG_TEST(binding_an_eq_takes_a_reference_and_closing_releases_it) {
  struct node* node = open_passive(options);
  assert_ok(fi_pep_bind(node->pep, &node->eq->fid, 0));
  assert_returns(fi_close(&node->eq->fid), -FI_EBUSY);
  CLOSE(node->pep);
  CLOSE(node->eq);
}

TEST(binding_with_flags_is_refused) {
  capture_log();
  struct node* node = open_passive(direct_options());
  assert_returns(fi_pep_bind(node->pep, &node->eq->fid, FI_RECV), -FI_EINVAL);
  expect_logged("no bind flags");
  CLOSE(node->eq);
  assert_returns(fi_listen(node->pep), -FI_ENOEQ);
}

TEST(binding_an_eq_of_another_fabric_is_refused) {
  capture_log();
  struct node* node = open_passive(direct_options());
  struct node* other = open_resources(direct_options());
  assert_returns(fi_pep_bind(node->pep, &other->eq->fid, 0), -FI_EINVAL);
  expect_logged("another fabric");
  CLOSE(other->eq);
  assert_returns(fi_listen(node->pep), -FI_ENOEQ);
}

TEST(binding_a_second_eq_is_refused_and_the_first_stays) {
  capture_log();
  struct node* node = open_passive(direct_options());
  struct fid_eq* second = open_eq(node);
  assert_ok(fi_pep_bind(node->pep, &node->eq->fid, 0));
  assert_returns(fi_pep_bind(node->pep, &second->fid, 0), -FI_EINVAL);
  assert_returns(fi_pep_bind(node->pep, &node->eq->fid, 0), -FI_EINVAL);
  assert_int_equal(times_logged("already bound"), 2);
  CLOSE(second);
  assert_ok(fi_listen(node->pep));
  call(node);
  expect_event(node->eq, FI_CONNREQ);
}

TEST(binding_something_that_is_no_eq_is_refused) {
  capture_log();
  struct node* node = open_passive(direct_options());
  struct fid* const others[] = {&node->tx_cq->fid, &node->domain->fid, &node->fabric->fid,
                                &node->pep->fid, NULL};
  for (size_t i = 0; i < COUNT_OF(others); ++i)
    assert_returns(fi_pep_bind(node->pep, others[i], 0), -FI_EINVAL);
  assert_int_equal(times_logged("only to an event queue"), COUNT_OF(others));
  CLOSE(node->tx_cq);
}

MSG_TEST(listening_needs_an_eq) {
  struct node* node = open_passive(options);
  assert_returns(fi_listen(node->pep), -FI_ENOEQ);
  assert_ok(fi_pep_bind(node->pep, &node->eq->fid, 0));
  assert_ok(fi_listen(node->pep));
}

TEST(its_name_has_a_port_from_the_start_and_keeps_it) {
  struct node* node = open_passive(direct_options());
  const struct name before = name_of(node);
  assert_int_not_equal(port_of(&before), 0);
  assert_ok(fi_pep_bind(node->pep, &node->eq->fid, 0));
  assert_ok(fi_listen(node->pep));
  assert_same_name(name_of(node), before);
}

TEST(a_short_buffer_gets_the_start_of_the_name_and_its_size) {
  struct node* node = open_passive(direct_options());
  const struct name whole = name_of(node);
  size_t size = 0;
  assert_returns(fi_getname(&node->pep->fid, NULL, &size), -FI_ETOOSMALL);
  assert_int_equal(size, whole.size);
  char* start = blank(whole.size);
  size = 4;
  assert_returns(fi_getname(&node->pep->fid, start, &size), -FI_ETOOSMALL);
  assert_int_equal(size, whole.size);
  assert_memory_equal(start, &whole.address, 4);
  assert_blank(start + 4, whole.size - 4);
}

MSG_TEST(setname_moves_it_until_it_listens) {
  struct node* node = open_passive(options);
  struct node* other = open_passive(options);
  struct name old = name_of(node);
  struct name wanted = name_of(other);
  assert_returns(fi_setname(&node->pep->fid, &wanted.address, wanted.size), -FI_EADDRINUSE);
  assert_returns(fi_setname(&node->pep->fid, &wanted.address, 3), -FI_EINVAL);
  assert_same_name(name_of(node), old);

  CLOSE(other->pep);
  assert_ok(fi_setname(&node->pep->fid, &wanted.address, wanted.size));
  assert_ok(fi_setname(&node->pep->fid, &wanted.address, wanted.size));
  assert_same_name(name_of(node), wanted);
  assert_ok(fi_pep_bind(node->pep, &node->eq->fid, 0));
  assert_ok(fi_listen(node->pep));
  assert_returns(fi_setname(&node->pep->fid, &old.address, old.size), -FI_EOPBADSTATE);
  call(node);
  expect_event(node->eq, FI_CONNREQ);
}

TEST(without_a_source_address_it_takes_its_ports_own) {
  struct node* node = open_resources(direct_options());
  free(node->info->src_addr);
  node->info->src_addr = NULL;
  node->info->src_addrlen = 0;
  assert_ok(fi_passive_ep(node->fabric, node->info, &node->pep, NULL));
  assert_ok(fi_pep_bind(node->pep, &node->eq->fid, 0));
  assert_ok(fi_listen(node->pep));
  call(node);
  expect_event(node->eq, FI_CONNREQ);
}

TEST(a_request_to_a_wildcard_listener_names_the_address_that_was_called) {
  struct node* node = open_passive(direct_options());
  const struct name own = name_of(node);
  struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons(port_of(&own))};
  assert_ok(fi_setname(&node->pep->fid, &any, sizeof any));
  assert_ok(fi_pep_bind(node->pep, &node->eq->fid, 0));
  assert_ok(fi_listen(node->pep));
  struct node* caller = open_caller(direct_options(), &own, NULL, 0);
  const struct event request = expect_event(node->eq, FI_CONNREQ);
  assert_memory_equal(request.info->src_addr, &own.address, own.size);
  assert_string_equal(request.info->domain_attr->name, node->info->domain_attr->name);
  open_endpoint(node, request.info);
  assert_ok(fi_accept(node->ep, NULL, 0));
  expect_event(caller->eq, FI_CONNECTED);
}

MSG_TEST(a_request_names_the_listener_the_protocol_and_both_ends) {
  struct node* listener = open_listener(options);
  const struct name own = name_of(listener);
  call(listener);
  const struct event request = expect_event(listener->eq, FI_CONNREQ);
  assert_ptr_equal(request.fid, &listener->pep->fid);
  assert_int_equal(request.size, 0);
  assert_int_equal(request.info->handle->fclass, FI_CLASS_CONNREQ);
  assert_int_equal(request.info->ep_attr->protocol, listener->info->ep_attr->protocol);
  assert_int_equal(request.info->src_addrlen, own.size);
  assert_memory_equal(request.info->src_addr, &own.address, own.size);
  assert_int_equal(request.info->dest_addrlen, own.size);
  assert_memory_not_equal(request.info->dest_addr, &own.address, own.size);
}

MSG_TEST(a_rejection_carries_its_data_cut_to_the_limit) {
  struct node* listener = open_listener(options);
  const size_t limit = connection_data_limit(&listener->pep->fid);
  const size_t sizes[] = {0, 1, limit, 300};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    struct node* caller = call(listener);
    const struct event request = expect_event(listener->eq, FI_CONNREQ);
    assert_ok(fi_reject(listener->pep, request.info->handle, patterned(300, i), sizes[i]));
    const struct event error = expect_event_error(caller->eq);
    assert_int_equal(error.err, FI_ECONNREFUSED);
    assert_int_equal(error.prov_errno, FI_WEFT_E_REJECTED);
    assert_ptr_equal(error.context, caller);
    assert_int_equal(error.size, sizes[i] < limit ? sizes[i] : limit);
    assert_pattern(error.data, error.size, i);
  }
}

MSG_TEST(a_request_is_answered_once) {
  struct node* listener = open_listener(options);
  struct fid_ep* second = NULL;
  call(listener);
  const struct event rejected = expect_event(listener->eq, FI_CONNREQ);
  assert_ok(fi_reject(listener->pep, rejected.info->handle, NULL, 0));

  struct node* caller = call(listener);
  const struct event accepted = expect_event(listener->eq, FI_CONNREQ);
  assert_returns(fi_reject(listener->pep, rejected.info->handle, NULL, 0), -FI_EINVAL);
  assert_returns(fi_endpoint(listener->domain, rejected.info, &second, NULL), -FI_EINVAL);
  open_endpoint(listener, accepted.info);
  assert_returns(fi_reject(listener->pep, accepted.info->handle, NULL, 0), -FI_EINVAL);
  assert_returns(fi_endpoint(listener->domain, accepted.info, &second, NULL), -FI_EINVAL);
  assert_returns(fi_reject(listener->pep, NULL, NULL, 0), -FI_EINVAL);
  assert_ok(fi_accept(listener->ep, NULL, 0));
  expect_event(caller->eq, FI_CONNECTED);
}

MSG_TEST(a_request_is_its_own_listeners_fabrics_and_protocols) {
  struct node* listener = open_listener(options);
  struct node* other = open_listener(options);
  struct node* caller = call(listener);
  const struct event request = expect_event(listener->eq, FI_CONNREQ);
  assert_returns(fi_reject(other->pep, request.info->handle, NULL, 0), -FI_EINVAL);
  assert_returns(fi_endpoint(other->domain, request.info, &other->ep, NULL), -FI_EINVAL);

  const bool is_direct = options.adjust == ask_for_direct;
  struct fi_info* unlike = get_info(is_direct ? engine_options() : direct_options());
  unlike->handle = request.info->handle;
  const int result = fi_endpoint(listener->domain, unlike, &listener->ep, NULL);
  fi_freeinfo(unlike);
  assert_returns(result, -FI_EINVAL);

  open_endpoint(listener, request.info);
  assert_ok(fi_accept(listener->ep, NULL, 0));
  expect_event(caller->eq, FI_CONNECTED);
}

MSG_TEST(requests_past_the_backlog_are_refused_until_one_is_answered) {
  struct node* listener = open_listener(options);
  int backlog = 0;
  assert_returns(fi_control(&listener->pep->fid, FI_BACKLOG, &backlog), -FI_EINVAL);
  backlog = 2;
  assert_ok(fi_control(&listener->pep->fid, FI_BACKLOG, &backlog));
  call(listener);
  const struct event first = expect_event(listener->eq, FI_CONNREQ);
  call(listener);
  expect_event(listener->eq, FI_CONNREQ);
  expect_refusal(call(listener));
  expect_no_event(listener->eq);

  assert_ok(fi_reject(listener->pep, first.info->handle, NULL, 0));
  call(listener);
  expect_event(listener->eq, FI_CONNREQ);
}

MSG_TEST(closing_rejects_requests_whether_read_or_not) {
  struct node* listener = open_listener(options);
  struct node* read = call(listener);
  const struct event request = expect_event(listener->eq, FI_CONNREQ);
  struct node* unread = call(listener);
  AWAIT(has_event(listener->eq));
  CLOSE(listener->pep);
  expect_refusal(read);
  expect_refusal(unread);
  expect_no_event(listener->eq);
  assert_returns(fi_endpoint(listener->domain, request.info, &listener->ep, NULL), -FI_EINVAL);
}

MSG_TEST(an_endpoint_made_from_a_request_outlives_the_listener) {
  struct node* listener = open_listener(options);
  struct node* caller = call(listener);
  open_endpoint(listener, expect_event(listener->eq, FI_CONNREQ).info);
  CLOSE(listener->pep);
  assert_ok(fi_accept(listener->ep, NULL, 0));
  expect_event(caller->eq, FI_CONNECTED);
  expect_event(listener->eq, FI_CONNECTED);
}

MSG_TEST(closing_an_endpoint_instead_of_accepting_refuses_the_caller) {
  struct node* listener = open_listener(options);
  struct node* caller = call(listener);
  open_endpoint(listener, expect_event(listener->eq, FI_CONNREQ).info);
  CLOSE(listener->ep);
  expect_refusal(caller);
}

MSG_TEST(a_request_whose_caller_has_left_gives_no_connection) {
  struct node* listener = open_listener(options);
  struct node* caller = call(listener);
  const struct event request = expect_event(listener->eq, FI_CONNREQ);
  close_node(caller);
  // Whichever step first comes after the news is the one that fails.
  if (fi_endpoint(listener->domain, request.info, &listener->ep, NULL) != 0) {
    assert_ok(fi_reject(listener->pep, request.info->handle, NULL, 0));
    return;
  }
  bind_resources(listener, listener->ep);
  if (fi_accept(listener->ep, NULL, 0) != 0) return;
  const struct event event = next_event(listener->eq);
  if (event.err != 0) return;
  // iWARP has no third message, so the end that accepts may be connected before the news comes.
  assert_true(on_iwarp() && event.type == FI_CONNECTED);
  expect_event(listener->eq, FI_SHUTDOWN);
}

MSG_TEST(an_endpoint_takes_over_the_address_of_a_passive_one) {
  struct node* listener = open_listener(options);
  struct node* node = open_passive(options);
  const struct name reserved = name_of(node);
  node->info->handle = &node->pep->fid;
  open_endpoint(node, node->info);
  assert_ok(fi_pep_bind(node->pep, &node->eq->fid, 0));
  assert_returns(fi_listen(node->pep), -FI_EOPBADSTATE);
  CLOSE(node->pep);
  assert_same_name(name_of(node), reserved);

  const struct name target = name_of(listener);
  assert_ok(fi_connect(node->ep, &target.address, NULL, 0));
  accept_caller(listener);
  expect_event(node->eq, FI_CONNECTED);
  assert_same_name(name_of(node), reserved);
}

MSG_TEST(a_listening_endpoint_keeps_its_address) {
  struct node* listener = open_listener(options);
  listener->info->handle = &listener->pep->fid;
  assert_returns(fi_endpoint(listener->domain, listener->info, &listener->ep, NULL),
                 -FI_EOPBADSTATE);
  call(listener);
  expect_event(listener->eq, FI_CONNREQ);
}

enum { kEndpoint, kPassive, kEq, kDomain, kFabric, kObjects };

/// For each object, those that hold it.
static const unsigned kHolders[kObjects] = {
    [kEq] = 1U << kEndpoint | 1U << kPassive,
    [kDomain] = 1U << kEndpoint,
    [kFabric] = 1U << kPassive | 1U << kEq | 1U << kDomain,
};

/// Goes round `order` until all is closed, with one request taken over and one left unread.
static void close_in_order(struct node* calling, const int* order) {
  struct fid_fabric* fabric = NULL;
  struct fid_domain* domain = NULL;
  struct fid_eq* eq = NULL;
  struct fid_pep* pep = NULL;
  struct fid_ep* ep = NULL;
  struct fi_eq_attr attr = {0};
  assert_ok(fi_fabric(calling->info->fabric_attr, &fabric, NULL));
  assert_ok(fi_domain(fabric, calling->info, &domain, NULL));
  assert_ok(fi_eq_open(fabric, &attr, &eq, NULL));
  assert_ok(fi_passive_ep(fabric, calling->info, &pep, NULL));
  assert_ok(fi_pep_bind(pep, &eq->fid, 0));
  assert_ok(fi_listen(pep));

  const struct name name = name_of_fid(&pep->fid);
  struct options options = calling->options;
  options.sibling = calling;
  struct node* taken = open_caller(options, &name, NULL, 0);
  assert_ok(fi_endpoint(domain, expect_event(eq, FI_CONNREQ).info, &ep, NULL));
  assert_ok(fi_ep_bind(ep, &eq->fid, 0));
  struct node* unread = open_caller(options, &name, NULL, 0);
  AWAIT(has_event(eq));

  struct fid* const fids[kObjects] = {&ep->fid, &pep->fid, &eq->fid, &domain->fid, &fabric->fid};
  for (unsigned open = (1U << kObjects) - 1, step = 0; open != 0; ++step) {
    const int object = order[step % kObjects];
    if ((open & 1U << object) == 0) continue;
    const bool is_held = (open & kHolders[object]) != 0;
    assert_returns(fi_close(fids[object]), is_held ? -FI_EBUSY : 0);
    if (!is_held) open &= ~(1U << object);
  }
  expect_refusal(taken);
  expect_refusal(unread);
  close_node(taken);
  close_node(unread);
}

MSG_TEST(every_order_of_closing_with_pending_requests_works_or_answers_busy) {
  struct node* calling = open_resources(options);
  enum { kOrders = 120 };
  // An emulated guest needs half a second for each.
  const int stride = on_softnic() ? 1 : (int)scaled(11, 1);
  for (int number = 0; number < kOrders; number += stride) {
    int order[kObjects];
    for (int i = 0, rest = number; i < kObjects; rest /= ++i) {
      const int place = rest % (i + 1);
      order[i] = i;
      order[i] = order[place];
      order[place] = i;
    }
    close_in_order(calling, order);
  }
}
