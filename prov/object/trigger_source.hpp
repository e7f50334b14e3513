// An endpoint's side of triggered operations: it copies each request, and replays it when due.
#pragma once

#include <map>
#include <memory>

#include "object/bindings.hpp"
#include "object/data_path.hpp"
#include "object/trigger_queue.hpp"

namespace weft {

class TriggerSource : Immovable {
 public:
  /// `path` is read when an operation starts.
  TriggerSource(Domain& domain, const Bindings& bindings, DataPath* const& path)
      : domain_(domain), bindings_(bindings), path_(path) {}

  // These take a checked transfer, and `part` if it is an atomic.

  /// FI_TRIGGER: the transfer's context is an fi_triggered_context.
  Result<> defer(const Transfer& transfer, const AtomicPart* part);
  /// FI_QUEUE_WORK. `completions`, if not null, counts beside the transfer's own counter.
  Result<> defer_work(const Trigger::Condition& condition, Counter* completions, Transfer transfer,
                      const AtomicPart* part);

  /// Ends one operation that has not started as canceled. False if none has this context.
  bool cancel(void* context) noexcept;
  /// Drops all that have not started, silently.
  void drop_all() noexcept;

 private:
  class Operation;

  bool owns(const Trigger& trigger) const {
    return trigger.sequence() == &transmits_ || trigger.sequence() == &receives_;
  }

  Domain& domain_;
  const Bindings& bindings_;
  DataPath* const& path_;
  Trigger::Sequence transmits_;
  Trigger::Sequence receives_;
  /// By completion counter, and the endpoint's own or null. The data path may count on these for as
  /// long as the endpoint is open.
  std::map<std::pair<Counter*, Counter*>, std::shared_ptr<Counter>> work_counters_;
};

/// The open counter behind `handle`, which must be of `domain`. `role` names it in a refusal.
Result<Counter*> counter_in(const Domain& domain, fid_cntr* handle, const char* role);

}  // namespace weft
