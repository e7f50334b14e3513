// The plug-in's entry point.
#include "abi/boundary.hpp"
#include "abi/fabric.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "endpoint/engine_endpoints.hpp"
#include "info/getinfo.hpp"

namespace weft::abi {
namespace {

int get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
             const fi_info* hints, fi_info** list) {
  return at_boundary([&]() -> Result<> {
    *list = WEFT_TRY(info::get_info(version, node, service, flags, hints)).release();
    return {};
  });
}

}  // namespace
}  // namespace weft::abi

// libfabric calls this whether or not anyone wants weft, so it touches no device.
extern "C" [[gnu::visibility("default")]] fi_provider* fi_prov_ini() {
  using weft::provider;
  // Applications that ask for a newer API than this would never be shown to us.
  provider.fi_version = fi_version();
  provider.getinfo = weft::abi::get_info;
  provider.fabric = weft::abi::open_fabric;
  provider.cleanup = weft::flush_engine_endpoints;
  weft::Settings::define();
  return &provider;
}
