// Opens the endpoints that run on the engine.
#pragma once

#include <memory>

#include "endpoint/endpoint.hpp"

namespace weft {

Result<std::unique_ptr<Endpoint>> open_rdm_endpoint(Domain& domain, const fi_info& info,
                                                    void* context);
/// A MSG endpoint of FI_WEFT_PROTO_ENGINE.
Result<std::unique_ptr<Endpoint>> open_connected_endpoint(Domain& domain, const fi_info& info,
                                                          void* context);
Result<std::unique_ptr<Endpoint>> open_scalable_endpoint(Domain& domain, const fi_info& info,
                                                         void* context);
/// What a shared receive context holds.
Result<std::shared_ptr<DataPath>> open_shared_engine(Domain& domain, const fi_info& info);

}  // namespace weft
