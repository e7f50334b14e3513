#include "transport/rc/path_cache.hpp"

#include <endian.h>

#include <new>

#include "verbs/port.hpp"

namespace weft::rc {

Result<> PathCache::resolve(verbs::CmId& id) {
  const auto found = paths_.find(id.peer_address().with_port(0));
  return found != paths_.end() ? id.use_path(found->second) : id.resolve_route();
}

bool PathCache::keep(const verbs::CmId& id) try {
  std::optional<ibv_path_data> path = id.path();
  if (!path || domain_.port(rail_).attributes.link_layer != IBV_LINK_LAYER_INFINIBAND) return true;
  const __be16 resolved = path->path.qosclass_sl;
  if (const std::optional<size_t> level = domain_.settings().service_level)
    path->path.qosclass_sl = htobe16(static_cast<uint16_t>(*level));
  paths_.try_emplace(id.peer_address().with_port(0), *path);
  return path->path.qosclass_sl == resolved;
} catch (const std::bad_alloc&) {
  return true;  // The subnet manager's service level works too.
}

}  // namespace weft::rc
