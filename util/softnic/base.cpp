#include "base.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <ctime>

namespace softnic {

Microseconds now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000 + time.tv_nsec / 1000;
}

void say(const std::string& text) { std::fprintf(stderr, "softnic: %s\n", text.c_str()); }

// Neither is ever destroyed: the device's thread runs on while the process exits.
Monitor& control() {
  static auto* monitor = new Monitor;
  return *monitor;
}

Monitor& leaf() {
  static auto* monitor = new Monitor;
  return *monitor;
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

void ring(const Descriptor& eventfd) {
  const uint64_t one = 1;
  syscall(SYS_write, eventfd.get(), &one, sizeof one);
}

}  // namespace softnic
