// The path-length loops: two endpoints in one process pass short messages one at a time, so that
// callgrind can count what a message costs. Only the public API is used, so any provider will do.
// The loops that wait for each operation to complete are in transfers.c.
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "meter.h"
#include "nodes.h"
#include "payload.h"
#include "transfers.h"

enum {
  kOpenMpiEntries = 100,  // How many entries each MPI asks one fi_cq_read for.
  kMpichEntries = 8,
  kMostUnreported = 64,  // Sends whose completions may lag before the sender waits for them.
  kSendSlots = 2 * kMostUnreported,
  kBystanders = 8,  // Other sources, when matching is by source.
  kReceiversInTurn = 128,
  kTurnsToWarmUp = 128,
  kMessagesOfBusyPeer = 64,
  kRank = 1,  // Both MPIs send the source's rank as CQ data.
};

// Both MPIs put a communicator above the user's tag, and ignore their protocol's bits.
static const uint64_t kTag = 42;
static const uint64_t kOpenMpiTag = (UINT64_C(3) << 34) | 42;
static const uint64_t kOpenMpiIgnored = UINT64_C(1) << 32;
static const uint64_t kMpichTag = (UINT64_C(3) << 31) | 42;
static const uint64_t kMpichIgnored = UINT64_C(7) << 53;
static const uint64_t kFirstDecoyTag = 1 << 20;

static struct options options;
static struct network network;
static struct node receivers_in_turn[kReceiversInTurn];
static struct payload sized;  // Of inject-N.
static void* descriptor;

// Each thread of the two-threads loop has its own pair of nodes, and all that goes with one.
static _Thread_local struct node sender;
static _Thread_local struct node receiver;
// One block, so that one registration covers it where a provider wants that.
static _Thread_local struct {
  uint64_t received;
  uint64_t sent[kSendSlots];
} payloads;
static _Thread_local struct fi_context2 receive_context;
static _Thread_local struct fi_context2 send_contexts[kSendSlots];
static _Thread_local size_t unreported_sends;
static _Thread_local struct fi_cq_tagged_entry entries[kOpenMpiEntries];

// Steps that the loops share.

static void read_sender(void) { unreported_sends -= read_cq(&sender, entries, kMostUnreported); }

/// Whether a call that gave `result` must be made again.
static bool refused(ssize_t result) {
  if (result == 0) return false;
  if (result != -FI_EAGAIN) must("posting", result);
  read_sender();
  drive(&receiver);
  return true;
}

static void post_receive(fi_addr_t source, uint64_t tag, uint64_t ignored) {
  MUST(fi_trecv(receiver.endpoint, &payloads.received, sizeof(uint64_t), NULL, source, tag, ignored,
                &receive_context));
}

static void inject_sequence(uint64_t sequence, uint64_t tag) {
  while (refused(fi_tinject(sender.endpoint, &sequence, sizeof sequence, receiver.address, tag))) {
  }
}

/// Fills the buffer of a send that will be reported, and returns its slot.
static size_t take_send_slot(uint64_t sequence) {
  const size_t slot = sequence % kSendSlots;
  payloads.sent[slot] = sequence;
  ++unreported_sends;
  return slot;
}

static inline void await_receive(size_t entries_asked) {
  while (read_cq(&receiver, entries, entries_asked) == 0) {
    note_late_read();
    read_sender();
    wait_until_landed();
  }
  if (entries[0].op_context != &receive_context) fail("a completion that nobody expected");
}

static inline void tend_sender(uint64_t sequence) {
  if (sequence % kSenderReadsEvery != 0) return;
  read_sender();
  while (unreported_sends > kMostUnreported) {
    drive(&receiver);
    wait_until_landed();
    read_sender();
  }
}

static void finish_message(uint64_t sequence, size_t entries_asked) {
  await_receive(entries_asked);
  check_word(payloads.received, sequence);
  tend_sender(sequence);
}

// One message of each loop.

static void posted_message(uint64_t sequence, fi_addr_t source, uint64_t tag) {
  post_receive(source, tag, 0);
  inject_sequence(sequence, tag);
  wait_until_landed();
  finish_message(sequence, 1);
}

static void unmatched_message(uint64_t sequence, fi_addr_t source, uint64_t tag) {
  inject_sequence(sequence, tag);
  wait_until_landed();
  drive(&receiver);
  post_receive(source, tag, 0);
  finish_message(sequence, 1);
}

static void plain(uint64_t sequence) { posted_message(sequence, FI_ADDR_UNSPEC, kTag); }

static void inject_sized(uint64_t sequence) {
  stamp_payload(&sized, sequence);
  MUST(fi_trecv(receiver.endpoint, sized.received, sized.size, NULL, FI_ADDR_UNSPEC, kTag, 0,
                &receive_context));
  while (refused(fi_tinject(sender.endpoint, sized.sent, sized.size, receiver.address, kTag))) {
  }
  wait_until_landed();
  await_receive(1);
  check_payload(&sized, sequence);
  tend_sender(sequence);
}

static void to_each_peer(uint64_t sequence) {
  receiver = receivers_in_turn[sequence % kReceiversInTurn];
  plain(sequence);
}

// A new tag for every message, so that the figure isn't one lucky or unlucky hash bucket's.
static void posted_by_tag(uint64_t sequence) { posted_message(sequence, FI_ADDR_UNSPEC, sequence); }

static void unmatched_by_tag(uint64_t sequence) {
  unmatched_message(sequence, FI_ADDR_UNSPEC, sequence);
}

static void posted_by_source(uint64_t sequence) { posted_message(sequence, sender.address, kTag); }

static void unmatched_by_source(uint64_t sequence) {
  unmatched_message(sequence, sender.address, kTag);
}

static void open_mpi(uint64_t sequence) {
  post_receive(sender.address, kOpenMpiTag, kOpenMpiIgnored);
  while (refused(fi_tinjectdata(sender.endpoint, &sequence, sizeof sequence, kRank,
                                receiver.address, kOpenMpiTag))) {
  }
  wait_until_landed();
  finish_message(sequence, kOpenMpiEntries);
}

static void mpich(uint64_t sequence) {
  post_receive(sender.address, kMpichTag, kMpichIgnored);
  const size_t slot = take_send_slot(sequence);
  while (refused(fi_tsenddata(sender.endpoint, &payloads.sent[slot], sizeof sequence, NULL, kRank,
                              receiver.address, kMpichTag, &send_contexts[slot]))) {
  }
  wait_until_landed();
  finish_message(sequence, kMpichEntries);
}

static void empty_read(uint64_t sequence) {
  (void)sequence;
  drive(&receiver);
}

static void direct(uint64_t sequence) {
  MUST(fi_recv(receiver.endpoint, &payloads.received, sizeof sequence, descriptor, FI_ADDR_UNSPEC,
               &receive_context));
  const size_t slot = take_send_slot(sequence);
  while (refused(fi_send(sender.endpoint, &payloads.sent[slot], sizeof sequence, descriptor,
                         FI_ADDR_UNSPEC, &send_contexts[slot]))) {
  }
  wait_until_landed();
  finish_message(sequence, 1);
}

// Setting each loop up.

static void open_own_nodes(void) {
  receiver = open_rdm_node(&network);
  sender = open_rdm_node(&network);
  if (options.warm_up > 0) {
    greet(&sender, &receiver);
    greet(&receiver, &sender);  // Data can overtake the news that the connection stands.
  }
  for (unsigned peer = 1; peer < options.peers; ++peer) open_peer_of(&network, &receiver);
}

static void open_rdm_pair(struct fi_info* hints, uint64_t bind_flags) {
  if (options.depth > 1) hints->rx_attr->size = options.depth;
  network = open_network(&options, hints);
  network.bind_flags |= bind_flags;
  open_own_nodes();
}

static struct fi_info* directed_hints(void) {
  struct fi_info* hints = tagged_hints();
  hints->caps |= FI_DIRECTED_RECV;
  return hints;
}

static struct fi_info* mpi_hints(enum fi_av_type av_type, uint64_t send_flags) {
  struct fi_info* hints = directed_hints();
  hints->domain_attr->av_type = av_type;
  hints->domain_attr->cq_data_size = 4;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->tx_attr->op_flags = FI_COMPLETION | send_flags;
  hints->rx_attr->op_flags = FI_COMPLETION;
  return hints;
}

static void open_plain(void) { open_rdm_pair(tagged_hints(), 0); }
static void open_directed(void) { open_rdm_pair(directed_hints(), 0); }
static void open_as_open_mpi(void) {
  open_rdm_pair(mpi_hints(FI_AV_MAP, 0), FI_SELECTIVE_COMPLETION);
}

static void open_as_mpich(void) {
  open_rdm_pair(mpi_hints(FI_AV_TABLE, FI_DELIVERY_COMPLETE), FI_SELECTIVE_COMPLETION);
}

static struct fi_info* thread_safe_hints(void) {
  struct fi_info* hints = tagged_hints();
  hints->domain_attr->threading = FI_THREAD_SAFE;
  return hints;
}

static void open_thread_safe(void) { open_rdm_pair(thread_safe_hints(), 0); }

static void open_sized(size_t size) {
  open_plain();
  const size_t most = network.info->tx_attr->inject_size;
  if (size > most) fail("%s injects at most %zu bytes", options.provider, most);
  sized = make_payload(size);
}

static void open_peers(void) {
  open_plain();
  receivers_in_turn[0] = receiver;
  for (size_t i = 1; i < kReceiversInTurn; ++i) {
    receivers_in_turn[i] = open_rdm_node(&network);
    greet(&sender, &receivers_in_turn[i]);
    greet(&receivers_in_turn[i], &sender);
  }
  // The usual warm-up gives each link only three messages, and the sender's pools would still be
  // growing. Each link gets a different number, so that their batched work is spread evenly.
  for (size_t i = 0; i < kReceiversInTurn; ++i) {
    receiver = receivers_in_turn[i];
    for (uint64_t sequence = 0; sequence < i; ++sequence) plain(sequence);
  }
  for (uint64_t sequence = 0; sequence < (uint64_t)kTurnsToWarmUp * kReceiversInTurn; ++sequence) {
    to_each_peer(sequence);
  }
}

/// Every peer is busy in turn, twice over, and then all are silent.
static void open_after_traffic(void) {
  network = open_network(&options, tagged_hints());
  receiver = open_rdm_node(&network);
  struct node* peers = calloc(options.peers, sizeof *peers);
  if (peers == NULL) fail("out of memory");
  for (unsigned i = 0; i < options.peers; ++i) peers[i] = open_peer_of(&network, &receiver);
  for (unsigned turn = 0; turn < 2 * options.peers; ++turn) {
    sender = peers[turn % options.peers];
    for (uint64_t sequence = 0; sequence < kMessagesOfBusyPeer; ++sequence) plain(sequence);
    greet(&receiver, &sender);
  }
  free(peers);
}

static void open_direct(void) {
  struct fi_info* hints = tagged_hints();
  hints->caps = FI_MSG;
  hints->mode |= FI_RX_CQ_DATA;
  hints->ep_attr->type = FI_EP_MSG;
  hints->domain_attr->mr_mode |= FI_MR_LOCAL;
  network = open_network(&options, hints);
  open_connected_nodes(&network, &sender, &receiver);
  struct fid_mr* region = NULL;
  MUST(fi_mr_reg(network.domain, &payloads, sizeof payloads, FI_SEND | FI_RECV, 0, 0, 0, &region,
                 NULL));
  descriptor = fi_mr_desc(region);
}

/// What waits ahead of the measured message, and what tells it apart.
enum decoys { kNoDecoys = 0, kPosted = 1, kUnmatched = 2, kBySource = 4 };

static void lay_decoys(unsigned decoys) {
  static uint64_t never_filled;
  static struct fi_context2* contexts;
  contexts = calloc(options.depth, sizeof *contexts);
  if (contexts == NULL) fail("out of memory");

  const bool by_source = (decoys & kBySource) != 0;
  struct node sources[kBystanders];
  for (int i = 0; i < kBystanders; ++i) {
    sources[i] = by_source ? open_peer_of(&network, &receiver) : sender;
  }
  for (unsigned i = 1; i < options.depth; ++i) {
    const struct node* source = &sources[i % kBystanders];
    const uint64_t tag = by_source ? kTag : kFirstDecoyTag + i;
    if ((decoys & kUnmatched) != 0) {
      inject(source, &receiver, tag);
    } else {
      MUST(fi_trecv(receiver.endpoint, &never_filled, sizeof never_filled, NULL,
                    by_source ? source->address : FI_ADDR_UNSPEC, tag, 0, &contexts[i]));
    }
  }
  for (int i = 0; i < kBystanders; ++i) greet(&sources[i], &receiver);
}

static const struct loop {
  const char* name;
  void (*open)(void);
  step_function* step;
  unsigned decoys;
} kLoops[] = {
    {"plain", open_plain, plain, kNoDecoys},
    {"thread-safe", open_thread_safe, plain, kNoDecoys},
    {"peers", open_peers, to_each_peer, kNoDecoys},
    {"open-mpi", open_as_open_mpi, open_mpi, kNoDecoys},
    {"mpich", open_as_mpich, mpich, kNoDecoys},
    {"posted-by-tag", open_plain, posted_by_tag, kPosted},
    {"posted-by-source", open_directed, posted_by_source, kPosted | kBySource},
    {"unmatched-by-tag", open_plain, unmatched_by_tag, kUnmatched},
    {"unmatched-by-source", open_directed, unmatched_by_source, kUnmatched | kBySource},
    {"empty-read", open_plain, empty_read, kNoDecoys},
    {"empty-after-traffic", open_after_traffic, empty_read, kNoDecoys},
    {"direct", open_direct, direct, kNoDecoys},
};

static step_function* open_loop(void) {
  for (size_t i = 0; i < sizeof kLoops / sizeof *kLoops; ++i) {
    const struct loop* loop = &kLoops[i];
    if (strcmp(loop->name, options.loop) != 0) continue;
    loop->open();
    if (loop->decoys != kNoDecoys) lay_decoys(loop->decoys);
    return loop->step;
  }
  const size_t size = size_in_name(options.loop, "inject-");
  if (size == 0) return open_transfer_loop(&options);
  open_sized(size);
  return inject_sized;
}

int main(int argc, char** argv) {
  options = parse_options(argc, argv);
  if (strcmp(options.loop, "two-threads") == 0) {
    network = open_network(&options, thread_safe_hints());
    measure_two_threads(&options, open_own_nodes, plain);
  } else {
    step_function* step = open_loop();
    if (step == NULL) fail("no loop is named '%s'", options.loop);
    measure(&options, step);
  }
  _Exit(0);  // Tearing down isn't what is measured, and takes long with a thousand peers.
}
