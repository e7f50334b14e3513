// The buffers in a worker's commons, which carry the longer frames of all its lanes. So memory
// grows with the number of ranks on a host, and not with the number of pairs.
#pragma once

#include <array>
#include <bit>

#include "base/local_socket.hpp"
#include "transport/shm/layout.hpp"

namespace weft::shm {

class Buffers {
 public:
  /// A set of buffers, with a bit for each.
  using Set = uint64_t;
  static_assert(kBufferCount == 64);

  /// A lane may hold no more than are left, so peers that don't poll can't take them all at once.
  bool has_one_for(Set held) const { return std::popcount(held) < std::popcount(free_); }
  /// The lowest is the likeliest to be in a cache.
  uint32_t next() const { return std::countr_zero(free_); }
  /// Lends next() until the reader has reached `position`.
  void lend(Set& held, uint32_t position) {
    const uint32_t buffer = next();
    free_ &= free_ - 1;
    held |= Set{1} << buffer;
    until_[buffer] = position;
  }
  /// Takes back those that the reader has passed.
  void collect(Set& held, uint32_t position);
  void collect_all(Set& held) { free_ |= std::exchange(held, 0); }

  /// For a lane that has ended while its peer may still be reading: the buffers come back once that
  /// hangs up.
  void keep_until_hang_up(Set& held, LocalSocket socket);
  /// True if some are still kept.
  bool collect_kept();

 private:
  struct Kept {
    Set buffers = 0;
    LocalSocket socket;
  };

  Set free_ = ~Set{0};
  std::array<uint32_t, kBufferCount> until_ = {};
  std::array<Kept, kBufferCount> kept_;  // By its lowest buffer.
};

}  // namespace weft::shm
