// A queue of events behind a descriptor that is readable while the queue is not empty.
#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

#include <deque>
#include <optional>

#include "base.hpp"

namespace softnic {

/// The eventfd holds one token for each event. The owner chooses the mutex that guards the queue.
template <class Event>
class EventQueue {
 public:
  int fd() const { return tokens_.get(); }

  void push(Event event) {
    events_.push_back(std::move(event));
    ring(tokens_);
  }

  /// Waits with `lock` released. Being a read(), the wait treats O_NONBLOCK, signals and
  /// cancellation just as the kernel's queues do. Sets errno when it returns nothing.
  std::optional<Event> pop(std::unique_lock<std::mutex>& lock) {
    do {
      lock.unlock();
      uint64_t token = 0;
      if (read(fd(), &token, sizeof token) < 0) return std::nullopt;
      lock.lock();
    } while (events_.empty());  // The event was withdrawn after its token had been read.
    Event event = std::move(events_.front());
    events_.pop_front();
    return event;
  }

  /// Removes and returns the unread events that match.
  template <class Predicate>
  std::deque<Event> withdraw(const Predicate& matches) {
    std::deque<Event> kept;
    std::deque<Event> withdrawn;
    for (Event& event : events_) (matches(event) ? withdrawn : kept).push_back(std::move(event));
    events_ = std::move(kept);
    for (size_t i = 0; i < withdrawn.size(); ++i) {
      uint64_t token = 0;
      const iovec buffer{&token, sizeof token};
      if (preadv2(fd(), &buffer, 1, -1, RWF_NOWAIT) < 0) break;
    }
    return withdrawn;
  }

  /// In a forked child: starts afresh under the same descriptor, no longer shared with the parent.
  void unshare() {
    events_.clear();
    const Descriptor fresh(eventfd(0, kFlags | (fcntl(fd(), F_GETFL) & O_NONBLOCK)));
    dup3(fresh.get(), fd(), O_CLOEXEC);
  }

 private:
  static constexpr int kFlags = EFD_SEMAPHORE | EFD_CLOEXEC;

  Descriptor tokens_{checked(eventfd(0, kFlags))};
  std::deque<Event> events_;
};

}  // namespace softnic
