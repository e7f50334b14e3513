// Addresses by index, and indices by address, in one block of memory without pointers.
#pragma once

#include <rdma/fabric.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/address.hpp"

namespace weft {

/// A view of a block that starts out as zeros. It takes 40 bytes for each address that it has room
/// for. Other processes may read the block while one writes it, as long as nothing is erased.
class AddressTable {
 public:
  static constexpr size_t kLargestCapacity = size_t{1} << 30;

  /// `capacity` is a power of two.
  static size_t block_size(size_t capacity);

  AddressTable() = default;
  AddressTable(void* block, size_t capacity);

  size_t capacity() const { return capacity_; }
  /// One more than the highest index ever used.
  size_t extent() const {
    return std::min<size_t>(header_->extent.load(std::memory_order_acquire), capacity_);
  }
  /// Changes whenever an address comes or goes.
  uint32_t generation() const { return header_->generation.load(std::memory_order_acquire); }

  /// How many more times it was inserted than removed. 0 for any index that names nothing.
  uint32_t uses(fi_addr_t index) const {
    return index < extent() ? slots_[index].uses.load(std::memory_order_acquire) : 0;
  }
  const Address& address(fi_addr_t index) const { return slots_[index].address; }
  /// The index, even if it has no uses, or FI_ADDR_NOTAVAIL.
  fi_addr_t find(const Address& address) const;

  /// Puts a new address at an index that is free, or is extent(). It has no uses yet.
  void place(fi_addr_t index, const Address& address);
  void set_uses(fi_addr_t index, uint32_t uses);
  /// Frees an index that has no uses.
  void erase(fi_addr_t index);
  /// Fills an empty table.
  void copy_from(const AddressTable& other);

 private:
  struct Header {
    std::atomic<uint32_t> extent;
    std::atomic<uint32_t> generation;
  };

  struct Slot {
    Address address;
    std::atomic<uint32_t> uses;
  };

  /// Holds an index plus one, or 0. Twice as many as slots, probed linearly.
  using Bucket = std::atomic<uint32_t>;

  size_t bucket_mask() const { return 2 * capacity_ - 1; }
  size_t home_of(const Address& address) const { return Address::Hash()(address) & bucket_mask(); }
  /// The bucket that holds the address, or else the empty one where it belongs.
  size_t probe(const Address& address) const;

  Header* header_ = nullptr;
  Slot* slots_ = nullptr;
  Bucket* buckets_ = nullptr;
  size_t capacity_ = 0;
};

}  // namespace weft
