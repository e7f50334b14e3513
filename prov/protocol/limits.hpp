// What an endpoint on the engine offers, whatever the device.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weft::protocol {

/// These two fit the smallest buffer, an atomic with both of its operands.
inline constexpr size_t kInjectLimit = 1024;
inline constexpr size_t kAtomicLimit = 1024;
/// Any size works. This one only has to survive an application's signed arithmetic.
inline constexpr size_t kMessageLimit = SIZE_MAX >> 1;
/// What an RDMA write's immediate data holds.
inline constexpr size_t kCqDataSize = 4;
/// Operations that may wait to start toward one peer. Receives have no limit.
inline constexpr size_t kQueueSize = 65536;

/// Past a limit that an endpoint's peers share, each may still use this fraction of it.
inline constexpr size_t kPeerShare = 1024;

/// FI_OPT_MIN_MULTI_RECV, until it is set.
inline constexpr size_t kMultiReceiveMinimum = 64;
/// A receiver keeps this much of an unmatched message in its record, outside any budget.
inline constexpr size_t kAlwaysEager = 64;

}  // namespace weft::protocol
