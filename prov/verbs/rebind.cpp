#include "verbs/rebind.hpp"

namespace weft::verbs {

Result<> rebind(CmId& id, EventThread& thread, const Address& address, rdma_port_space space) {
  if (id) {
    const Address held = id.local_address();
    if (held == address) return {};
    if (held.port() == address.port() && (held.is_wildcard() || address.is_wildcard())) id.reset();
  }
  CmId fresh = WEFT_TRY(CmId::create(thread, nullptr, space));
  WEFT_TRY(fresh.bind(address));
  id = std::move(fresh);
  return {};
}

}  // namespace weft::verbs
