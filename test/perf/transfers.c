#include "transfers.h"

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <string.h>

#include "nodes.h"

enum { kLargestWords = 65536 / sizeof(uint64_t), kPageSize = 4096 };

static const uint64_t kTransferTag = 42;

static struct node initiator;
static struct node target;
static struct fi_context2 initiator_context;
static struct fi_context2 target_context;

// Neither is registered, except that RMA and atomics need a key for the first word of `remote`.
static _Alignas(kPageSize) uint64_t local[kLargestWords];
static _Alignas(kPageSize) uint64_t remote[kLargestWords];
static size_t words;
static uint64_t remote_address;
static uint64_t remote_key;

/// Whether a call that gave `result` must be made again.
static bool refused(ssize_t result) {
  if (result == 0) return false;
  if (result != -FI_EAGAIN) must("posting", result);
  drive(&initiator);
  drive(&target);
  return true;
}

/// Polls the side that waits, and the other only when that brings nothing. The other's entries
/// stay in its CQ.
static void await_completion(const struct node* waiting, const struct node* other,
                             const void* context) {
  struct fi_cq_tagged_entry entry;
  wait_until_landed();
  while (read_cq(waiting, &entry, 1) == 0) {
    read_cq(other, NULL, 0);
    wait_until_landed();
  }
  if (entry.op_context != context) fail("a completion that nobody expected");
}

static void check(uint64_t found, uint64_t expected) {
  if (found != expected) fail("found %lu, not %lu", (unsigned long)found, (unsigned long)expected);
}

static void send_message(uint64_t sequence) {
  const size_t size = words * sizeof(uint64_t);
  local[words - 1] = sequence;
  MUST(fi_trecv(target.endpoint, remote, size, NULL, FI_ADDR_UNSPEC, kTransferTag, 0,
                &target_context));
  while (refused(fi_tsend(initiator.endpoint, local, size, NULL, target.address, kTransferTag,
                          &initiator_context))) {
  }
  await_completion(&target, &initiator, &target_context);
  await_completion(&initiator, &target, &initiator_context);
  check(remote[words - 1], sequence);
}

static void write_word(uint64_t sequence) {
  local[0] = sequence;
  while (refused(fi_write(initiator.endpoint, local, sizeof(uint64_t), NULL, target.address,
                          remote_address, remote_key, &initiator_context))) {
  }
  await_completion(&initiator, &target, &initiator_context);
  check(remote[0], sequence);
}

static void read_word(uint64_t sequence) {
  remote[0] = sequence;
  while (refused(fi_read(initiator.endpoint, local, sizeof(uint64_t), NULL, target.address,
                         remote_address, remote_key, &initiator_context))) {
  }
  await_completion(&initiator, &target, &initiator_context);
  check(local[0], sequence);
}

static void fetch_and_add(uint64_t sequence) {
  const uint64_t one = 1;
  while (
      refused(fi_fetch_atomic(initiator.endpoint, &one, 1, NULL, local, NULL, target.address,
                              remote_address, remote_key, FI_UINT64, FI_SUM, &initiator_context))) {
  }
  await_completion(&initiator, &target, &initiator_context);
  check(local[0], sequence);
}

static void expose_remote_word(const struct network* network) {
  struct fid_mr* region = NULL;
  MUST(fi_mr_reg(network->domain, remote, sizeof(uint64_t), FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0,
                 0, &region, NULL));
  remote_key = fi_mr_key(region);
  if ((network->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0) {
    remote_address = (uintptr_t)remote;
  }
}

static const struct transfer {
  const char* name;
  step_function* step;
  size_t size;
  uint64_t capabilities;  // Besides FI_TAGGED.
} kTransfers[] = {
    {"send-8", send_message, 8, 0},
    {"send-256", send_message, 256, 0},
    {"send-4096", send_message, 4096, 0},
    {"send-65536", send_message, 65536, 0},
    {"write", write_word, 8, FI_RMA},
    {"read", read_word, 8, FI_RMA},
    {"fetch-add", fetch_and_add, 8, FI_ATOMIC},
};

static void open_transfer(const struct options* options, const struct transfer* transfer) {
  struct fi_info* hints = tagged_hints();
  hints->caps |= transfer->capabilities;
  const struct network network = open_network(options, hints);
  target = open_rdm_node(&network);
  initiator = open_peer_of(&network, &target);
  greet(&target, &initiator);  // Data can overtake the news that the connection stands.
  words = transfer->size / sizeof(uint64_t);
  if (transfer->capabilities != 0) expose_remote_word(&network);
}

step_function* open_transfer_loop(const struct options* options) {
  for (size_t i = 0; i < sizeof kTransfers / sizeof *kTransfers; ++i) {
    if (strcmp(kTransfers[i].name, options->loop) != 0) continue;
    open_transfer(options, &kTransfers[i]);
    return kTransfers[i].step;
  }
  return NULL;
}
