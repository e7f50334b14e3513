#include "receive.hpp"

#include <bit>

#include "entry.hpp"
#include "qp.hpp"
#include "visit.hpp"

namespace softnic {
namespace {

uint32_t stride_for(uint32_t max_sge) { return sizeof(Receive) + max_sge * sizeof(ibv_sge); }

int refuse(int error, ibv_recv_wr* request, ibv_recv_wr** bad) {
  *bad = request;
  return error;
}

[[gnu::always_inline]] inline int append(ReceiveQueue& queue, ibv_recv_wr* request,
                                         ibv_recv_wr** bad) {
  const std::lock_guard lock(queue.lock);
  for (; request != nullptr; request = request->next) {
    const auto sge_count = static_cast<uint32_t>(request->num_sge);
    if (queue.full()) return refuse(ENOMEM, request, bad);
    if (sge_count > queue.max_sge) return refuse(EINVAL, request, bad);
    const uint32_t index = queue.posted.load(std::memory_order_relaxed);
    Receive& receive = queue.at(index);
    receive = {request->wr_id, sge_count};
    // Field by field, or the compiler calls memcpy for what is nearly always one entry.
    for (uint32_t i = 0; i < sge_count; ++i) {
      const ibv_sge& sge = request->sg_list[i];
      receive.sges()[i] = {sge.addr, sge.length, sge.lkey};
    }
    queue.posted.store(index + 1, std::memory_order_release);
  }
  return 0;
}

[[gnu::cold]] int append_instrumented(const char* verb, ReceiveQueue& queue, ibv_recv_wr* request,
                                      ibv_recv_wr** bad) {
  if (const int error = injected_failure(verb)) return refuse(error, request, bad);
  count(counters.recv_doorbells);
  for (; request != nullptr; request = request->next) {
    ibv_recv_wr single{request->wr_id, nullptr, request->sg_list,
                       sges_read(request->sg_list, request->num_sge)};
    ibv_recv_wr* refused = nullptr;
    if (const int error = append(queue, &single, &refused)) return refuse(error, request, bad);
    count(counters.receives);
  }
  return 0;
}

}  // namespace

ReceiveRing::ReceiveRing(Device& device, const ibv_pd& pd, uint32_t depth, uint32_t max_sge)
    : block(device.heap(), sizeof(ReceiveQueue) + std::bit_ceil(depth) * stride_for(max_sge)),
      queue(block.as<ReceiveQueue>()) {
  queue.depth = depth;
  queue.max_sge = max_sge;
  queue.mask = std::bit_ceil(depth) - 1;
  queue.stride = stride_for(max_sge);
  queue.pd = pd.handle;
}

int post_receive(ibv_qp* base, ibv_recv_wr* request, ibv_recv_wr** bad) {
  Qp& qp = *static_cast<Qp*>(base);
  ReceiveQueue* queue = qp.own_receives();
  if (queue == nullptr || qp.current_state() == IBV_QPS_RESET) return refuse(EINVAL, request, bad);
  const int error = settings.instrumented
                        ? append_instrumented("ibv_post_recv", *queue, request, bad)
                        : append(*queue, request, bad);
  // Flushing takes the queue's lock after setting the state, so one of us sees the new receives.
  if (qp.current_state() == IBV_QPS_ERR) qp.flush_receives();
  return error;
}

int post_shared_receive(ibv_srq* srq, ibv_recv_wr* request, ibv_recv_wr** bad) {
  ReceiveQueue& queue = static_cast<Srq*>(srq)->ring.queue;
  if (settings.instrumented) return append_instrumented("ibv_post_srq_recv", queue, request, bad);
  return append(queue, request, bad);
}

Srq::Srq(ibv_pd* protection, const ibv_srq_init_attr& init)
    : ibv_srq{.context = protection->context, .srq_context = init.srq_context, .pd = protection},
      device(Device::get()),
      domain(protection),
      ring(device, *protection, init.attr.max_wr, init.attr.max_sge) {}

void Srq::report_limit() {
  Context::of(context).raise(IBV_EVENT_SRQ_LIMIT_REACHED, static_cast<ibv_srq*>(this));
}

SOFTNIC_EXPORT ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* init) {
  return pointer_call(__func__, [&]() -> ibv_srq* {
    require_device(pd->context);
    require(settings.max_srq > 0, EOPNOTSUPP);
    require(init->attr.max_wr >= 1 && init->attr.max_wr <= settings.max_srq_wr);
    require(init->attr.max_sge <= settings.max_srq_sge);
    init->attr.max_sge = std::max(init->attr.max_sge, 1U);
    const std::lock_guard lock(control());
    require(std::ssize(Device::get().srqs) < settings.max_srq, ENOMEM);
    auto srq = std::make_unique<Srq>(pd, *init);
    srq->device.srqs[srq->ring.block.offset()] = srq.get();
    return srq.release();
  });
}

SOFTNIC_EXPORT int ibv_modify_srq(ibv_srq* base, ibv_srq_attr* attributes, int mask) {
  return errno_call(__func__, [&] {
    Srq& srq = *static_cast<Srq*>(base);
    require_device(srq.context);
    require((mask & ~IBV_SRQ_LIMIT) == 0, EOPNOTSUPP);
    if (mask == 0) return;
    require(attributes->srq_limit <= srq.ring.queue.depth);
    const Visit visit(srq.device);
    srq.ring.queue.limit = attributes->srq_limit;
  });
}

SOFTNIC_EXPORT int ibv_query_srq(ibv_srq* base, ibv_srq_attr* attributes) {
  return errno_call(__func__, [&] {
    Srq& srq = *static_cast<Srq*>(base);
    require_device(srq.context);
    const Visit visit(srq.device);
    *attributes = {srq.ring.queue.depth, srq.ring.queue.max_sge, srq.ring.queue.limit};
  });
}

SOFTNIC_EXPORT int ibv_destroy_srq(ibv_srq* base) {
  return errno_call(__func__, [&] {
    auto* srq = static_cast<Srq*>(base);
    if (srq->device.inherited()) return;
    std::unique_lock lock(control());
    require(srq->users == 0, EBUSY);
    srq->device.srqs.erase(srq->ring.block.offset());
    srq->device.settle(srq->ring.block.offset());
    lock.unlock();
    Context::of(base->context).forget(base);
    lock.lock();
    delete srq;
  });
}

}  // namespace softnic
