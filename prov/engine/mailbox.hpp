// How the event thread tells an engine anything, without touching the data path's state.
#pragma once

#include <atomic>

#include "base/descriptor.hpp"
#include "base/list.hpp"
#include "engine/line.hpp"

namespace weft::engine {

/// Leaving mail never allocates: it is state, and a flag that says to look at it.
struct Mailbox {
  bool is_flagged() const { return flag.load(std::memory_order_relaxed); }

  /// For a timer, whose mail is read without the control mutex.
  void ring() {
    if (!flag.exchange(true)) signal.raise();
  }

  void raise() {
    has_news = true;
    ring();
  }

  void post(Line& line) {
    if (!is_listed<WithNews>(line)) lines.push_back(line);
    raise();
  }

  void post_failure(Error error) {
    if (!failure) failure = error;
    raise();
  }

  std::atomic<bool> flag = false;
  std::atomic<bool> has_news = false;
  std::atomic<bool> tick = false;
  std::atomic<bool> keepalive = false;
  Signal signal;

  // Under the control mutex.
  List<Line, WithNews> lines;
  bool port_is_down = false;
  Error failure;  ///< Of the device, or of the engine's queues.
};

}  // namespace weft::engine
