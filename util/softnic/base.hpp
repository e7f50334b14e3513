// What every part of the device uses: failures, time, and the two process-wide mutexes.
#pragma once

#include <cerrno>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>

#define SOFTNIC_EXPORT extern "C" [[gnu::visibility("default")]]

namespace softnic {

/// Thrown by control verbs, and turned into their way of failing by entry.hpp.
struct Failure {
  int error;
};

inline void require(bool condition, int error = EINVAL) {
  if (!condition) throw Failure{error};
}

/// Passes on a system call's result, or throws its errno.
template <class T>
T checked(T result) {
  if (result < 0) throw Failure{errno};
  return result;
}

using Microseconds = int64_t;
inline constexpr Microseconds kMillisecond = 1000;
inline constexpr Microseconds kNever = INT64_MAX;
Microseconds now();

/// Writes one line to standard error.
void say(const std::string& text);

/// A mutex under which a thread can wait for another to acknowledge an event.
struct Monitor : std::mutex {
  std::condition_variable acknowledged;
};

// Locks nest in this order: control(), a work queue's, one arena's, a CQ's, leaf().

/// Guards the lifetimes of objects, rdma_cm and timers. Posting and polling never wait for it.
Monitor& control();
/// Guards the small things that the data path may touch: links, events and armed faults.
Monitor& leaf();

/// An owned file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept { std::swap(fd_, other.fd_); }
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// Adds one to an eventfd. Unlike write(), it is no cancellation point, so locks may be held.
void ring(const Descriptor& eventfd);

}  // namespace softnic
