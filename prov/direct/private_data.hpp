// rdma_cm's private data between plain MSG endpoints, as the verbs provider frames it: one byte of
// length, and then the application's bytes. The transport pads it with zeros.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "direct/limits.hpp"

namespace weft::direct {

using Bytes = std::span<const std::byte>;

class PrivateData {
 public:
  PrivateData() = default;
  /// Cuts what doesn't fit, as fi_cm(3) says.
  explicit PrivateData(Bytes data) {
    data = data.first(std::min(data.size(), kConnectionDataLimit));
    bytes_[0] = static_cast<std::byte>(data.size());
    std::ranges::copy(data, bytes_.begin() + 1);
  }

  Bytes bytes() const { return {bytes_.data(), 1 + std::to_integer<size_t>(bytes_[0])}; }

 private:
  std::array<std::byte, 1 + kConnectionDataLimit> bytes_ = {};
};

/// The application's bytes. An engine's private data fails: its first byte is too large a length.
inline Result<Bytes> parse_private_data(Bytes wire) {
  if (wire.empty()) return wire;
  const auto length = std::to_integer<size_t>(wire[0]);
  if (length >= wire.size()) return fail(FI_WEFT_E_PROTOCOL_MISMATCH);
  return wire.subspan(1, length);
}

}  // namespace weft::direct
