#include "lock.hpp"

#include <sched.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <ctime>

namespace softnic {
namespace {

constexpr unsigned kSpins = 2000;  // A few microseconds: enough for any small message.
constexpr unsigned kYields = 50;   // Then the holder is copying a lot, or not running.
constexpr timespec kNap{.tv_nsec = 50'000};

}  // namespace

void nap() { syscall(SYS_nanosleep, &kNap, nullptr); }

bool is_dead(pid_t process) {
  char byte = 0;
  const iovec local{&byte, 1};
  const iovec remote{nullptr, 1};
  return process_vm_readv(process, &local, 1, &remote, 1, 0) < 0 && errno == ESRCH;
}

bool Lock::contend() {
  for (uint64_t attempt = 0;; ++attempt) {
    pid_t holder = holder_.load(std::memory_order_relaxed);
    const bool napping = attempt > kSpins + kYields;
    if (holder == 0 || (napping && holder != this_process && is_dead(holder))) {
      if (holder_.compare_exchange_strong(holder, this_process, std::memory_order_acquire)) {
        return holder != 0;
      }
    } else if (napping) {
      nap();
    } else if (attempt > kSpins) {
      sched_yield();
    }
  }
}

}  // namespace softnic
