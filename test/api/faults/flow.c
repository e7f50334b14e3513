// Flow control: many senders and one receiver, quiet peers, and peers that stop polling.
#include "../../descriptors.h"
#include "../support/faults.h"
#include "../support/traffic.h"

enum { kSenders = 64, kPosted = 512, kEntries = 16 };

struct crowd {
  struct node* receiver;
  struct node* senders[kSenders];
  uint64_t sent[kSenders];
  uint64_t received[kSenders];
  uint64_t most_on_their_way[kSenders];
  uint64_t buffers[kPosted];
  uint64_t pinned_by_senders;
};

static void post_buffer(struct crowd* crowd, uint64_t* buffer) {
  assert_ok(fi_trecv(crowd->receiver->ep, buffer, sizeof *buffer, NULL, FI_ADDR_UNSPEC, 0,
                     UINT64_MAX, buffer));
}

static struct crowd* gather_crowd(struct options options) {
  require_softnic();
  struct crowd* crowd = blank(sizeof *crowd);
  for (size_t i = 0; i < kSenders; ++i) crowd->senders[i] = open_node(options);
  crowd->pinned_by_senders = device_counters().registered_bytes;
  crowd->receiver = open_node(options);
  for (size_t i = 0; i < kSenders; ++i)
    crowd->senders[i]->peer = insert_node(crowd->senders[i], crowd->receiver);
  for (size_t i = 0; i < kPosted; ++i) post_buffer(crowd, &crowd->buffers[i]);
  return crowd;
}

/// Each of these senders injects all that it can, and the receiver then takes one batch. So the
/// receiver is the bottleneck. Returns how many messages it took.
static size_t flood_once(struct crowd* crowd, size_t first, size_t end) {
  for (size_t i = first; i < end; ++i) {
    const struct node* sender = crowd->senders[i];
    ssize_t result;
    while ((result = fi_tinject(sender->ep, &crowd->sent[i], sizeof(uint64_t), sender->peer, i)) ==
           0)
      ++crowd->sent[i];
    assert_returns(result, -FI_EAGAIN);
    const uint64_t on_their_way = crowd->sent[i] - crowd->received[i];
    if (on_their_way > crowd->most_on_their_way[i]) crowd->most_on_their_way[i] = on_their_way;
  }
  struct fi_cq_tagged_entry entries[kEntries];
  const ssize_t count = fi_cq_read(crowd->receiver->rx_cq, entries, kEntries);
  if (count == -FI_EAGAIN) return 0;
  assert_in_range(count, 1, kEntries);
  for (ssize_t i = 0; i < count; ++i) {
    assert_int_equal(*(uint64_t*)entries[i].op_context, crowd->received[entries[i].tag]++);
    post_buffer(crowd, entries[i].op_context);
  }
  return count;
}

static void flood(struct crowd* crowd, size_t first, size_t end, size_t messages) {
  for (size_t taken = 0; taken < messages;) {
    size_t count;
    for (const int64_t start = now_ms(); (count = flood_once(crowd, first, end)) == 0;)
      if (now_ms() - start > 60000) FAIL("the flood has stalled");
    taken += count;
  }
}

/// Closing a sender waits for the receiver, which this same thread must drive.
static void take_the_rest(struct crowd* crowd) {
  for (size_t i = 0; i < kSenders; ++i) {
    AWAIT((flood_once(crowd, 0, 0), crowd->received[i] == crowd->sent[i]));
  }
}

TEST(senders_that_flood_a_polling_receiver_never_find_it_not_ready_and_share_it_fairly) {
  struct crowd* crowd = gather_crowd(OPTIONS());
  const size_t messages = scaled(50000, 1000000);
  flood(crowd, 0, kSenders, messages);
  uint64_t least = UINT64_MAX;
  for (size_t i = 0; i < kSenders; ++i)
    least = crowd->received[i] < least ? crowd->received[i] : least;
  const struct softnic_counters counters = device_counters();
  const uint64_t pinned = counters.registered_bytes - crowd->pinned_by_senders;
  print_message("the least share is %.2f of a fair one, and the receiver pins %.2f MiB\n",
                (double)least * kSenders / (double)messages, (double)pinned / MIB);
  take_the_rest(crowd);
  assert_int_equal(counters.rnr_waits, 0);
  assert_int_equal(statistics_of(crowd->receiver).reconnects, 0);
  assert_true(least >= messages / kSenders / 2);
  assert_in_range(pinned, 1, 8 * MIB);
}

TEST(a_sender_that_comes_late_gets_the_buffers_of_those_that_have_gone_quiet) {
  enum { kTurn = 4000, kWide = 32 };
  struct crowd* crowd = gather_crowd(OPTIONS());
  for (size_t i = 0; i < kSenders; ++i) {
    for (size_t taken = 0; taken < kTurn; taken += kTurn / 40) {
      flood(crowd, i, i + 1, kTurn / 40);
      for (size_t quiet = 0; quiet < i; ++quiet) fi_cq_read(crowd->senders[quiet]->tx_cq, NULL, 0);
    }
    assert_true(crowd->most_on_their_way[i] >= kWide);
    AWAIT((flood_once(crowd, 0, 0), crowd->received[i] == crowd->sent[i]));
  }
  assert_int_equal(device_counters().rnr_waits, 0);
  assert_in_range(device_counters().registered_bytes - crowd->pinned_by_senders, 1, 8 * MIB);
}

/// As flood(), with additions to the number at the start of the region. Returns the most that were
/// on their way at once.
static uint64_t flood_with_atomics(struct crowd* crowd, size_t first, const struct region* region) {
  static const uint64_t kOne = 1;
  const uint64_t* sum = (const uint64_t*)region->bytes;
  uint64_t sent = *sum;
  uint64_t most = 0;
  for (int turn = 0; turn < 1000; ++turn) {
    for (size_t i = first; i < kSenders; ++i) {
      const struct node* sender = crowd->senders[i];
      while (fi_inject_atomic(sender->ep, &kOne, 1, sender->peer, region->address, region->key,
                              FI_UINT64, FI_SUM) == 0)
        ++sent;
    }
    most = sent - *sum > most ? sent - *sum : most;
    fi_cq_read(crowd->receiver->rx_cq, NULL, 0);
  }
  AWAIT(*sum == sent);
  return most;
}

TEST(atomics_widen_a_window_as_messages_do_and_find_the_target_ready) {
  struct crowd* crowd = gather_crowd(OPTIONS(.caps = FI_TAGGED | FI_ATOMIC));
  const struct region* region = expose(crowd->receiver, sizeof(uint64_t));
  for (size_t i = 0; i < kSenders; ++i) {
    POST(fi_tinject(crowd->senders[i]->ep, &crowd->sent[i], sizeof(uint64_t),
                    crowd->senders[i]->peer, i));
    expect_completions(crowd->receiver->rx_cq, 1);
  }
  assert_true(flood_with_atomics(crowd, kSenders - 1, region) >= 32);
  // Where a link has few buffers of its own, the answers may wait for them in the device.
  if (links_own_their_receives()) return;
  flood_with_atomics(crowd, 0, region);  // The quiet peers' first burst makes the queue grow.
  clear_faults();
  flood_with_atomics(crowd, 0, region);
  assert_int_equal(device_counters().rnr_waits, 0);
}

TEST(quiet_peers_that_all_send_at_once_find_room_the_next_time) {
  enum { kPeers = 150, kBurst = 2 };
  require_softnic();
  if (links_own_their_receives()) skip_because("only a shared receive queue grows after a burst");
  assert_ok(allow_many_descriptors());
  struct node* receiver = open_node(OPTIONS());
  set_variable("FI_WEFT_RECEIVE_QUEUE", "8");
  struct node* peers[kPeers];
  for (size_t i = 0; i < kPeers; ++i) {
    peers[i] = open_node(OPTIONS());
    peers[i]->peer = insert_node(peers[i], receiver);
    pass_message(peers[i], receiver, kInlineSize);
    pass_message_to(receiver, insert_node(receiver, peers[i]), peers[i], kInlineSize);
  }
  for (int round = 0; round < 2; ++round) {
    clear_faults();
    receiver->asleep = true;
    for (size_t i = 0; i < (size_t)kPeers * kBurst; ++i)
      POST(fi_tinject(peers[i % kPeers]->ep, patterned(kInlineSize, i), kInlineSize,
                      peers[i % kPeers]->peer, i));
    receiver->asleep = false;
    for (size_t i = 0; i < (size_t)kPeers * kBurst; ++i)
      expect_received(post_receive(receiver, FI_ADDR_UNSPEC, i, kInlineSize));
  }
  assert_int_equal(device_counters().rnr_waits, 0);
}

TEST(sends_to_a_peer_that_does_not_poll_go_on_beyond_its_window) {
  enum { kMessages = 100 };
  require_device_retries();
  const struct pair pair = open_linked_pair(OPTIONS());
  pair.b->asleep = true;
  for (uint64_t tag = 0; tag < kMessages; ++tag)
    POST(fi_tinject(pair.a->ep, patterned(kInlineSize, tag), kInlineSize, pair.a->peer, tag));
  pair.a->asleep = true;
  pair.b->asleep = false;
  for (uint64_t tag = 0; tag < kMessages; ++tag)
    expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, tag, kInlineSize));
}

TEST(a_receiver_that_stops_polling_has_ended_every_rendezvous_that_it_received) {
  enum { kMessages = 60 };
  require_device_retries();
  set_variable("FI_WEFT_EAGER_LIMIT", "1k");
  const struct pair pair = open_linked_pair(OPTIONS());
  for (uint64_t tag = 0; tag < kMessages; ++tag)
    post_send(pair.a, pair.a->peer, tag, kSegmentedSize);
  await_unmatched(pair.b, kMessages - 1);
  pair.a->asleep = true;
  for (uint64_t tag = 0; tag < kMessages; ++tag)
    post_receive(pair.b, FI_ADDR_UNSPEC, tag, kSegmentedSize);
  expect_completions(pair.b->rx_cq, kMessages);
  pair.b->asleep = true;
  pair.a->asleep = false;
  expect_completions(pair.a->tx_cq, kMessages);
}

/// Opens endpoints, which share all else, and has each exchange a message with its parent's.
static void be_quiet_peers(struct process* parent) {
  set_variable("FI_WEFT_RECEIVE_QUEUE", "2");
  set_variable("FI_WEFT_MAX_LINKS", "2");
  struct node* node = open_resources(OPTIONS());
  struct name name;
  hear(parent, name);
  const fi_addr_t hub = insert_name(node, &name);
  for (uint64_t tag = 0;; ++tag) {
    open_endpoint(node, node->info);
    name = name_of(node);
    tell(parent, name);
    expect_received(post_receive(node, FI_ADDR_UNSPEC, tag, kBufferedSize));
    expect_sent(post_send(node, hub, tag, kInlineSize));
  }
}

PROFILE_TEST("irdma", quiet_peers_pin_little_without_a_shared_receive_queue) {
  const size_t count = 1000;
  assert_ok(allow_many_descriptors());
  struct process* child = start_child(be_quiet_peers);
  struct node* hub = open_node(OPTIONS());
  struct name name = name_of(hub);
  tell(child, name);
  for (uint64_t tag = 0; tag < count; ++tag) {
    hear(child, name);
    expect_sent(post_send(hub, insert_name(hub, &name), tag, kBufferedSize));
    expect_received(post_receive(hub, FI_ADDR_UNSPEC, tag, kInlineSize));
  }
  const struct softnic_counters counters = device_counters();
  print_message("%zu peers: %.1f KiB each, the endpoint's own buffers included\n", count,
                (double)counters.registered_bytes / KIB / (double)count);
  assert_int_equal(statistics_of(hub).sessions, count);
  assert_int_equal(counters.rnr_waits, 0);
  assert_in_range(counters.registered_bytes, 1, count * 32 * KIB);
}
