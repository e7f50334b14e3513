// The application's CQ. It grows as needed, and mostly stays empty: while fi_cq_read drives the
// data paths, their completions go straight into the caller's array.
#pragma once

#include <rdma/fi_eq.h>

#include <cstddef>
#include <span>

#include "base/error.hpp"
#include "object/driver.hpp"
#include "object/object.hpp"

namespace weft {

class Domain;

/// A completion in the richest format. The others are its prefixes.
struct Completion {
  void* context = nullptr;
  uint64_t flags = 0;
  size_t length = 0;
  void* buffer = nullptr;
  uint64_t data = 0;
  uint64_t tag = 0;
  fi_addr_t source = FI_ADDR_NOTAVAIL;
};

class CompletionQueue : public fid_cq, public Object {
 public:
  Domain& domain() const;
  DriverSet& drivers() { return drivers_; }

  [[gnu::always_inline]] void push(const Completion& completion) noexcept {
    if (room_ == 0) [[unlikely]]
      return store(completion);
    --room_;
    auto* entry = reinterpret_cast<fi_cq_tagged_entry*>(std::exchange(out_, out_ + entry_size_));
    entry->op_context = completion.context;
    // ... and as much more as the format has.
  }

  /// `overflow` is the entry's olen. `data` replaces the usual err_data, fi_weft_error_data.
  void push_error(const Completion& completion, Error error, size_t overflow = 0,
                  std::span<const std::byte> data = {}) noexcept;

 private:
  void store(Completion completion) noexcept;

  size_t room_ = 0;  // In the caller's array. Zero unless a read is under way.
  std::byte* out_ = nullptr;
  size_t entry_size_ = 0;
  DriverSet drivers_;
};

}  // namespace weft
