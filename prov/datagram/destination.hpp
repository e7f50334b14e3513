// Where a datagram goes.
#pragma once

#include <rdma/rdma_cma.h>

#include <boost/smart_ptr/intrusive_ptr.hpp>
#include <boost/smart_ptr/intrusive_ref_counter.hpp>

#include "base/check.hpp"
#include "verbs/resources.hpp"

namespace weft::datagram {

/// Each send holds a reference, as the device reads the handle until the send has completed. The
/// count changes only under the endpoint's lock.
struct Destination : boost::intrusive_ref_counter<Destination, boost::thread_unsafe_counter> {
  using Shared = boost::intrusive_ptr<Destination>;

  /// From rdma_cm's answer to a lookup or a join.
  static Result<Shared> create(ibv_pd* domain, rdma_ud_param answer) {
    Shared created(new Destination);
    created->handle.reset(
        WEFT_TRY(check_pointer(FI_WEFT_E_CREATE_AH, ibv_create_ah(domain, &answer.ah_attr))));
    created->queue_pair = answer.qp_num;
    created->queue_key = answer.qkey;
    return created;
  }

  verbs::Owned<ibv_ah> handle;
  uint32_t queue_pair = 0;
  uint32_t queue_key = 0;
};

}  // namespace weft::datagram
