// An interface's spare rails: opening and polling them, and what follows when any rail fails.
#include "base/log.hpp"
#include "transport/rc/interface.hpp"

namespace weft::rc {

// ---- Setting up

Result<> Interface::watch_spares() {
  if (spares_.empty()) return {};
  spare_events_ = WEFT_TRY(Poller::open());
  WEFT_TRY(spare_events_.add(home_.events.mail_descriptor()));
  for (const std::unique_ptr<Rail>& spare : spares_) WEFT_TRY(spare->watch());
  const auto lock = lock_control();
  each_rail([](Rail& rail) { rail.query_port(); });
  return {};
}

Descriptors Interface::descriptors(int guests) const {
  if (spares_.empty()) return home_.events.descriptors(guests);
  return {home_.events.queue().descriptor(), spare_events_.descriptor(), guests};
}

Result<Rail*> Interface::open_rail(uint8_t index) {
  Rail& wanted = rail(index);
  if (const Error failure = wanted.posted_failure()) return weft::fail(failure);
  if (wanted.is_open()) return &wanted;
  // There may be room for its buffers later.
  if (const Result<> pinned = wanted.pin_buffers(flush_page_); !pinned)
    return memory::registration_failed(pinned.error(),
                                       geometry_.receive_depth * geometry_.frame_size);
  const Result<> opened = [&]() -> Result<> {
    WEFT_TRY(wanted.open(queue_entries_));
    WEFT_TRY(spare_events_.add(wanted.events.queue().descriptor()));
    // The worker may have armed the others already, and be about to sleep.
    return wanted.events.queue().arm();
  }();
  if (opened) return &wanted;
  wanted.post_failure(opened.error());
  return weft::fail(opened.error());
}

// The lanes' slots are counted once, whatever rails they are on.
bool Interface::resize_queues(int entries) {
  const auto lock = lock_control();
  bool is_resized = true;
  each_rail([&](const Rail& rail) {
    if (rail.is_open() && !rail.failure) is_resized &= rail.events.queue().resize(entries);
  });
  if (is_resized) queue_entries_ = entries;
  return is_resized;
}

// ---- Progress

void Interface::poll_for(Link& link) {
  if (link.route.own == 0) return;
  if (!is_listed<Polled>(link)) link.rail.polled.push_back(link);
  set_standing(kPollsSpares, true);
  has_.chores = true;
}

/// Takes a batch from each, and returns the longest.
int Interface::poll_spares() noexcept {
  int longest = 0;
  set_standing(kPollsSpares, false);
  for (const std::unique_ptr<Rail>& spare : spares_) {
    if (!spare->is_open()) continue;
    const int count = fetch(*spare);
    for (int index = 0; index < count; ++index) {
      if (take_slowly(*spare, spare->completions[index])) continue;
      keep_untaken(*spare, &spare->completions[index], count - index);
      break;
    }
    // Before any frame, whose count tells the peer that there is room. A failure leaves a chore.
    if (spare->ring.needs_repost()) (void)spare->ring.repost();
    if (count != 0 || spare->needs_polling()) set_standing(kPollsSpares, true);
    longest = std::max(longest, count);
  }
  return longest;
}

// ---- Failures

uint8_t Interface::down_rails() const {
  uint8_t down = home_.is_down() ? 1 : 0;
  for (const std::unique_ptr<Rail>& spare : spares_)
    down |= spare->is_down() ? 1 << spare->index() : 0;
  return down;
}

bool Interface::is_lost() const {
  return home_.posted_failure() && std::ranges::all_of(spares_, [](const auto& spare) {
           return static_cast<bool>(spare->posted_failure());
         });
}

void Interface::read_rail_news() {
  each_rail([this](Rail& rail) {
    auto lock = lock_control();
    const Error failure = rail.posted_failure();
    lock.unlock();
    if (failure) fail(rail, failure);
  });
  // A lone port may be back before the links' patience runs out, so they are left alone.
  if (spares_.empty() || failure_) return;
  each_rail([this](Rail& rail) { report(rail); });
  const auto lock = lock_control();
  for (Lane& lane : lanes_) lane.on_rails_changed();
}

void Interface::fail(Rail& rail, Error error) {
  if (rail.failure) return;
  WEFT_WARN("%s: %s", rail.port().name.c_str(), error.sentence().c_str());
  rail.failure = error;
  rail.ring.stop();
  if (rail.is_open()) rail.events.give_up();
  has_.chores = true;
  {
    const auto lock = lock_control();
    rail.post_failure(error);
  }
  bool has_other = false;
  each_rail([&](const Rail& each) { has_other |= !each.failure; });
  if (has_other) return set_standing(kPollsSpares, true);
  failure_ = error;
  user_.on_failure(error);
}

void Interface::report(Rail& rail) {
  const bool is_down = rail.lanes_without != 0 || (!spares_.empty() && rail.is_down());
  if (std::exchange(rail.is_reported_down, is_down) == is_down) return;
  WEFT_LOG(
      is_down ? FI_LOG_WARN : FI_LOG_INFO, "%s %s", rail.port().name.c_str(),
      is_down ? "is down, or doesn't reach a peer; other rails take its traffic" : "works again");
  user_.on_rail(rail.index(), !is_down, rail.is_open());
}

}  // namespace weft::rc
