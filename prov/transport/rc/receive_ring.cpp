#include "transport/rc/receive_ring.hpp"

#include <algorithm>

#include "base/check.hpp"

namespace weft::rc {

Result<> ReceiveRing::start(ibv_pd* domain) {
  constexpr int kLargestBatch = 32;
  const auto depth = static_cast<uint32_t>(buffers_.available());
  queue_ = WEFT_TRY(verbs::create_shared_receive_queue(domain, depth, 1));
  // Spent buffers wait for a full batch, so it must be a small part of the queue.
  batch_ = std::clamp(static_cast<int>(depth / 8), 1, kLargestBatch);
  slots_.resize(depth);
  for (Slot& slot : slots_) {
    const memory::Buffer& buffer = *buffers_.take();
    slot.piece = {.addr = reinterpret_cast<uintptr_t>(buffer.bytes),
                  .length = static_cast<uint32_t>(buffers_.buffer_size()),
                  .lkey = buffer.key};
    slot.work = {
        .wr_id = reinterpret_cast<uintptr_t>(&slot) + 1, .sg_list = &slot.piece, .num_sge = 1};
    spend(slot);
  }
  return repost();
}

Result<> ReceiveRing::repost() {
  ibv_recv_wr* refused = spent_;
  const int status = ibv_post_srq_recv(queue(), spent_, &refused);
  spent_ = status == 0 ? nullptr : refused;
  until_repost_ = status == 0 ? batch_ : 0;
  return check_status(FI_WEFT_E_POST_SRQ, status);
}

}  // namespace weft::rc
