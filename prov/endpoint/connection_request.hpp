// A request that a passive endpoint has reported, and the application has yet to answer.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <vector>

#include "verbs/cm_id.hpp"

namespace weft {

class Fabric;

/// What a MSG endpoint gets from `fi_info::handle`.
struct Inheritance {
  /// Has no handler. Empty if there was no handle.
  verbs::CmId id;
  /// False if the handle was a passive endpoint, whose bound id this is.
  bool is_request = false;
  rdma_conn_param parameters = {};
  /// As it came from the wire.
  std::vector<std::byte> private_data;
};

/// Takes over the request or passive endpoint that `info.handle` names, if any. Refuses one of
/// another fabric or protocol, and one that has been answered or withdrawn.
Result<Inheritance> inherit(Fabric& fabric, const fi_info& info);

}  // namespace weft
