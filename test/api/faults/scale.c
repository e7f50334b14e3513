// What weft holds for each message, peer and address, and that it lets go.
#include <arpa/inet.h>

#include "../../descriptors.h"
#include "../support/faults.h"
#include "../support/traffic.h"
#include "allocations.h"

/// Memory and time since a moment. Only the memory is judged.
struct gauge {
  int64_t bytes;
  int64_t start;
};

static struct gauge start_gauge(void) { return (struct gauge){bytes_held_by_weft(), now_ms()}; }

static size_t bytes_for_each(struct gauge gauge, size_t count, const char* things) {
  const int64_t bytes = bytes_held_by_weft() - gauge.bytes;
  print_message("%zu %s: %.1f bytes each, %d ms\n", count, things, (double)bytes / (double)count,
                (int)(now_ms() - gauge.start));
  assert_true(bytes > 0);
  return (bytes + count - 1) / count;
}

struct flood {
  size_t count;
  size_t size;
};

/// Tags count down, so the message with tag 0 is the last.
static void send_flood(struct process* parent) {
  struct flood flood;
  hear(parent, flood);
  struct node* node = open_node(OPTIONS(.selective = true, .counters = true));
  meet(parent, node);
  const void* bytes = patterned(flood.size, 1);
  for (size_t tag = flood.count + 1; tag-- > 0;) {
    POST(fi_tsend(node->ep, bytes, flood.size, NULL, node->peer, tag, NULL));
  }
  for (size_t sent = 0; sent <= flood.count; ++sent)
    AWAIT(fi_cntr_read(node->counters.send) > sent);
}

/// Returns what the receiver held for each message when the last had come, and its statistics.
static size_t receive_flood(struct flood flood, struct fi_weft_statistics* statistics) {
  struct process* child = start_child(send_flood);
  tell(child, flood);
  struct node* node = open_node(OPTIONS());
  const struct gauge gauge = start_gauge();
  meet(child, node);
  enum { kWindow = 64 };
  char* buffers = blank(kWindow * flood.size);
  size_t each = 0;
  for (size_t posted = 0, received = 0; received <= flood.count; ++received) {
    for (; posted <= flood.count && posted < received + (received ? kWindow : 1); ++posted) {
      char* bytes = buffers + posted % kWindow * flood.size;
      POST(fi_trecv(node->ep, bytes, flood.size, NULL, FI_ADDR_UNSPEC, posted, 0, bytes));
    }
    const struct completion got = next_completion(node->rx_cq);
    assert_int_equal(got.err, 0);
    assert_pattern(got.context, flood.size, 1);
    if (received == 0) each = bytes_for_each(gauge, flood.count, "unmatched messages");
  }
  *statistics = statistics_of(node);
  assert_int_equal(statistics->unmatched_peak, flood.count);
  join_child(child);
  close_node(node);
  return each;
}

TEST(a_message_arrives_behind_very_many_unmatched_ones) {
  watch_allocations();
  struct fi_weft_statistics statistics;
  for (size_t count = scaled(50000, 100000); count <= scaled(50000, 1000000); count *= 10) {
    assert_in_range(receive_flood((struct flood){count, kInlineSize}, &statistics), 1, 256);
  }
}

TEST(unmatched_payloads_stay_within_the_budget) {
  watch_allocations();
  const size_t budget = scaled(8 * MIB, 64 * MIB);
  if (budget != 64 * MIB) set_variable("FI_WEFT_UNMATCHED_LIMIT", "8M");
  FOR_EACH_PROTOCOL(size) {
    if (size == kInlineSize) continue;
    const struct flood flood = {2 * budget / size, size};
    struct fi_weft_statistics statistics;
    assert_in_range(receive_flood(flood, &statistics), 1, budget / flood.count + 256);
    assert_in_range(statistics.unmatched_bytes_peak, 0, budget);
  }
}

/// Opens endpoints, which share all else, and has each exchange a message with its parent's.
static void be_many_peers(struct process* parent) {
  size_t count;
  hear(parent, count);
  set_variable("FI_WEFT_RECEIVE_QUEUE", "2");
  set_variable("FI_WEFT_SEND_QUEUE", "4");
  struct node* node = open_resources(OPTIONS());
  struct name name;
  hear(parent, name);
  const fi_addr_t hub = insert_name(node, &name);
  for (size_t i = 0; i < count; ++i) {
    open_endpoint(node, node->info);
    name = name_of(node);
    tell(parent, name);
    expect_received(post_receive(node, FI_ADDR_UNSPEC, i, kBufferedSize));
    expect_sent(post_send(node, hub, i, kInlineSize));
  }
  serve_forever();
}

TEST(an_endpoint_holds_little_for_each_of_many_peers) {
  require_softnic();
  watch_allocations();
  assert_ok(allow_many_descriptors());
  for (size_t count = 100; count <= scaled(100, 1000); count *= 10) {
    struct process* child = start_child(be_many_peers);
    tell(child, count);
    struct node* hub = open_linked_pair(OPTIONS()).a;
    struct name name = name_of(hub);
    tell(child, name);
    struct gauge gauge = start_gauge();
    const int64_t mapped = bytes_mapped_by_weft();
    for (size_t i = 0; i < count; ++i) {
      hear(child, name);
      expect_sent(post_send(hub, insert_name(hub, &name), i, kBufferedSize));
      expect_received(post_receive(hub, FI_ADDR_UNSPEC, i, kInlineSize));
    }
    assert_int_equal(statistics_of(hub).sessions, count + 1);
    // A pair's rings take memory only as they are used, so the size of their mapping says nothing.
    if (is_shared_memory_run()) gauge.bytes += bytes_mapped_by_weft() - mapped;
    const size_t own_buffers = links_own_their_receives() ? 28 * KIB : 0;
    assert_in_range(bytes_for_each(gauge, count, "connected peers"), 1, 4 * KIB + own_buffers);
    clean_up();
  }
}

TEST(an_address_takes_little_room) {
  watch_allocations();
  for (size_t count = 100000; count <= scaled(100000, 1000000); count *= 10) {
    // These addresses are only stored. FI_SOURCE adds the index from address to fi_addr_t.
    const struct pair pair = open_linked_pair(OPTIONS(.caps = FI_TAGGED | FI_SOURCE));
    struct name name = name_of(pair.b);
    if (name.address.ss_family != AF_INET) skip_because("WEFT_ADDRESS is not IPv4");
    const struct gauge gauge = start_gauge();
    for (uint32_t i = 0; i < count; ++i) {
      ((struct sockaddr_in*)&name.address)->sin_addr.s_addr = htonl(0x7f100000 + i);
      assert_int_equal(insert_name(pair.a, &name), i + 1);
    }
    pair.a->peer = insert_node(pair.a, pair.a);
    assert_int_equal(pass_message(pair.a, pair.a, kInlineSize).source, count + 1);
    assert_in_range(bytes_for_each(gauge, count, "addresses"), 1, 64);
    clean_up();
  }
}

/// The server answers every other client, for which it inserts and removes an address.
static void serve_clients(struct node* server, struct node* client, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    open_endpoint(client, client->info);
    pass_message(client, server, i % 50 ? kInlineSize : kRendezvousSize);
    if (i % 2) {
      server->peer = insert_node(server, client);
      pass_message(server, client, kInlineSize);
      assert_ok(fi_av_remove(server->av, &server->peer, 1, 0));
    }
    CLOSE(client->ep);
  }
  AWAIT(statistics_of(server).sessions == 0);
  if (on_softnic()) AWAIT(device_counters().queue_pairs == 0);
}

TEST(clients_that_come_and_go_leave_nothing_behind) {
  enum { kSlack = 4096 };  // Less than one allocation for each client.
  watch_allocations();
  set_variable("FI_WEFT_CACHE_SIZE", "0");
  struct node* server = open_node(OPTIONS());
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  struct node* client = open_resources(OPTIONS());
  client->peer = insert_node(client, server);
  serve_clients(server, client, 100);

  const int64_t bytes = bytes_held_by_weft();
  const size_t descriptors = open_descriptors();
  serve_clients(server, client, scaled(400, 10000));
  print_message("%d bytes more\n", (int)(bytes_held_by_weft() - bytes));
  assert_true(llabs(bytes_held_by_weft() - bytes) < kSlack);
  AWAIT(open_descriptors() <= descriptors);
  expect_no_event(server->eq);
}
