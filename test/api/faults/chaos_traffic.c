// Every operation has a mapping of its own, which is overwritten and unmapped as soon as it ends.
#include "chaos_traffic.h"

#include <sys/mman.h>

enum {
  kIndexBits = 16,  ///< A tag is a stream, followed by the message's index in its journal.
  kIndexMask = (1 << kIndexBits) - 1,
  kInlineLimit = 64,
  kLongestInject = 1000,
  kBufferSize = 8192,
  /// What all its peers together may send eagerly to an actor. It is too little to be throttled
  /// under the default FI_WEFT_UNMATCHED_LIMIT.
  kEagerBudget = 48 << 20,
};

static size_t draw_size(struct lane* lane, enum protocol protocol) {
  const size_t bounds[] = {0, kInlineLimit, kBufferSize, lane->actor->ledger->plan.eager_limit,
                           kLongest};
  const size_t span = bounds[protocol + 1] - bounds[protocol];
  return bounds[protocol + 1] - (one_in(&lane->random, 8) ? 0 : below(&lane->random, span));
}

static enum protocol protocol_of(const struct plan* plan, size_t size) {
  if (size <= kInlineLimit) return kInline;
  if (size <= kBufferSize) return kBuffered;
  return size <= plan->eager_limit ? kSegmented : kRendezvous;
}

/// Fills the journal's next record, which counts only once the operation is accepted.
static struct operation* prepare(struct lane* lane, enum kind kind, unsigned peer, size_t size) {
  assert_true(lane->journal->count < kMostOperations);
  struct operation* operation = &lane->journal->operations[lane->journal->count];
  char* buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert_true(buffer != MAP_FAILED);
  *operation = (struct operation){.kind = kind,
                                  .peer = peer,
                                  .size = size,
                                  .pattern = next_random(&lane->random),
                                  .buffer = buffer};
  if (is_message(operation) || kind == kWrite) fill_pattern(buffer, size, operation->pattern);
  return operation;
}

static void release_buffer(const struct operation* operation) {
  if (operation->kind != kReceive) memset(operation->buffer, 0, operation->size);
  assert_ok(munmap(operation->buffer, operation->size));
}

static void check_peer_has_left(const struct actor* actor, const struct operation* operation,
                                int err, int prov_errno) {
  if (!actor->ledger->accounts[operation->peer].leaving) {
    FAIL("%s failed though its peer is there: %s, prov_errno %d",
         describe(actor->ledger, operation), fi_strerror(err), prov_errno);
  }
  count_event(actor, kFailedTowardLeaver);
}

static const struct operation* conclude_post(struct lane* lane, struct operation* operation,
                                             ssize_t result) {
  if (result != 0 || operation->kind == kInject) release_buffer(operation);
  if (result == 0) {
    if (operation->kind == kInject) operation->ended = operation->reported = true;
    ++lane->journal->count;
    return operation;
  }
  if (result == -FI_EAGAIN) {
    count_event(lane->actor, kRefusal);
  } else {
    check_peer_has_left(lane->actor, operation, (int)-result, 0);
  }
  return NULL;
}

static const struct operation* post_message(struct lane* lane, enum kind kind, unsigned peer,
                                            size_t size, bool late) {
  static const uint64_t kLevels[] = {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE,
                                     FI_DELIVERY_COMPLETE};
  struct fid_ep* ep = lane->actor->transmit;
  struct operation* message = prepare(lane, kind, peer, size);
  message->stream = stream_of(lane->actor->index, lane->index, late);
  const uint64_t tag = (uint64_t)message->stream << kIndexBits | lane->journal->count;
  if (kind == kInject) {
    return conclude_post(lane, message, fi_tinject(ep, message->buffer, size, peer, tag));
  }
  const size_t head = one_in(&lane->random, 4) ? size - size / 3 : size;
  const struct iovec parts[] = {{message->buffer, head}, {message->buffer + head, size - head}};
  const struct fi_msg_tagged request = {.msg_iov = parts,
                                        .iov_count = 1 + (head < size),
                                        .addr = peer,
                                        .tag = tag,
                                        .context = message};
  return conclude_post(lane, message, fi_tsendmsg(ep, &request, PICK(&lane->random, kLevels)));
}

/// A lane has one operation at a time on its slot, so a read there must find the last write. While
/// the slot is busy, it reads the peer's constants instead.
static const struct operation* post_rma(struct lane* lane, enum kind kind, unsigned peer,
                                        size_t size) {
  const struct actor* actor = lane->actor;
  const struct account* account = &actor->ledger->accounts[peer];
  const struct operation* written = lane->last_write[peer];
  const bool idle = !written || (lane->last_access[peer]->ended && written->err == 0);
  const bool writes = kind == kWrite && idle;
  const bool reads_back = !writes && written && idle;
  struct operation* access =
      prepare(lane, writes ? kWrite : kRead, peer, reads_back ? written->size : size);
  if (!writes) access->pattern = reads_back ? written->pattern : peer;
  const size_t slot =
      offsetof(struct target, slots) + (size_t)(actor->index * kMostLanes + lane->index) * kLongest;
  const size_t offset = writes || reads_back ? slot : offsetof(struct target, constants);

  const struct iovec local = {access->buffer, access->size};
  const struct fi_rma_iov remote = {account->address + offset, access->size, account->key};
  const struct fi_msg_rma request = {&local, NULL, 1, peer, &remote, 1, access, 0};
  const ssize_t result = writes ? fi_writemsg(actor->transmit, &request, FI_DELIVERY_COMPLETE)
                                : fi_readmsg(actor->transmit, &request, 0);
  if (result == 0 && writes) lane->last_write[peer] = access;
  if (result == 0 && offset == slot) lane->last_access[peer] = access;
  return conclude_post(lane, access, result);
}

static const struct operation* post_fetch(struct lane* lane, unsigned peer) {
  const struct actor* actor = lane->actor;
  const struct account* account = &actor->ledger->accounts[peer];
  struct operation* fetch = prepare(lane, kFetch, peer, 2 * sizeof(uint64_t));
  uint64_t* words = (uint64_t*)fetch->buffer;
  words[1] = 1;
  const size_t offset =
      offsetof(struct target, sums) + (actor->index * kMostLanes + lane->index) * sizeof(uint64_t);
  return conclude_post(
      lane, fetch,
      fi_fetch_atomic(actor->transmit, &words[1], 1, NULL, &words[0], NULL, peer,
                      account->address + offset, account->key, FI_UINT64, FI_SUM, fetch));
}

const struct operation* post_at_random(struct lane* lane, enum kind kind, enum protocol protocol,
                                       unsigned peer, bool late) {
  const struct plan* plan = &lane->actor->ledger->plan;
  size_t size = draw_size(lane, protocol);
  if (kind == kInject) size = 1 + (size - 1) % kLongestInject;
  const size_t eager = (kind == kInject || kind == kSend) && size <= plan->eager_limit ? size : 0;
  const size_t budget = kEagerBudget / (plan->actors - 1) / kMostLanes;
  if (lane->posts == kMostPosts || lane->eager_bytes[peer] + eager > budget) return NULL;

  const struct operation* operation = NULL;
  if (kind == kFetch) {
    operation = post_fetch(lane, peer);
  } else if (kind == kWrite || kind == kRead) {
    operation = post_rma(lane, kind, peer, size);
  } else {
    operation = post_message(lane, kind, peer, size, late);
  }
  if (!operation) return NULL;
  ++lane->posts;
  lane->eager_bytes[peer] += eager;
  return operation;
}

const struct operation* post_marker(struct lane* lane, unsigned peer, bool late) {
  return post_message(lane, kSend, peer, draw_size(lane, kBuffered), late);
}

void offer_receive(struct lane* lane, unsigned stream, unsigned depth) {
  struct actor* actor = lane->actor;
  const unsigned sender = actor_of(stream);
  if (sender == actor->index || lane_of(stream) >= actor->ledger->plan.roles[sender].lanes) return;
  if ((sender + lane_of(stream)) % actor->role->lanes != lane->index) return;
  if (actor->posted_receives[stream] >= depth) return;
  struct operation* receive = prepare(lane, kReceive, sender, kLongest);
  receive->stream = stream;
  ++actor->posted_receives[stream];
  const ssize_t result = fi_trecv(actor->receive, receive->buffer, kLongest, NULL, FI_ADDR_UNSPEC,
                                  (uint64_t)stream << kIndexBits, kIndexMask, receive);
  if (!conclude_post(lane, receive, result)) --actor->posted_receives[stream];
}

void cancel_operation(struct lane* lane, struct operation* operation) {
  if (operation->reported || (operation->kind != kSend && operation->kind != kReceive)) return;
  operation->cancel_called = true;
  struct fid_ep* ep = operation->kind == kSend ? lane->actor->transmit : lane->actor->receive;
  const ssize_t result = fi_cancel(&ep->fid, operation);
  if (result != -FI_ENOENT) assert_ok(result);
}

static void check_message(const struct actor* actor, const struct operation* receive,
                          const struct completion* entry) {
  struct ledger* ledger = actor->ledger;
  assert_int_equal(entry->tag >> kIndexBits, receive->stream);
  assert_true((entry->tag & kIndexMask) < kMostOperations);
  struct journal* sent = &ledger->accounts[receive->peer].journals[lane_of(receive->stream)];
  struct operation* message = &sent->operations[entry->tag & kIndexMask];
  if (!is_message(message) || message->peer != actor->index || message->size != entry->len) {
    FAIL("actor %u received %zu bytes as %s", actor->index, entry->len, describe(ledger, message));
  }
  if (!has_pattern(receive->buffer, entry->len, message->pattern) && !message->forfeited) {
    FAIL("%s arrived with bytes that were never sent", describe(ledger, message));
  }
  const unsigned lane = (receive->peer + lane_of(receive->stream)) % actor->role->lanes;
  const unsigned index = (unsigned)(receive - actor->account->journals[lane].operations);
  if (atomic_exchange(&message->receipt, index + 1) != 0) {
    FAIL("%s arrived twice", describe(ledger, message));
  }
  count_event(actor, message->kind == kInject
                         ? kInjectReceived
                         : (enum event_kind)protocol_of(&ledger->plan, message->size));
}

static void check_success(const struct actor* actor, struct operation* operation,
                          const struct completion* entry) {
  switch (operation->kind) {
    case kReceive:
      check_message(actor, operation, entry);
      break;
    case kRead:
      if (!has_pattern(operation->buffer, operation->size, operation->pattern)) {
        FAIL("%s brought the wrong bytes", describe(actor->ledger, operation));
      }
      count_event(actor, kReadBack);
      break;
    case kFetch:
      memcpy(&operation->fetched, operation->buffer, sizeof operation->fetched);
      count_event(actor, kFetched);
      break;
    case kWrite:
      count_event(actor, kWritten);
      break;
    default:
      if (operation->cancel_called) count_event(actor, kCancelTooLate);
  }
}

static void check_failure(const struct actor* actor, const struct operation* operation) {
  const bool receives = operation->kind == kReceive;
  if (was_canceled(operation, FI_WEFT_E_CANCELED)) {
    if (!actor->ledger->over) count_event(actor, receives ? kReceiveCanceled : kSendCanceled);
  } else if (!receives && was_canceled(operation, FI_WEFT_E_FATE_UNKNOWN)) {
    count_event(actor, kCancelUnanswered);
  } else if (!receives || operation->err != FI_ECANCELED) {
    // The judge checks that a sender's cancel accounts for each of the other receives.
    check_peer_has_left(actor, operation, operation->err, operation->prov_errno);
  }
}

static void take_entry(struct actor* actor, const struct completion* entry) {
  struct operation* operation = entry->context;
  const uintptr_t offset = (uintptr_t)operation - (uintptr_t)actor->account;
  if (offset >= sizeof *actor->account) {
    FAIL("actor %u read an entry with context %p: %s, prov_errno %d", actor->index, entry->context,
         fi_strerror(entry->err), entry->prov_errno);
  }
  if (atomic_exchange(&operation->reported, true)) {
    FAIL("%s ended twice", describe(actor->ledger, operation));
  }
  operation->err = entry->err;
  operation->prov_errno = entry->prov_errno;
  if (entry->err) {
    check_failure(actor, operation);
  } else {
    check_success(actor, operation, entry);
  }
  release_buffer(operation);
  if (operation->kind == kReceive) --actor->posted_receives[operation->stream];
  operation->ended = true;
}

/// An inject has no entry, unless it fails.
static bool is_failed_inject(const struct actor* actor, const struct completion* entry) {
  if (entry->context || !entry->err) return false;
  for (unsigned peer = 0; peer < actor->ledger->plan.actors; ++peer) {
    if (actor->ledger->accounts[peer].leaving) return true;
  }
  return false;
}

void read_entries(struct actor* actor) {
  for (size_t i = 0; i < COUNT_OF(actor->queues); ++i) {
    struct queue* queue = &actor->queues[i];
    if (pthread_mutex_trylock(&queue->reading) != 0) {
      fi_cq_read(queue->cq, NULL, 0);
      continue;
    }
    for (struct completion entry; poll_completion(queue->cq, &entry);) {
      if (!is_failed_inject(actor, &entry)) take_entry(actor, &entry);
    }
    pthread_mutex_unlock(&queue->reading);
  }
}

/// Until the exit handler has run, a peer may fetch a rendezvous for which it has a receive.
static bool may_be_fetched_now(const struct plan* plan, const struct operation* operation) {
  const size_t limit = plan->roles[operation->peer].throttles ? kInlineLimit : plan->eager_limit;
  return operation->kind == kSend && operation->size > limit && !is_late(operation->stream);
}

/// softnic's thread stands in for a device, and may be in any buffer that RDMA reaches from this
/// side. That does no harm, but ThreadSanitizer takes it for one of the program's threads.
static bool would_be_reported_as_a_race(const struct operation* operation) {
#ifdef __SANITIZE_THREAD__
  return operation->kind != kSend;
#else
  (void)operation;
  return false;
#endif
}

void abandon_buffers(struct lane* lane) {
  const bool unmaps = lane->actor->role->farewell == kUnmaps;
  for (unsigned index = 0; index < lane->journal->count; ++index) {
    struct operation* operation = &lane->journal->operations[index];
    if (operation->ended || would_be_reported_as_a_race(operation)) continue;
    if (unmaps) {
      // The addresses stay taken, or softnic could reach whatever is mapped there next.
      assert_true(mmap(operation->buffer, operation->size, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
    } else {
      operation->forfeited = may_be_fetched_now(&lane->actor->ledger->plan, operation);
      memset(operation->buffer, 0, operation->size);
    }
    count_event(lane->actor, unmaps ? kUnmappedAtExit : kOverwrittenAtExit);
  }
}
