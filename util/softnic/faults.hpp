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

/// What can be lost by count: a read's response, and the last message of a handshake.
enum class Loss { kResponse, kReady };

void seed_faults(uint64_t seed);
void arm_call_faults(std::vector<CallFault> faults);
void arm_break(Countdown when, Break how);
void arm_event_drop(Countdown when, rdma_cm_event_type event);
void arm_loss(Loss what, Countdown when);
void refresh_instrumentation();
/// Keeps requests off the fast path, whatever the settings, until a matching call with false.
void keep_instrumented(bool keeps);

[[gnu::cold]] int next_call_failure(const char* verb);
Break next_break();
bool drops_event(rdma_cm_event_type event);
bool loses(Loss what);
bool loses_cm_message();
/// From half of `longest` to all of it.
Microseconds random_delay(Microseconds longest);

/// The errno with which this call of `verb` must fail, or 0.
inline int injected_failure(const char* verb) {
  return settings.instrumented ? next_call_failure(verb) : 0;
}

/// A number of things, and the most that there have been. It changes under control().
struct Gauge {
  Relaxed<uint64_t> current, peak;

  void set(uint64_t value) {
    current = value;
    if (value > peak) peak = value;
  }
};

struct Counters {
  Relaxed<uint64_t> sends, send_doorbells, receives, recv_doorbells, completions, wire_bytes;
  Relaxed<uint64_t> registrations, faults, registered_bytes, rnr_waits, route_lookups;
  Relaxed<uint64_t> strays_left, strays_landed, strays_refused;
  std::array<Relaxed<uint64_t>, kMaxNics> device_bytes;
  Gauge queue_pairs, connecting;
};
inline constinit Counters counters;

inline void count(Relaxed<uint64_t>& counter, uint64_t amount = 1) {
  if (settings.count != 0) counter.add(amount);
}

void read_counters(softnic_counters* out);
void reset_counters();

}  // namespace softnic
