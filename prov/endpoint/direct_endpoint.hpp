// A MSG endpoint that maps onto one queue pair, and speaks FI_PROTO_RDMA_CM_IB_RC.
#pragma once

#include "endpoint/endpoint.hpp"

namespace weft {

Result<std::unique_ptr<Endpoint>> open_direct_endpoint(Domain& domain, const fi_info& info,
                                                       void* context);

}  // namespace weft
