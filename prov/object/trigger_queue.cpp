#include "object/trigger_queue.hpp"

#include <algorithm>

namespace weft {
namespace {

// A data path that had no room raises an event when it has some, as a rule. This is for the rest.
constexpr Milliseconds kRetryInterval = 10;

class CountingTrigger final : public Trigger {
 public:
  CountingTrigger(const Condition& condition, Counter& target, bool adds, uint64_t value)
      : Trigger(condition, nullptr), target_(target), adds_(adds), value_(value) {}

  bool start() noexcept override {
    adds_ ? target_->add(value_) : target_->set(value_);
    return true;
  }

 private:
  Ref<Counter> target_;
  bool adds_;
  uint64_t value_;
};

}  // namespace

Result<> TriggerQueue::activate() {
  if (!active_) {
    retry_ = WEFT_TRY(Alarm::open());
    WEFT_TRY(drivers_.add(*this, DriverSet::Turn::kLast));
    active_ = true;
  }
  return drivers_.lead_all();
}

Result<> TriggerQueue::submit(std::unique_ptr<Trigger> trigger) {
  WEFT_TRY(activate());
  Counter& counter = *trigger->condition().counter;
  const std::pair key(&counter, trigger->condition().threshold);
  List one;
  one.push_back(std::move(trigger));
  waiting_.emplace(key, std::move(one));
  ++counter.followers_;
  release(counter);
  progress();
  return {};
}

Result<> TriggerQueue::submit_counting(const Trigger::Condition& condition, Counter& target,
                                       fi_op_type type, uint64_t value) {
  return submit(
      std::make_unique<CountingTrigger>(condition, target, type == FI_OP_CNTR_ADD, value));
}

void TriggerQueue::release(Counter& counter) noexcept {
  const size_t before = due_.size();
  const uint64_t total = std::max(counter.value(), counter.value() + counter.errors());
  auto entry = waiting_.lower_bound({&counter, 0});
  while (entry != waiting_.end() && entry->first <= std::pair(&counter, total)) {
    const Trigger::Condition& condition = entry->second.front()->condition();
    if (condition.work == nullptr && condition.threshold > counter.value()) {
      ++entry;
      continue;
    }
    due_.splice(due_.end(), entry->second);
    entry = waiting_.erase(entry);
    --counter.followers_;
  }
  if (due_.size() != before) drivers_.wake_all();
}

// Starting one may make others due, and they join the end of the list.
bool TriggerQueue::start_due() noexcept {
  bool started = false;
  weft::List<Trigger, Blocked> blocked;
  for (auto next = due_.begin(); next != due_.end();) {
    Trigger& trigger = **next;
    if (std::ranges::any_of(blocked, [&](const Trigger& one) { return trigger.follows(one); })) {
      ++next;
    } else if (trigger.start()) {
      next = due_.erase(next);
      started = true;
    } else {
      blocked.push_back(trigger);
      ++next;
    }
  }
  return started;
}

void TriggerQueue::progress() noexcept {
  if (!due_.empty()) start_due();
}

bool TriggerQueue::arm() noexcept {
  const bool started = start_due();
  const bool blocked = !due_.empty();
  if (std::exchange(retrying_, blocked) || blocked)
    retry_.set(blocked ? now() + kRetryInterval : kForever);
  return !started;  // The data paths were armed before they had that work.
}

}  // namespace weft
