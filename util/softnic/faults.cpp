#include "faults.hpp"

#include <algorithm>
#include <random>
#include <utility>

namespace softnic {
namespace {

/// Under leaf().
struct Faults {
  std::vector<CallFault> calls;
  Countdown break_when;
  Break break_how = Break::kNo;
  Countdown drop_when;
  rdma_cm_event_type drop_event{};
  std::array<Countdown, 2> losses;
  int keepers = 0;
  // Apart, so that the timing of rdma_cm's delays can't change which requests break.
  std::mt19937_64 break_random;
  std::mt19937_64 delay_random;
  std::mt19937_64 loss_random;
};

Faults& faults() {
  static auto* armed = new Faults;
  return *armed;
}

bool strikes(Countdown& when) {
  const bool struck = when.strikes();
  if (struck) counters.faults.add(1);
  return struck;
}

Countdown& countdown_of(Loss what) { return faults().losses.at(std::to_underlying(what)); }

void decide_instrumentation() {
  settings.instrumented =
      !faults().calls.empty() || !faults().break_when.spent() ||
      !countdown_of(Loss::kResponse).spent() || faults().keepers != 0 || has_posting_habits() ||
      is_impaired() ||
      (settings.count | settings.hold | settings.send_delay | settings.completion_delay |
       settings.write_delay | settings.break_rate) != 0;
}

}  // namespace

void seed_faults(uint64_t seed) {
  const std::lock_guard lock(leaf());
  faults().break_random.seed(seed);
  faults().delay_random.seed(~seed);
  faults().loss_random.seed(seed + 1);
}

void arm_call_faults(std::vector<CallFault> calls) {
  const std::lock_guard lock(leaf());
  faults().calls = std::move(calls);
}

void arm_break(Countdown when, Break how) {
  const std::lock_guard lock(leaf());
  faults().break_when = when;
  faults().break_how = how;
}

void arm_event_drop(Countdown when, rdma_cm_event_type event) {
  const std::lock_guard lock(leaf());
  faults().drop_when = when;
  faults().drop_event = event;
}

void arm_loss(Loss what, Countdown when) {
  const std::lock_guard lock(leaf());
  countdown_of(what) = when;
}

void refresh_instrumentation() {
  const std::lock_guard lock(leaf());
  decide_instrumentation();
}

void keep_instrumented(bool keeps) {
  const std::lock_guard lock(leaf());
  faults().keepers += keeps ? 1 : -1;
  decide_instrumentation();
}

int next_call_failure(const char* verb) {
  const std::lock_guard lock(leaf());
  int error = 0;
  for (CallFault& fault : faults().calls) {
    if (fault.verb == verb && strikes(fault.when)) error = fault.error;
  }
  return error;
}

Break next_break() {
  const std::lock_guard lock(leaf());
  if (strikes(faults().break_when)) return faults().break_how;
  const uint64_t rate = settings.break_rate;
  if (rate == 0 || faults().break_random() % rate != 0) return Break::kNo;
  counters.faults.add(1);
  return faults().break_random() % 2 == 0 ? Break::kBefore : Break::kAfter;
}

bool drops_event(rdma_cm_event_type event) {
  const std::lock_guard lock(leaf());
  return event == faults().drop_event && strikes(faults().drop_when);
}

bool loses(Loss what) {
  const std::lock_guard lock(leaf());
  return strikes(countdown_of(what));
}

bool loses_cm_message() {
  const uint64_t percent = settings.cm_loss;
  if (percent == 0) return false;
  const std::lock_guard lock(leaf());
  if (faults().loss_random() % 100 >= percent) return false;
  counters.faults.add(1);
  return true;
}

Microseconds random_delay(Microseconds longest) {
  if (longest == 0) return 0;
  const std::lock_guard lock(leaf());
  return longest - static_cast<Microseconds>(faults().delay_random() % (longest / 2 + 1));
}

void read_counters(softnic_counters* out) {
  *out = {counters.sends,
          counters.send_doorbells,
          counters.receives,
          counters.recv_doorbells,
          counters.completions,
          counters.wire_bytes,
          counters.registrations,
          counters.faults,
          counters.queue_pairs.current,
          counters.registered_bytes,
          counters.rnr_waits,
          counters.queue_pairs.peak,
          counters.route_lookups,
          counters.connecting.peak,
          counters.strays_left,
          counters.strays_landed,
          counters.strays_refused};
  std::ranges::copy(counters.device_bytes, out->device_bytes);
}

void reset_counters() {
  for (auto* counter :
       {&counters.sends, &counters.send_doorbells, &counters.receives, &counters.recv_doorbells,
        &counters.completions, &counters.wire_bytes, &counters.registrations, &counters.faults,
        &counters.rnr_waits, &counters.route_lookups, &counters.strays_left,
        &counters.strays_landed, &counters.strays_refused}) {
    *counter = 0;
  }
  for (auto& counter : counters.device_bytes) counter = 0;
  const std::lock_guard lock(control());
  for (Gauge* gauge : {&counters.queue_pairs, &counters.connecting}) {
    gauge->peak = static_cast<uint64_t>(gauge->current);
  }
}

}  // namespace softnic
