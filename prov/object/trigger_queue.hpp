// A domain's triggered operations and deferred work, from submission until they start.
#pragma once

#include <rdma/fi_trigger.h>

#include <list>
#include <map>
#include <memory>

#include "object/counter.hpp"
#include "object/driver.hpp"

namespace weft {

struct Blocked;

/// Something to do once a counter reaches a threshold.
class Trigger : public Hook<Blocked>, Immovable {
 public:
  struct Condition {
    Counter* counter;
    uint64_t threshold;
    /// Null for FI_TRIGGER. Deferred work differs in that errors count toward its threshold.
    const fi_deferred_work* work;
  };

  /// One direction of one endpoint. Its triggers toward one peer start in order, even if one has
  /// to wait for room. Those toward other peers don't wait for that one.
  struct Sequence {};

  Trigger(const Condition& condition, const Sequence* sequence, fi_addr_t peer = FI_ADDR_UNSPEC)
      : counter_(condition.counter), condition_(condition), sequence_(sequence), peer_(peer) {}
  virtual ~Trigger() = default;

  const Condition& condition() const { return condition_; }
  const Sequence* sequence() const { return sequence_; }
  bool follows(const Trigger& other) const {
    return sequence_ == other.sequence_ && peer_ == other.peer_;
  }

  /// False if it would block. It reports any other failure itself.
  virtual bool start() noexcept = 0;

 private:
  Ref<Counter> counter_;
  Condition condition_;
  const Sequence* sequence_;
  fi_addr_t peer_;
};

/// It costs nothing until the first trigger, which needs the control lock. From then on the domain
/// has only one lock and every CQ and counter drives all of it, since work may chain through any
/// endpoint. Until then it is empty, and so may be searched under any group's lock.
class TriggerQueue final : Driver, Immovable {
 public:
  explicit TriggerQueue(DriverSet& drivers) : drivers_(drivers) {}

  /// Starts it at once if it is due, and so must not be called from inside a data path.
  Result<> submit(std::unique_ptr<Trigger> trigger);
  /// Submits FI_OP_CNTR_SET or FI_OP_CNTR_ADD.
  Result<> submit_counting(const Trigger::Condition& condition, Counter& target, fi_op_type type,
                           uint64_t value);

  /// Marks the triggers that `counter` has reached as due.
  void release(Counter& counter) noexcept;
  /// Starts those that are due. Not from inside a data path either.
  void progress() noexcept override;

  /// Drops those that have not started and that `chosen(Trigger&)` picks, and counts them.
  template <typename Chosen>
  size_t drop(const Chosen& chosen) noexcept {
    const size_t waiting = std::erase_if(waiting_, [&](const auto& entry) {
      const bool dropped = chosen(*entry.second.front());
      if (dropped) --entry.first.first->followers_;
      return dropped;
    });
    return waiting + due_.remove_if([&](const auto& trigger) { return chosen(*trigger); });
  }

 private:
  using List = std::list<std::unique_ptr<Trigger>>;

  bool arm() noexcept override;
  Descriptors descriptors() const override { return {retry_.descriptor(), -1, -1}; }
  Result<> activate();
  bool start_due() noexcept;

  DriverSet& drivers_;
  /// By counter and threshold, and then by age. Each is a list of one, so that becoming due
  /// allocates nothing.
  std::multimap<std::pair<Counter*, uint64_t>, List> waiting_;
  List due_;
  Alarm retry_;
  bool retrying_ = false;
  bool active_ = false;
};

}  // namespace weft
