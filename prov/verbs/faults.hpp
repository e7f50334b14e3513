// From what the device and rdma_cm report to an Error.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "base/error.hpp"

namespace weft::verbs {

Error completion_error(const ibv_wc& completion);
/// With RDMA_CM_EVENT_REJECTED, `status` is the InfiniBand CM's reject reason.
Error cm_error(rdma_cm_event_type event, int status);
Error device_error(ibv_event_type event);

}  // namespace weft::verbs
