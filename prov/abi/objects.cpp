#include "abi/objects.hpp"

#include <cstdio>

#include "base/log.hpp"
#include "object/error_data.hpp"

namespace weft::abi {

int open_no_extension(fid_t /*handle*/, const char* name, uint64_t /*flags*/, void** /*ops*/,
                      void* /*context*/) {
  WEFT_INFO("weft has no extension \"%s\"", name != nullptr ? name : "");
  return -FI_ENOSYS;
}

const char* error_text(int prov_errno, const void* error_data, char* buffer, size_t length) {
  thread_local Text text;
  text = explain(prov_errno, may_have_stray_data(prov_errno) ? nullptr : error_data);
  if (buffer == nullptr || length == 0) return text.c_str();
  snprintf(buffer, length, "%s", text.c_str());
  return buffer;
}

}  // namespace weft::abi
