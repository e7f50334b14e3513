// The err_data of CQ and EQ error entries.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "base/error.hpp"
#include "base/versions.hpp"

namespace weft {

/// `given` if the error is one that carries bytes of its own, and otherwise fi_weft_error_data.
template <size_t kLimit>
class ErrorData {
 public:
  ErrorData() = default;
  ErrorData(Error error, std::span<const std::byte> given) {
    const fi_weft_error_data usual = {.detail = error.detail()};
    if (given.empty() && error.code() != FI_WEFT_E_REJECTED)
      given = std::as_bytes(std::span(&usual, 1));
    size_ = static_cast<uint32_t>(std::min(given.size(), kLimit));
    std::copy_n(given.begin(), size_, bytes_.begin());
  }

  /// Copies into the entry's own buffer if it has one, and otherwise points it at this object.
  template <typename Entry>
  void deliver(Entry& entry, uint32_t version) {
    const bool has_size = version >= kErrorDataVersion;
    if (has_size && entry.err_data_size != 0 && entry.err_data != nullptr) {
      entry.err_data_size = std::min<size_t>(entry.err_data_size, size_);
      std::copy_n(bytes_.begin(), entry.err_data_size, static_cast<std::byte*>(entry.err_data));
      return;
    }
    entry.err_data = size_ != 0 ? bytes_.data() : nullptr;
    // An EQ entry has had the field from the start.
    if (has_size || requires { entry.fid; }) entry.err_data_size = size_;
  }

 private:
  uint32_t size_;
  std::array<std::byte, kLimit> bytes_;
};

}  // namespace weft
