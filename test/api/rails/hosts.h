// Two hosts with several NICs each. softnic's first four devices are one host's and the rest are
// the other's, so that one process can play both and still lose a NIC at only one end.
#pragma once

#include "../support/faults.h"
#include "../support/traffic.h"

enum host { kHostA, kHostB };
enum loss { kPortDown, kCut, kRemoval };
enum { kRailsPerHost = 4, kStripedSize = 1 << 20 };

/// What a case that runs several times is to do this time.
struct variant {
  enum fi_ep_type type;
  enum loss loss;
  enum host host;
  unsigned rail;
};
#define VARIANT(...) ((struct variant){__VA_ARGS__})

typedef void rail_test(struct variant variant);

/// Runs `body` in a child, since a device that is removed is gone for the process's life. Returns
/// null if the variant has a cut and the device is iWARP, which takes many seconds to notice one.
struct process* start_variant(rail_test* body, struct variant variant);
/// Runs one variant to its end, or skips the test.
void run_variant(rail_test* body, struct variant variant);
/// Runs it with each host as the one that loses a rail.
void run_at_either_end(rail_test* body, struct variant variant);

/// Defines a case that runs once, on RDM endpoints.
#define RAIL_TEST(name)                               \
  static rail_test name##_body;                       \
  TEST(name) { run_variant(name##_body, VARIANT()); } \
  static void name##_body(struct variant variant __attribute__((unused)))

/// Defines a case for each way of losing a rail. Each runs at either end, with these fields.
#define LOSS_TEST(name, ...)                                                                       \
  static rail_test name;                                                                           \
  TEST(name##_when_a_port_goes_down) {                                                             \
    run_at_either_end(name, VARIANT(.loss = kPortDown, __VA_ARGS__));                              \
  }                                                                                                \
  TEST(name##_when_a_rail_is_cut) { run_at_either_end(name, VARIANT(.loss = kCut, __VA_ARGS__)); } \
  TEST(name##_when_a_device_is_removed) {                                                          \
    run_at_either_end(name, VARIANT(.loss = kRemoval, __VA_ARGS__));                               \
  }                                                                                                \
  static void name(struct variant variant)

unsigned device_of(enum host host, unsigned rail);
/// For a node on a host that has this many NICs. Its domain is on the first.
struct options on_host(enum host host, unsigned rails, struct options options);
/// Node a on one host and b on the other, with two NICs each, after they have been introduced.
struct pair open_hosts(struct options options);
struct pair open_unlike_hosts(unsigned a_rails, unsigned b_rails, struct options options);
/// Lets each learn of the other's rails.
void introduce(struct pair pair);
static inline struct node* node_on(struct pair pair, enum host host) {
  return host == kHostA ? pair.a : pair.b;
}

/// These act on the variant's rail.
void lose_rail(struct variant variant);
void restore_rail(struct variant variant);
/// Loses it, and passes a message each way.
void fail_over(struct pair pair, struct variant variant);

uint64_t bytes_on(const struct node* node, unsigned rail);
/// Passes long messages until the receiver reads part of one on this rail.
void await_stripe_on(struct node* from, struct node* to, unsigned rail);
/// The next event must be this news of a rail.
void expect_rail_event(struct node* node, uint64_t news);
/// Takes the events that have come, which must all be news of rails.
void expect_only_rail_events(struct node* node);
