#include "info/attributes.hpp"

#include <cstring>

#include "base/versions.hpp"

namespace weft::info {

Request::Request(uint32_t api_version, const fi_info* hints) : version(api_version) {
  // An application that says nothing of modes is told what each endpoint needs.
  mode = hints != nullptr ? hints->mode : ~uint64_t{0};
  domain.mr_mode = ~(kMrBasic | kMrScalable);
  if (hints == nullptr) return;

  caps = hints->caps;
  if (hints->tx_attr != nullptr) tx = *hints->tx_attr;
  if (hints->rx_attr != nullptr) rx = *hints->rx_attr;
  if (hints->ep_attr != nullptr) ep = *hints->ep_attr;
  // Only MSG endpoints are opened from a handle.
  if (hints->handle != nullptr && number_in(ep.type) == FI_EP_UNSPEC) ep.type = FI_EP_MSG;
  if (hints->domain_attr == nullptr) return;
  // Our headers may be newer than the application's structure.
  std::memcpy(&domain, hints->domain_attr, NewerDomainAttributes::kOffset);
  if (version >= FI_VERSION(1, 20)) {
    max_ep_auth_key = NewerDomainAttributes::of(hints->domain_attr).max_ep_auth_key;
  }
  if (version >= FI_VERSION(2, 0)) {
    max_group_id = NewerDomainAttributes::of(hints->domain_attr).max_group_id;
  }
}

bool Request::has_legacy_mr_mode() const {
  // MPICH first asks for version 0.0, and would misread a legacy answer.
  const bool is_old = version >= FI_VERSION(1, 0) && version < FI_VERSION(1, 5);
  return is_old || domain.mr_mode == kMrBasic || domain.mr_mode == kMrScalable;
}

int Request::accepted_mr_mode() const {
  if (!has_legacy_mr_mode()) return domain.mr_mode & ~(kMrBasic | kMrScalable);
  return (domain.mr_mode == kMrScalable ? 0 : kMrBasicBits) |
         ((mode & kLocalMrMode) != 0 ? FI_MR_LOCAL : 0);
}

}  // namespace weft::info
