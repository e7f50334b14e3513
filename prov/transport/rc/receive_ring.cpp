#include "transport/rc/receive_ring.hpp"

#include <algorithm>
#include <new>

#include "base/check.hpp"
#include "transport/rc/window.hpp"

namespace weft::rc {
namespace {

constexpr uint32_t kLargestBatch = 32;

}  // namespace

// Spent buffers wait for a full batch, so it must be a small part of the queue.
ReceiveRing::ReceiveRing(memory::Protection domain, size_t buffer_size, bool is_shared,
                         uint32_t depth, uint32_t capacity)
    : until_repost_(is_shared ? static_cast<int>(std::clamp(depth / 8, 1U, kLargestBatch)) : 1),
      batch_(until_repost_),
      is_shared_(is_shared),
      depth_(depth),
      capacity_(capacity),
      domain_(domain),
      buffers_(domain, buffer_size) {}

Result<> ReceiveRing::start() {
  if (is_shared_) queue_ = WEFT_TRY(verbs::create_shared_receive_queue(domain_, capacity_, 1));
  return grow(depth_);
}

/// Makes sure of `count` more buffers, pinning those that buffers_ lacks.
Result<> ReceiveRing::grow(uint32_t count) try {
  const size_t at_hand = buffers_.available() + (is_shared_ ? free_.size() : 0);
  if (at_hand < count) WEFT_TRY(buffers_.grow(count - at_hand));
  for (Slot& slot : chunks_.emplace_back(buffers_.available())) {
    const memory::Buffer& buffer = *buffers_.take();
    slot.piece = {.addr = reinterpret_cast<uintptr_t>(buffer.bytes),
                  .length = static_cast<uint32_t>(buffers_.buffer_size()),
                  .lkey = buffer.key};
    slot.work = {
        .wr_id = reinterpret_cast<uintptr_t>(&slot) + 1, .sg_list = &slot.piece, .num_sge = 1};
    free_.push_back(slot);
    if (!is_shared_) ++total_;
  }
  if (!is_shared_) return {};

  ibv_recv_wr* chain = nullptr;
  for (Slot& slot : free_) slot.work.next = std::exchange(chain, &slot.work);
  ibv_recv_wr* refused = chain;
  const int status = ibv_post_srq_recv(queue(), chain, &refused);
  for (; !free_.empty() && (status == 0 || &free_.back().work != refused); ++total_)
    free_.pop_back();
  return check_status(FI_WEFT_E_POST_SRQ, status);
} catch (const std::bad_alloc&) {
  return fail(FI_WEFT_E_NO_MEMORY);
}

Result<> ReceiveRing::reserve(uint32_t count, Slots& slots) {
  const std::lock_guard lock(mutex_);
  if (const uint32_t needed = reserved_ + count + slack(); needed > total_) {
    if (needed > capacity_) return fail(FI_WEFT_E_NO_MEMORY);
    // By more than is needed, so that a thousand links don't take a thousand memory regions.
    const uint32_t step = std::min({depth_ / 8, kLargestBatch, capacity_ - total_});
    WEFT_TRY(grow(std::max(needed - total_, step)));
  }
  reserved_ += count;
  if (!is_shared_) slots.splice(slots.end(), free_, free_.begin(), std::next(free_.begin(), count));
  watch_level();
  return {};
}

void ReceiveRing::promise(int count) {
  const std::lock_guard lock(mutex_);
  promised_ += count;
  watch_level();
}

uint32_t ReceiveRing::shortfall() const {
  return std::max(std::min(reserved_ + promised_ + slack(), capacity_), total_) - total_;
}

// If the device can't, the queue grows only for links that are new or busy.
void ReceiveRing::watch_level() {
  if (is_watched_ || promised_ == 0 || shortfall() == 0) return;
  ibv_srq_attr attributes = {.srq_limit = total_ / 2};
  is_watched_ = true;
  ibv_modify_srq(queue(), &attributes, IBV_SRQ_LIMIT);
}

void ReceiveRing::on_low() {
  const std::lock_guard lock(mutex_);
  const uint32_t more = std::min(shortfall(), total_);
  is_watched_ = more != 0 && !grow(more);  // After a failure it isn't tried again.
  watch_level();
}

void ReceiveRing::release(uint32_t count, Slots& slots) {
  const std::lock_guard lock(mutex_);
  reserved_ -= count;
  for (; !is_shared_ && count != 0; --count) {
    slots.front().borrower = nullptr;
    free_.splice(free_.begin(), slots, slots.begin());
  }
}

Result<> ReceiveRing::repost() {
  int status = 0;
  if (is_shared_) {
    ibv_recv_wr* refused = spent_;
    status = ibv_post_srq_recv(queue(), spent_, &refused);
    spent_ = status == 0 ? nullptr : refused;
  } else {
    while (spent_ != nullptr) {
      Slot& slot = slot_of({.wr_id = std::exchange(spent_, spent_->next)->wr_id});
      slot.borrower->recycle(slot);
    }
  }
  until_repost_ = status == 0 ? batch_ : 0;
  return check_status(FI_WEFT_E_POST_SRQ, status);
}

}  // namespace weft::rc
