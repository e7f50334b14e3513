// A client written with plain verbs from docs/protocol.md, which says whatever a test tells it to.
#pragma once

#include <rdma/rdma_cma.h>

#include "../support.h"

/// Little-endian fields, one after another.
struct bytes {
  size_t size;
  uint8_t data[128];
};
void put(struct bytes* bytes, uint64_t value, size_t width);

struct stranger {
  struct rdma_event_channel* channel;
  struct rdma_cm_id* id;
  struct ibv_pd* pd;
  struct ibv_cq* cq;
  struct ibv_mr* mr;
  size_t said;  ///< Frames.
  bool accepted;
  struct bytes answer;  ///< The private data of the acceptance or the rejection.
};

/// Returns when the node has accepted or rejected it.
struct stranger* call_node(const struct node* node, struct bytes private_data);
void say(struct stranger* stranger, struct bytes frame);
/// The next frame from the node.
struct bytes listen_to(struct stranger* stranger);
bool was_hung_up_on(struct stranger* stranger);
void dismiss(struct stranger* stranger);
