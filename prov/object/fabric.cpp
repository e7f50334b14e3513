#include "object/fabric.hpp"

#include "verbs/event_thread.hpp"

namespace weft {

Result<std::unique_ptr<Fabric>> Fabric::open(const fi_fabric_attr& attributes, void* context) {
  auto fabric = std::make_unique<Fabric>();
  fabric->fid = {.fclass = FI_CLASS_FABRIC, .context = context};
  fabric->settings_ = Settings::load();
  fabric->version_ = attributes.api_version;
  fabric->events_ = WEFT_TRY(verbs::EventThread::shared());
  return fabric;
}

}  // namespace weft
