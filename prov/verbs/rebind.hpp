// Giving an endpoint its address, or another one: an rdma_cm id can be bound only once.
#pragma once

#include "verbs/cm_id.hpp"

namespace weft::verbs {

/// Makes `id`, which may be empty, one that is bound to `address` and has no handler. After a
/// failure `id` is as it was, or empty if it had to give up its port for the attempt.
Result<> rebind(CmId& id, EventThread& thread, const Address& address,
                rdma_port_space space = RDMA_PS_TCP);

}  // namespace weft::verbs
