#include "base/check.hpp"

#include "base/log.hpp"

namespace weft {

Failure call_failed(fi_weft_error call, int error_number) {
  const Error error(call, static_cast<uint32_t>(error_number));
  WEFT_WARN("%s", error.sentence().c_str());
  return fail(error);
}

}  // namespace weft
