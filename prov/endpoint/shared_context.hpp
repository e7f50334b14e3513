// The transmit and receive contexts that several endpoints share.
#pragma once

#include <memory>

#include "endpoint/endpoint.hpp"

namespace weft {

/// Only a token: each endpoint keeps its own send queues.
class SharedTransmit : public fid_stx, public Object {
 public:
  using Fid = fid_stx;

  SharedTransmit(Domain& domain, void* context);

  Domain& domain() const { return *domain_; }

 private:
  Ref<Domain> domain_;
};

/// Takes receives from the moment it is opened. They complete at the endpoint that gets the
/// message.
class SharedReceive : public Endpoint {
 public:
  using PathFactory = Result<std::shared_ptr<DataPath>> (*)(Domain&, const fi_info&);

  /// Its info() is the domain's, with `attributes` if there are any.
  static Result<std::unique_ptr<Endpoint>> open(Domain& domain, const fi_rx_attr* attributes,
                                                PathFactory open_path, void* context);

  const std::shared_ptr<DataPath>& shared_path() const { return shared_path_; }

 private:
  SharedReceive(Domain& domain, const fi_info& info, void* context)
      : Endpoint(domain, info, FI_CLASS_SRX_CTX, context) {}

  Result<Started> start() override { return Started{shared_path_.get()}; }

  std::shared_ptr<DataPath> shared_path_;
};

}  // namespace weft
