// Wakes those who wait for a CQ, counter, EQ or domain: threads in blocking calls, and an
// application that sleeps on the descriptor.
#pragma once

#include <poll.h>
#include <rdma/fi_eq.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "base/descriptor.hpp"
#include "base/immovable.hpp"

namespace weft {

/// Used under its owner's lock, except for interrupt().
class WaitObject : Immovable {
 public:
  /// A thread in a blocking call. Each has a signal of its own: with one for all, the first to go
  /// back to sleep would clear it before another had seen it.
  class Sleeper : Immovable {
   public:
    explicit Sleeper(WaitObject& owner) : owner_(owner) {}
    ~Sleeper();

    Result<> enter();
    bool is_interrupted() const { return interrupted_.load(std::memory_order_acquire); }

    /// Under the owner's lock: begins the list of what the next sleep() watches.
    void prepare();
    void watch(int descriptor);
    /// Without that lock. False if a signal handler ran.
    bool sleep(Milliseconds timeout);

   private:
    friend class WaitObject;

    WaitObject& owner_;
    Signal signal_;
    std::vector<pollfd> watched_;
    std::atomic<bool> interrupted_ = false;
    bool entered_ = false;
  };

  /// Refuses wait sets, and the other kinds that weft lacks.
  Result<> open(fi_wait_obj kind);

  bool allows_blocking() const { return kind_ != FI_WAIT_NONE; }
  /// FI_GETWAIT and FI_GETWAITOBJ.
  Result<> control(int command, void* argument) const;

  /// Has the application's descriptor, if there is one, follow another.
  Result<> watch(int descriptor) const;
  void unwatch(int descriptor) const;

  bool is_armed() const { return armed_; }
  /// Call it after every change that someone may wait for. It costs one test if nobody does.
  void wake() noexcept {
    if (armed_) [[unlikely]]
      ring();
  }
  /// For the domain's own, which is armed under the control lock but woken under any group's.
  void wake_from_any_group() noexcept {
    if (__atomic_load_n(&armed_, __ATOMIC_RELAXED)) [[unlikely]]
      ring();
  }

  /// The last step of fi_trywait: makes the descriptor unreadable until the next wake(). Would
  /// block, once, after an interrupt() that no blocking call has taken.
  Result<> arm();
  bool has_descriptor() const { return kind_ == FI_WAIT_FD; }

  /// fi_cq_signal. Ends every blocking call, or the next one if there is none. Any thread may call
  /// it at any time.
  void interrupt() noexcept;

 private:
  void ring() noexcept;
  void raise_all() const;

  bool armed_ = false;
  fi_wait_obj kind_ = FI_WAIT_NONE;
  Poller poller_;
  Signal signal_;

  std::mutex mutex_;  // For the rest. It is taken last of all.
  std::vector<Sleeper*> sleepers_;
  std::vector<Signal> spare_signals_;
  bool interrupt_pending_ = false;
};

}  // namespace weft
