// The message calls with the engine's fast path inlined.
#include "abi/fast_calls.hpp"
#include "abi/transfers.hpp"
#include "endpoint/rc_worker.hpp"

namespace weft::abi {

void install_engine_calls(EndpointHandle& handle) {
  install_fast_messages<RcContext>(handle);
  install_fast_tagged<RcContext>(handle);
}

}  // namespace weft::abi
