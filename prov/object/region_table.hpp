// A domain's open memory regions, by key and by descriptor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/error.hpp"

namespace weft {

class MemoryRegion;

class RegionTable {
 public:
  struct Target {
    std::byte* bytes;
    MemoryRegion* region;
  };

  /// True if keys are the device's rkeys and addresses are virtual, so that a peer's NIC can use
  /// them. Otherwise the application chooses keys or counts offsets, and RMA needs our CPU.
  bool has_device_keys() const;

  /// Checks a peer's access as the device would. `rights` is FI_REMOTE_READ, FI_REMOTE_WRITE or
  /// both. Fails with FI_WEFT_E_REMOTE_ACCESS, and logs nothing.
  Result<Target> resolve(uint64_t key, uint64_t address, uint64_t length, uint64_t rights) const;

  /// Null unless `descriptor` is an open region's. Without FI_MR_LOCAL it may be anything at all.
  MemoryRegion* find(const void* descriptor) const;
};

}  // namespace weft
