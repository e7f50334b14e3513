// A lane's random steps, and the waits that end each epoch and the round.
#include "chaos_schedule.h"

#include <unistd.h>

#include "../support/faults.h"

enum {
  kMostSteps = 60,
  kLongestBurst = 64,
  kReceiveDepth = 4,
  kPauseUs = 300,
  kLongestOversleepUs = 20000,
};

/// An epoch's leanings. Drawing them anew makes extremes likely that even odds would never reach.
struct habits {
  enum kind kind;
  enum protocol protocol;
  unsigned burst_odds;
  unsigned poll_odds;
};

static const struct plan* plan_of(const struct lane* lane) { return &lane->actor->ledger->plan; }

static bool is_healthy(const struct plan* plan, unsigned actor, unsigned epoch) {
  const struct role* role = &plan->roles[actor];
  return epoch < role->last_epoch && (epoch == plan->epochs || !role->stalls[epoch]);
}

static enum kind draw_kind(uint64_t* random) {
  static const enum kind kKinds[] = {kInject, kInject, kSend, kSend, kSend,
                                     kSend,   kWrite,  kRead, kFetch};
  return PICK(random, kKinds);
}

static void post_burst(struct lane* lane, const struct habits* habits) {
  uint64_t* random = &lane->random;
  const unsigned actors = plan_of(lane)->actors;
  const unsigned peer = (lane->actor->index + 1 + below(random, actors - 1)) % actors;
  const enum kind kind = one_in(random, 2) ? habits->kind : draw_kind(random);
  const enum protocol protocol = one_in(random, 2) ? habits->protocol : below(random, kProtocols);
  const bool late = one_in(random, 6);
  const unsigned longest = protocol == kRendezvous || late ? 4 : kLongestBurst;
  for (uint64_t left = one_in(random, habits->burst_odds) ? 1 + below(random, longest) : 1;
       left > 0 && post_at_random(lane, kind, protocol, peer, late); --left) {
  }
}

/// Recent operations are the likeliest to be unfinished.
static void cancel_at_random(struct lane* lane) {
  const unsigned count = lane->journal->count;
  if (count == 0) return;
  const unsigned reach = one_in(&lane->random, 2) && count > 8 ? 8 : count;
  for (unsigned index = count - 1 - below(&lane->random, reach); index < count; ++index) {
    if (lane->journal->operations[index].reported) continue;
    cancel_operation(lane, &lane->journal->operations[index]);
    return;
  }
}

static void disturb_links(struct lane* lane) {
  static const char* const kDelays[] = {"send_delay", "completion_delay", "cm_delay"};
  static const int kBreakRates[] = {0, 60, 200, 600};
  uint64_t* random = &lane->random;
  if (plan_of(lane)->breaks && one_in(random, 2)) {
    set_fault("break_rate", "%d", PICK(random, kBreakRates));
    if (one_in(random, 3)) set_fault("break", "now");
  }
  if (plan_of(lane)->delays && one_in(random, 2)) {
    const char* delay = PICK(random, kDelays);
    set_fault(delay, "%d", one_in(random, 2) ? 0 : 200);
    count_event(lane->actor, kDelay);
  }
}

static void restore_rails(const struct lane* lane) {
  for (unsigned rail = 0; rail < lane->actor->role->rails; ++rail) {
    set_device_fault("cut", rail, "off");
    set_device_fault("port", rail, "up");
  }
}

/// In place of any that was lost before. A port that goes down raises an event, and a cut none.
static void lose_rail(struct lane* lane, unsigned rail) {
  if (lane->actor->role->rails == 1) return;
  restore_rails(lane);
  // A cut may cost seconds, so the more losses a round has, the fewer of them are cuts.
  const bool silent = plan_of(lane)->cuts && one_in(&lane->random, 2 + plan_of(lane)->flaps / 2);
  set_device_fault(silent ? "cut" : "port", rail, silent ? "on" : "down");
  count_event(lane->actor, kRailFault);
}

static void lose_any_rail(struct lane* lane) {
  lose_rail(lane, below(&lane->random, lane->actor->role->rails));
}

static void take_steps(struct lane* lane, uint64_t steps) {
  static const unsigned kOdds[] = {1, 3, 10};
  uint64_t* random = &lane->random;
  const struct plan* plan = plan_of(lane);
  struct habits habits = {.kind = draw_kind(random)};
  habits.protocol = below(random, kProtocols);
  habits.burst_odds = PICK(random, kOdds);
  habits.poll_odds = PICK(random, kOdds);
  for (; steps > 0; --steps) {
    post_burst(lane, &habits);
    for (uint64_t offers = below(random, plan->actors); offers > 0; --offers) {
      offer_receive(lane, 2 * below(random, plan->actors * kMostLanes), kReceiveDepth);
    }
    if (one_in(random, 8)) usleep(below(random, 500));  // The peers answer meanwhile.
    if (plan->cancels && one_in(random, 3)) cancel_at_random(lane);
    // Only the main thread may set faults.
    if (lane->index == 0 && one_in(random, 10)) disturb_links(lane);
    if (lane->index == 0 && plan->overlaps && one_in(random, 20)) lose_any_rail(lane);
    if (one_in(random, habits.poll_odds)) read_entries(lane->actor);
  }
}

/// Polls, and keeps receives posted.
static void serve(struct lane* lane) {
  const struct ledger* ledger = lane->actor->ledger;
  read_entries(lane->actor);
  for (unsigned stream = 0; stream < stream_of(ledger->plan.actors, 0, false); ++stream) {
    if (!is_late(stream) || ledger->finale) offer_receive(lane, stream, kReceiveDepth);
  }
}

/// A wait for other actors has no deadline here, so that the one at fault is the one to fail. The
/// parent keeps the deadline for all.
static void pause_briefly(void) { usleep(kPauseUs); }

#define SERVE_UNTIL(lane, condition) \
  for (serve(lane); !(condition); serve(lane)) pause_briefly()

/// A wait of this lane's own. Its deadline runs only while nothing happens in the whole round,
/// since a long backlog takes long to pass through the smallest queues.
struct vigil {
  struct deadline deadline;
  uint64_t progress;
};

static void keep_vigil(const struct lane* lane, struct vigil* vigil) {
  const uint64_t progress = count_progress(lane->actor->ledger);
  if (progress != vigil->progress) vigil->deadline.start = now_ms();
  vigil->progress = progress;
  keep_waiting(&vigil->deadline);
  pause_briefly();
}

static void await_operation(struct lane* lane, const struct operation* operation, bool received) {
  struct vigil vigil = {DEADLINE("an operation")};
  for (serve(lane); !operation->ended || (received && !operation->receipt); serve(lane)) {
    vigil.deadline.what = describe(lane->actor->ledger, operation);
    keep_vigil(lane, &vigil);
  }
}

static const struct operation* insist_on_marker(struct lane* lane, unsigned peer, bool late) {
  for (struct vigil vigil = {DEADLINE("room for a send")};; keep_vigil(lane, &vigil)) {
    const struct operation* marker = post_marker(lane, peer, late);
    if (marker) return marker;
    serve(lane);
  }
}

/// Shows that each healthy peer can still be reached, behind all that was sent to it before.
static void pass_markers(struct lane* lane, unsigned epoch, bool late) {
  const struct plan* plan = plan_of(lane);
  const struct operation* markers[kMostActors] = {NULL};
  for (unsigned peer = 0; peer < plan->actors; ++peer) {
    if (peer == lane->actor->index || !is_healthy(plan, peer, epoch)) continue;
    markers[peer] = insist_on_marker(lane, peer, late);
  }
  for (unsigned peer = 0; peer < plan->actors; ++peer) {
    if (markers[peer]) await_operation(lane, markers[peer], true);
  }
}

static bool must_end_in(const struct plan* plan, const struct operation* operation,
                        unsigned epoch) {
  if (operation->kind == kReceive) return false;
  if (epoch == plan->epochs) return true;
  if (operation->cancel_called && operation->size > plan->eager_limit && plan->outwaits_cancels) {
    return true;
  }
  return is_healthy(plan, operation->peer, epoch) && !is_late(operation->stream);
}

/// A peer may match a message, answer that the cancel is too late, and only then stall. It takes
/// another cancel to bound that wait.
static void outwait_cancel(struct lane* lane, struct operation* send) {
  struct vigil vigil = {DEADLINE("a cancel")};
  for (serve(lane); !send->ended; serve(lane)) {
    if (!is_late(send->stream)) cancel_operation(lane, send);
    vigil.deadline.what = describe(lane->actor->ledger, send);
    keep_vigil(lane, &vigil);
  }
}

/// The finale counts as the epoch after the last.
static void settle(struct lane* lane, unsigned epoch) {
  pass_markers(lane, epoch, false);
  for (unsigned index = 0; index < lane->journal->count; ++index) {
    struct operation* operation = &lane->journal->operations[index];
    if (operation->ended || !must_end_in(plan_of(lane), operation, epoch)) continue;
    if (epoch < plan_of(lane)->epochs && !is_healthy(plan_of(lane), operation->peer, epoch)) {
      outwait_cancel(lane, operation);
    } else {
      await_operation(lane, operation, false);
    }
  }
}

/// Each loss lasts until the traffic has found its way around it. The actors take turns, since two
/// that have both lost a rail may need seconds to find each other.
static void flap(struct lane* lane, unsigned epoch) {
  atomic_bool* flapping = &lane->actor->ledger->flapping;
  if (lane->actor->role->rails == 1) return;
  for (unsigned left = plan_of(lane)->flaps; left > 0; --left) {
    take_steps(lane, 1);
    SERVE_UNTIL(lane, !atomic_exchange(flapping, true));
    for (unsigned rail = 0; rail < 2; ++rail) {
      take_steps(lane, 1);
      lose_rail(lane, rail);
      pass_markers(lane, epoch, false);
    }
    restore_rails(lane);
    *flapping = false;
  }
}

static void stall(struct lane* lane, unsigned epoch) {
  if (lane->index == 0) count_event(lane->actor, kStall);
  lane->journal->epochs_done = epoch + 1;
  while (!is_epoch_over(lane->actor->ledger, epoch)) pause_briefly();
  // A peer that has begun to leave may get as far as waiting for this one.
  usleep(below(&lane->random, kLongestOversleepUs));
}

static void withdraw_receives(struct lane* lane) {
  struct journal* journal = lane->journal;
  for (unsigned index = 0; index < journal->count; ++index) {
    cancel_operation(lane, &journal->operations[index]);
  }
  for (unsigned index = 0; index < journal->count; ++index) {
    const struct operation* receive = &journal->operations[index];
    struct deadline deadline = DEADLINE("a receive");
    while (!receive->ended) {
      read_entries(lane->actor);
      deadline.what = describe(lane->actor->ledger, receive);
      if (!receive->ended) keep_waiting(&deadline);
    }
  }
}

static void play_finale(struct lane* lane) {
  const struct ledger* ledger = lane->actor->ledger;
  SERVE_UNTIL(lane, ledger->finale);
  settle(lane, ledger->plan.epochs);
  pass_markers(lane, ledger->plan.epochs, true);
  lane->journal->finished = true;
  SERVE_UNTIL(lane, ledger->over);
  withdraw_receives(lane);
}

void run_lane(struct lane* lane) {
  const struct role* role = lane->actor->role;
  for (unsigned epoch = 0; epoch < plan_of(lane)->epochs; ++epoch) {
    // A peer that has never answered counts as gone only after a timeout, so all meet first.
    const bool idle = epoch == 0 || (role->stalls[epoch] && !one_in(&lane->random, 3));
    if (!idle) take_steps(lane, 1 + below(&lane->random, kMostSteps));
    if (epoch == role->last_epoch) {
      if (lane->index == 0 && one_in(&lane->random, 2)) lose_any_rail(lane);
      return;
    }
    if (role->stalls[epoch]) {
      stall(lane, epoch);
      continue;
    }
    if (epoch > 0 && lane->index == 0) flap(lane, epoch);
    settle(lane, epoch);
    lane->journal->epochs_done = epoch + 1;
    SERVE_UNTIL(lane, is_epoch_over(lane->actor->ledger, epoch));
  }
  play_finale(lane);
}
