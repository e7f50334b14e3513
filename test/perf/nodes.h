// Endpoints of any libfabric provider that talk to each other within one process. Everything here
// lives until the process exits, and any failure ends the process.
#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include "meter.h"

struct network {
  struct fi_info* info;
  struct fid_fabric* fabric;
  struct fid_domain* domain;
  struct fid_av* av;  // RDM only.
  uint64_t bind_flags;
};

/// An endpoint, with one CQ for both directions.
struct node {
  struct fid_ep* endpoint;
  struct fid_cq* cq;
  fi_addr_t address;
};

/// Fails, naming the call, if it returns a negative libfabric code.
#define MUST(call) must(#call, (call))
static inline void must(const char* call, ssize_t result) {
  if (result < 0) fail("%s: %s", call, fi_strerror((int)-result));
}

/// Hints for single-threaded RDM endpoints with tags, and buffers that nobody has registered.
struct fi_info* tagged_hints(void);

struct network open_network(const struct options* options, struct fi_info* hints);
struct node open_rdm_node(const struct network* network);
void open_connected_nodes(const struct network* network, struct node* active, struct node* passive);

/// Fails with the provider's reason for a read that gave `result`.
__attribute__((noreturn)) void fail_read(const struct node* node, ssize_t result);

/// One fi_cq_read. Returns the number of entries, which may be 0. A read of no entries gives 0
/// rather than -FI_EAGAIN when some are waiting.
static inline size_t read_cq(const struct node* node, struct fi_cq_tagged_entry* entries,
                             size_t count) {
  const ssize_t result = fi_cq_read(node->cq, entries, count);
  if (result >= 0) return (size_t)result;
  if (result != -FI_EAGAIN) fail_read(node, result);
  return 0;
}

/// Drives a node that expects no completion.
void drive(const struct node* node);

/// Injects a tagged message, driving both ends until it is accepted.
void inject(const struct node* from, const struct node* to, uint64_t tag);

/// Sends a message and receives it. Afterwards the two are connected, and whatever `from` sent
/// before has arrived.
void greet(const struct node* from, const struct node* to);

/// Opens a further node, which greets `hub`.
struct node open_peer_of(const struct network* network, const struct node* hub);
