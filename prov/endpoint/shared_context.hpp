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

  Result<> get_option(int name, void* value, size_t* length) const override;
  Result<> set_option(int name, const void* value, size_t length) override;

 private:
  SharedReceive(Domain& domain, const fi_info& info, void* context)
      : Endpoint(domain, info, FI_CLASS_SRX_CTX, context) {}

  Result<Started> start() override { return Started{shared_path_.get()}; }

  std::shared_ptr<DataPath> shared_path_;
};

/// The shared contexts that an endpoint is bound to.
class SharedContexts {
 public:
  Result<> bind(Endpoint& endpoint, ::fid& context);
  /// Refuses an endpoint that asked for a shared receive context, and has none.
  Result<> check(const fi_info& info) const;

  /// Null unless a receive context is bound.
  std::shared_ptr<DataPath> receive_path() const {
    return receiver_ ? receiver_->shared_path() : nullptr;
  }

 private:
  Ref<SharedTransmit> transmitter_;
  Ref<SharedReceive> receiver_;
};

}  // namespace weft
