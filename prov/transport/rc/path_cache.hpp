// The InfiniBand paths that an endpoint has resolved from one rail. Each look-up is a query to the
// subnet manager, and all the ranks of a host have the same answer.
#pragma once

#include <map>

#include "object/domain.hpp"
#include "verbs/cm_id.hpp"

namespace weft::rc {

/// Used under the control mutex. It holds nothing on Ethernet, where routes cost no query.
class PathCache {
 public:
  PathCache(const Domain& domain, uint8_t rail) : domain_(domain), rail_(rail) {}

  /// Starts finding the route of an id whose address has been resolved.
  Result<> resolve(verbs::CmId& id);
  /// Keeps the id's route. False if that lacks FI_WEFT_SERVICE_LEVEL, which the next id will have:
  /// rdma_cm can't change a route.
  bool keep(const verbs::CmId& id);
  /// The path may have changed. False if none was kept.
  bool forget(const Address& peer) { return paths_.erase(peer.with_port(0)) != 0; }

 private:
  const Domain& domain_;
  uint8_t rail_;
  std::map<Address, ibv_path_data> paths_;
};

}  // namespace weft::rc
