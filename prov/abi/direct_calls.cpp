// The message calls with the direct path inlined.
#include "abi/fast_calls.hpp"
#include "abi/transfers.hpp"
#include "direct/path.hpp"

namespace weft::abi {

void install_direct_calls(EndpointHandle& handle) { install_fast_messages<direct::Path>(handle); }

}  // namespace weft::abi
