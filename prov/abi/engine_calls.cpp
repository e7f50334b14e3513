// The message calls with the engine's fast path inlined.
#include "abi/fast_calls.hpp"
#include "abi/transfers.hpp"
#include "endpoint/engine.hpp"

namespace weft::abi {

void install_engine_calls(EndpointHandle& handle) {
  install_fast_messages<EngineContext>(handle);
  install_fast_tagged<EngineContext>(handle);
}

}  // namespace weft::abi
