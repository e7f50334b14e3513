// A counter of completions and of errors.
#pragma once

#include <rdma/fi_eq.h>

#include <array>
#include <memory>

#include "object/domain.hpp"
#include "object/driver.hpp"
#include "object/object.hpp"

namespace weft {

/// Used under its lock().
class alignas(kCacheLine) Counter : public fid_cntr, public Object {
 public:
  using Fid = fid_cntr;

  static Result<Counter*> open(Domain& domain, const fi_cntr_attr& attributes, void* context);
  /// Destroys it, unless an endpoint still shares it.
  void close() { std::exchange(self_, nullptr); }
  /// For an endpoint whose deferred work counts here. The application needn't bind such a counter,
  /// and may close it with work in flight.
  std::shared_ptr<Counter> share() const { return self_; }

  /// For a data path that has room for one counter and must count on two. Throws std::bad_alloc.
  static std::shared_ptr<Counter> relay_to(const Counter& first, const Counter& second);

  Domain& domain() const { return *domain_; }
  GroupLock& lock() { return drivers_.lock(); }
  DriverSet& drivers() { return drivers_; }
  const WaitObject& wait_object() const { return wait_; }
  uint64_t value() const { return value_; }
  uint64_t errors() const { return errors_; }

  // For the data paths. These wake waiters, but only mark triggers as due: a trigger starts an
  // operation, and so must not run from inside a data path.
  void count() noexcept { add(1); }
  void count_error() noexcept {
    ++errors_;
    changed();
  }

  void add(uint64_t value) noexcept { set(value_ + value); }
  void set(uint64_t value) noexcept {
    value_ = value;
    changed();
  }

  // The application's side.
  uint64_t read() noexcept;
  uint64_t read_errors() noexcept;
  void set_errors(uint64_t errors) noexcept;
  void add_errors(uint64_t errors) noexcept;
  Result<> wait(GroupGuard& guard, uint64_t threshold, int timeout);
  Result<> try_wait();

 private:
  friend class TriggerQueue;

  void changed() noexcept {
    wait_.wake();
    if (followers_ != 0) [[unlikely]]
      tell_followers();
  }
  void tell_followers() noexcept;

  uint64_t value_ = 0;
  uint64_t errors_ = 0;
  size_t followers_ = 0;  // Triggers that wait for it, or a relay's targets.
  /// The errors that the application knows of. One that comes just before fi_cntr_wait must end
  /// the wait as one just after does, or the wait would never end.
  uint64_t known_errors_ = 0;
  std::pair<uint64_t, uint64_t> at_last_try_;
  Ref<Domain> domain_;
  WaitObject wait_;
  DriverSet drivers_{wait_};
  std::shared_ptr<Counter> self_;
  std::array<std::shared_ptr<Counter>, 2> targets_;
};

}  // namespace weft
