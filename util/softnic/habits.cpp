// What particular drivers do to a queue pair's requests, beyond what the verbs promise.
#include <utility>

#include "qp.hpp"
#include "visit.hpp"

namespace softnic {

int adapt_to_driver(ibv_send_wr& wr) {
  if (!is_inline(wr)) wr.num_sge = sges_read(wr.sg_list, wr.num_sge);
  if (is_atomic(wr.opcode) && !has_atomics()) return EINVAL;
  if (wr.opcode == IBV_WR_RDMA_READ && wr.num_sge > read_sge_limit()) return EINVAL;
  if (!is_iwarp()) return 0;
  if (wr.opcode == IBV_WR_RDMA_READ && wr.num_sge == 0) return EINVAL;
  return wr.opcode == IBV_WR_SEND_WITH_IMM || wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? EINVAL : 0;
}

/// Fails the unsignalled requests that have succeeded since the last completion, the oldest with
/// `status`. Returns the status that is left for the request after them.
ibv_wc_status Qp::blame_unretired(ibv_wc_status status) {
  std::vector<uint64_t> ids = std::exchange(unretired_, {});
  if (ids.size() != unreported_) return status;  // The setting has changed in between.
  unreported_ = 0;
  for (const uint64_t id : ids) {
    complete({.wr_id = id}, 0, std::exchange(status, IBV_WC_WR_FLUSH_ERR));
  }
  return status;
}

/// Tells of a failure, or doesn't, in the way of a queue pair that has an SRQ.
void Qp::leave_srq(Cause cause) {
  if (cause == Cause::kFault && settings.loses_srq_receive != 0) {
    // As if a message had been arriving, and the driver had swallowed its flush.
    const Visit visit(device_);
    ReceiveQueue& queue = srq_->ring.queue;
    if (queue.next() != nullptr) {
      ++queue.consumed;
      queue.retired.fetch_add(1, std::memory_order_release);
    }
  }
  const auto when = is_iwarp() ? LastWqe::kNone : chosen<LastWqe>(settings.last_wqe_event);
  if (when == LastWqe::kAlways || (when == LastWqe::kClean && cause == Cause::kAsked)) {
    Context::of(context).raise(IBV_EVENT_QP_LAST_WQE_REACHED, static_cast<ibv_qp*>(this));
  }
}

}  // namespace softnic
