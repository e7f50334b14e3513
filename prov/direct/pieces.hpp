// From the application's pieces and descriptors to the device's scatter-gather list.
#pragma once

#include <infiniband/verbs.h>

#include <array>

#include "object/data_path.hpp"

namespace weft::direct {

enum class Access : uint8_t {
  kInline,  ///< The CPU copies the bytes, and so they need no region.
  kRead,
  kWrite,
};

using Pieces = std::array<ibv_sge, kIovLimit>;

/// Returns how many entries it filled. Checks each piece against its region, since the device's
/// own check would cost the connection.
Result<int> describe(const Transfer& transfer, Access access, Pieces& pieces);

}  // namespace weft::direct
