// The plug-in's entry point.
#include "abi/boundary.hpp"
#include "abi/fabric.hpp"
#include "abi/objects.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "info/getinfo.hpp"
#include "object/exit_hook.hpp"

namespace weft::abi {
namespace {

/// The port of the open domain in the hints, if there is one. Only abi/ can tell whose a handle is.
Result<const verbs::Port*> hinted_port(const fi_info* hints) {
  if (hints == nullptr) return nullptr;
  fid_fabric* fabric = hints->fabric_attr != nullptr ? hints->fabric_attr->fabric : nullptr;
  fid_domain* domain = hints->domain_attr != nullptr ? hints->domain_attr->domain : nullptr;
  if ((fabric != nullptr && !is_ours(&fabric->fid)) ||
      (domain != nullptr && !is_ours(&domain->fid))) {
    WEFT_INFO("declined the open fabric or domain in the hints: it is another provider's");
    return fail(Error::refusal(FI_ENODATA));
  }
  return domain != nullptr ? &static_cast<Domain*>(domain)->port() : nullptr;
}

int get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
             const fi_info* hints, fi_info** list) {
  return at_boundary([&]() -> Result<> {
    const verbs::Port* port = WEFT_TRY(hinted_port(hints));
    *list = WEFT_TRY(info::get_info(version, node, service, flags, hints, port)).release();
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
  provider.cleanup = weft::ExitHook::run_all;
  weft::Settings::define();
  return &provider;
}
