// Memory that the application has registered, with exactly the rights that it asked for.
#pragma once

#include <rdma/fi_domain.h>

#include <cstddef>
#include <cstdint>

#include "object/object.hpp"

namespace weft {

/// Its descriptor (fi_mr_desc) is its own address.
class MemoryRegion : public fid_mr, public Object {
 public:
  static MemoryRegion& of(void* descriptor) { return *static_cast<MemoryRegion*>(descriptor); }

  uint32_t local_key() const { return local_key_; }

  /// True if local_key() lets the device read the range, and also write it if `write`.
  bool serves(const void* address, size_t length, bool write) const;

  /// Counts a peer's finished write or atomic, if a counter is bound.
  void count_remote_write();

 private:
  uint32_t local_key_ = 0;
};

}  // namespace weft
