// What a forked child must not share with its parent, and what a fork must not interrupt.
#pragma once

#include "base/immovable.hpp"

namespace weft {

/// Makes fork() in other threads wait. Hold one while a descriptor is opened or closed and marked,
/// and around calls that take a lock which a child will need, as librdmacm's do.
///
/// Guards nest. Take weft's own locks first, except those that are only ever taken under a guard.
/// Neither side waits for more than two seconds, since the application's fork handlers may take a
/// lock that its threads hold while they call weft.
class ForkGuard : Immovable {
 public:
  ForkGuard();
  ~ForkGuard();

  /// In a forked child this number will be a descriptor on which every call fails. So the child
  /// neither keeps the file open after its parent's death, nor can act on it.
  void withhold(int descriptor) const;
  /// Call it before closing a descriptor that was withheld.
  void forget(int descriptor) const;
};

/// For a child, straight after the fork: puts zeroed pages in the place of every mapping of a file
/// whose path starts with `prefix`. A mapping keeps its file open just as a descriptor does.
void blank_mappings_of(const char* prefix);

}  // namespace weft
