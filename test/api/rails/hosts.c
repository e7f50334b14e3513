#include "hosts.h"

#include <stdio.h>

struct process* start_variant(rail_test* body, struct variant variant) {
  require_softnic();
  require_device_lane("a message needs no rail");
  if (variant.loss == kCut && on_iwarp()) return NULL;
  struct process* child = fork_child();
  if (child) return child;
  setenv("WEFT_SOFTNIC_DEVICES", "8", 1);
  setenv("FI_WEFT_ACK_TIMEOUT", "2ms", 1);
  clear_faults();  // softnic reads the environment again.
  body(variant);
  finish_child();
}

void run_variant(rail_test* body, struct variant variant) {
  struct process* child = start_variant(body, variant);
  if (!child) skip_because("on iWARP, silent loss takes many seconds to notice");
  join_child(child);
}

void run_at_either_end(rail_test* body, struct variant variant) {
  for (variant.host = kHostA; variant.host <= kHostB; ++variant.host) {
    print_message("at host %c\n", 'A' + variant.host);
    run_variant(body, variant);
  }
}

unsigned device_of(enum host host, unsigned rail) { return host * kRailsPerHost + rail; }

struct options on_host(enum host host, unsigned rails, struct options options) {
  enum { kRoom = 64 };
  char* names = blank(kRoom);
  for (unsigned rail = 0; rail < rails; ++rail) {
    const size_t used = strlen(names);
    (void)snprintf(names + used, kRoom - used, "softnic%u,", device_of(host, rail));
  }
  options.interfaces = names;
  options.address = host == kHostA ? "127.77.0.1" : "127.77.4.1";
  return options;
}

void introduce(struct pair pair) {
  for (int round = 0; round < 2; ++round) {
    pass_message(pair.a, pair.b, kInlineSize);
    pass_message(pair.b, pair.a, kInlineSize);
  }
}

struct pair open_unlike_hosts(unsigned a_rails, unsigned b_rails, struct options options) {
  const struct pair pair =
      open_unlike_pair(on_host(kHostA, a_rails, options), on_host(kHostB, b_rails, options));
  introduce(pair);
  return pair;
}

struct pair open_hosts(struct options options) { return open_unlike_hosts(2, 2, options); }

static const struct {
  const char *name, *lost, *restored;
} kSettings[] = {[kPortDown] = {"port", "down", "up"},
                 [kCut] = {"cut", "on", "off"},
                 [kRemoval] = {"removed", "1", "0"}};

void lose_rail(struct variant variant) {
  set_device_fault(kSettings[variant.loss].name, device_of(variant.host, variant.rail),
                   kSettings[variant.loss].lost);
}

void restore_rail(struct variant variant) {
  set_device_fault(kSettings[variant.loss].name, device_of(variant.host, variant.rail),
                   kSettings[variant.loss].restored);
}

void fail_over(struct pair pair, struct variant variant) {
  const uint64_t before = statistics_of(pair.a).failovers;
  lose_rail(variant);
  introduce(pair);
  assert_true(statistics_of(pair.a).failovers > before);
}

uint64_t bytes_on(const struct node* node, unsigned rail) {
  return statistics_of(node).rails[rail].bytes;
}

static bool stripes_on(struct node* from, struct node* to, unsigned rail) {
  const uint64_t before = bytes_on(to, rail);
  // Unlike pass_message(), this takes no more memory however often it is called.
  static char buffers[2][kRendezvousSize];
  POST(fi_trecv(to->ep, buffers[0], kRendezvousSize, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
  POST(fi_tsend(from->ep, buffers[1], kRendezvousSize, NULL, from->peer, 0, NULL));
  expect_completion(to->rx_cq, NULL);
  expect_completion(from->tx_cq, NULL);
  return bytes_on(to, rail) - before > kRendezvousSize / 20;
}

void await_stripe_on(struct node* from, struct node* to, unsigned rail) {
  AWAIT(stripes_on(from, to, rail));
}

void expect_rail_event(struct node* node, uint64_t news) {
  const struct event event = expect_event(node->eq, FI_NOTIFY);
  assert_ptr_equal(event.fid, &node->ep->fid);
  uint64_t data = 0;
  assert_int_equal(event.size, sizeof data);
  memcpy(&data, event.data, sizeof data);
  assert_int_equal(data, news);
}

void expect_only_rail_events(struct node* node) {
  for (struct event event; poll_event(node->eq, &event);) {
    if (event.type != FI_NOTIFY) FAIL("event %u, with prov_errno %d", event.type, event.prov_errno);
  }
}
