#include "transport/shm/buffers.hpp"

#include "transport/shm/ring.hpp"

namespace weft::shm {

void Buffers::collect(Set& held, uint32_t position) {
  for (uint64_t rest = held.bits; rest != 0; rest &= rest - 1) {
    const uint32_t buffer = std::countr_zero(rest);
    if (has_reached(position, until_[buffer])) move(buffer, held, free_);
  }
}

void Buffers::keep_until_hang_up(Set& held, LocalSocket socket) {
  if (held.count == 0) return;
  Kept& kept = kept_[std::countr_zero(held.bits)];
  kept = {std::exchange(held, {}), std::move(socket)};
}

bool Buffers::collect_kept() {
  bool keeps_some = false;
  for (Kept& kept : kept_) {
    if (kept.buffers.count == 0) continue;
    if (kept.socket.has_hung_up()) {
      free_.add(std::exchange(kept, {}).buffers);
    } else {
      keeps_some = true;
    }
  }
  return keeps_some;
}

}  // namespace weft::shm
