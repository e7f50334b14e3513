// The EQ. It has a lock of its own, taken last, since the event thread writes to it.
#pragma once

#include <rdma/fi_eq.h>

#include <cstddef>
#include <memory>
#include <span>

#include "base/error.hpp"
#include "object/fabric.hpp"

namespace weft {

struct FreeInfo {
  void operator()(fi_info* info) const { fi_freeinfo(info); }
};
using OwnedInfo = std::unique_ptr<fi_info, FreeInfo>;

class EventQueue : public fid_eq, public Object {
 public:
  Fabric& fabric() const;

  // None of these throws: an event that finds no memory shows as FI_EOVERRUN.

  /// FI_CONNREQ (with its `info`), FI_CONNECTED or FI_SHUTDOWN.
  void post_connection(uint32_t event, ::fid& source, std::span<const std::byte> data = {},
                       OwnedInfo info = nullptr) noexcept;
  /// An fi_eq_entry, such as FI_JOIN_COMPLETE.
  void post(uint32_t event, ::fid& source, void* context, uint64_t data = 0) noexcept;
  /// The entry's context is the source's. With FI_WEFT_E_REJECTED, `rejection` is the err_data.
  void post_error(::fid& source, Error error, uint64_t data = 0,
                  std::span<const std::byte> rejection = {}) noexcept;

  /// Drops the unread events of an object that is closing.
  void withdraw(const ::fid& source) noexcept;
};

}  // namespace weft
