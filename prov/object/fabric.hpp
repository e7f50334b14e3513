// The fabric: the settings that it was opened under, and the event thread.
#pragma once

#include <rdma/fabric.h>

#include <memory>

#include "base/error.hpp"
#include "base/settings.hpp"
#include "object/object.hpp"

namespace weft {

namespace verbs {
class EventThread;
}

// Each object derives from its libfabric structure, so static_cast leads from one to the other.
// Its constructor sets `fid.fclass` and `fid.context`, and abi/ sets the tables.

class Fabric : public fid_fabric, public Object {
 public:
  using Fid = fid_fabric;

  static Result<std::unique_ptr<Fabric>> open(const fi_fabric_attr& attributes, void* context);
  /// A fabric without an event thread, which is enough for a domain without a device.
  Fabric(const Settings& settings, uint32_t version)
      : fid_fabric(), settings_(settings), version_(version) {}

  const Settings& settings() const { return settings_; }
  verbs::EventThread& events() const { return *events_; }
  /// The API version that the application asked for.
  uint32_t version() const { return version_; }

 private:
  Settings settings_;
  uint32_t version_;
  std::shared_ptr<verbs::EventThread> events_;
};

}  // namespace weft
