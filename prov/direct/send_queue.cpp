#include "direct/send_queue.hpp"

#include <algorithm>

#include "base/check.hpp"

namespace weft::direct {
namespace {

/// Longer runs of unsignalled requests would save little more.
constexpr size_t kLongestInterval = 64;

Ring::Slot* slot_of(uint64_t wr_id) { return reinterpret_cast<Ring::Slot*>(wr_id); }

ibv_wr_opcode opcode_of(uint64_t flags) {
  const bool has_data = (flags & FI_REMOTE_CQ_DATA) != 0;
  if ((flags & FI_SEND) != 0) return has_data ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
  if ((flags & FI_READ) != 0) return IBV_WR_RDMA_READ;
  return has_data ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
}

}  // namespace

SendQueue::SendQueue(const Limits& limits, const Bindings& bindings)
    : ring_(limits.depth),
      queue_(bindings.transmit_queue.get()),
      counter_(bindings.sends.get()),
      limits_(limits) {
  // A full queue then always holds a signalled request, and so empties.
  const size_t interval =
      limits.signals_all ? 1 : std::clamp<size_t>(limits.depth / 4, 1, kLongestInterval);
  const std::span<Ring::Slot> slots = ring_.slots();
  for (size_t i = interval - 1; i < slots.size(); i += interval)
    slots[i].send_flags = IBV_SEND_SIGNALED;
}

void SendQueue::allow_staging(bool allowed) {
  const size_t inline_size = copies_ == nullptr ? limits_.inline_size : 0;
  inline_bound_ = allowed ? std::min(inline_size, limits_.message_size) + 1 : 0;
  message_bound_ = allowed ? limits_.message_size + 1 : 0;
}

void SendQueue::open(ibv_qp* queue_pair) {
  queue_pair_ = queue_pair;
  allow_staging(open_ = true);
}

void SendQueue::close() { allow_staging(open_ = false); }

/// For the slot that is to be used next.
ibv_sge SendQueue::copy_of(const Transfer& transfer) {
  std::byte* start = copies_->bytes + (ring_.head - ring_.slots().data()) * limits_.inline_size;
  std::byte* end = start;
  for (const auto& [base, length] : transfer.local)
    end = std::copy_n(static_cast<const std::byte*>(base), length, end);
  return {reinterpret_cast<uintptr_t>(start), static_cast<uint32_t>(transfer.length), copies_->key};
}

Result<bool> SendQueue::append(const Transfer& transfer) {
  const uint64_t flags = transfer.flags;
  const Access access = (flags & FI_READ) != 0                   ? Access::kWrite
                        : transfer.length <= limits_.inline_size ? Access::kInline
                                                                 : Access::kRead;
  auto& [request, pieces] = chain_[chained_];
  request.num_sge = WEFT_TRY(describe(transfer, access, pieces));
  const bool is_copied = access == Access::kInline && copies_ != nullptr;
  if (is_copied && transfer.length != 0) {
    pieces.front() = copy_of(transfer);
    request.num_sge = 1;
  }
  if (!transfer.remote.empty()) {
    const fi_rma_iov& remote = transfer.remote.front();
    if (remote.key > UINT32_MAX) return refuse(FI_EKEYREJECTED, "the key is no device's key");
    request.wr.rdma = {.remote_addr = remote.addr, .rkey = static_cast<uint32_t>(remote.key)};
  }
  request.sg_list = pieces.data();
  request.next = nullptr;
  request.opcode = opcode_of(flags);
  request.imm_data = htonl(static_cast<uint32_t>(transfer.data));
  const Ring::Slot& slot = ring_.push({transfer.context, flags, transfer.counter});
  request.wr_id = id_of(slot);
  // Only a read can be overtaken on a queue pair, and that is what the device's fence waits for.
  request.send_flags = slot.send_flags |
                       (access == Access::kInline && !is_copied ? IBV_SEND_INLINE : 0) |
                       ((flags & FI_FENCE) != 0 ? IBV_SEND_FENCE : 0);
  if (chained_ != 0) chain_[chained_ - 1].request.next = &request;
  ++chained_;
  allow_staging(false);
  // An inject's buffer is gone once the call returns, and nobody would come for an unawaited one.
  return (flags & (FI_MORE | FI_INJECT)) == FI_MORE && slot.pending.is_awaited() &&
         chained_ < kChainLimit && !is_full();
}

int SendQueue::post_chain() {
  // One completion serves the whole chain, in which all but perhaps the last are awaited.
  ibv_send_wr& last = chain_[chained_ - 1].request;
  if (chained_ > 1 || slot_of(last.wr_id)->pending.is_awaited())
    last.send_flags |= IBV_SEND_SIGNALED;
  chained_ = 0;
  allow_staging(open_);
  refused_ = &chain_.front().request;  // A driver that refuses them all needn't say so.
  const int status = ibv_post_send(queue_pair_, refused_, &refused_);
  if (status == 0) refused_ = &staged_;
  return status;
}

void SendQueue::withdraw(Error error) { ring_.fail_from(slot_of(refused_->wr_id), queue_, error); }

void SendQueue::on_completion(uint64_t wr_id, Error error) {
  // A request that fails or is flushed completes even if unsignalled, so those before it succeeded.
  while (ring_.tail != slot_of(wr_id)) ring_.pop().report().succeed(queue_);
  if (ring_.is_empty()) {
    awaits_marker_ = false;
  } else if (error) {
    ring_.pop().fail(queue_, error);
  } else {
    ring_.pop().report().succeed(queue_);
  }
}

Result<> SendQueue::post_marker() {
  if (ring_.is_empty() || awaits_marker_) return {};
  // It names the unused slot. The peer's device answers an empty write by itself, whatever the key.
  ring_.head->pending = {};
  ibv_sge nothing = {};
  ibv_send_wr marker = {.wr_id = id_of(*ring_.head),
                        .sg_list = &nothing,
                        .opcode = IBV_WR_RDMA_WRITE,
                        .send_flags = IBV_SEND_SIGNALED};
  ibv_send_wr* refused = nullptr;
  WEFT_TRY(check_status(FI_WEFT_E_POST_SEND, ibv_post_send(queue_pair_, &marker, &refused)));
  awaits_marker_ = true;
  return {};
}

bool SendQueue::holds_inject() const {
  for (const Ring::Slot* slot = ring_.tail; slot != ring_.head; slot = slot->next) {
    if ((slot->pending.flags & (FI_INJECT | FI_COMPLETION)) == FI_INJECT) return true;
  }
  return false;
}

bool SendQueue::holds_buffer() const {
  for (const Ring::Slot* slot = ring_.tail; slot != ring_.head; slot = slot->next) {
    if ((slot->pending.flags & FI_INJECT) == 0) return true;
  }
  return false;
}

}  // namespace weft::direct
