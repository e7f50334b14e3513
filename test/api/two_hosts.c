// Faults on a real link. two_hosts.sh runs this in each of two guests, which need no other channel
// between them: each case has its own port, and a first connect waits for the peer to get there.
#include <arpa/inet.h>

#include "support.h"

static bool is_first_host(void) { return strcmp(getenv("WEFT_GUEST"), "1") == 0; }

static struct name name_at(const char* variable, uint16_t port) {
  const char* address = getenv(variable);
  if (!address) FAIL("%s is not set: run two_hosts.sh", variable);
  struct name name = {.size = sizeof(struct sockaddr_in)};
  struct sockaddr_in* socket_address = (struct sockaddr_in*)&name.address;
  *socket_address = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
  assert_int_equal(inet_pton(AF_INET, address, &socket_address->sin_addr), 1);
  return name;
}

/// Returns once messages have passed both ways.
static struct stream* start_stream(uint16_t port, size_t length) {
  const struct name peer = name_at("WEFT_PEER_ADDRESS", port);
  const struct name own = name_at("WEFT_ADDRESS", port);
  struct node* node = open_node(OPTIONS(.name = &own, .order = FI_ORDER_SAS));
  node->peer = insert_name(node, &peer);
  struct stream* stream = open_stream(node, length);
  run_streams(stream, NULL, 2 * (size_t)kStreamWindow);
  return stream;
}

static void run(void* command) { assert_int_equal(system(command), 0); }

static void report(const struct stream* stream) {
  const struct fi_weft_statistics statistics = statistics_of(stream->node);
  print_message("%zu messages each way, %zu reconnects, %zu replays\n", stream->length,
                (size_t)statistics.reconnects, (size_t)statistics.replays);
}

TEST(a_stream_survives_the_loss_of_one_packet_in_twenty) {
  run("tc qdisc add dev eth0 root netem loss 5%");
  defer(run, "tc qdisc delete dev eth0 root");
  struct stream* stream = start_stream(7001, 500);
  finish_streams(stream, NULL);
  report(stream);
  run("tc -s qdisc show dev eth0 | grep -q 'dropped [1-9]'");
}

// The link loses everything, but its interface stays up. On Linux 6.1 a Soft-RoCE device that sends
// one CM message through an interface that is down never connects again, not even for rping.
TEST(a_stream_survives_a_link_that_goes_down_and_comes_back) {
  // The device's own retries cover the first flap, and run out in the second.
  const int64_t outages_ms[] = {200, 12000};
  struct stream* stream = start_stream(7002, 600);
  for (size_t i = 0; i < COUNT_OF(outages_ms); ++i) {
    run_streams(stream, NULL, 200 * (i + 1));
    if (!is_first_host()) continue;
    run("tc qdisc add dev eth0 root netem loss 100%");
    for (const int64_t start = now_ms(); now_ms() - start < outages_ms[i]; drive_for(10)) {
      advance_stream(stream);
    }
    run("tc qdisc delete dev eth0 root");
  }
  finish_streams(stream, NULL);
  report(stream);
  assert_true(statistics_of(stream->node).reconnects > 0);
}

// Last, since it ends the second host.
TEST(a_dead_host_is_reported_after_the_peer_timeout) {
  const int64_t timeout_ms = 10000;
  const int64_t retries_ms = 10000;  // For the link to fail first, under emulation.
  set_variable("FI_WEFT_PEER_TIMEOUT", "10");
  // This endpoint has nothing under way when the host dies, so only its idle probes can tell.
  struct stream* idle = start_stream(7004, 2 * (size_t)kStreamWindow);
  finish_streams(idle, NULL);
  struct stream* stream = start_stream(7003, SIZE_MAX);
  run_streams(stream, NULL, 100);
  if (!is_first_host()) {
    // The first host needs its hundred too, and sends may end out of order.
    AWAIT((advance_stream(stream), stream->sends.succeeded >= 100 + kStreamWindow));
    run("/run/weft/die");
    serve_forever();
  }

  stream->may_fail = true;
  int64_t last_heard = now_ms();
  for (size_t received = 0; stream->sends.failed == 0; received = stream->receives.succeeded) {
    AWAIT((advance_stream(stream), stream->sends.failed || stream->receives.succeeded > received));
    if (stream->sends.failed == 0) last_heard = now_ms();
  }
  const int64_t silence_ms = now_ms() - last_heard;
  print_message("reported after %d ms of silence\n", (int)silence_ms);
  assert_in_range(silence_ms, timeout_ms, timeout_ms + retries_ms);
  assert_int_equal(expect_event_error(stream->node->eq).prov_errno, FI_WEFT_E_PEER_TIMEOUT);
  stream->length = 0;
  AWAIT((advance_stream(stream), outstanding(&stream->sends) == 0));
  assert_int_equal(expect_event_error(idle->node->eq).prov_errno, FI_WEFT_E_PEER_TIMEOUT);
}
