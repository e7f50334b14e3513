// The message calls with the engine's fast path inlined.
#include "abi/fast_calls.hpp"
#include "abi/transfers.hpp"
#include "engine/fast_path.hpp"

namespace weft::abi {

void install_engine_calls(EndpointHandle& handle) {
  install_fast_messages<engine::Station>(handle);
  install_fast_tagged<engine::Station>(handle);
}

}  // namespace weft::abi
