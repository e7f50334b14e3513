// An fi_info, or a list of them, that is freed with its owner.
#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <new>

namespace weft {

struct FreeInfo {
  void operator()(fi_info* info) const { fi_freeinfo(info); }
};
using OwnedInfo = std::unique_ptr<fi_info, FreeInfo>;

/// A deep copy that has every attribute structure: those that `info` lacks come from `defaults`.
/// Throws std::bad_alloc.
inline OwnedInfo complete_copy(const fi_info& info, const fi_info& defaults) {
  fi_info whole = info;
  if (whole.tx_attr == nullptr) whole.tx_attr = defaults.tx_attr;
  if (whole.rx_attr == nullptr) whole.rx_attr = defaults.rx_attr;
  if (whole.ep_attr == nullptr) whole.ep_attr = defaults.ep_attr;
  if (whole.domain_attr == nullptr) whole.domain_attr = defaults.domain_attr;
  if (whole.fabric_attr == nullptr) whole.fabric_attr = defaults.fabric_attr;
  OwnedInfo copy(fi_dupinfo(&whole));
  if (!copy) throw std::bad_alloc();
  return copy;
}

}  // namespace weft
