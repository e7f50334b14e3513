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

uint64_t Request::all_caps() const {
  const uint64_t named = caps | tx.caps | rx.caps | domain.caps;
  // A side that names no direction has those of `caps`, or all if that names none either.
  const auto implied = [&](uint64_t kinds, uint64_t outward, uint64_t inward) -> uint64_t {
    if ((named & (kinds | outward | inward)) == 0 || (caps & (outward | inward)) != 0) return 0;
    return ((tx.caps & outward) == 0 ? outward : 0) | ((rx.caps & inward) == 0 ? inward : 0);
  };
  return named | implied(FI_MSG | FI_TAGGED, FI_SEND, FI_RECV) |
         implied(FI_RMA | FI_ATOMIC, FI_READ | FI_WRITE, FI_REMOTE_READ | FI_REMOTE_WRITE);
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
