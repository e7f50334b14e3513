#include "transport/rc/key_map.hpp"

#include <infiniband/verbs.h>

#include <new>

namespace weft::rc {
namespace {

bool allows(const KeyGrant& grant, const KeyMap::Transfer& transfer) {
  const uint64_t offset = transfer.remote - grant.address;
  return (transfer.is_read ? grant.may_read : grant.may_write) && offset <= grant.length &&
         transfer.length <= grant.length - offset;
}

}  // namespace

Result<KeyMap::Keys> KeyMap::prepare(const Transfer& transfer) noexcept try {
  remote_key_ = transfer.remote_key;
  if (route_.peer != 0 && WEFT_TRY(find_remote_key(transfer)) == Keys::kAwaited)
    return Keys::kAwaited;
  if (route_.own == 0 || transfer.local == 0) return Keys::kReady;
  // An earlier try at this request may have found no room.
  if (!holds_.empty() && holds_.back().request > posted_) holds_.pop_back();
  memory::Registration registration = WEFT_TRY(
      cache_.acquire(reinterpret_cast<void*>(transfer.local), transfer.length,
                     transfer.is_read ? memory::Use::kLocalWrite : memory::Use::kLocalRead));
  local_key_ = registration.local_key();
  holds_.push_back({posted_ + 1, std::move(registration)});
  return Keys::kReady;
} catch (const std::bad_alloc&) {
  return fail(FI_WEFT_E_NO_MEMORY);
}

// An old grant that doesn't allow the transfer proves nothing, since the key may be another
// region's by now.
Result<KeyMap::Keys> KeyMap::find_remote_key(const Transfer& transfer) {
  const auto found = grants_.find(transfer.remote_key);
  const bool is_fresh = answered_ == transfer;
  if (is_fresh) answered_.reset();
  if (found != grants_.end() && allows(found->second, transfer)) {
    remote_key_ = found->second.rail_key;
    return Keys::kReady;
  }
  if (is_fresh) return fail(FI_WEFT_E_REMOTE_ACCESS);
  if (!asked_ || asked_->remote_key != transfer.remote_key) query_due = {transfer.remote_key};
  asked_ = transfer;
  return Keys::kAwaited;
}

void KeyMap::apply(ibv_send_wr& request, bool is_own_memory) const {
  request.wr.rdma.rkey = remote_key_;
  if (route_.own != 0 && !is_own_memory) request.sg_list->lkey = local_key_;
}

void KeyMap::release(uint32_t outstanding) {
  while (!holds_.empty() && (outstanding == 0 || holds_.front().request + outstanding <= posted_))
    holds_.pop_front();
}

void KeyMap::on_grant(const KeyGrant& grant) {
  if (grants_.size() >= kMostGrants) grants_.clear();
  grants_.insert_or_assign(grant.key, grant);
  if (asked_ && asked_->remote_key == grant.key) answered_ = std::exchange(asked_, {});
}

}  // namespace weft::rc
