#include "transport/rc/budget.hpp"

#include <algorithm>

#include "transport/rc/interface.hpp"

namespace weft::rc {
namespace {

/// Enough to hide the round trips of connecting. More would only overrun the listeners' backlogs,
/// and the subnet manager, when a whole job starts at once.
constexpr uint32_t kMostDials = 32;
/// A caller that was refused tries again within this time, and our own calls leave it a place.
constexpr Milliseconds kCallerReturn = 500;

}  // namespace

using Stage = Budget::Place::Stage;

Budget::Place::Place(Budget& budget, Stage stage)
    : budget_(&budget), stage_(stage), taken_at_(static_cast<uint32_t>(now())) {
  ++budget.places_in(stage);
}

Budget::Place::~Place() {
  if (budget_ == nullptr) return;
  const auto lock = budget_->interface_.lock_control();
  --budget_->places_in(stage_);
  budget_->admit_waiters();
}

Milliseconds Budget::Place::age() const { return static_cast<uint32_t>(now()) - taken_at_; }

void Budget::Place::enter(Stage stage) {
  if (stage_ == Stage::kDialing && stage == Stage::kLinked)
    budget_->usual_connect_ += (age() - budget_->usual_connect_) / kConnectsAveraged;
  --budget_->places_in(std::exchange(stage_, stage));
  ++budget_->places_in(stage);
  budget_->admit_waiters();
}

Budget::Place Budget::take_for_dialing(Connector& connector) {
  if (line_.empty() && may_dial()) return {*this, Stage::kDialing};
  line_.push_back(connector);
  admit_waiters();
  return {};
}

bool Budget::is_stuck(const Place& dial) const {
  return dial.age() >= kTimesUsualWhenStuck * usual_connect_;
}

bool Budget::admits_caller() {
  owes_caller_ = used() >= limit_;
  if (!owes_caller_) return true;
  callers_until_ = now() + kCallerReturn;
  interface_.post_shortage();
  return false;
}

// Extras leave a quarter of the links, and three quarters of the dials, to the sessions.
bool Budget::has_room_for(Extra extra, bool is_caller) {
  if (is_caller && (!line_.empty() || places_in(Stage::kDialing) >= kMostDials / 4)) return false;
  return used() < (extra == Extra::kScout ? limit_ + kMostDials : limit_ - limit_ / 4);
}

// Ends that spent all their places on calling each other could never answer.
uint32_t Budget::free_dials() {
  const uint32_t most = std::min(kMostDials, limit_ / 2);
  return most - std::min(most, places_in(Stage::kDialing));
}

void Budget::admit_waiters() {
  give_turns();
  if (!line_.empty() && free_dials() != 0) interface_.post_shortage();
}

void Budget::give_turns() {
  while (!line_.empty() && may_dial()) {
    Connector& connector = line_.front();
    line_.pop_front();
    connector.take_turn({*this, Stage::kDialing});
  }
}

uint32_t Budget::shortfall() {
  give_turns();  // The place that was kept for a caller may have lapsed.
  uint32_t wanted = 0;
  for (auto next = line_.begin(); next != line_.end() && wanted < free_dials(); ++next) ++wanted;
  if (wanted != 0) wanted += kept_for_callers();
  if (wanted == 0 && owes_caller_) wanted = kept_for_callers();
  const uint32_t staying = used() - places_in(Stage::kLeaving);
  return wanted - std::min(wanted, limit_ - std::min(limit_, staying));
}

}  // namespace weft::rc
