// Striping and failover on real links. two_rails.sh runs this in each of two guests that are linked
// twice. Both take the same steps, and keep in step through files in the shared folder.
#include <arpa/inet.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "support.h"

enum { kLinks = 2, kWindow = 4, kLongest = 1 << 20, kLeastShare = 35 };

/// The short ones would overtake if order were lost. Their number is coprime to the window.
static const size_t kSizes[] = {kLongest, 300001, 8, 777777, 20000};
static size_t size_of(size_t number) { return kSizes[number % COUNT_OF(kSizes)]; }

struct direction {
  size_t posted;
  size_t done;
  size_t end;  ///< SIZE_MAX until the stream is told to stop.
  bool busy[kWindow];
  char* buffers[kWindow];
};

/// One guest's end of a checked stream in both directions.
struct end {
  struct node* node;
  uint16_t port;
  int steps;
  struct direction sends;
  struct direction receives;
  int downs[kLinks];  ///< Events so far.
  int ups[kLinks];
};

static const char* variable(const char* name) {
  const char* value = getenv(name);
  if (!value) FAIL("%s is not set: run two_rails.sh", name);
  return value;
}

static int own_guest(void) { return strcmp(variable("WEFT_GUEST"), "1") == 0 ? 1 : 2; }

static struct name name_at(const char* address, uint16_t port) {
  struct name name = {.size = sizeof(struct sockaddr_in)};
  struct sockaddr_in* socket_address = (struct sockaddr_in*)&name.address;
  *socket_address = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
  assert_int_equal(inet_pton(AF_INET, address, &socket_address->sin_addr), 1);
  return name;
}

/// By the kernel's count. Each link has the number of its rail.
static uint64_t bytes_sent_on(int link) {
  char text[64];
  snprintf(text, sizeof text, "/sys/class/net/eth%d/statistics/tx_bytes", link);
  FILE* file = fopen(text, "r");
  if (!file) FAIL("can't open %s", text);
  assert_non_null(fgets(text, sizeof text, file));
  (void)fclose(file);
  return strtoull(text, NULL, 10);
}

// The stream.

static void take_completions(struct end* end, struct direction* direction, struct fid_cq* cq) {
  for (struct completion completion; poll_completion(cq, &completion); ++direction->done) {
    const size_t number = number_of(completion.context);
    const size_t slot = number % kWindow;
    if (completion.err) {
      FAIL("message %zu: %s (%d)", number, fi_strerror(completion.err), completion.prov_errno);
    }
    if (number >= direction->posted || !direction->busy[slot]) FAIL("%zu ended twice", number);
    direction->busy[slot] = false;
    if (direction == &end->sends) continue;
    assert_int_equal(completion.len, size_of(number));
    assert_pattern(direction->buffers[slot], completion.len, number);
  }
}

static void post_more(struct end* end, struct direction* direction) {
  const struct node* node = end->node;
  while (direction->posted < direction->end && !direction->busy[direction->posted % kWindow]) {
    const size_t number = direction->posted;
    char* buffer = direction->buffers[number % kWindow];
    if (direction == &end->sends) fill_pattern(buffer, size_of(number), number);
    const long result =
        direction == &end->sends
            ? fi_send(node->ep, buffer, size_of(number), NULL, node->peer, context_of(number))
            : fi_recv(node->ep, buffer, kLongest, NULL, FI_ADDR_UNSPEC, context_of(number));
    if (result == -FI_EAGAIN) return;
    assert_ok(result);
    direction->busy[direction->posted++ % kWindow] = true;
  }
}

/// Anything but news of a rail fails the test, and so does news that is not new.
static void take_events(struct end* end) {
  struct fi_eq_entry entry;
  uint32_t type = 0;
  for (ssize_t size;
       (size = fi_eq_read(end->node->eq, &type, &entry, sizeof entry, 0)) != -FI_EAGAIN;) {
    assert_returns(size, sizeof entry);
    assert_int_equal(type, FI_NOTIFY);
    const size_t rail = entry.data & ~(uint64_t)(FI_WEFT_RAIL_DOWN | FI_WEFT_RAIL_UP);
    assert_true(rail < kLinks);
    ++(entry.data & FI_WEFT_RAIL_DOWN ? end->downs : end->ups)[rail];
    assert_in_range(end->downs[rail] - end->ups[rail], 0, 1);
  }
}

static void advance(struct end* end) {
  take_events(end);
  take_completions(end, &end->receives, end->node->rx_cq);
  post_more(end, &end->receives);
  take_completions(end, &end->sends, end->node->tx_cq);
  post_more(end, &end->sends);
}

#define STREAM_UNTIL(end, condition) AWAIT((advance(end), (condition)))

/// Each message has a deadline of its own, since many may take long.
static void pass_messages(struct end* end, size_t count) {
  const size_t sent = end->sends.done;
  const size_t received = end->receives.done;
  for (size_t i = 1; i <= count; ++i) {
    STREAM_UNTIL(end, end->sends.done >= sent + i && end->receives.done >= received + i);
  }
}

/// Streams until the other guest has come as far, and returns the number that it brought.
static size_t swap_numbers(struct end* end, size_t number) {
  const int step = end->steps++;
  char paths[2][PATH_MAX];
  for (int i = 0; i < 2; ++i) {
    snprintf(paths[i], PATH_MAX, "%s/%d-%d-%d", variable("WEFT_SHARE"), end->port, step, i + 1);
  }
  // A symbolic link appears with its text all at once.
  char text[32];
  snprintf(text, sizeof text, "%zu", number);
  assert_ok(symlink(text, paths[own_guest() - 1]));
  memset(text, 0, sizeof text);
  STREAM_UNTIL(end, readlink(paths[2 - own_guest()], text, sizeof text - 1) > 0);
  return strtoull(text, NULL, 10);
}

static void keep_in_step(struct end* end) { swap_numbers(end, 0); }

static struct end* start_stream(uint16_t port) {
  const struct name own = name_at(variable("WEFT_ADDRESS"), port);
  const struct name peer = name_at(variable("WEFT_PEER_ADDRESS"), port);
  struct end* end = blank(sizeof *end);
  for (size_t slot = 0; slot < kWindow; ++slot) {
    end->sends.buffers[slot] = blank(kLongest);
    end->receives.buffers[slot] = blank(kLongest);
  }
  end->port = port;
  end->node = open_node(OPTIONS(.name = &own, .order = FI_ORDER_SAS));
  end->node->peer = insert_name(end->node, &peer);
  keep_in_step(end);
  end->sends.end = end->receives.end = SIZE_MAX;
  return end;
}

/// All that either end has posted must arrive, and nothing more.
static void finish_stream(struct end* end) {
  keep_in_step(end);
  end->sends.end = end->sends.posted;
  const size_t expected = swap_numbers(end, end->sends.end);
  STREAM_UNTIL(end, end->sends.done == end->sends.end && end->receives.done >= expected);
  keep_in_step(end);
  assert_int_equal(end->receives.done, expected);
}

// What the links carry.

struct traffic {
  uint64_t bytes[kLinks];
};

static struct traffic traffic_now(void) {
  return (struct traffic){{bytes_sent_on(0), bytes_sent_on(1)}};
}

static double share_since(struct traffic start, int link) {
  const struct traffic now = traffic_now();
  const uint64_t own = now.bytes[link] - start.bytes[link];
  const uint64_t other = now.bytes[1 - link] - start.bytes[1 - link];
  const double share = 100.0 * (double)own / (double)(own + other);
  print_message("eth%d carried %.1f%% of %" PRIu64 " bytes\n", link, share, own + other);
  return share;
}

static void assert_even_since(struct traffic start) {
  for (int link = 0; link < kLinks; ++link) assert_true(share_since(start, link) >= kLeastShare);
}

/// Until both guests have sent more on it than connecting and probing could account for.
static void await_use_of(struct end* end, int link) {
  const uint64_t enough = bytes_sent_on(link) + kLongest;
  STREAM_UNTIL(end, bytes_sent_on(link) >= enough);
  keep_in_step(end);
}

// Peers with one rail.

static void stream_on_the_first_link_alone(uint16_t port) {
  struct end* end = start_stream(port);
  const struct traffic start = traffic_now();
  pass_messages(end, 40);
  finish_stream(end);
  assert_true(share_since(start, 1) < 0.1);
  const struct fi_weft_statistics statistics = statistics_of(end->node);
  assert_int_equal(statistics.rail_count, own_guest() == 1 ? kLinks : 1);
  assert_int_equal(statistics.failovers + end->downs[0] + end->downs[1], 0);
}

static void run(void* command) { assert_int_equal(system(command), 0); }

static void stream_with_one_device(struct process* parent) {
  (void)parent;
  stream_on_the_first_link_alone(7108);
}

// First, and in a child, since the kernel removes no device that a process has open.
TEST(a_peer_with_one_device_gets_everything_on_the_first_link) {
  if (own_guest() == 2) {
    run("rdma link delete \"${WEFT_VM_DEVICE:-rxe}1\"");
    defer(run,
          "rdma link add \"${WEFT_VM_DEVICE:-rxe}1\" type \"${WEFT_VM_DEVICE:-rxe}\" netdev eth1");
  }
  join_child(start_child(stream_with_one_device));
}

TEST(a_peer_that_is_set_to_one_rail_gets_everything_on_the_first_link) {
  if (own_guest() == 2) set_variable("FI_WEFT_RAILS", "1");
  stream_on_the_first_link_alone(7107);
}

// Peers with two.

TEST(a_stream_of_large_messages_puts_over_a_third_of_its_bytes_on_each_link) {
  const struct traffic start = traffic_now();
  struct end* end = start_stream(7101);
  pass_messages(end, 150);
  finish_stream(end);
  assert_even_since(start);
  const struct fi_weft_statistics statistics = statistics_of(end->node);
  assert_int_equal(statistics.rail_count, kLinks);
  assert_int_equal(statistics.failovers + end->downs[0] + end->downs[1], 0);
}

// Outages.

struct outage {
  int link;
  const char* spoil;  ///< Commands of test/vm/link.
  const char* mend;
  bool at_both_ends;  ///< Otherwise only the first guest runs them.
  bool is_spoilt;
};

static void set_spoilt(struct outage* outage, bool is_spoilt) {
  if (outage->is_spoilt == is_spoilt || (!outage->at_both_ends && own_guest() != 1)) return;
  outage->is_spoilt = is_spoilt;
  char command[64];
  snprintf(command, sizeof command, "/run/weft/link eth%d %s", outage->link,
           is_spoilt ? outage->spoil : outage->mend);
  assert_int_equal(system(command), 0);
}

static void mend(void* outage) { set_spoilt(outage, false); }

static void stream_through(uint16_t port, struct outage plan) {
  struct outage* outage = blank(sizeof *outage);
  *outage = plan;
  defer(mend, outage);
  const int link = plan.link;
  struct end* end = start_stream(port);
  await_use_of(end, 1);

  set_spoilt(outage, true);
  keep_in_step(end);
  const int64_t spoilt_at = now_ms();
  pass_messages(end, 2 * (size_t)kWindow);  // More than can have been under way.
  print_message("two windows had passed %d ms into the outage\n", (int)(now_ms() - spoilt_at));
  pass_messages(end, 2 * COUNT_OF(kSizes));
  STREAM_UNTIL(end, end->downs[link] > 0);
  assert_int_equal(end->ups[link], 0);
  if (link == 0) assert_true(statistics_of(end->node).failovers > 0);
  keep_in_step(end);

  mend(outage);
  keep_in_step(end);
  const int64_t mended_at = now_ms();
  await_use_of(end, link);
  print_message("the link was in use %d ms after its return\n", (int)(now_ms() - mended_at));
  STREAM_UNTIL(end, end->ups[link] > 0);
  await_use_of(end, 1 - link);
  const struct traffic start = traffic_now();
  pass_messages(end, 50);
  finish_stream(end);
  assert_even_since(start);
  assert_int_equal(end->downs[link], 1);
  assert_int_equal(end->downs[1 - link], 0);
}

TEST(a_stream_survives_a_silent_cut_of_the_first_link_and_returns_to_it) {
  stream_through(7102, (struct outage){0, "cut", "restore", .at_both_ends = true});
}

TEST(a_stream_survives_a_silent_cut_of_the_second_link_and_returns_to_it) {
  stream_through(7103, (struct outage){1, "cut", "restore", .at_both_ends = true});
}

TEST(a_stream_survives_a_first_link_that_loses_one_direction_and_returns_to_it) {
  stream_through(7104, (struct outage){0, "cut", "restore", .at_both_ends = false});
}

TEST(a_stream_survives_a_first_port_that_goes_down_and_returns_to_it) {
  stream_through(7105, (struct outage){0, "unplug", "plug", .at_both_ends = false});
}

TEST(a_stream_survives_a_second_port_that_goes_down_and_returns_to_it) {
  stream_through(7106, (struct outage){1, "unplug", "plug", .at_both_ends = false});
}
