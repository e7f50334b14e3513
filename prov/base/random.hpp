// Numbers that differ between processes, forked ones too. They keep no secret.
#pragma once

#include <sys/random.h>
#include <unistd.h>

#include <cstdint>
#include <ctime>

#include "base/clock.hpp"

namespace weft {

inline uint64_t random_number() {
  uint64_t number = 0;
  if (getrandom(&number, sizeof number, GRND_NONBLOCK) == sizeof number) return number;
  // Early in boot the kernel has none to give.
  timespec time = {};
  clock_gettime(CLOCK_REALTIME, &time);
  const auto nanoseconds = static_cast<uint64_t>(time.tv_sec * 1'000'000'000 + time.tv_nsec);
  return (nanoseconds << 1) ^ (static_cast<uint64_t>(getpid()) << 40);
}

/// From half of it to all of it, so that ranks which failed together don't retry together.
inline Milliseconds jittered(Milliseconds time) {
  return time - static_cast<Milliseconds>(random_number() % static_cast<uint64_t>(time / 2 + 1));
}

}  // namespace weft
