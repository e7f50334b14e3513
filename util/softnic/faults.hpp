// Armed faults, their random numbers, and the counters.
#pragma once

#include <rdma/rdma_cma.h>

#include <string>
#include <vector>

#include "settings.hpp"
#include "softnic.h"

namespace softnic {

/// Picks out occurrences `first` to `last` of something, counting from 1.
struct Countdown {
  int64_t first = 0;
  int64_t last = 0;
  int64_t seen = 0;

  bool strikes() {
    ++seen;
    return seen >= first && seen <= last;
  }
  bool spent() const { return seen >= last; }
};

struct CallFault {
  std::string verb;
  Countdown when;
  int error;
};

/// Whether a request's link breaks, and if so whether its data lands first.
enum class Break { kNo, kBefore, kAfter };

void seed_faults(uint64_t seed);
void arm_call_faults(std::vector<CallFault> faults);
void arm_break(Countdown when, Break how);
void arm_event_drop(Countdown when, rdma_cm_event_type event);
void refresh_instrumentation();

[[gnu::cold]] int next_call_failure(const char* verb);
Break next_break();
bool drops_event(rdma_cm_event_type event);
/// From half of `longest` to all of it.
Microseconds random_delay(Microseconds longest);

/// The errno with which this call of `verb` must fail, or 0.
inline int injected_failure(const char* verb) {
  return settings.instrumented ? next_call_failure(verb) : 0;
}

struct Counters {
  Relaxed<uint64_t> sends, send_doorbells, receives, recv_doorbells, completions, wire_bytes;
  Relaxed<uint64_t> registrations, faults, queue_pairs, registered_bytes;
};
inline constinit Counters counters;

inline void count(Relaxed<uint64_t>& counter, uint64_t amount = 1) {
  if (settings.count != 0) counter.add(amount);
}

void read_counters(softnic_counters* out);
void reset_counters();

}  // namespace softnic
