// A DGRAM endpoint, with its multicast groups and its shared receive context.
#pragma once

#include <rdma/fi_cm.h>

#include "endpoint/endpoint.hpp"

namespace weft {

Result<std::unique_ptr<Endpoint>> open_datagram_endpoint(Domain& domain, const fi_info& info,
                                                         void* context);

Result<std::shared_ptr<DataPath>> open_shared_datagram_receiver(Domain& domain,
                                                                const fi_info& info);

/// What fi_join returns. Made and destroyed under the control lock.
class MulticastGroup : public fid_mc, Immovable {
 public:
  using Fid = fid_mc;

  /// Its event may be read at once, so `calls` are in place before the join starts.
  static Result<std::unique_ptr<MulticastGroup>> join(Endpoint& endpoint, const Address& group,
                                                      uint64_t flags, fi_ops& calls, void* context);
  ~MulticastGroup();

  Domain& domain() const { return endpoint_->domain(); }

 private:
  MulticastGroup(Endpoint& endpoint, fi_ops& calls, void* context);

  Ref<Endpoint> endpoint_;
};

}  // namespace weft
