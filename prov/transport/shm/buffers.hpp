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
  struct Set {
    void add(const Set& other) { *this = {bits | other.bits, count + other.count}; }

    uint64_t bits = 0;
    uint32_t count = 0;
  };
  static constexpr uint64_t kAll = (uint64_t{1} << kBufferCount) - 1;

  /// A lane may hold no more than are left, so peers that don't poll can't take them all at once.
  bool has_for(const Set& held, uint32_t count = 1) const {
    return held.count + count <= free_.count;
  }
  /// Lends one until the reader has reached `position`. The lowest is the likeliest to be in a
  /// cache.
  uint32_t lend(Set& held, uint32_t position) {
    const uint32_t buffer = std::countr_zero(free_.bits);
    move(buffer, free_, held);
    until_[buffer] = position;
    return buffer;
  }
  /// Takes back those that the reader has passed.
  void collect(Set& held, uint32_t position);
  void collect_all(Set& held) { free_.add(std::exchange(held, {})); }

  /// For a lane that has ended while its peer may still be reading: the buffers come back once that
  /// hangs up.
  void keep_until_hang_up(Set& held, LocalSocket socket);
  /// True if some are still kept.
  bool collect_kept();

 private:
  struct Kept {
    Set buffers;
    LocalSocket socket;
  };

  static void move(uint32_t buffer, Set& from, Set& to) {
    const uint64_t bit = uint64_t{1} << buffer;
    from = {from.bits & ~bit, from.count - 1};
    to.add({bit, 1});
  }

  Set free_ = {kAll, kBufferCount};
  std::array<uint32_t, kBufferCount> until_ = {};
  std::array<Kept, kBufferCount> kept_;  // By its lowest buffer.
};

}  // namespace weft::shm
