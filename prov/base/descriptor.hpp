// Owned file descriptors, and the three kinds that weft sleeps on.
#pragma once

#include <span>
#include <utility>

#include "base/clock.hpp"
#include "base/error.hpp"

namespace weft {

/// A forked child gets an inert one in its place.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  /// Owns the result of a call that returns a descriptor, or -1 with errno.
  static Result<Descriptor> adopt(int number);

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

Result<> make_nonblocking(int descriptor);

/// Sleeps until one of at most four descriptors is readable, or the time is up.
void wait_until_readable(std::span<const int> descriptors, Milliseconds timeout);

/// Readable from raise() until clear(). Any thread may call either.
class Signal {
 public:
  static Result<Signal> open();
  void raise() const;
  void clear() const;
  int descriptor() const { return descriptor_.get(); }

 private:
  Descriptor descriptor_;
};

/// Readable from the time set until the next set().
class Alarm {
 public:
  static Result<Alarm> open();
  void set(Milliseconds when) const;
  int descriptor() const { return descriptor_.get(); }

 private:
  Descriptor descriptor_;
};

/// Readable while any descriptor added to it is.
class Poller {
 public:
  enum class Event : uint8_t { kReadable, kHungUp };
  static constexpr size_t kMostReady = 64;

  static Result<Poller> open();
  Result<> add(int descriptor, Event event = Event::kReadable, uint64_t label = 0) const;
  /// Unlike add(), it needs no memory.
  void change(int descriptor, Event event, uint64_t label) const;
  /// The labels of those that are ready now, in as much of `labels` as they need.
  std::span<uint64_t> take(std::span<uint64_t> labels) const;
  void remove(int descriptor) const;
  /// False if the time ran out, or a signal handler ran, first.
  bool wait(Milliseconds timeout) const;
  int descriptor() const { return descriptor_.get(); }

 private:
  Descriptor descriptor_;
};

}  // namespace weft
