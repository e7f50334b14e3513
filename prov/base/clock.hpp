// Monotonic time. The short path never reads it.
#pragma once

#include <cstdint>
#include <ctime>

namespace weft {

using Milliseconds = int64_t;

/// A time that never comes, and a wait without a bound.
inline constexpr Milliseconds kForever = INT64_MAX / 2;

inline Milliseconds now() {
  timespec time = {};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * Milliseconds{1000} + time.tv_nsec / 1'000'000;
}

using Nanoseconds = int64_t;

inline Nanoseconds precise_now() {
  timespec time = {};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace weft
