// A lock that lives in shared memory and survives the death of its holder.
#pragma once

#include <sys/types.h>

#include <atomic>

namespace softnic {

/// The caller's process id, kept current across fork().
inline pid_t this_process = 0;

/// Unlike kill(pid, 0), this counts a zombie as dead: its parent may be the one who asks.
bool is_dead(pid_t process);

/// Sleeps for some tens of microseconds. It is no cancellation point, so locks may be held.
void nap();

/// A robust pthread mutex would do, but costs more than all the rest of a send.
class Lock {
 public:
  /// Returns true if the lock was taken from a process that died holding it.
  bool lock() {
    pid_t holder = 0;
    if (holder_.compare_exchange_strong(holder, this_process, std::memory_order_acquire)) {
      return false;
    }
    return contend();
  }

  void unlock() { holder_.store(0, std::memory_order_release); }
  pid_t holder() const { return holder_.load(std::memory_order_acquire); }

 private:
  [[gnu::cold]] bool contend();

  std::atomic<pid_t> holder_;
};

}  // namespace softnic
