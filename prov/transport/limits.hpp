// What every transport can carry when a lane is made.
#pragma once

#include <cstddef>

namespace weft::transport {

/// Of a scalable endpoint, in each direction.
inline constexpr size_t kContextLimit = 64;
/// The application's data in fi_connect: what the handshake leaves of rdma_cm's 56 bytes.
inline constexpr size_t kConnectionDataLimit = 32;

}  // namespace weft::transport
