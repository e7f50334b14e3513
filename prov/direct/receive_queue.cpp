#include "direct/receive_queue.hpp"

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
  ring_[ring_.head++] = pending;
  return {};
}

void ReceiveQueue::on_data(const Pending& receive, const ibv_wc& completion) {
  // A write with CQ data uses up a receive (FI_RX_CQ_DATA), but is no message. Its entry is what
  // the peer asked for, and so doesn't depend on the receive's flags.
  const bool is_write = completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
  const uint64_t wanted = is_write ? FI_RECV : FI_COMPLETION;
  if ((receive.flags & wanted) != 0 && queue_ != nullptr) {
    queue_->push(
        {.context = receive.context,
         .flags = FI_REMOTE_CQ_DATA | (is_write ? FI_RMA | FI_REMOTE_WRITE : FI_MSG | FI_RECV),
         .length = completion.byte_len,
         .data = ntohl(completion.imm_data)});
  }
  if (!is_write && receive.counter != nullptr) receive.counter->count();
}

void ReceiveQueue::on_failure(Error error) { ring_[ring_.tail++].fail(queue_, error); }

}  // namespace weft::direct
