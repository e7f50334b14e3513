// The access flags that memory needs for what the device does with it.
#pragma once

#include <infiniband/verbs.h>

namespace weft::memory {

/// For memory that our RDMA reads land in. An iWARP device places a read's response as it would a
/// peer's write, and checks the same right.
inline unsigned landing_access(const ibv_pd* domain) {
  const bool is_iwarp = domain->context->device->transport_type == IBV_TRANSPORT_IWARP;
  return IBV_ACCESS_LOCAL_WRITE | (is_iwarp ? IBV_ACCESS_REMOTE_WRITE : 0);
}

/// libibverbs drops the flag where the kernel doesn't know it, and drivers may ignore it.
inline unsigned ordering_access(bool is_relaxed) {
  return is_relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0;
}

}  // namespace weft::memory
