// The RDM endpoint: one context, which can reach every peer in its AV.
#include "endpoint/engine_endpoints.hpp"
#include "endpoint/listening_endpoint.hpp"

namespace weft {
namespace {

class RdmEndpoint final : public SingleEndpoint {
 public:
  RdmEndpoint(Domain& domain, const fi_info& info, void* context)
      : SingleEndpoint(domain, info, context) {}

 private:
  Result<Started> start() override {
    if (!bindings_.addresses) return refuse(FI_ENOAV, "an RDM endpoint needs an AV");
    return start_context(nullptr);
  }
};

}  // namespace

Result<std::unique_ptr<Endpoint>> open_rdm_endpoint(Domain& domain, const fi_info& info,
                                                    void* context) {
  return std::make_unique<RdmEndpoint>(domain, info, context);
}

}  // namespace weft
