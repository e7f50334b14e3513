// Reads the chaos test's ledger, and holds the two ends of each operation to the same story.
#include <inttypes.h>
#include <stdio.h>

#include "chaos.h"

const char* describe(const struct ledger* ledger, const struct operation* operation) {
  static const char* const kKinds[] = {"inject", "send", "write", "read", "atomic", "receive"};
  static _Thread_local char words[256];
  const size_t actor =
      (size_t)((const char*)operation - (const char*)ledger->accounts) / sizeof(struct account);
  const struct journal* journals = ledger->accounts[actor].journals;
  const size_t lane = (size_t)((const char*)operation - (const char*)journals) / sizeof *journals;
  char outcome[96] = "no entry";
  if (operation->ended) {
    (void)snprintf(outcome, sizeof outcome, "%s, prov_errno %d", fi_strerror(operation->err),
                   operation->prov_errno);
  }
  (void)snprintf(words, sizeof words, "%s%s %td of actor %zu.%zu (%zu bytes, peer %u%s: %s)",
                 is_late(operation->stream) ? "late " : "", kKinds[operation->kind],
                 operation - journals[lane].operations, actor, lane, operation->size,
                 operation->peer, operation->cancel_called ? ", fi_cancel called" : "", outcome);
  return words;
}

static bool stays(const struct ledger* ledger, unsigned actor) {
  return ledger->plan.roles[actor].ending == kStays;
}

static bool succeeded(const struct operation* operation) {
  return operation->ended && operation->err == 0;
}

const struct operation* find_undelivered(const struct ledger* ledger) {
  for (unsigned actor = 0; actor < ledger->plan.actors; ++actor) {
    for (unsigned lane = 0; lane < kMostLanes; ++lane) {
      const struct journal* journal = &ledger->accounts[actor].journals[lane];
      for (unsigned index = 0; index < journal->count; ++index) {
        const struct operation* message = &journal->operations[index];
        if (!is_message(message) || !succeeded(message)) continue;
        if (stays(ledger, message->peer) && message->receipt == 0) return message;
      }
    }
  }
  return NULL;
}

static unsigned count_failed_receives(const struct ledger* ledger, unsigned stream, unsigned peer) {
  unsigned count = 0;
  for (unsigned lane = 0; lane < kMostLanes; ++lane) {
    const struct journal* journal = &ledger->accounts[peer].journals[lane];
    for (unsigned index = 0; index < journal->count; ++index) {
      const struct operation* receive = &journal->operations[index];
      if (receive->kind != kReceive || receive->stream != stream || !receive->ended) continue;
      count += receive->err != 0 && !was_canceled(receive, FI_WEFT_E_CANCELED);
    }
  }
  return count;
}

static void judge_stream(struct ledger* ledger, unsigned stream, unsigned peer) {
  const struct journal* journal = &ledger->accounts[actor_of(stream)].journals[lane_of(stream)];
  unsigned last_receipt = 0;
  unsigned in_doubt = 0;
  for (unsigned index = 0; index < journal->count; ++index) {
    const struct operation* message = &journal->operations[index];
    if (!is_message(message) || message->stream != stream || message->peer != peer) continue;
    const bool canceled = message->ended && was_canceled(message, FI_WEFT_E_CANCELED);
    if (message->receipt == 0) {
      in_doubt += !canceled && !succeeded(message);
      continue;
    }
    if (canceled) FAIL("the peer received %s", describe(ledger, message));
    if (message->receipt < last_receipt) FAIL("%s overtook another", describe(ledger, message));
    last_receipt = message->receipt;
  }
  // A peer that leaves need not have read the entries of what it received.
  if (!stays(ledger, peer)) return;
  const unsigned failed = count_failed_receives(ledger, stream, peer);
  if (failed <= in_doubt) return;
  FAIL("%u receives of actor %u failed, but only %u messages of actor %u.%u were in doubt", failed,
       peer, in_doubt, actor_of(stream), lane_of(stream));
}

/// Each atomic adds 1 to a sum that only its lane changes, so no two may fetch the same value.
static void judge_atomics(const struct ledger* ledger, unsigned actor, unsigned lane,
                          unsigned peer) {
  const struct journal* journal = &ledger->accounts[actor].journals[lane];
  bool seen[kMostPosts] = {false};
  uint64_t posted = 0;
  uint64_t done = 0;
  for (unsigned index = 0; index < journal->count; ++index) {
    const struct operation* fetch = &journal->operations[index];
    if (fetch->kind != kFetch || fetch->peer != peer) continue;
    ++posted;
    if (!succeeded(fetch)) continue;
    ++done;
    if (fetch->fetched >= kMostPosts || seen[fetch->fetched]) {
      FAIL("%s fetched %" PRIu64, describe(ledger, fetch), fetch->fetched);
    }
    seen[fetch->fetched] = true;
  }
  const uint64_t sum = ledger->accounts[peer].final_sums[actor][lane];
  if (!stays(ledger, peer) || (done <= sum && sum <= posted)) return;
  FAIL("actor %u.%u posted %" PRIu64 " atomics and completed %" PRIu64 "; actor %u saw %" PRIu64,
       actor, lane, posted, done, peer, sum);
}

void judge(struct ledger* ledger) {
  for (unsigned actor = 0; actor < ledger->plan.actors; ++actor) {
    for (unsigned lane = 0; lane < ledger->plan.roles[actor].lanes; ++lane) {
      for (unsigned peer = 0; peer < ledger->plan.actors; ++peer) {
        judge_stream(ledger, stream_of(actor, lane, false), peer);
        judge_stream(ledger, stream_of(actor, lane, true), peer);
        judge_atomics(ledger, actor, lane, peer);
      }
    }
  }
}
