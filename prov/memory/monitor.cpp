#include "memory/monitor.hpp"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <new>

namespace weft::memory {
namespace {

/// A change is normally read within a few context switches, but other threads may never stop making
/// them. Past this many, registering again is quicker.
constexpr int kSettleYields = 32;

/// Ending a watch walks the page tables of all of it, and some kernels then fault on each page. It
/// may cost this many times what its users paid to register, or else the watch stays.
constexpr size_t kUnwatchFactor = 16;
constexpr size_t kAlwaysUnwatched = size_t{2} << 20;

struct Shared {
  std::mutex mutex;
  Monitor* monitor = nullptr;
  bool unavailable = false;
};
constinit Shared shared_state;

/// A shortage may pass, whereas a kernel that lacks or forbids the call stays that way.
bool may_pass(Error error) {
  const int cause = error.fi_errno();
  return cause == FI_ENOMEM || cause == FI_EMFILE || cause == ENFILE;
}

}  // namespace

// On loading: a fork that had begun already would run no handler that was registered later.
const bool Monitor::kKnowsOfForks = pthread_atfork(nullptr, nullptr, forget_in_child) == 0;

Monitor* Monitor::shared() {
  const std::lock_guard guard(shared_state.mutex);
  if (shared_state.monitor != nullptr || shared_state.unavailable || !kKnowsOfForks) {
    return shared_state.monitor;
  }
  std::unique_ptr<Monitor> monitor(new (std::nothrow) Monitor);
  if (monitor == nullptr) return nullptr;
  if (const Result<> started = monitor->start(); !started) {
    shared_state.unavailable = !may_pass(started.error());
    return nullptr;
  }
  return shared_state.monitor = monitor.release();
}

void Monitor::forget_in_child() {
  if (Monitor* parents = shared_state.monitor) {
    parents->inherited_ = true;
    parents->userfault_.close();
  }
  std::construct_at(&shared_state);  // A thread of the parent's may have held the mutex.
}

Result<> Monitor::start() {
  userfault_ = WEFT_TRY(Userfault::open());
  WEFT_TRY(thread_.start<&Monitor::run>("weft-monitor", *this));
  // A starting thread may allocate and unmap, which it must not do once memory is watched.
  while (!running_) usleep(1);
  return {};
}

void Monitor::run() {
  running_ = true;
  while (userfault_.wait()) {
    ++reads_;
    if (const std::optional<Change> change = userfault_.read()) {
      Slot& slot = log_[end_ % kLogSize];
      slot.begin = change->range.begin;
      slot.end = change->range.end;
      slot.unmapped = change->unmapped;
      ++end_;
    }
    ++reads_;
  }
}

bool Monitor::settle() const {
  // munmap frees the address before it queues its event, so another thread may be there already.
  for (int yields = 0; !userfault_.is_quiet(); ++yields) {
    if (yields == kSettleYields) return false;
    sched_yield();
  }
  // And it returns as soon as the event has been read, which is before it has been logged.
  const uint64_t reads = reads_;
  while (reads % 2 != 0 && reads_ == reads) usleep(1);
  return true;
}

bool Monitor::watch(Range range) {
  const std::lock_guard guard(mutex_);
  const auto found = watches_.upper_bound(range.begin);
  // A known mapping saves reading the list of them, but the kernel has the last word: a part may
  // have been replaced just before the watch began.
  const bool watched = found != watches_.end() && found->second.mappings.contains(range) &&
                       is_intact(found->second) && userfault_.watch(range.pages());
  Watch* watch = watched ? &found->second : add_watch(range);
  if (watch == nullptr) return false;
  ++watch->users;
  watch->bytes_used += range.size();
  return true;
}

Monitor::Watch* Monitor::add_watch(Range range) {
  const Position checked = end();
  const std::optional<Range> mappings = private_anonymous_mappings(range);
  if (!mappings || !userfault_.watch(*mappings)) return nullptr;

  Watch merged = {.mappings = *mappings, .checked = checked};
  const auto first = watches_.upper_bound(mappings->begin);
  auto last = first;
  for (; last != watches_.end() && last->second.mappings.overlaps(*mappings); ++last) {
    const Watch& old = last->second;
    merged.mappings = {std::min(merged.mappings.begin, old.mappings.begin),
                       std::max(merged.mappings.end, old.mappings.end)};
    merged.users += old.users;
    merged.bytes_used += old.bytes_used;
    merged.intact = merged.intact && mappings->contains(old.mappings);
  }
  Watches made;  // Allocated first, so that a failure leaves the old watches as they were.
  try {
    made.emplace(merged.mappings.end, merged);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
  watches_.erase(first, last);
  return &watches_.insert(made.extract(made.begin())).position->second;
}

void Monitor::unwatch(Range range) {
  const std::lock_guard guard(mutex_);
  const auto found = watches_.upper_bound(range.begin);
  Watch& watch = found->second;
  if (--watch.users != 0) return;
  // Addresses that were unmapped may since have gone to another library's userfaultfd, and older
  // kernels would let us end its watch. What stays watched costs only a wait in munmap.
  const size_t affordable = std::max(kAlwaysUnwatched, watch.bytes_used * kUnwatchFactor);
  if (watch.mappings.size() <= affordable && settle() && is_intact(watch)) {
    userfault_.unwatch(watch.mappings);
  }
  watches_.erase(found);
}

bool Monitor::is_intact(Watch& watch) const {
  replay(watch.checked, [&](const Change& change) {
    if (change.unmapped && change.range.overlaps(watch.mappings)) watch.intact = false;
  });
  return watch.intact;
}

}  // namespace weft::memory
