// Linux's userfaultfd, used only to hear of pages that go away. No page is ever protected, so no
// fault is ever handled.
#pragma once

#include <optional>

#include "base/descriptor.hpp"
#include "base/error.hpp"
#include "base/pages.hpp"

namespace weft {

class Userfault {
 public:
  /// The pages of a range are no longer those that were there.
  struct Change {
    Range range;
    bool unmapped;  ///< Otherwise they were discarded, and the mapping is still watched.
  };

  /// Logs a failure at info level: many containers forbid the call.
  static Result<Userfault> open();

  /// From now on, a thread that changes these pages sleeps until read() has returned the change.
  bool watch(Range pages) const;
  void unwatch(Range pages) const;

  /// Sleeps until there may be a change to read. False if the descriptor has been closed.
  bool wait() const;
  /// Never sleeps.
  std::optional<Change> read() const;

  /// True if every change that had begun before this call has been read.
  bool is_quiet() const;

  /// For a forked child, in which the descriptor would act on the parent's memory.
  void close() { descriptor_ = {}; }

 private:
  Pages probe_;
  Descriptor descriptor_;  // Closed first: unmapping a watched page would wait for a reader.
};

}  // namespace weft
