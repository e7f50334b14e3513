// One job in which a rank has peers on its own host and on another. two_hosts.sh runs half of the
// ranks in each of two guests. Anywhere else all run here, and the second half shares no memory.
#include <arpa/inet.h>

#include "support/traffic.h"

enum {
  kRanksOfHost = 3,
  kRanks = 2 * kRanksOfHost,
  kPeers = kRanks - 1,
  kRounds = 12,
  kProtocols = COUNT_OF(kSizeOfEachProtocol),
  kFirstPort = 7100,
};

/// A tag has the round in its upper half. Receives ignore the rest: the sender, and its count.
static const uint64_t kWithinRound = UINT32_MAX;

/// What a rank's peers may read and change.
struct window {
  uint64_t next_ticket;
  uint64_t times_drawn[kPeers * kRounds];
  char constants[kSegmentedSize];
  /// A peer is at most one round ahead, so it alternates between two.
  char slots[kRanks][2][kSegmentedSize];
};

struct card {
  uint64_t address;
  uint64_t key;
};

struct rank {
  size_t number;
  struct node* node;
  struct window* window;
  struct card cards[kRanks];
  char (*inboxes)[kRendezvousSize];
  char (*outboxes)[kRendezvousSize];
  struct {
    char written[kSegmentedSize];
    char read[kSegmentedSize];
    uint64_t ticket;
  }* toward;
};

#define FOR_EACH_PEER(peer, rank)                                             \
  for (size_t peer = ((rank)->number + 1) % kRanks; (peer) != (rank)->number; \
       (peer) = ((peer) + 1) % kRanks)

static bool has_two_hosts(void) { return getenv("WEFT_PEER_ADDRESS") != NULL; }
static size_t host_of(size_t number) { return number / kRanksOfHost; }
static size_t own_host(void) { return strcmp(getenv("WEFT_GUEST"), "1") != 0; }
static bool shares_memory(size_t number) { return has_two_hosts() || host_of(number) == 0; }

/// Two guests have no other channel between them, so their ranks take names that both can work out.
static struct name name_in_guest(size_t number) {
  struct name name = {.size = sizeof(struct sockaddr_in)};
  struct sockaddr_in* address = (struct sockaddr_in*)&name.address;
  *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(kFirstPort + number)};
  const char* host = getenv(host_of(number) == own_host() ? "WEFT_ADDRESS" : "WEFT_PEER_ADDRESS");
  assert_int_equal(inet_pton(AF_INET, host, &address->sin_addr), 1);
  return name;
}

static uint64_t tag_of(uint64_t round, size_t sender, size_t count) {
  return round << 32 | sender << 8 | count;
}

static uint64_t seed_of_write(size_t round, size_t from, size_t to) {
  return tag_of(round, from, kProtocols + to);
}

/// Returns once every peer has called it too.
static void swap_cards(struct rank* rank, uint64_t tag) {
  struct fid_ep* ep = rank->node->ep;
  FOR_EACH_PEER(peer, rank) {
    POST(fi_trecv(ep, &rank->cards[peer], sizeof(struct card), NULL, peer, tag, 0, NULL));
    POST(fi_tsend(ep, &rank->cards[rank->number], sizeof(struct card), NULL, peer, tag, NULL));
  }
  expect_completions(rank->node->tx_cq, kPeers);
  expect_completions(rank->node->rx_cq, kPeers);
}

static void post_wildcards(struct rank* rank, size_t round, size_t first, size_t end) {
  for (size_t i = first; i < end; ++i) {
    POST(fi_trecv(rank->node->ep, rank->inboxes[i], kRendezvousSize, NULL, FI_ADDR_UNSPEC,
                  tag_of(round, 0, 0), kWithinRound, context_of(i)));
  }
}

static size_t size_of(size_t round, size_t count) {
  return kSizeOfEachProtocol[(round + count) % kProtocols];
}

/// Returns how many operations it has started.
static size_t start_toward(struct rank* rank, size_t round, size_t peer) {
  static const uint64_t kOne = 1;
  struct fid_ep* ep = rank->node->ep;
  const struct card card = rank->cards[peer];
  fill_pattern(rank->toward[peer].written, kSegmentedSize,
               seed_of_write(round, rank->number, peer));
  memset(rank->toward[peer].read, 0, kSegmentedSize);
  POST(fi_write(ep, rank->toward[peer].written, kSegmentedSize, NULL, peer,
                card.address + offsetof(struct window, slots[rank->number][round % 2]), card.key,
                NULL));
  for (size_t count = 0; count < kProtocols; ++count) {
    POST(fi_tsend(ep, rank->outboxes[count], size_of(round, count), NULL, peer,
                  tag_of(round, rank->number, count), NULL));
  }
  POST(fi_read(ep, rank->toward[peer].read, kSegmentedSize, NULL, peer,
               card.address + offsetof(struct window, constants), card.key, NULL));
  POST(fi_fetch_atomic(ep, &kOne, 1, NULL, &rank->toward[peer].ticket, NULL, peer,
                       card.address + offsetof(struct window, next_ticket), card.key, FI_UINT64,
                       FI_SUM, NULL));
  return kProtocols + 3;
}

/// Receives may end in any order, but a sender's messages must have taken them in theirs.
static void check_arrivals(struct rank* rank, size_t round) {
  uint64_t tags[kPeers * kProtocols];
  for (size_t i = 0; i < COUNT_OF(tags); ++i) {
    const struct completion arrival = next_completion(rank->node->rx_cq);
    assert_int_equal(arrival.err, 0);
    assert_in_range(arrival.source, 0, kRanks - 1);
    const size_t count = arrival.tag % kProtocols;
    assert_int_equal(arrival.tag, tag_of(round, arrival.source, count));
    assert_int_equal(arrival.len, size_of(round, count));
    assert_pattern(rank->inboxes[number_of(arrival.context)], arrival.len, arrival.tag);
    assert_pattern(rank->window->slots[arrival.source][round % 2], kSegmentedSize,
                   seed_of_write(round, arrival.source, rank->number));
    tags[number_of(arrival.context)] = arrival.tag;
  }
  FOR_EACH_PEER(peer, rank) {
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(tags); ++i) count += tags[i] == tag_of(round, peer, count);
    assert_int_equal(count, kProtocols);
  }
}

/// The target counts how often each value was fetched, which is once if the additions were atomic.
static void hand_in_ticket(struct rank* rank, size_t peer) {
  static const uint64_t kOne = 1;
  const uint64_t ticket = rank->toward[peer].ticket;
  assert_in_range(ticket, 0, kPeers * kRounds - 1);
  POST(fi_atomic(rank->node->ep, &kOne, 1, NULL, peer,
                 rank->cards[peer].address + offsetof(struct window, times_drawn[ticket]),
                 rank->cards[peer].key, FI_UINT64, FI_SUM, NULL));
}

static void run_round(struct rank* rank, size_t round) {
  const size_t arrivals = (size_t)kPeers * kProtocols;
  const size_t early = round * arrivals / (kRounds - 1);  // The others may come too late.
  post_wildcards(rank, round, 0, early);
  for (size_t count = 0; count < kProtocols; ++count)
    fill_pattern(rank->outboxes[count], size_of(round, count), tag_of(round, rank->number, count));
  size_t started = 0;
  FOR_EACH_PEER(peer, rank) started += start_toward(rank, round, peer);
  drive_all();
  post_wildcards(rank, round, early, arrivals);
  check_arrivals(rank, round);
  expect_completions(rank->node->tx_cq, started);
  FOR_EACH_PEER(peer, rank) {
    assert_pattern(rank->toward[peer].read, kSegmentedSize, peer);
    hand_in_ticket(rank, peer);
  }
  expect_completions(rank->node->tx_cq, kPeers);
}

static void check_lanes(const struct rank* rank) {
  const struct fi_weft_statistics all = statistics_of(rank->node);
  const uint64_t local_peers = shares_memory(rank->number) ? kRanksOfHost - 1 : 0;
  const uint64_t messages_of_pair = 1 + kRounds * kProtocols;
  const uint64_t sent = messages_sent(&all);
  print_message("rank %zu sent %zu messages through shared memory, and %zu through the device\n",
                rank->number, (size_t)all.shm_sent.messages,
                (size_t)(sent - all.shm_sent.messages));
  assert_int_equal(all.sessions, kPeers);
  assert_int_equal(all.shm_sessions, local_peers);
  assert_int_equal(sent, kPeers * messages_of_pair);
  assert_int_equal(all.shm_sent.messages, local_peers * messages_of_pair);
  assert_int_equal(all.atomic.messages, kPeers * 2 * kRounds);
  // Writes and reads count too where they travel as messages.
  assert_in_range(all.shm_one_sided.messages, local_peers * 2 * kRounds, local_peers * 4 * kRounds);
}

static void run_rank(struct process* parent) {
  struct rank rank = {0};
  hear(parent, rank.number);
  set_variable("FI_WEFT_SHM", shares_memory(rank.number) ? "1" : "0");
  struct name names[kRanks] = {0};
  if (has_two_hosts()) names[rank.number] = name_in_guest(rank.number);
  rank.node =
      open_node(OPTIONS(.caps = FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SOURCE,
                        .order = FI_ORDER_SAS | FI_ORDER_SAW, .tx_flags = FI_DELIVERY_COMPLETE,
                        .name = has_two_hosts() ? &names[rank.number] : NULL));
  names[rank.number] = name_of(rank.node);
  tell(parent, names[rank.number]);
  hear(parent, names);
  for (size_t i = 0; i < kRanks; ++i) assert_int_equal(insert_name(rank.node, &names[i]), i);

  const struct region* region = expose(rank.node, sizeof(struct window));
  rank.window = (struct window*)region->bytes;
  fill_pattern(rank.window->constants, kSegmentedSize, rank.number);
  rank.cards[rank.number] = (struct card){region->address, region->key};
  rank.inboxes = blank(sizeof *rank.inboxes * kPeers * kProtocols);
  rank.outboxes = blank(sizeof *rank.outboxes * kProtocols);
  rank.toward = blank(sizeof *rank.toward * kRanks);

  swap_cards(&rank, tag_of(kRounds, 0, 0));
  for (size_t round = 0; round < kRounds; ++round) {
    run_round(&rank, round);
    tell(parent, round);
  }
  check_lanes(&rank);
  swap_cards(&rank, tag_of(kRounds, 0, 1));
  assert_int_equal(rank.window->next_ticket, kPeers * kRounds);
  for (size_t i = 0; i < COUNT_OF(rank.window->times_drawn); ++i)
    assert_int_equal(rank.window->times_drawn[i], 1);
}

TEST(messages_rma_and_atomics_hold_with_local_and_remote_peers_in_one_job) {
  allow_device_lane();
  struct process* children[kRanks] = {0};
  struct name names[kRanks];
  for (size_t i = 0; i < kRanks; ++i) {
    if (has_two_hosts() && host_of(i) != own_host()) {
      names[i] = name_in_guest(i);
      continue;
    }
    children[i] = start_child(run_rank);
    tell(children[i], i);
    hear(children[i], names[i]);
  }
  for (size_t i = 0; i < kRanks; ++i) {
    if (children[i]) tell(children[i], names);
  }
  // So that the deadline is for each round.
  for (size_t i = 0, round; i < (size_t)kRounds * kRanks; ++i) {
    if (children[i % kRanks]) hear(children[i % kRanks], round);
  }
  for (size_t i = 0; i < kRanks; ++i) {
    if (children[i]) join_child(children[i]);
  }
}
