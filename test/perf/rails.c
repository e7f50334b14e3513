// Measures what a second rail gives, on softnic: bandwidth against one rail's, and how long traffic
// stops when a rail is lost. Run it as `weft-run --soft test/perf/rails`.
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "../../util/softnic/softnic.h"
#include "nodes.h"

enum { kSize = 1 << 20, kWindow = 8, kWarmUp = 32, kMessages = 256 };

/// Seven tries, of the power of two that is nearest to FI_WEFT_ACK_TIMEOUT.
static const double kGivingUp = 7 * 0.067109;
static const char kAckTimeout[] = "67ms";

struct link {
  struct node from, to;
};

static void set(const char* name, const char* value) {
  if (softnic_find()->set(name, value) != 0) fail("softnic refuses %s", name);
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static struct link open_link(const char* rails) {
  setenv("FI_WEFT_RAILS", rails, 1);
  const struct options options = {.provider = "weft", .address = getenv("WEFT_ADDRESS")};
  const struct network network = open_network(&options, tagged_hints());
  const struct link link = {open_rdm_node(&network), open_rdm_node(&network)};
  for (int round = 0; round < 2; ++round) {
    greet(&link.from, &link.to);
    greet(&link.to, &link.from);
  }
  return link;
}

/// Returns the seconds that so many messages took.
static double stream(const struct link* link, unsigned count) {
  static char source[kSize];
  static char sink[kSize];
  const double start = seconds();
  struct fi_cq_tagged_entry entries[kWindow];
  for (unsigned receives = 0, sends = 0, received = 0, sent = 0;
       received < count || sent < count;) {
    if (receives < count && receives - received < kWindow) {
      MUST(fi_trecv(link->to.endpoint, sink, kSize, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
      ++receives;
    }
    if (sends < count && sends - sent < kWindow) {
      const ssize_t result =
          fi_tsend(link->from.endpoint, source, kSize, NULL, link->to.address, 1, NULL);
      if (result != -FI_EAGAIN) MUST(result);
      sends += result == 0;
    }
    sent += read_cq(&link->from, entries, kWindow);
    received += read_cq(&link->to, entries, kWindow);
  }
  return seconds() - start;
}

/// In MB/s.
static double bandwidth(const char* rails) {
  const struct link link = open_link(rails);
  stream(&link, kWarmUp);
  return (double)kMessages * kSize / 1e6 / stream(&link, kMessages);
}

static void report_bandwidth(void) {
  set("rate", "400");
  const double one = bandwidth("1");
  const double two = bandwidth("2");
  set("rate.1", "200");
  set("speed.1", "50");
  const double unequal = bandwidth("2");
  printf("one rail of 400 MB/s       %4.0f MB/s\n", one);
  printf("two rails of 400 MB/s      %4.0f MB/s, %.2f times one (target 1.8)\n", two, two / one);
  printf("rails of 400 and 200 MB/s  %4.0f MB/s, %.0f%% of their sum (target 90%%)\n", unequal,
         unequal / 6);
  set("rate", "0");
  set("speed", "100");
}

static void report_pause(const char* what, const char* name, const char* lost, const char* restored,
                         double giving_up) {
  const struct link link = open_link("2");
  stream(&link, kWarmUp);
  set(name, lost);
  const double pause = stream(&link, 1) - giving_up;
  printf("%-26s %4.0f ms%s (target 1000)\n", what, pause * 1000,
         giving_up > 0 ? " after the device gave up" : "");
  set(name, restored);
}

int main(void) {
  if (!softnic_find()) fail("this needs softnic: run it under weft-run --soft");
  setenv("FI_WEFT_SHM", "0", 1);
  setenv("FI_WEFT_ACK_TIMEOUT", kAckTimeout, 1);
  set("devices", "2");
  report_bandwidth();
  report_pause("home's port goes down", "port.0", "down", "up", 0);
  report_pause("the other port goes down", "port.1", "down", "up", 0);
  report_pause("home is cut", "cut.0", "on", "off", kGivingUp);
  report_pause("the other rail is cut", "cut.1", "on", "off", kGivingUp);
  report_pause("home is removed", "removed.0", "1", "1", 0);
  return 0;
}
