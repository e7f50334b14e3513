// The operations of one actor of the chaos test: posting them, cancelling them and checking them.
#pragma once

#include "chaos.h"

/// A CQ that the lanes take turns to read, since an error entry takes two calls.
struct queue {
  struct fid_cq* cq;
  pthread_mutex_t reading;
};

struct actor {
  struct ledger* ledger;
  unsigned index;
  const struct role* role;
  struct account* account;
  struct node* node;
  struct fid_ep *transmit, *receive;  ///< The node's endpoint, or its contexts.
  struct queue queues[2];
  atomic_uint posted_receives[kStreams];
};

/// Only its own thread uses a lane, but any thread may read the entries of its operations.
struct lane {
  struct actor* actor;
  unsigned index;
  uint64_t random;
  struct journal* journal;
  unsigned posts;
  size_t eager_bytes[kMostActors];
  /// The last write to each peer's slot, and the last operation of either kind on that slot.
  const struct operation *last_write[kMostActors], *last_access[kMostActors];
};

static inline void count_event(const struct actor* actor, enum event_kind kind) {
  atomic_fetch_add_explicit(&actor->ledger->events[kind], 1, memory_order_relaxed);
}

/// Null if the call was refused, or if the lane has used up what it may send.
const struct operation* post_at_random(struct lane* lane, enum kind kind, enum protocol protocol,
                                       unsigned peer, bool late);
/// A short send that closes a phase of a stream. Null if the call was refused.
const struct operation* post_marker(struct lane* lane, unsigned peer, bool late);
/// Posts a receive, if the stream is this lane's to receive and has fewer than `depth`.
void offer_receive(struct lane* lane, unsigned stream, unsigned depth);
/// Cancels it if it is an unfinished send or receive.
void cancel_operation(struct lane* lane, struct operation* operation);
/// Reads and checks entries until there are none.
void read_entries(struct actor* actor);
/// Overwrites or unmaps the buffers of unfinished operations, as a program may before it exits.
void abandon_buffers(struct lane* lane);
