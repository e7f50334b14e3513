// What differs between libfabric's headers from 1.17 to 2.6. One binary serves them all, so newer
// fields are reached through mirrors, and only if the application's API version has them.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <cstdint>

namespace weft {

// Deprecated in 2.x, whose headers warn of each use. Old applications still pass them.
inline constexpr int kMrBasic = 1 << 0;
inline constexpr int kMrScalable = 1 << 1;
inline constexpr uint64_t kLocalMrMode = uint64_t{1} << 55;

/// What kMrBasic stands for.
inline constexpr int kMrBasicBits = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

// Absent from 1.17.
inline constexpr uint32_t kSockaddrIp = 17;
inline constexpr unsigned kProgressControlUnified = 3;
inline constexpr uint64_t kRescan = uint64_t{1} << 35;

/// The end of fi_domain_attr, from where 1.17's stops.
struct NewerDomainAttributes {
  size_t max_ep_auth_key;       ///< Since 1.20.
  uint32_t max_group_id;        ///< Since 2.0.
  uint64_t max_cntr_value;      ///< Since 2.5.
  uint64_t max_err_cntr_value;  ///< Since 2.5.

  static constexpr size_t kOffset =
      (offsetof(fi_domain_attr, tclass) + sizeof(uint32_t) + alignof(size_t) - 1) &
      ~(alignof(size_t) - 1);

  static NewerDomainAttributes& of(fi_domain_attr* attributes) {
    return *reinterpret_cast<NewerDomainAttributes*>(reinterpret_cast<char*>(attributes) + kOffset);
  }
};

#if FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= FI_VERSION(2, 5)
static_assert(kSockaddrIp == FI_SOCKADDR_IP && kRescan == FI_RESCAN);
static_assert(kProgressControlUnified == FI_PROGRESS_CONTROL_UNIFIED);
static_assert(NewerDomainAttributes::kOffset + offsetof(NewerDomainAttributes, max_cntr_value) ==
              offsetof(fi_domain_attr, max_cntr_value));
#endif

}  // namespace weft
