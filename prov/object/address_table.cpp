#include "object/address_table.hpp"

namespace weft {

size_t AddressTable::block_size(size_t capacity) {
  static_assert(sizeof(Slot) + 2 * sizeof(Bucket) == 40);
  return sizeof(Header) + capacity * (sizeof(Slot) + 2 * sizeof(Bucket));
}

AddressTable::AddressTable(void* block, size_t capacity)
    : header_(static_cast<Header*>(block)),
      slots_(reinterpret_cast<Slot*>(header_ + 1)),
      buckets_(reinterpret_cast<Bucket*>(slots_ + capacity)),
      capacity_(capacity) {}

size_t AddressTable::probe(const Address& address) const {
  size_t bucket = home_of(address);
  // Bounded, and each index checked, since another process may have written the block.
  for (size_t left = bucket_mask(); left > 0; --left, bucket = (bucket + 1) & bucket_mask()) {
    const uint32_t held = buckets_[bucket].load(std::memory_order_acquire);
    if (held == 0 || (held <= capacity_ && slots_[held - 1].address == address)) break;
  }
  return bucket;
}

fi_addr_t AddressTable::find(const Address& address) const {
  // An empty bucket may have been filled since, so compare again.
  const uint32_t held = buckets_[probe(address)].load(std::memory_order_acquire);
  const bool found = held != 0 && held <= capacity_ && slots_[held - 1].address == address;
  return found ? held - 1 : FI_ADDR_NOTAVAIL;
}

void AddressTable::place(fi_addr_t index, const Address& address) {
  const auto next = static_cast<uint32_t>(index + 1);
  slots_[index].address = address;
  if (index >= extent()) header_->extent.store(next, std::memory_order_release);
  buckets_[probe(address)].store(next, std::memory_order_release);
}

void AddressTable::set_uses(fi_addr_t index, uint32_t uses) {
  slots_[index].uses.store(uses, std::memory_order_release);
  header_->generation.store(generation() + 1, std::memory_order_release);
}

// Moves later entries back into the gap, so that removals leave no tombstones to slow lookups.
void AddressTable::erase(fi_addr_t index) {
  const size_t mask = bucket_mask();
  size_t gap = probe(slots_[index].address);
  for (size_t next = (gap + 1) & mask;; next = (next + 1) & mask) {
    const uint32_t held = buckets_[next].load(std::memory_order_relaxed);
    if (held == 0) break;
    const size_t home = home_of(slots_[held - 1].address);
    if (((next - home) & mask) < ((next - gap) & mask)) continue;
    buckets_[std::exchange(gap, next)].store(held, std::memory_order_relaxed);
  }
  buckets_[gap].store(0, std::memory_order_relaxed);
}

void AddressTable::copy_from(const AddressTable& other) {
  header_->extent.store(static_cast<uint32_t>(other.extent()), std::memory_order_relaxed);
  for (size_t index = 0; index < other.extent(); ++index) {
    if (other.uses(index) == 0) continue;
    place(index, other.address(index));
    set_uses(index, other.uses(index));
  }
}

}  // namespace weft
