#include "object/fabric.hpp"

#include "verbs/event_thread.hpp"

namespace weft {

Result<std::unique_ptr<Fabric>> Fabric::open(const fi_fabric_attr& attributes, void* context) {
  auto fabric = std::make_unique<Fabric>(Settings::load(), attributes.api_version);
  fabric->fid = {.fclass = FI_CLASS_FABRIC, .context = context};
  fabric->events_ = WEFT_TRY(verbs::EventThread::shared());
  return fabric;
}

}  // namespace weft
