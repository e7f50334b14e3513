#include "verbs/faults.hpp"

namespace weft::verbs {
namespace {

fi_weft_error code_of(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_SUCCESS:
      return FI_WEFT_OK;
    case IBV_WC_WR_FLUSH_ERR:
      return FI_WEFT_E_FLUSHED;
    case IBV_WC_LOC_LEN_ERR:
      return FI_WEFT_E_LOCAL_LENGTH;
    case IBV_WC_LOC_QP_OP_ERR:
    case IBV_WC_LOC_EEC_OP_ERR:
      return FI_WEFT_E_LOCAL_OPERATION;
    case IBV_WC_LOC_PROT_ERR:
      return FI_WEFT_E_LOCAL_PROTECTION;
    case IBV_WC_LOC_ACCESS_ERR:
      return FI_WEFT_E_LOCAL_ACCESS;
    case IBV_WC_MW_BIND_ERR:
      return FI_WEFT_E_WINDOW_BIND;
    case IBV_WC_BAD_RESP_ERR:
      return FI_WEFT_E_BAD_RESPONSE;
    case IBV_WC_REM_INV_REQ_ERR:
    case IBV_WC_REM_INV_RD_REQ_ERR:
      return FI_WEFT_E_REMOTE_INVALID_REQUEST;
    case IBV_WC_REM_ACCESS_ERR:
      return FI_WEFT_E_REMOTE_ACCESS;
    case IBV_WC_REM_OP_ERR:
      return FI_WEFT_E_REMOTE_OPERATION;
    case IBV_WC_RETRY_EXC_ERR:
      return FI_WEFT_E_RETRIES_EXCEEDED;
    case IBV_WC_RNR_RETRY_EXC_ERR:
      return FI_WEFT_E_RNR_RETRIES_EXCEEDED;
    case IBV_WC_REM_ABORT_ERR:
      return FI_WEFT_E_REMOTE_ABORT;
    case IBV_WC_RESP_TIMEOUT_ERR:
      return FI_WEFT_E_RESPONSE_TIMEOUT;
    default:
      return FI_WEFT_E_TRANSPORT;  // Fatal and general errors, and transports we don't use.
  }
}

/// The reasons are those of the InfiniBand Architecture's REJ message. No user header has them.
fi_weft_error code_of_rejection(int reason) {
  constexpr int kNoQueuePair = 1;
  constexpr int kNoResources = 3;
  constexpr int kTimeout = 4;
  constexpr int kInvalidServiceId = 8;
  constexpr int kStaleConnection = 10;
  constexpr int kFirstPathReason = 12;
  constexpr int kLastPathReason = 26;
  constexpr int kConsumer = 28;
  if (reason >= kNoQueuePair && reason <= kNoResources) return FI_WEFT_E_REJECTED_RESOURCES;
  if (reason >= kFirstPathReason && reason <= kLastPathReason) return FI_WEFT_E_REJECTED_PATH;
  switch (reason) {
    case kTimeout:
      return FI_WEFT_E_REJECTED_TIMEOUT;
    case kInvalidServiceId:
      return FI_WEFT_E_NO_LISTENER;
    case kStaleConnection:
      return FI_WEFT_E_REJECTED_STALE;
    case kConsumer:
      return FI_WEFT_E_REJECTED;
    default:
      return FI_WEFT_E_REJECTED_OTHER;
  }
}

fi_weft_error code_of(rdma_cm_event_type event, int status) {
  switch (event) {
    case RDMA_CM_EVENT_ADDR_ERROR:
      return FI_WEFT_E_ADDRESS_UNRESOLVED;
    case RDMA_CM_EVENT_ROUTE_ERROR:
      return FI_WEFT_E_ROUTE_UNRESOLVED;
    case RDMA_CM_EVENT_CONNECT_ERROR:
      return FI_WEFT_E_CONNECT_FAILED;
    case RDMA_CM_EVENT_UNREACHABLE:
      return FI_WEFT_E_UNREACHABLE;
    case RDMA_CM_EVENT_REJECTED:
      return code_of_rejection(status);
    case RDMA_CM_EVENT_DISCONNECTED:
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
      return FI_WEFT_E_DISCONNECTED;
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      return FI_WEFT_E_DEVICE_REMOVED;
    case RDMA_CM_EVENT_MULTICAST_ERROR:
      return FI_WEFT_E_MULTICAST;
    case RDMA_CM_EVENT_ADDR_CHANGE:
      return FI_WEFT_E_ADDRESS_CHANGED;
    default:
      return FI_WEFT_E_CM_EVENT;  // Good news is a fault only where nobody waits for it.
  }
}

fi_weft_error code_of(ibv_event_type event) {
  switch (event) {
    case IBV_EVENT_CQ_ERR:
      return FI_WEFT_E_CQ_OVERRUN;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_WQ_FATAL:
      return FI_WEFT_E_QP_FATAL;
    case IBV_EVENT_QP_REQ_ERR:
      return FI_WEFT_E_QP_REQUEST;
    case IBV_EVENT_QP_ACCESS_ERR:
      return FI_WEFT_E_QP_ACCESS;
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_PATH_MIG:
    case IBV_EVENT_PATH_MIG_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      return FI_WEFT_E_QP_EVENT;
    case IBV_EVENT_DEVICE_FATAL:
      return FI_WEFT_E_DEVICE_FATAL;
    case IBV_EVENT_PORT_ERR:
      return FI_WEFT_E_PORT_DOWN;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
    case IBV_EVENT_GID_CHANGE:
      return FI_WEFT_E_PORT_CHANGED;
    case IBV_EVENT_SRQ_ERR:
      return FI_WEFT_E_SRQ_FATAL;
    case IBV_EVENT_SRQ_LIMIT_REACHED:
      return FI_WEFT_E_SRQ_LIMIT;
    default:
      return FI_WEFT_E_DEVICE_EVENT;
  }
}

}  // namespace

Error completion_error(const ibv_wc& completion) {
  return Error(code_of(completion.status), completion.vendor_err);
}

Error cm_error(rdma_cm_event_type event, int status) {
  const fi_weft_error code = code_of(event, status);
  return Error(code, code == FI_WEFT_E_REJECTED ? 0 : static_cast<uint32_t>(status));
}

Error device_error(ibv_event_type event) { return Error(code_of(event), event); }

}  // namespace weft::verbs
