// Data paths that deliver what they owe if the process exits with them open.
#pragma once

#include <sys/types.h>

#include <shared_mutex>

#include "base/list.hpp"
#include "object/domain.hpp"

namespace weft {

struct Open;

class Debtor : public Hook<Open> {
 public:
  /// Settles every debtor that the application left open.
  static void settle_all() noexcept;
  /// Whoever may destroy a debtor holds this, and takes it before the domain's lock. It waits while
  /// settle_all() runs, whose own events may be what prompts another thread to close.
  [[nodiscard]] static std::shared_lock<std::shared_mutex> permit_closing();

 protected:
  ~Debtor() = default;
  void enlist(Domain& domain);
  /// The destructor must begin with this. It is harmless without enlist().
  void delist();

 private:
  /// Comes for all before any settles: the application may have freed its buffers on its way out,
  /// and waiting for one path drives the others too.
  virtual void forget_application() = 0;
  /// May sleep for `limit` at most, with `guard` released.
  virtual void settle(Domain::Guard& guard, Milliseconds limit) = 0;

  Domain* home_ = nullptr;
  pid_t process_ = 0;  // That opened it. A forked child must leave it alone.
};

}  // namespace weft
