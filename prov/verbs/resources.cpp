#include "verbs/resources.hpp"

#include "base/check.hpp"
#include "base/descriptor.hpp"

namespace weft::verbs {
namespace {

template <typename T>
Result<Owned<T>> own(fi_weft_error call, T* created) {
  return Owned<T>(WEFT_TRY(check_pointer(call, created)));
}

}  // namespace

void Destroy::operator()(ibv_pd* domain) const { ibv_dealloc_pd(domain); }
void Destroy::operator()(ibv_mr* region) const { ibv_dereg_mr(region); }
void Destroy::operator()(ibv_srq* queue) const { ibv_destroy_srq(queue); }
void Destroy::operator()(ibv_cq* queue) const { ibv_destroy_cq(queue); }
void Destroy::operator()(ibv_qp* queue_pair) const { ibv_destroy_qp(queue_pair); }
void Destroy::operator()(ibv_ah* handle) const { ibv_destroy_ah(handle); }
void Destroy::operator()(ibv_comp_channel* channel) const { ibv_destroy_comp_channel(channel); }

Result<Owned<ibv_pd>> allocate_protection_domain(ibv_context* context) {
  return own(FI_WEFT_E_ALLOC_PD, ibv_alloc_pd(context));
}

Result<Owned<ibv_mr>> register_memory(ibv_pd* domain, const void* address, size_t length,
                                      unsigned access) {
  ibv_mr* region = ibv_reg_mr(domain, const_cast<void*>(address), length, access);
  if (region == nullptr) return fail(FI_WEFT_E_REGISTER, errno);
  return Owned<ibv_mr>(region);
}

Result<Owned<ibv_srq>> create_shared_receive_queue(ibv_pd* domain, uint32_t depth, uint32_t sges) {
  ibv_srq_init_attr wanted = {.attr = {.max_wr = depth, .max_sge = sges}};
  return own(FI_WEFT_E_CREATE_SRQ, ibv_create_srq(domain, &wanted));
}

Result<CompletionQueue> CompletionQueue::create(ibv_context* context, int depth) {
  CompletionQueue created;
  created.channel_ = WEFT_TRY(own(FI_WEFT_E_CREATE_CHANNEL, ibv_create_comp_channel(context)));
  WEFT_TRY(make_nonblocking(created.descriptor()));
  created.queue_ = WEFT_TRY(
      own(FI_WEFT_E_CREATE_CQ, ibv_create_cq(context, depth, nullptr, created.channel_.get(), 0)));
  return created;
}

Result<> CompletionQueue::arm() const {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (ibv_get_cq_event(channel_.get(), &queue, &context) == 0) ibv_ack_cq_events(queue, 1);
  return check_status(FI_WEFT_E_ARM_CQ, ibv_req_notify_cq(get(), 0));
}

}  // namespace weft::verbs
