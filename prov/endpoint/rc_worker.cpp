#include "endpoint/rc_worker.hpp"

namespace weft {

// A thousand peers should cost well under the buffers that they share.
static_assert(sizeof(protocol::Peer) + sizeof(rc::Lane) + sizeof(rc::Link) <= 1408);

Result<std::shared_ptr<RcWorker>> RcWorker::open(Domain& domain, Shape shape) {
  // Under a low lock limit it makes do with fewer buffers.
  for (uint32_t depth = rc::Geometry::wanted_depth(domain, shape.has_single_peer);;) {
    auto worker = std::make_shared<RcWorker>(domain, shape.is_directed,
                                             rc::Geometry(domain, depth, shape.has_single_peer));
    const std::optional<uint32_t> smaller = WEFT_TRY(worker->interface_.pin_buffers());
    if (smaller) {
      depth = *smaller;
      continue;
    }
    WEFT_TRY(worker->interface_.start<protocol::Peer>());
    return worker;
  }
}

void RcWorker::progress() noexcept { interface_.progress<protocol::Peer>(); }

}  // namespace weft
