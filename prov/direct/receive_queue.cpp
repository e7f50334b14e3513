#include "direct/receive_queue.hpp"

#include <arpa/inet.h>

#include "base/check.hpp"

namespace weft::direct {

Result<> ReceiveQueue::post(const Transfer& transfer) {
  Pieces pieces;
  const int count = WEFT_TRY(describe(transfer, Access::kWrite, pieces));
  return post(pieces.data(), count, {transfer.context, transfer.flags, transfer.counter});
}

Result<> ReceiveQueue::post_sink(ibv_sge sink) { return post(&sink, 1, {}); }

Result<> ReceiveQueue::post(ibv_sge* pieces, int count, const Pending& pending) {
  ibv_recv_wr request = {.wr_id = kReceiveId, .sg_list = pieces, .num_sge = count};
  ibv_recv_wr* refused = nullptr;
  WEFT_TRY(check_status(FI_WEFT_E_POST_RECV, ibv_post_recv(queue_pair_, &request, &refused)));
  ring_.push(pending);
  return {};
}

void ReceiveQueue::withdraw(Error error) {
  Ring::Slot* newest = ring_.tail;
  while (newest->next != ring_.head) newest = newest->next;
  ring_.fail_from(newest, queue_, error);
}

void ReceiveQueue::on_completion(const ibv_wc& completion, Error error) {
  const Pending& receive = ring_.pop();
  if (error) return receive.fail(queue_, error);
  // A write with CQ data uses up a receive (FI_RX_CQ_DATA), but is no message. Its entry is what
  // the peer asked for, and so doesn't depend on the receive's FI_COMPLETION.
  const bool is_write = completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
  const bool has_data = (completion.wc_flags & IBV_WC_WITH_IMM) != 0;
  const uint64_t kind = is_write ? FI_RMA | FI_REMOTE_WRITE : FI_MSG | FI_RECV;
  if ((receive.flags & (is_write ? FI_RECV : FI_COMPLETION)) != 0 && queue_ != nullptr) {
    queue_->push({.context = receive.context,
                  .flags = kind | (has_data ? FI_REMOTE_CQ_DATA : 0),
                  .length = completion.byte_len,
                  .data = has_data ? ntohl(completion.imm_data) : 0});
  }
  if (!is_write && receive.counter != nullptr) receive.counter->count();
}

}  // namespace weft::direct
