// Where an endpoint's operations report, and what else it is bound to.
#pragma once

#include "object/address_vector.hpp"
#include "object/completion_queue.hpp"
#include "object/counter.hpp"
#include "object/event_queue.hpp"

namespace weft {

struct Bindings {
  /// Adds `driver` to each CQ and counter here and to the domain, or fails and adds it to none.
  Result<> attach(Domain& domain, Driver& driver) const;
  void detach(Domain& domain, Driver& driver) const;

  /// The endpoint's lock, which it shares with these CQs and counters.
  GroupLock lock;

  Ref<CompletionQueue> transmit_queue;
  Ref<CompletionQueue> receive_queue;
  bool selective_transmit = false;
  bool selective_receive = false;

  Ref<Counter> sends;
  Ref<Counter> receives;
  Ref<Counter> writes;  ///< Also plain atomics.
  Ref<Counter> reads;   ///< Also fetching atomics.
  Ref<Counter> remote_writes;
  Ref<Counter> remote_reads;

  Ref<AddressVector> addresses;
  Ref<EventQueue> events;
};

/// How one operation of the application's reports its end.
struct Report {
  void* context;
  /// The completion's flags, and FI_COMPLETION if success gets an entry. Failure always does.
  uint64_t flags;
  Counter* counter;

  /// Whether the application will hear of its success.
  bool is_wanted() const { return (flags & FI_COMPLETION) != 0 || counter != nullptr; }

  [[gnu::always_inline]] void succeed(CompletionQueue* queue) const {
    if ((flags & FI_COMPLETION) != 0)
      queue->push({.context = context, .flags = flags & ~FI_COMPLETION});
    if (counter != nullptr) counter->count();
  }

  void fail(CompletionQueue* queue, Error error) const {
    if (queue != nullptr)
      queue->push_error({.context = context, .flags = flags & ~FI_COMPLETION}, error);
    if (counter != nullptr) counter->count_error();
  }
};

}  // namespace weft
