// Calls that softnic lacks. Left to the real libraries, they would be handed objects that are not
// theirs. Those reached through verbs_context need nothing: a null entry means EOPNOTSUPP.
#include <infiniband/verbs.h>
#include <rdma/rdma_verbs.h>

#include "base.hpp"

namespace {

template <class Result>
Result unsupported(Result result) {
  errno = EOPNOTSUPP;
  return result;
}

}  // namespace

SOFTNIC_EXPORT ibv_context* ibv_import_device(int) { return unsupported(nullptr); }
SOFTNIC_EXPORT ibv_pd* ibv_import_pd(ibv_context*, uint32_t) { return unsupported(nullptr); }
SOFTNIC_EXPORT ibv_mr* ibv_import_mr(ibv_pd*, uint32_t) { return unsupported(nullptr); }
SOFTNIC_EXPORT ibv_dm* ibv_import_dm(ibv_context*, uint32_t) { return unsupported(nullptr); }
SOFTNIC_EXPORT ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp*) { return unsupported(nullptr); }
SOFTNIC_EXPORT int ibv_query_ece(ibv_qp*, ibv_ece*) { return unsupported(EOPNOTSUPP); }
SOFTNIC_EXPORT int ibv_set_ece(ibv_qp*, ibv_ece*) { return unsupported(EOPNOTSUPP); }

SOFTNIC_EXPORT ibv_mr* ibv_reg_dmabuf_mr(ibv_pd*, uint64_t, size_t, uint64_t, int, int) {
  return unsupported(nullptr);
}

SOFTNIC_EXPORT int ibv_rereg_mr(ibv_mr*, int, ibv_pd*, void*, size_t, int) {
  return unsupported(IBV_REREG_MR_ERR_INPUT);  // Which says that the old region is still good.
}

SOFTNIC_EXPORT int ibv_resolve_eth_l2_from_gid(ibv_context*, ibv_ah_attr*, uint8_t*, uint16_t*) {
  return unsupported(-EOPNOTSUPP);
}

SOFTNIC_EXPORT int rdma_create_srq_ex(rdma_cm_id*, ibv_srq_init_attr_ex*) {
  return unsupported(-1);
}
SOFTNIC_EXPORT int rdma_reject_ece(rdma_cm_id*, const void*, uint8_t) { return unsupported(-1); }
SOFTNIC_EXPORT int rdma_set_local_ece(rdma_cm_id*, ibv_ece*) { return unsupported(-1); }
SOFTNIC_EXPORT int rdma_get_remote_ece(rdma_cm_id*, ibv_ece*) { return unsupported(-1); }
