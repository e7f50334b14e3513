// The receiving half of a plain MSG endpoint: messages land in the application's own buffers.
#pragma once

#include <arpa/inet.h>

#include "direct/pieces.hpp"
#include "direct/ring.hpp"
#include "object/memory_region.hpp"

namespace weft::direct {

/// Every receive completes, and in order, so all have this wr_id. No send has.
inline constexpr uint64_t kReceiveId = 0;

class ReceiveQueue {
 public:
  ReceiveQueue(size_t depth, const Bindings& bindings)
      : ring_(depth),
        depth_(depth),
        queue_(bindings.receive_queue.get()),
        counter_(bindings.receives.get()) {}

  void open(ibv_qp* queue_pair) { queue_pair_ = queue_pair; }
  /// It is full from now on.
  void close() { depth_ = 0; }
  bool is_full() const { return ring_.size() >= depth_; }
  bool is_empty() const { return ring_.size() == 0; }

  /// Makes a receive into one buffer ready for post_staged(), unless it needs more care.
  [[gnu::always_inline]] bool stage(void* buffer, size_t length, void* descriptor, uint64_t flags,
                                    void* context) {
    if (is_full() || descriptor == nullptr || length - 1 >= INT32_MAX) [[unlikely]]
      return false;
    const MemoryRegion& region = MemoryRegion::of(descriptor);
    if (!region.serves(buffer, length, true)) [[unlikely]]
      return false;
    staged_piece_ = {reinterpret_cast<uintptr_t>(buffer), static_cast<uint32_t>(length),
                     region.local_key()};
    ring_[ring_.head++] = {context, flags, counter_};
    return true;
  }

  /// Returns ibv_post_recv's status. Pass a failure to withdraw().
  [[gnu::always_inline]] int post_staged() {
    return ibv_post_recv(queue_pair_, &staged_, &refused_);
  }
  void withdraw(Error error) { ring_.fail_from(ring_.head - 1, queue_, error); }

  Result<> post(const Transfer& transfer);
  /// Posts a receive of weft's own, which reports nothing.
  Result<> post_sink(ibv_sge sink);

  [[gnu::always_inline]] void on_message(const ibv_wc& completion) {
    const Pending& receive = ring_[ring_.tail++];
    if ((completion.wc_flags & IBV_WC_WITH_IMM) != 0) return on_data(receive, completion);
    if ((receive.flags & FI_COMPLETION) != 0) [[likely]] {
      queue_->push(
          {.context = receive.context, .flags = FI_MSG | FI_RECV, .length = completion.byte_len});
    }
    if (receive.counter != nullptr) receive.counter->count();
  }
  void on_failure(Error error);

  void silence() const { ring_.silence(); }
  void fail_all(Error error) { ring_.fail_from(ring_.tail, queue_, error); }

 private:
  Result<> post(ibv_sge* pieces, int count, const Pending& pending);
  void on_data(const Pending& receive, const ibv_wc& completion);

  Ring ring_;
  size_t depth_;
  ibv_qp* queue_pair_ = nullptr;
  CompletionQueue* queue_;
  Counter* counter_;
  ibv_sge staged_piece_ = {};
  ibv_recv_wr staged_ = {.wr_id = kReceiveId, .sg_list = &staged_piece_, .num_sge = 1};
  ibv_recv_wr* refused_ = nullptr;
};

}  // namespace weft::direct
