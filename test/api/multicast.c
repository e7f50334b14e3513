// Multicast groups of DGRAM endpoints.
#include <arpa/inet.h>
#include <unistd.h>

#include "support.h"

enum { kSize = 64 };

static struct node* open_member(void) {
  return open_node(OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG | FI_MULTICAST));
}

/// In the administratively scoped range, and this process's own, since tests run side by side.
static struct sockaddr_in group_address(unsigned number) {
  const uint32_t host = 0xef000000 | ((uint32_t)getpid() << 2 & 0x7fffff) | number;
  return (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(host)};
}

static void leave(void* argument) {
  struct fid_mc** group = argument;
  CLOSE(*group);
}

static struct fid_mc** start_joining(struct node* node, unsigned number, uint64_t flags) {
  const struct sockaddr_in address = group_address(number);
  struct fid_mc** group = blank(sizeof(struct fid_mc*));
  assert_ok(fi_join(node->ep, &address, flags, group, group));
  defer(leave, group);
  return group;
}

static struct fid_mc** join(struct node* node, unsigned number, uint64_t flags) {
  struct fid_mc** group = start_joining(node, number, flags);
  uint32_t type = 0;
  struct fi_eq_entry entry;
  assert_returns(RETRY(fi_eq_read(node->eq, &type, &entry, sizeof entry, 0)), sizeof entry);
  assert_int_equal(type, FI_JOIN_COMPLETE);
  assert_ptr_equal(entry.fid, &(*group)->fid);
  assert_ptr_equal(entry.context, group);
  assert_int_equal(entry.fid->fclass, FI_CLASS_MC);
  return group;
}

static char* receive(struct node* node) {
  char* buffer = blank(kSize);
  POST(fi_recv(node->ep, buffer, kSize, NULL, FI_ADDR_UNSPEC, buffer));
  return buffer;
}

static ssize_t send_to(struct node* node, fi_addr_t group, uint64_t seed) {
  const struct iovec piece = {patterned(kSize, seed), kSize};
  const struct fi_msg message = {&piece, NULL, 1, group, NULL, 0};
  return fi_sendmsg(node->ep, &message, FI_MULTICAST);
}

static void expect_datagram(struct node* node, char* buffer, uint64_t seed) {
  assert_int_equal(expect_completion(node->rx_cq, buffer).len, kSize);
  assert_pattern(buffer, kSize, seed);
}

TEST(a_datagram_reaches_the_groups_receivers_and_nobody_else) {
  struct node* sender = open_member();
  struct node* full = open_member();
  struct node* listener = open_member();
  struct node* stranger = open_member();
  const fi_addr_t group = fi_mc_addr(*join(sender, 0, FI_SEND));
  join(full, 0, 0);
  join(listener, 0, FI_RECV);
  join(stranger, 1, 0);
  char* in[] = {receive(full), receive(listener), receive(stranger), receive(sender)};
  POST(send_to(sender, group, 1));
  assert_int_equal(expect_completion(sender->tx_cq, NULL).flags, FI_MSG | FI_SEND | FI_MULTICAST);
  expect_datagram(full, in[0], 1);
  expect_datagram(listener, in[1], 1);
  expect_no_completion(stranger->rx_cq);
  expect_no_completion(sender->rx_cq);
}

TEST(an_endpoint_is_in_several_groups_and_hears_nothing_from_one_it_has_left) {
  struct node* sender = open_member();
  struct node* node = open_member();
  const fi_addr_t groups[] = {fi_mc_addr(*join(sender, 0, FI_SEND)),
                              fi_mc_addr(*join(sender, 1, FI_SEND))};
  struct fid_mc** first = join(node, 0, 0);
  join(node, 1, 0);
  char* in = receive(node);
  POST(send_to(sender, groups[0], 1));
  expect_datagram(node, in, 1);

  CLOSE(*first);
  in = receive(node);
  POST(send_to(sender, groups[0], 2));
  POST(send_to(sender, groups[1], 3));
  expect_datagram(node, in, 3);
}

TEST(a_group_holds_its_endpoint_and_takes_its_unread_event_with_it) {
  struct node* node = open_member();
  struct fid_mc** group = start_joining(node, 0, 0);
  uint32_t type = 0;
  struct fi_eq_entry entry;
  AWAIT(fi_eq_read(node->eq, &type, &entry, sizeof entry, FI_PEEK) > 0);
  assert_returns(fi_close(&node->ep->fid), -FI_EBUSY);
  CLOSE(*group);
  expect_no_event(node->eq);

  group = start_joining(node, 0, 0);
  CLOSE(*group);
  expect_no_event(node->eq);
  CLOSE(node->ep);
}

TEST(a_wrong_join_or_send_is_refused) {
  struct node* node = open_member();
  struct node* plain = open_node(OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG));
  struct node* deaf =
      open_node(OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG | FI_MULTICAST | FI_SEND));
  const struct sockaddr_in address = group_address(0);
  const struct name unicast = name_of(plain);
  struct fid_mc* refused = NULL;
  assert_returns(fi_join(plain->ep, &address, 0, &refused, NULL), -FI_EOPNOTSUPP);
  assert_returns(fi_join(deaf->ep, &address, FI_RECV, &refused, NULL), -FI_EOPNOTSUPP);
  assert_returns(fi_join(node->ep, &address, FI_WRITE, &refused, NULL), -FI_EBADFLAGS);
  assert_returns(fi_join(node->ep, &unicast.address, 0, &refused, NULL), -FI_EINVAL);
  assert_returns(fi_join(node->ep, NULL, 0, &refused, NULL), -FI_EINVAL);

  struct fid_mc** group = join(node, 0, FI_RECV);
  const fi_addr_t number = fi_mc_addr(*group);
  assert_returns(fi_join(node->ep, &address, 0, &refused, NULL), -FI_EADDRINUSE);
  assert_returns(send_to(node, number, 1), -FI_EOPNOTSUPP);
  CLOSE(*group);
  assert_returns(send_to(node, number, 1), -FI_EINVAL);
}

TEST(joining_needs_an_enabled_endpoint_with_an_eq) {
  struct node* node = open_resources(OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG | FI_MULTICAST));
  const struct sockaddr_in address = group_address(0);
  struct fid_mc* refused = NULL;
  assert_ok(fi_endpoint(node->domain, node->info, &node->ep, NULL));
  assert_ok(fi_ep_bind(node->ep, &node->av->fid, 0));
  assert_ok(fi_ep_bind(node->ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV));
  assert_returns(fi_join(node->ep, &address, 0, &refused, NULL), -FI_EOPBADSTATE);
  assert_ok(fi_enable(node->ep));
  assert_returns(fi_join(node->ep, &address, 0, &refused, NULL), -FI_ENOEQ);
}
