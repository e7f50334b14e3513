#include "direct/send_queue.hpp"

#include <algorithm>

namespace weft::direct {
namespace {

/// Longer runs of unsignalled requests would save little more.
constexpr size_t kLongestInterval = 64;

ibv_wr_opcode opcode_of(uint64_t flags) {
  const bool has_data = (flags & FI_REMOTE_CQ_DATA) != 0;
  if ((flags & FI_SEND) != 0) return has_data ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
  if ((flags & FI_READ) != 0) return IBV_WR_RDMA_READ;
  return has_data ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
}

bool is_awaited(const Pending& pending) {
  return (pending.flags & FI_COMPLETION) != 0 || pending.counter != nullptr;
}

}  // namespace

// With an interval within the depth, a full queue always holds a signalled request.
SendQueue::SendQueue(const Limits& limits, const Bindings& bindings)
    : ring_(limits.depth + 1),
      interval_(std::clamp<size_t>(limits.depth / 4, 1, kLongestInterval)),
      signal_due_(interval_ - 1),
      limits_(limits),
      queue_(bindings.transmit_queue.get()),
      counter_(bindings.sends.get()) {}

void SendQueue::open(ibv_qp* queue_pair) {
  queue_pair_ = queue_pair;
  open_ = true;
  fast_limit_ = limits_.depth;
}

void SendQueue::close() {
  open_ = false;
  fast_limit_ = 0;
}

Result<bool> SendQueue::append(const Transfer& transfer) {
  const uint64_t flags = transfer.flags;
  const Access access = (flags & FI_READ) != 0                   ? Access::kWrite
                        : transfer.length <= limits_.inline_size ? Access::kInline
                                                                 : Access::kRead;
  auto& [request, pieces] = chain_[chained_];
  request.num_sge = WEFT_TRY(describe(transfer, access, pieces));
  if (!transfer.remote.empty()) {
    const fi_rma_iov& remote = transfer.remote.front();
    if (remote.key > UINT32_MAX) return refuse(FI_EKEYREJECTED, "the key is no device's key");
    request.wr.rdma = {.remote_addr = remote.addr, .rkey = static_cast<uint32_t>(remote.key)};
  }
  request.sg_list = pieces.data();
  request.next = nullptr;
  request.opcode = opcode_of(flags);
  request.imm_data = htonl(static_cast<uint32_t>(transfer.data));
  // Only a read can be overtaken on a queue pair, and that is what the device's fence waits for.
  request.send_flags = (access == Access::kInline ? IBV_SEND_INLINE : 0) |
                       ((flags & FI_FENCE) != 0 ? IBV_SEND_FENCE : 0);
  const Pending pending = {transfer.context, flags, transfer.counter};
  ring_[ring_.head] = pending;
  request.wr_id = ++ring_.head;
  if (request.wr_id > signal_due_) signal(request);

  if (chained_ != 0) chain_[chained_ - 1].request.next = &request;
  ++chained_;
  fast_limit_ = 0;
  // An inject's buffer is gone once the call returns, and nobody would come for an unawaited one.
  return (flags & (FI_MORE | FI_INJECT)) == FI_MORE && is_awaited(pending) &&
         chained_ < kChainLimit && !is_full();
}

void SendQueue::signal(ibv_send_wr& request) {
  request.send_flags |= IBV_SEND_SIGNALED;
  signal_due_ = request.wr_id - 1 + interval_;
}

int SendQueue::post_chain() {
  // One completion serves the whole chain. All but the last request in it are awaited.
  if (chained_ > 1 || is_awaited(ring_[ring_.head - 1])) signal(chain_[chained_ - 1].request);
  chained_ = 0;
  fast_limit_ = ring_.tail + limits_.depth;
  refused_ = &chain_.front().request;  // A driver that refuses them all needn't say so.
  const int status = ibv_post_send(queue_pair_, refused_, &refused_);
  if (status == 0) refused_ = &staged_;
  return status;
}

void SendQueue::withdraw(Error error) {
  ring_.fail_from(refused_->wr_id - 1, queue_, error);
  signal_due_ = ring_.tail + interval_ - 1;  // What remains may all be unsignalled.
}

void SendQueue::on_failure(uint64_t wr_id, Error error) {
  // A failed or flushed request completes whether it was signalled or not.
  retire_before(wr_id - 1);
  ring_[ring_.tail++].fail(queue_, error);
}

int SendQueue::post_marker() {
  if (ring_.size() == 0 || signalled_end() == ring_.head) return 0;
  // The peer's device answers an empty write by itself, whatever the key.
  ring_[ring_.head] = {};
  ibv_send_wr marker = {
      .wr_id = ring_.head + 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  ibv_send_wr* refused = nullptr;
  const int status = ibv_post_send(queue_pair_, &marker, &refused);
  if (status == 0) signal_due_ = ring_.head++ + interval_;
  return status;
}

bool SendQueue::holds_inject() const {
  for (uint64_t number = ring_.tail; number != ring_.head; ++number) {
    const uint64_t flags = ring_[number].flags;
    if ((flags & (FI_INJECT | FI_COMPLETION)) == FI_INJECT) return true;
  }
  return false;
}

}  // namespace weft::direct
