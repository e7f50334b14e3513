// The memory of a host whose ranks all talk to each other, each in a process of its own.
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "../faults/allocations.h"
#include "local.h"

enum {
  kMostRanks = 256,
  kBurst = 48,  // Of messages that travel in the ring, so that they fill a large one.
  kBurstSize = 200,
  kFanOut = 7,  // Peers that a rank floods at once, so that it uses all its buffers.
  kFlood = 40,
  kFloodSize = 16000,
};

static size_t rank_count(void) { return scaled(16, kMostRanks); }

/// In bytes.
struct usage {
  int64_t shared;  ///< Resident pages of the pairs and the commons, divided among their users.
  int64_t heap;
  int64_t page_tables;
};

static int64_t read_size(const char* path, const char* field) {
  FILE* file = fopen(path, "r");
  if (!file) FAIL("can't open %s", path);
  int64_t kibibytes = 0;
  for (char line[512]; fgets(line, sizeof line, file);) {
    if (strstr(line, field) == line) kibibytes = strtoll(line + strlen(field), NULL, 10);
  }
  (void)fclose(file);
  return kibibytes * (int64_t)KIB;
}

/// Pages that exist, whether or not this process has touched them.
static int64_t resident(struct mapping mapping) {
  const size_t page = getpagesize();
  const size_t count = mapping.size / page;
  unsigned char* pages = blank(count);
  assert_ok(mincore(mapping.bytes, mapping.size, pages));
  int64_t bytes = 0;
  for (size_t i = 0; i < count; ++i) bytes += pages[i] & 1 ? (int64_t)page : 0;
  return bytes;
}

/// A pair is half of each end's, and a commons is all its owner's.
static struct usage own_usage(struct mapping commons) {
  struct mapping* pairs = blank(kMostRanks * sizeof *pairs);
  struct usage usage = {resident(commons), bytes_held_by_weft() - bytes_mapped_by_weft(),
                        read_size("/proc/self/status", "VmPTE:")};
  const size_t count = find_mappings("weft-pair", pairs, kMostRanks);
  assert_true(count < kMostRanks);
  for (size_t i = 0; i < count; ++i) usage.shared += resident(pairs[i]) / 2;
  return usage;
}

// ---- A rank

struct rank {
  struct process* parent;
  struct node* node;
  size_t index;
  char* outgoing;
  char* incoming;
  struct mapping commons;
};

/// Sleeps until its parent has something to say, and makes progress now and then.
static void await_parent(const struct rank* rank) {
  while (poll(&(struct pollfd){.fd = rank->parent->socket, .events = POLLIN}, 1, 500) == 0)
    drive_all();
}

static void await_all_ranks(const struct rank* rank) {
  char token = 0;
  tell(rank->parent, token);
  await_parent(rank);
  hear(rank->parent, token);
}

static void report_usage(const struct rank* rank) {
  await_all_ranks(rank);
  const struct usage usage = own_usage(rank->commons);
  tell(rank->parent, usage);
  await_all_ranks(rank);
}

static void await_entries(struct fid_cq* cq, size_t count) {
  struct fi_cq_tagged_entry entry;
  while (count-- > 0) assert_returns(fi_cq_sread(cq, &entry, 1, NULL, 300000), 1);
}

/// Exchanges `count` messages with each of `width` partners, which are `distance` and more away.
/// They say when their receives are posted, so no long message is ever unmatched.
static void exchange(const struct rank* rank, size_t distance, size_t width, size_t count,
                     size_t size) {
  struct node* node = rank->node;
  for (size_t i = 0; i < width; ++i) {
    const fi_addr_t partner = rank->index ^ (distance + i);
    POST(fi_trecv(node->ep, NULL, 0, NULL, partner, 0, 0, NULL));
    for (size_t j = 0; j < count; ++j)
      POST(fi_trecv(node->ep, rank->incoming, size, NULL, partner, 1, 0, NULL));
    POST(fi_tinject(node->ep, NULL, 0, partner, 0));
  }
  size_t others = 0;
  for (size_t ready = 0; ready < width;) {
    struct fi_cq_tagged_entry entry;
    assert_returns(fi_cq_sread(node->rx_cq, &entry, 1, NULL, 300000), 1);
    ++*(entry.tag == 0 ? &ready : &others);
  }
  for (size_t i = 0; i < width * count; ++i)
    POST(fi_tsend(node->ep, rank->outgoing, size, NULL, rank->index ^ (distance + i / count), 1,
                  NULL));
  await_entries(node->rx_cq, width * count - others);
  await_entries(node->tx_cq, width * count);
  assert_memory_equal(rank->incoming, rank->outgoing, size);
  memset(rank->incoming, 0, size);
}

static void exchange_with_each(const struct rank* rank, size_t count, size_t size) {
  for (size_t distance = 1; distance < rank_count(); ++distance)
    exchange(rank, distance, 1, count, size);
}

static void be_a_rank(struct process* parent) {
  assert_ok(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
  watch_allocations();
  struct node* node = open_node(OPTIONS(.caps = FI_TAGGED | FI_DIRECTED_RECV, .wait = FI_WAIT_FD));
  struct rank rank = {parent, node, 0, patterned(kRendezvousSize, 1), blank(kRendezvousSize)};
  const struct name own = name_of(node);
  tell(parent, own);
  assert_int_equal(find_mappings("weft-commons", &rank.commons, 1), 1);
  const int64_t for_the_device = bytes_mapped_by_weft() - (int64_t)rank.commons.size;
  tell(parent, for_the_device);
  await_parent(&rank);
  struct name* names = blank(rank_count() * sizeof *names);
  hear_bytes(parent, names, rank_count() * sizeof *names);
  for (size_t i = 0; i < rank_count(); ++i) {
    insert_name(node, &names[i]);
    if (memcmp(&names[i].address, &own.address, own.size) == 0) rank.index = i;
  }
  report_usage(&rank);

  exchange_with_each(&rank, 1, kInlineSize);
  report_usage(&rank);

  exchange_with_each(&rank, kBurst, kBurstSize);
  exchange_with_each(&rank, 1, kSegmentedSize);
  exchange_with_each(&rank, 1, kRendezvousSize);
  exchange(&rank, 1, kFanOut, kFlood, kFloodSize);
  assert_sessions(node, rank_count() - 1, 0);
  report_usage(&rank);
}

// ---- The host

/// The first rank is ready only when nearly all are, which may take longer than hear() waits.
static void await_word(const struct process* rank) {
  poll(&(struct pollfd){.fd = rank->socket, .events = POLLIN}, 1, 600000);
}

static void release_ranks(struct process** ranks) {
  char token = 0;
  for (size_t i = 0; i < rank_count(); ++i) {
    await_word(ranks[i]);
    hear(ranks[i], token);
  }
  for (size_t i = 0; i < rank_count(); ++i) tell(ranks[i], token);
}

struct host_usage {
  struct usage ranks;
  int64_t slab;  ///< Of the whole machine, so it is only printed.
};

static double in_mib(int64_t bytes) { return (double)bytes / MIB; }

static struct host_usage measure(struct process** ranks, const char* when) {
  release_ranks(ranks);
  struct usage sum = {0};
  for (size_t i = 0; i < rank_count(); ++i) {
    struct usage usage;
    hear(ranks[i], usage);
    sum.shared += usage.shared;
    sum.heap += usage.heap;
    sum.page_tables += usage.page_tables;
  }
  const int64_t slab = read_size("/proc/meminfo", "Slab:");
  release_ranks(ranks);
  print_message(
      "%s: %.1f MiB shared, %.1f MiB of heap; the kernel has %.1f MiB of page tables, "
      "and %.1f MiB of slab\n",
      when, in_mib(sum.shared), in_mib(sum.heap), in_mib(sum.page_tables), in_mib(slab));
  return (struct host_usage){sum, slab};
}

LOCAL_TEST(ranks_that_all_talk_to_each_other_take_little_memory) {
  const int64_t count = (int64_t)rank_count();
  struct process** ranks = blank(count * sizeof(struct process*));
  struct name* names = blank(count * sizeof *names);
  int64_t for_the_device = 0;
  for (int64_t i = 0; i < count; ++i) ranks[i] = start_child(be_a_rank);
  for (int64_t i = 0; i < count; ++i) {
    await_word(ranks[i]);
    hear(ranks[i], names[i]);
    hear(ranks[i], for_the_device);
  }
  for (int64_t i = 0; i < count; ++i) tell_bytes(ranks[i], names, count * sizeof *names);
  const struct host_usage idle = measure(ranks, "with no pair");
  const struct host_usage quiet = measure(ranks, "with quiet pairs");
  const struct host_usage busy = measure(ranks, "after bursts and long messages");
  for (int64_t i = 0; i < count; ++i) join_child(ranks[i]);

  const int64_t pairs = count * (count - 1) / 2;
  const int64_t each =
      (quiet.ranks.shared + quiet.ranks.heap - idle.ranks.shared - idle.ranks.heap) / pairs;
  const int64_t total = busy.ranks.shared + busy.ranks.heap;
  print_message("%" PRId64 " ranks: a quiet pair takes %" PRId64
                " bytes, and in the kernel %" PRId64 " of page tables and %" PRId64 " of slab\n",
                count, each, (quiet.ranks.page_tables - idle.ranks.page_tables) / pairs,
                (quiet.slab - idle.slab) / pairs);
  print_message("all take %.1f MiB, beside %.1f MiB of the device's buffers\n", in_mib(total),
                in_mib(count * for_the_device));
  assert_in_range(each, 4 * KIB, 16 * KIB);
  assert_in_range(total, 1, 1024 * MIB * count / kMostRanks);
}
