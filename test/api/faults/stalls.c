// Peers that stop polling, never post a receive, or fall silent for good.
#include <rdma/fi_trigger.h>
#include <unistd.h>

#include "../../descriptors.h"
#include "../support/faults.h"
#include "../support/traffic.h"

enum { kStalledSize = 64 * 1024, kOtherTag = 1 << 28 };

/// A peer of `node`, at `node->peer`, that has stopped polling.
static struct node* add_sleeper(struct node* node) {
  struct node* sleeper = open_node(OPTIONS());
  node->peer = insert_node(node, sleeper);
  pass_message(node, sleeper, kInlineSize);
  sleeper->asleep = true;
  return sleeper;
}

/// These sends report nothing unless they fail, and can wait in the queue.
static void send_unheeded(struct node* node, fi_addr_t peer, size_t count, size_t size) {
  static char bytes[kStalledSize];
  const struct iovec part = {bytes, size};
  const struct fi_msg_tagged request = {&part, NULL, 1, peer, kOtherTag};
  for (size_t i = 0; i < count; ++i) POST(fi_tsendmsg(node->ep, &request, 0));
}

static const struct options kSender = {.caps = FI_TAGGED | FI_RMA | FI_ATOMIC,
                                       .tx_flags = FI_COMPLETION,
                                       .selective = true,
                                       .rx_flags = FI_COMPLETION,
                                       .counters = true};

static struct node* open_sender(void) {
  set_variable("FI_WEFT_LINGER", "0");
  struct node* node = open_node(kSender);
  set_variable("FI_WEFT_RECEIVE_QUEUE", "2");
  return node;
}

/// A healthy peer, whose one unmatched rendezvous keeps the sender probing it.
static struct node* add_healthy(struct node* node, fi_addr_t* address) {
  struct node* healthy = open_node(OPTIONS(.caps = kSender.caps));
  *address = insert_node(node, healthy);
  post_send(node, *address, kOtherTag, MIB);
  await_unmatched(healthy, kOtherTag);
  return healthy;
}

static void stall_at_once(struct node* node, size_t peers) {
  fi_addr_t* addresses = blank(peers * sizeof *addresses);
  for (size_t i = 0; i < peers; ++i) {
    add_sleeper(node);
    addresses[i] = node->peer;
  }
  for (size_t i = 0; i < peers; ++i) send_unheeded(node, addresses[i], 64, kStalledSize);
}

TEST(stalled_peers_cannot_use_up_the_send_buffers) {
  const size_t counts[] = {8, on_softnic() ? 100 : 50};
  for (size_t i = 0; i < COUNT_OF(counts); ++i) {
    struct node* node = open_sender();
    fi_addr_t address;
    struct node* healthy = add_healthy(node, &address);
    const uint64_t pinned = on_softnic() ? device_counters().registered_bytes : 0;
    stall_at_once(node, counts[i]);
    pass_message_to(node, address, healthy, KIB);
    // Each sleeper pins four buffers of its own, and costs the sender about as many. A link with
    // its own receive queue takes two more at the sleeper, and three at the sender.
    if (on_softnic()) {
      const size_t each = (links_own_their_receives() ? 120 : 80) * KIB;
      assert_in_range(device_counters().registered_bytes - pinned, 0, counts[i] * each);
    }

    node->peer = address;
    FOR_EACH_PROTOCOL(size) pass_message(node, healthy, size);
    const struct region* region = expose(healthy, kBufferedSize);
    POST(read_with(node, blank(kBufferedSize), kBufferedSize, region, NULL, FI_COMPLETION));
    expect_completion(node->tx_cq, NULL);
    clean_up();
  }
}

/// Frames that are in doubt keep their buffers until the peer polls, while its device answers every
/// probe on the new link.
TEST(a_stalled_peer_whose_link_was_repaired_cannot_use_up_the_send_buffers) {
  require_device_lane("a message needs no link");
  require_softnic();
  set_variable("FI_WEFT_RECEIVE_QUEUE", "2");  // So the sender has two buffers.
  struct node* node = open_sender();
  fi_addr_t address;
  struct node* healthy = add_healthy(node, &address);
  add_sleeper(node);
  set_fault("hold", "1");
  send_unheeded(node, node->peer, 2, kBufferedSize);
  set_fault("break", "now");
  set_fault("hold", "0");
  AWAIT(statistics_of(node).reconnects >= 2);
  drive_for(600);  // Past the ticks that saw the old link stall.
  pass_message_to(node, address, healthy, kBufferedSize);
}

TEST(messages_and_writes_pass_stalled_peers_even_when_no_more_can_be_pinned) {
  require_softnic();
  struct node* node = open_sender();
  fi_addr_t address;
  struct node* healthy = add_healthy(node, &address);
  const struct region* region = expose(healthy, kSegmentedSize);
  enum { kPeers = 50 };
  for (int i = 0; i < kPeers; ++i) add_sleeper(node);
  set_fault("fail", "ibv_reg_mr:1-");
  for (int i = 1; i <= kPeers; ++i) send_unheeded(node, address + i, 2, kStalledSize);

  node->peer = address;
  FOR_EACH_PROTOCOL(size) pass_message(node, healthy, size);
  POST(write_with(node, patterned(region->size, 3), region->size, region, NULL, FI_COMPLETION));
  expect_completion(node->tx_cq, NULL);
  assert_pattern(region->bytes, region->size, 3);
  assert_true(device_counters().faults > 0);
}

/// Many endpoints in one domain, none of which ever polls.
static void be_sleepers(struct process* parent) {
  size_t count;
  hear(parent, count);
  assert_ok(allow_many_descriptors());
  set_variable("FI_WEFT_SEND_QUEUE", "4");
  set_variable("FI_WEFT_BUFFER_SIZE", "4k");
  struct node* node = open_resources(OPTIONS());
  node->asleep = true;
  for (size_t i = 0; i < count; ++i) {
    open_endpoint(node, node->info);
    const struct name name = name_of(node);
    tell(parent, name);
  }
  for (;;) pause();
}

TEST(stalled_peers_cannot_use_up_the_hardware_cq) {
  require_softnic();
  struct node* node = open_sender();
  fi_addr_t address;
  struct node* healthy = add_healthy(node, &address);
  const size_t count = endpoint_limit() < 1200 ? endpoint_limit() : 1200;
  struct process* child = start_child(be_sleepers);
  tell(child, count);
  for (size_t i = 0; i < count; ++i) {
    struct name name;
    hear(child, name);
    const fi_addr_t sleeper = insert_name(node, &name);
    // The peer's two buffers take the first two.
    for (int j = 0; j < 2; ++j) expect_sent(post_send(node, sleeper, 0, kInlineSize));
    send_unheeded(node, sleeper, 130, kInlineSize);
  }
  FOR_EACH_PROTOCOL(size) pass_message_to(node, address, healthy, size);
}

TEST(a_trigger_that_a_stalled_peer_blocks_does_not_hold_up_one_toward_another_peer) {
  set_variable("FI_WEFT_LINGER", "0");
  struct node* node = open_node(
      OPTIONS(.caps = FI_TAGGED | FI_TRIGGER, .tx_flags = FI_COMPLETION, .selective = true));
  struct node* healthy = open_node(OPTIONS());
  const fi_addr_t address = insert_node(node, healthy);
  set_variable("FI_WEFT_RECEIVE_QUEUE", "2");
  add_sleeper(node);
  fill_link(node);
  struct fid_cntr* counter = *extra_counter(node, FI_WAIT_NONE);
  struct fi_triggered_context trigger = {.event_type = FI_TRIGGER_THRESHOLD,
                                         .trigger.threshold = {counter, 1}};
  const struct iovec part = {patterned(kInlineSize, 1), kInlineSize};
  for (int i = 0; i < 2; ++i) {
    const struct fi_msg_tagged request = {&part, NULL, 1, i ? address : node->peer, 1, 0, &trigger};
    POST(fi_tsendmsg(node->ep, &request, FI_TRIGGER));
  }
  assert_ok(fi_cntr_add(counter, 1));
  expect_received(post_receive(healthy, FI_ADDR_UNSPEC, 1, kInlineSize));
  CLOSE(node->ep);
}

// ---- Peers that poll, but post no receive

/// Injects until the log names `setting`, and fails after `most`. Tags count from 0.
static size_t inject_until_refused(struct node* node, size_t size, const char* setting,
                                   size_t most) {
  char* bytes = blank(size);
  size_t count = 0;
  for (struct deadline deadline = DEADLINE("room"); times_logged(setting) == 0;) {
    fill_pattern(bytes, size, count);
    const ssize_t result = fi_tinject(node->ep, bytes, size, node->peer, count);
    if (result == -FI_EAGAIN) {
      keep_waiting(&deadline);
      continue;
    }
    assert_ok(result);
    if (++count > most) FAIL("%zu injects were accepted", count);
    deadline = DEADLINE("room");
  }
  return count;
}

/// At the limit, sends to that peer alone are refused, and none that was accepted is lost.
static void check_limit(size_t size, const char* warning, size_t least, size_t most) {
  capture_log();
  const struct pair pair = open_linked_pair(OPTIONS());
  const size_t count = inject_until_refused(pair.a, size, warning, most);
  assert_in_range(count, least, most);
  char* bytes = blank(size);
  for (int i = 0; i < 100; ++i) {
    assert_returns(fi_tinject(pair.a->ep, bytes, size, pair.a->peer, 0), -FI_EAGAIN);
    assert_returns(fi_tsend(pair.a->ep, bytes, size, NULL, pair.a->peer, 0, NULL), -FI_EAGAIN);
    drive_all();
  }
  assert_int_equal(times_logged(warning), 1);

  // Each end still serves its other peers, even with messages that come early.
  struct node* other = open_node(OPTIONS());
  const struct message* out = post_send(pair.a, insert_node(pair.a, other), 1, kRendezvousSize);
  other->peer = insert_node(other, pair.b);
  for (int i = 0; i < 10; ++i) expect_sent(post_send(other, other->peer, kOtherTag + i, 8));
  await_unmatched(pair.b, kOtherTag + 9);
  expect_received(post_receive(other, FI_ADDR_UNSPEC, 1, kRendezvousSize));
  expect_sent(out);

  for (size_t i = 0; i < count; ++i) {
    POST(fi_trecv(pair.b->ep, bytes, size, NULL, FI_ADDR_UNSPEC, i, 0, bytes));
    expect_completion(pair.b->rx_cq, bytes);
    assert_pattern(bytes, size, i);
  }
  FOR_EACH_PROTOCOL(each) pass_message(pair.a, pair.b, each);
}

TEST(a_sender_keeps_only_so_much_for_a_peer_that_posts_no_receive) {
  set_variable("FI_WEFT_UNMATCHED_LIMIT", "0");
  set_variable("FI_WEFT_UNSENT_LIMIT", "1 MiB");
  check_limit(KIB, "FI_WEFT_UNSENT_LIMIT", 512, 1024 + 512);
}

TEST(a_receiver_keeps_only_so_many_messages_that_have_no_receive) {
  set_variable("FI_WEFT_UNMATCHED_MESSAGES", "2k");
  check_limit(kInlineSize, "its FI_WEFT_UNMATCHED_MESSAGES", 2048, 2048 + 1024);
  assert_int_equal(times_logged("FI_WEFT_UNMATCHED_MESSAGES sets"), 1);
}

TEST(injects_without_end_are_refused_under_the_default_limits) {
  require_softnic();  // Elsewhere it would take minutes.
  check_limit(KIB, "FI_WEFT_UNSENT_LIMIT", 100000, (64 + 128) * KIB);
}

// ---- Hosts that fall silent

static void send_one_and_serve(struct process* parent) {
  struct node* node = open_node(OPTIONS());
  meet(parent, node);
  expect_sent(post_send(node, node->peer, 1, kInlineSize));
  synchronize(parent);
  // To its peers, this is a host without power.
  set_fault("port", "down");
  synchronize(parent);
  for (;;) pause();
}

TEST(a_host_that_falls_silent_is_reported_to_a_peer_that_only_receives) {
  require_device_lane("the peer is on this host");
  require_softnic();
  set_variable("FI_WEFT_PEER_TIMEOUT", "700ms");
  struct node* node = open_node(OPTIONS(.caps = FI_TAGGED | FI_DIRECTED_RECV));
  struct process* child = start_child(send_one_and_serve);
  meet(child, node);
  expect_received(post_receive(node, node->peer, 1, kInlineSize));
  post_receive(node, node->peer, 2, kInlineSize);
  drive_for(600);  // Past the ticks that the first message caused.
  synchronize(child);
  synchronize(child);
  const struct event event = expect_event_error(node->eq);
  assert_int_equal(event.prov_errno, FI_WEFT_E_PEER_TIMEOUT);
  assert_int_equal(event.error_datum, node->peer);
}

TEST(idle_links_are_probed_rarely) {
  require_device_lane("the kernel tells of a death, and nothing is probed");
  require_softnic();
  set_variable("FI_WEFT_PEER_TIMEOUT", "1500ms");
  open_linked_pair(OPTIONS());
  set_fault("count", "1");
  const int64_t start = now_ms();
  AWAIT(device_counters().sends >= 4);
  // Each end probes once in a third of the timeout, and one such third had begun.
  assert_true(now_ms() - start >= 499);
}
