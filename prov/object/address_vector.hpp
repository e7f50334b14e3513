// The AV: a table of socket addresses. An fi_addr_t is an index into it, for FI_AV_MAP too, with
// a receive context in its top bits.
#pragma once

#include <rdma/fi_domain.h>

#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

#include "base/address.hpp"
#include "base/shared_memory.hpp"
#include "object/address_table.hpp"
#include "object/domain.hpp"
#include "object/event_queue.hpp"
#include "object/object.hpp"

namespace weft {

/// Hears of changes to an AV, under the control lock, after they are made.
class AddressObserver {
 public:
  virtual void on_insert(fi_addr_t index, const Address& address) noexcept = 0;
  virtual void on_remove(fi_addr_t index, const Address& address) noexcept = 0;

 protected:
  ~AddressObserver() = default;
};

/// An address that is inserted twice has one index, and goes when it has been removed twice.
///
/// A named AV lives in shared memory. There an index never passes to another address, because the
/// other processes learn of a removal only at their next progress.
class AddressVector final : public fid_av, public Object, Driver {
 public:
  using Fid = fid_av;
  class Insertion;

  /// Writes the type and map_addr that it chose back into `attributes`.
  static Result<std::unique_ptr<AddressVector>> open(Domain& domain, fi_av_attr& attributes,
                                                     void* context);
  ~AddressVector();

  Domain& domain() const { return *domain_; }

  /// The bits of an fi_addr_t that are its index.
  fi_addr_t index_mask() const { return ~fi_addr_t{0} >> context_bits_; }
  /// The receive context that fi_rx_addr put in.
  unsigned context_of(fi_addr_t address) const {
    return context_bits_ == 0 ? 0 : static_cast<unsigned>(address >> (64 - context_bits_));
  }

  /// Empty if `index` names nothing.
  Address at(fi_addr_t index) const {
    return table_.uses(index) != 0 ? table_.address(index) : Address();
  }
  /// The index, or FI_ADDR_NOTAVAIL.
  fi_addr_t find(const Address& address) const;
  /// What fi_cq_readfrom reports for an index: its FI_AV_USER_ID, or else the index. When
  /// fi_av_set_user_id changes it, observers hear on_insert again.
  fi_addr_t source_of(fi_addr_t index) const {
    return index < user_ids_.size() ? user_ids_[index] : default_source(index);
  }

  void add_observer(AddressObserver& observer) { observers_.push_back(&observer); }
  void remove_observer(AddressObserver& observer) noexcept { std::erase(observers_, &observer); }

  // The application's side.
  Result<> bind(EventQueue& queue, uint64_t flags);
  Result<> remove(std::span<const fi_addr_t> addresses, uint64_t flags);
  Result<> set_user_id(fi_addr_t address, fi_addr_t user_id, uint64_t flags);

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };

  Result<> open_named(fi_av_attr& attributes);
  Result<> reserve(size_t count);
  Result<fi_addr_t> insert(const Address& address, const fi_addr_t* user_id);
  Result<fi_addr_t> claim_index(const Address& address);
  fi_addr_t default_source(fi_addr_t index) const {
    return has_user_ids_ ? FI_ADDR_NOTAVAIL : index;
  }
  void store_user_id(fi_addr_t index, fi_addr_t user_id);
  void announce(fi_addr_t index, bool present) noexcept;

  // A named AV is a driver, which passes other processes' changes on to the observers.
  void progress() noexcept override;
  bool arm() noexcept override;
  Descriptors descriptors() const override { return kNoDescriptors; }

  AddressTable table_;
  unsigned context_bits_ = 0;
  bool has_user_ids_ = false;
  bool read_only_ = false;
  bool asynchronous_ = false;
  std::vector<fi_addr_t> user_ids_;  // Only as long as it has to be.
  std::vector<AddressObserver*> observers_;
  Ref<Domain> domain_;
  Ref<EventQueue> events_;

  std::unique_ptr<void, Free> private_block_;
  std::vector<uint32_t> free_indices_;  // A heap, lowest first.

  std::unique_ptr<SharedMemory> shared_block_;
  std::vector<bool> announced_;
  uint32_t announced_generation_ = 0;
};

/// One call of the fi_av_insert family, under the control lock.
class AddressVector::Insertion : Immovable {
 public:
  /// Takes the call's arguments. `results` may be null.
  Insertion(AddressVector& vector, fi_addr_t* results, uint64_t flags, void* context);

  /// Checks them, and makes room for `count` addresses.
  Result<> begin(size_t count);
  /// Inserts the next address, or records why it can't be.
  void add(const Result<Address>& address) noexcept;
  /// The call's return value.
  int finish() noexcept;

 private:
  AddressVector& vector_;
  SharedMemory::WriteLock lock_;
  fi_addr_t* results_;
  uint64_t flags_;
  void* context_;
  size_t position_ = 0;
  int inserted_ = 0;
};

}  // namespace weft
