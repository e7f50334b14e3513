// The AV: a table of socket addresses. An fi_addr_t is an index into it, for FI_AV_MAP too, with
// a receive context in its top bits.
#pragma once

#include <rdma/fi_domain.h>

#include "base/address.hpp"
#include "object/object.hpp"

namespace weft {

class Domain;

/// Hears of changes to an AV, under the domain's lock, after they are made.
class AddressObserver {
 public:
  virtual void on_insert(fi_addr_t index, const Address& address) noexcept = 0;
  virtual void on_remove(fi_addr_t index, const Address& address) noexcept = 0;

 protected:
  ~AddressObserver() = default;
};

/// An address that is inserted twice has one index, and goes when it has been removed twice.
class AddressVector : public fid_av, public Object {
 public:
  Domain& domain() const;

  /// The bits of an fi_addr_t that are its index.
  fi_addr_t index_mask() const;
  /// The receive context that fi_rx_addr put in.
  unsigned context_of(fi_addr_t address) const;

  /// Empty if `index` names nothing.
  Address at(fi_addr_t index) const;
  /// The index, or FI_ADDR_NOTAVAIL.
  fi_addr_t find(const Address& address) const;
  /// What fi_cq_readfrom reports for an index: its FI_AV_USER_ID, or else the index. When
  /// fi_av_set_user_id changes it, observers hear on_insert again.
  fi_addr_t source_of(fi_addr_t index) const;

  void add_observer(AddressObserver& observer);
  void remove_observer(AddressObserver& observer) noexcept;
};

}  // namespace weft
