// The receiving half of a plain MSG endpoint: messages land in the application's own buffers.
#pragma once

#include "direct/pieces.hpp"
#include "direct/ring.hpp"
#include "object/memory_region.hpp"

namespace weft::direct {

class ReceiveQueue : Immovable {
 public:
  ReceiveQueue(size_t depth, const Bindings& bindings)
      : ring_(depth), queue_(bindings.receive_queue.get()), counter_(bindings.receives.get()) {}

  void open(ibv_qp* queue_pair) { queue_pair_ = queue_pair; }
  void close() { length_bound_ = 0; }
  bool is_full() const { return ring_.is_full(); }
  bool is_empty() const { return ring_.is_empty(); }

  /// Makes a receive into one buffer ready for post_staged(), unless it needs more care.
  [[gnu::always_inline]] bool stage(void* buffer, size_t length, void* descriptor, uint64_t flags,
                                    void* context) {
    if (is_full() || descriptor == nullptr || length - 1 >= length_bound_) [[unlikely]]
      return false;
    const MemoryRegion& region = MemoryRegion::of(descriptor);
    if (!region.serves(buffer, length, true)) [[unlikely]]
      return false;
    staged_piece_ = {reinterpret_cast<uintptr_t>(buffer), static_cast<uint32_t>(length),
                     region.local_key()};
    ring_.push({context, flags, counter_});
    return true;
  }

  /// Returns ibv_post_recv's status. Pass a failure to withdraw().
  [[gnu::always_inline]] int post_staged() {
    return ibv_post_recv(queue_pair_, &staged_, &refused_);
  }
  void withdraw(Error error);

  Result<> post(const Transfer& transfer);
  /// Posts a receive of weft's own, which reports nothing.
  Result<> post_sink(ibv_sge sink);

  /// Handles a success that needs no more than one entry in the reader's array. It makes no call.
  [[gnu::always_inline]] bool try_deliver(const ibv_wc& completion) {
    if ((completion.wc_flags & IBV_WC_WITH_IMM) != 0 || !ring_.tail->pending.is_plain() ||
        !queue_->has_room())
      return false;
    queue_->push(
        {.context = ring_.pop().context, .flags = FI_MSG | FI_RECV, .length = completion.byte_len});
    return true;
  }
  /// Handles any completion. `error` may be none.
  void on_completion(const ibv_wc& completion, Error error);

  void silence() const { ring_.silence(); }
  void fail_all(Error error) { ring_.fail_from(ring_.tail, queue_, error); }

 private:
  Result<> post(ibv_sge* pieces, int count, const Pending& pending);

  Ring ring_;
  size_t length_bound_ = INT32_MAX;  // stage() takes lengths from 1 to this.
  ibv_qp* queue_pair_ = nullptr;
  CompletionQueue* queue_;
  Counter* counter_;
  ibv_sge staged_piece_ = {};
  ibv_recv_wr staged_ = {.wr_id = kReceiveId, .sg_list = &staged_piece_, .num_sge = 1};
  ibv_recv_wr* refused_ = nullptr;
};

}  // namespace weft::direct
