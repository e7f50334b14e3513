// siw sends its acceptance before it watches the socket, and what arrives in between lies unread
// until more does. test/vm/siw-module gives the driver a parameter that widens the gap.
#include <stdio.h>

#include "../support/traffic.h"

enum { kSize = 8, kTag = 1 };

static void set_gap(void* milliseconds) {
  FILE* parameter = fopen("/sys/module/siw/parameters/accept_gap_ms", "w");
  if (!parameter) FAIL("this needs the siw of test/vm/run");
  assert_true(fputs(milliseconds, parameter) >= 0);
  assert_int_equal(fclose(parameter), 0);
}

static struct node* open_and_meet(struct process* other) {
  struct node* node = open_node(OPTIONS(.caps = FI_TAGGED | FI_RMA));
  meet(other, node);
  return node;
}

/// The peer is another process, so that the caller goes on while the peer is in the gap.
static struct process* start_slow_peer(void (*body)(struct process* parent)) {
  set_gap("600");
  defer(set_gap, "0");
  return start_child(body);
}

static void receive_one(struct process* parent) {
  expect_received(post_receive(open_and_meet(parent), FI_ADDR_UNSPEC, kTag, kSize));
  synchronize(parent);
}

TEST(a_first_send_arrives) {
  struct process* peer = start_slow_peer(receive_one);
  struct node* node = open_and_meet(peer);
  expect_sent(post_send(node, node->peer, kTag, kSize));
  synchronize(peer);
  join_child(peer);
}

// The three probes that fit all leave within the gap, so only another link can help.
TEST(a_link_that_stays_unheard_is_made_again) {
  set_variable("FI_WEFT_SEND_QUEUE", "2");
  struct process* peer = start_slow_peer(receive_one);
  set_gap("2000");
  struct node* node = open_and_meet(peer);
  const struct message* message = post_send(node, node->peer, kTag, kSize);
  drive_for(1500);
  set_gap("0");
  expect_sent(message);
  synchronize(peer);
  join_child(peer);
}

TEST(a_first_inject_arrives_without_an_idle_probe) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "3600");
  struct process* peer = start_slow_peer(receive_one);
  struct node* node = open_and_meet(peer);
  POST(fi_tinject(node->ep, patterned(kSize, kTag), kSize, node->peer, kTag));
  synchronize(peer);
  join_child(peer);
}

static void be_read(struct process* parent) {
  struct region region = *expose(open_and_meet(parent), kSize);
  fill_pattern(region.bytes, kSize, kTag);
  tell(parent, region);
  synchronize(parent);
}

// More than the device has under way at once, so that a probe behind them would never leave.
TEST(a_first_burst_of_reads_is_answered) {
  const size_t reads = 200;
  struct process* peer = start_slow_peer(be_read);
  struct node* node = open_and_meet(peer);
  struct region region;
  hear(peer, region);
  char* landing = blank(kSize * reads);
  for (size_t i = 0; i < reads; ++i) {
    POST(read_with(node, landing + kSize * i, kSize, &region, NULL, 0));
  }
  expect_completions(node->tx_cq, reads);
  for (size_t i = 0; i < reads; ++i) assert_pattern(landing + kSize * i, kSize, kTag);
  synchronize(peer);
  join_child(peer);
}
