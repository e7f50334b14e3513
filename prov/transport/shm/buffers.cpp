#include "transport/shm/buffers.hpp"

#include "transport/shm/ring.hpp"

namespace weft::shm {

void Buffers::collect(Set& held, uint32_t position) {
  for (Set rest = held; rest != 0; rest &= rest - 1) {
    const int buffer = std::countr_zero(rest);
    if (!has_reached(position, until_[buffer])) continue;
    held &= ~(Set{1} << buffer);
    free_ |= Set{1} << buffer;
  }
}

void Buffers::keep_until_hang_up(Set& held, LocalSocket socket) {
  if (held == 0) return;
  Kept& kept = kept_[std::countr_zero(held)];
  kept = {std::exchange(held, 0), std::move(socket)};
}

bool Buffers::collect_kept() {
  bool keeps_some = false;
  for (Kept& kept : kept_) {
    if (kept.buffers == 0) continue;
    if (kept.socket.has_hung_up()) {
      free_ |= std::exchange(kept, {}).buffers;
    } else {
      keeps_some = true;
    }
  }
  return keeps_some;
}

}  // namespace weft::shm
