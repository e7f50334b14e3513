#include "endpoint/engine.hpp"

namespace weft {

// A thousand peers should cost well under the buffers that they share.
static_assert(sizeof(protocol::Peer) + sizeof(rc::Lane) + sizeof(rc::Link) <= 1536);

Result<std::shared_ptr<EngineWorker>> EngineWorker::open(Domain& domain, Shape shape) {
  // Under a low lock limit it makes do with fewer buffers.
  for (uint32_t depth = rc::Geometry::wanted_depth(domain, shape.has_single_peer);;) {
    auto worker = std::make_shared<EngineWorker>(
        domain, shape.is_directed, rc::Geometry(domain, depth, shape.has_single_peer));
    const std::optional<uint32_t> smaller = WEFT_TRY(worker->interface_.pin_buffers());
    if (smaller) {
      depth = *smaller;
      continue;
    }
    WEFT_TRY(worker->interface_.start<protocol::Peer>());
    if (shape.shares_memory) worker->local_.open();
    return worker;
  }
}

void EngineWorker::progress() noexcept {
  if (interface_.is_calm()) return interface_.poll<protocol::Peer>();
  interface_.has_busy_guest() ? progress_both() : progress_device();
}

void EngineWorker::progress_device() noexcept { interface_.progress<protocol::Peer>(); }

void EngineWorker::progress_both() noexcept {
  local_.poll<protocol::Peer>();
  if (interface_.needs_progress()) progress_device();
}

// The device's interface comes first, since it reads the mail of both.
bool EngineWorker::arm() noexcept {
  const bool is_idle = interface_.arm();
  return local_.arm<protocol::Peer>() && is_idle;
}

}  // namespace weft
