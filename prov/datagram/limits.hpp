// What a DGRAM endpoint offers on a port.
#pragma once

#include <cstddef>

#include "verbs/port.hpp"

namespace weft::datagram {

inline constexpr uint32_t kProtocolVersion = 1;
/// What immediate data holds.
inline constexpr size_t kCqDataSize = 4;
/// Reported as the size of the queues.
inline constexpr size_t kQueueSize = 1024;

/// A datagram is one packet, and has no header of weft's. This is the inject size too, since every
/// send is copied.
inline size_t message_limit(const verbs::Port& port) {
  return size_t{128} << port.attributes.active_mtu;  // IBV_MTU_256 is 1.
}

}  // namespace weft::datagram
