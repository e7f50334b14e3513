// The err_data of CQ and EQ error entries.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "base/error.hpp"
#include "base/versions.hpp"

namespace weft {

/// Programs expect these errors, and some read them into an entry that they never initialised. That
/// works with other providers, which have no err_data for them.
inline bool is_expected_outcome(int fi_errno) {
  return fi_errno == FI_ENOMSG || fi_errno == FI_ECANCELED || fi_errno == FI_ETRUNC;
}

/// True if an entry with this prov_errno may still hold whatever err_data its caller passed.
inline bool may_have_stray_data(int prov_errno) {
  if (prov_errno == FI_WEFT_E_FATE_UNKNOWN) return true;  // After fi_cancel it is FI_ECANCELED.
  constexpr int kCodeLimit = 1000;  // Any number below it is a valid fi_weft_error to the compiler.
  return prov_errno >= 0 && prov_errno < kCodeLimit &&
         is_expected_outcome(Error(static_cast<fi_weft_error>(prov_errno)).fi_errno());
}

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
  /// Nothing is copied for an expected outcome. The entry has its err and prov_errno already.
  template <typename Entry>
  void deliver(Entry& entry, uint32_t version) {
    const bool has_size = version >= kErrorDataVersion;
    // An entry that is used again may still point here, with the size of an earlier error's data.
    const bool has_buffer = has_size && entry.err_data_size != 0 && entry.err_data != nullptr &&
                            entry.err_data != bytes_.data();
    if (has_buffer && !is_expected_outcome(entry.err)) {
      entry.err_data_size = std::min<size_t>(entry.err_data_size, size_);
      std::copy_n(bytes_.begin(), entry.err_data_size, static_cast<std::byte*>(entry.err_data));
      return;
    }
    // The caller keeps its pointer, unless fi_cq_strerror would follow it.
    if (has_buffer && may_have_stray_data(entry.prov_errno)) {
      entry.err_data_size = 0;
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
