// What a plain MSG endpoint offers on a port. fi_getinfo reports these, and the path sizes its
// queue pair by the fi_info that it is given.
#pragma once

#include <algorithm>
#include <cstddef>

#include "object/data_path.hpp"
#include "verbs/cm_id.hpp"
#include "verbs/port.hpp"

namespace weft::direct {

/// What immediate data holds.
inline constexpr size_t kCqDataSize = 4;
/// A work request names one remote range.
inline constexpr size_t kRmaIovLimit = 1;
/// One byte of rdma_cm's private data is the length of the rest.
inline constexpr size_t kConnectionDataLimit = verbs::kConnectDataLimit - 1;
/// Of each queue, unless the hints ask for more.
inline constexpr size_t kDefaultQueueSize = 512;

/// One hardware CQ has room for both queues, and for a marker in each.
inline size_t queue_limit(const verbs::Port& port) {
  return static_cast<size_t>(std::min(port.device.max_qp_wr, port.device.max_cqe / 2) - 1);
}

inline size_t iov_limit(const verbs::Port& port) {
  return std::min(kIovLimit, static_cast<size_t>(port.device.max_sge));
}

/// On a device that takes nothing inline, weft copies this much into registered memory instead.
inline constexpr size_t kCopiedInjectLimit = 64;
inline size_t inject_limit(const verbs::Port& port) {
  return port.max_inline != 0 ? port.max_inline : kCopiedInjectLimit;
}
inline size_t message_limit(const verbs::Port& port) { return port.attributes.max_msg_sz; }

}  // namespace weft::direct
