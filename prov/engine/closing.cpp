// Hanging up: what a station delivers before it goes, whether it is closed or its process exits.
#include <algorithm>

#include "base/log.hpp"
#include "engine/station.hpp"

namespace weft::engine {
namespace {

constexpr Milliseconds kWarningPeriod = 10'000;
/// A goodbye only spares the peer from finding out, so it isn't worth a long wait.
constexpr Milliseconds kGoodbyeLimit = 500;
/// A working device flushes a queue pair at once.
constexpr Milliseconds kDrainLimit = 2000;
/// Between looks at the domain's other endpoints, which may be the peers that we wait for.
constexpr Milliseconds kNap = 1;

}  // namespace

void Station::stop_accepting() {
  const auto lock = engine_->domain().fabric().events().lock();
  accepting = false;
}

void Station::release_buffers() {
  is_exiting_ = true;
  silent_sides_ = kBothSides;
  engine_->inbox().remove_receives({});
  for_each_session([](Session& session) { session.release_buffers(); });
}

void Station::close_side(Domain::Guard& guard, uint64_t side) {
  hang_up(guard, side, side);
  detach(side);
  silent_sides_ &= ~side;
  closing_sides_ &= ~side;
  if (closing_sides_ != 0) return;
  for_each_session([](Session& session) { session.reopen(); });
  const auto lock = engine_->domain().fabric().events().lock();
  accepting = !engine_->failure();
}

void Station::hang_up(Domain::Guard& guard, uint64_t sides, uint64_t silent_sides,
                      Milliseconds limit) {
  closing_sides_ |= sides;
  silent_sides_ |= silent_sides;
  stop_accepting();
  engine_->read_mail();

  for_each_session([&](Session& session) { session.begin_closing(sides); });
  if (!wait_while(
          guard, [](const Session& session) { return session.is_in_debt(); },
          std::min(limit, engine_->domain().settings().linger))) {
    WEFT_WARN("closing %s with messages undelivered", switchboard->address().text().c_str());
  }
  for_each_session([&](Session& session) {
    if (sides == kBothSides || session.has_work(sides)) session.say_goodbye();
  });
  wait_while(
      guard, [](const Session& session) { return session.is_saying_goodbye(); }, kGoodbyeLimit);

  // Until a queue pair has drained, the device may be using the application's buffers.
  const Error canceled(FI_WEFT_E_CANCELED);
  for_each_session([&](Session& session) {
    if (session.is_parting()) session.end(canceled);
  });
  wait_while(
      guard, [](const Session& session) { return session.is_parting() && !session.has_ended(); },
      kDrainLimit);
  for_each_session([&](Session& session) {
    if (session.is_parting()) session.abandon(canceled);
  });
}

/// False if the time ran out.
bool Station::wait_while(Domain::Guard& guard, bool (*is_busy)(const Session&),
                         Milliseconds limit) {
  const Milliseconds start = now();
  for (Milliseconds warn_at = start + kWarningPeriod;;) {
    // Only the completion of a signalled request tells us that those before it have arrived.
    for_each_session([&](Session& session) {
      if (is_busy(session)) session.reclaim();
    });
    const bool idle = engine_->arm();
    const auto busy = std::ranges::find_if(sessions_, is_busy);
    if (busy == sessions_.end()) return true;
    if (now() - start >= limit) return false;
    if (now() >= warn_at) {
      WEFT_WARN("closing waits for %s to take what was sent to it; FI_WEFT_LINGER sets a bound",
                busy->address().text().c_str());
      warn_at += kWarningPeriod;
    }

    if ((closing_sides_ & FI_RECV) != 0) engine_->inbox().decline_offers(*this);
    engine_->domain().drivers().drive();
    guard.unlock();
    if (idle) wait_until_readable(engine_->descriptors(), kNap);
    guard.lock();
  }
}

}  // namespace weft::engine
