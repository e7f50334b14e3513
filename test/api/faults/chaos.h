// What the processes of the chaos test share: the plan of a round, and a ledger of what happened.
//
// A round has several actors, each a process with one endpoint and one or two threads, which are
// called lanes. It passes through epochs. In each, an actor makes random calls and then stalls,
// leaves for good, or stays healthy. An epoch ends when the traffic among its healthy actors has
// ended, and only then do the stalled ones poll again. In the finale those who stay take all that
// is left.
#pragma once

#include <stdatomic.h>

#include "../support.h"

enum {
  kMostActors = 12,
  kMostLanes = 2,
  kMostEpochs = 4,
  kNever = 1000,            ///< An epoch that no round reaches.
  kMostPosts = 1200,        ///< A lane's random sends, reads, writes and atomics.
  kMostOperations = 16384,  ///< Those, and a receive for each message that can reach the lane.
  kLongest = 300000,
  kMostRails = 3,
};

enum kind { kInject, kSend, kWrite, kRead, kFetch, kReceive };
enum ending { kStays, kCloses, kExits };
/// What an actor does just before it exits.
enum farewell { kNothing, kOverwrites, kUnmaps, kLeavesAThreadPolling };
enum protocol { kInline, kBuffered, kSegmented, kRendezvous, kProtocols };

/// What a run must have exercised. Receipts come first, in the order of `enum protocol`.
enum event_kind {
  kInjectReceived = kProtocols,
  kWritten,
  kReadBack,
  kFetched,
  kLinkFault,
  kDelay,
  kRailFault,
  kFailover,  ///< Counted at both ends of the session.
  kSendCanceled,
  kCancelTooLate,
  kCancelUnanswered,
  kReceiveCanceled,
  kStall,
  kRefusal,
  kClose,
  kContextsClosed,
  kExit,
  kExitWhileDriven,
  kOverwrittenAtExit,
  kUnmappedAtExit,
  kFailedTowardLeaver,
  kSharedEndpoint,
  kBothLanes,  ///< Only in a run over shared memory.
  kEventKinds
};

/// An actor's part in the plan.
struct role {
  unsigned lanes;
  bool scalable;
  bool automatic;  ///< FI_PROGRESS_AUTO
  bool throttles;  ///< Its FI_WEFT_UNMATCHED_LIMIT is small.
  bool shares_memory;
  unsigned rails;
  enum ending ending;
  enum farewell farewell;
  unsigned last_epoch;  ///< In which it leaves, or kNever.
  bool stalls[kMostEpochs];
};

struct plan {
  uint64_t seed;
  unsigned actors;
  unsigned epochs;  ///< The first one only makes the links.
  size_t eager_limit;
  bool breaks, delays, cancels;
  bool outwaits_cancels;  ///< An epoch lasts until every cancelled rendezvous has ended.
  bool cuts;              ///< Rails also fail with no event.
  unsigned flaps;         ///< How often an actor loses each rail in turn, in each healthy epoch.
  bool overlaps;          ///< Actors also lose rails at any step, whatever the others have lost.
  struct role roles[kMostActors];
};

/// One accepted operation. Its address is its context, and is never used for another.
struct operation {
  enum kind kind;
  unsigned peer;
  unsigned stream;  ///< Of a send or a receive; see stream_of().
  size_t size;
  uint64_t pattern;
  char* buffer;  ///< In the actor that posted it.
  uint64_t fetched;
  int err, prov_errno;
  atomic_bool cancel_called;
  atomic_bool reported;  ///< Its entry has been read.
  atomic_bool ended;     ///< And its outcome is recorded.
  /// Its buffer was overwritten at a time when the peer was still entitled to read it.
  atomic_bool forfeited;
  /// Of a message: one more than the index of the receive that succeeded with it.
  atomic_uint receipt;
};

struct journal {
  atomic_uint epochs_done;
  atomic_bool finished;  ///< In the finale, all but its receives have ended.
  atomic_uint count;
  struct operation operations[kMostOperations];
};

/// The memory that an actor lets its peers reach.
struct target {
  uint64_t sums[kMostActors][kMostLanes];
  char constants[kLongest];
  char slots[kMostActors][kMostLanes][kLongest];
};

struct account {
  struct name name;
  uint64_t address, key;  ///< Of its target.
  atomic_bool listening;
  atomic_bool leaving;
  uint64_t final_sums[kMostActors][kMostLanes];
  struct journal journals[kMostLanes];
};

struct ledger {
  struct plan plan;
  atomic_bool flapping;  ///< Some actor is.
  atomic_bool finale;
  atomic_bool over;
  atomic_ulong events[kEventKinds];
  struct account accounts[kMostActors];
};

/// What the parent tells each actor.
struct invitation {
  int ledger_descriptor;
  unsigned actor;
};

/// The messages of one stream match the same receives. Each lane has a prompt stream, and a late
/// one for which nobody posts a receive before the finale.
enum { kStreams = kMostActors * kMostLanes * 2 };
static inline unsigned stream_of(unsigned actor, unsigned lane, bool late) {
  return (actor * kMostLanes + lane) * 2 + late;
}
static inline unsigned actor_of(unsigned stream) { return stream / 2 / kMostLanes; }
static inline unsigned lane_of(unsigned stream) { return stream / 2 % kMostLanes; }
static inline bool is_late(unsigned stream) { return stream % 2; }

static inline uint64_t below(uint64_t* random, uint64_t limit) {
  return next_random(random) % limit;
}
static inline bool one_in(uint64_t* random, uint64_t odds) { return below(random, odds) == 0; }
#define PICK(random, array) ((array)[below(random, COUNT_OF(array))])

static inline bool is_message(const struct operation* operation) {
  return operation->kind == kInject || operation->kind == kSend;
}

/// Whether it ended because of its own fi_cancel, with this prov_errno.
static inline bool was_canceled(const struct operation* operation, int prov_errno) {
  return operation->cancel_called && operation->err == FI_ECANCELED &&
         operation->prov_errno == prov_errno;
}

static inline bool is_epoch_over(const struct ledger* ledger, unsigned epoch) {
  for (unsigned actor = 0; actor < ledger->plan.actors; ++actor) {
    for (unsigned lane = 0; lane < ledger->plan.roles[actor].lanes; ++lane) {
      if (ledger->accounts[actor].journals[lane].epochs_done <= epoch) return false;
    }
  }
  return true;
}

/// It grows for as long as anything happens in the round.
static inline uint64_t count_progress(const struct ledger* ledger) {
  uint64_t sum = 0;
  for (size_t kind = 0; kind < kEventKinds; ++kind) {
    if (kind != kRefusal) sum += ledger->events[kind];
  }
  return sum;
}

/// The body of an actor's process.
void act(struct process* parent);

/// A message that must arrive and has not, or null.
const struct operation* find_undelivered(const struct ledger* ledger);
/// Checks what no actor can check alone, once all have gone.
void judge(struct ledger* ledger);
/// Puts an operation into words, which last until this thread's next call.
const char* describe(const struct ledger* ledger, const struct operation* operation);
