// What weft does when the process exits with endpoints open.
#pragma once

#include <shared_mutex>

#include "base/list.hpp"
#include "object/domain.hpp"

namespace weft {

/// A data path that is in its domain's exit_hooks(). It joins and leaves under the control lock.
class ExitHook : public Hook<AtExit> {
 public:
  /// Runs the hooks of every domain that the application left open.
  static void run_all() noexcept;
  /// Whoever may destroy a hook holds this, and takes it before the control lock. It waits while
  /// run_all() delivers, whose own events may be what prompts another thread to close.
  [[nodiscard]] static std::shared_lock<std::shared_mutex> permit_closing();

  // A domain calls these without its lock.
  static void add_domain(Domain& domain);
  static void remove_domain(Domain& domain);

 protected:
  ~ExitHook() = default;

 private:
  /// The application may have freed or reused its buffers on its way out. After this call neither
  /// the path nor the device touches them, apart from regions that are still open. It comes for
  /// every path before any drains, because waiting for one path drives the others too.
  virtual void release_buffers() = 0;
  /// Delivers what the path holds copies of. It may sleep for `limit` at most, with `guard`
  /// released.
  virtual void drain(Domain::Guard& guard, Milliseconds limit) = 0;
};

}  // namespace weft
