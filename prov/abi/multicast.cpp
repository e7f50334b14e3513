#include "abi/multicast.hpp"

#include "abi/objects.hpp"
#include "endpoint/datagram_endpoint.hpp"

namespace weft::abi {
namespace {

int close_group(fid_t handle) {
  auto& group = object_of<MulticastGroup>(*handle);
  const ControlCall call(group.domain());
  delete &group;
  return 0;
}

constinit fi_ops group_fid_table = fid_table(close_group);

}  // namespace

int join(fid_ep* ep, const void* address, uint64_t flags, fid_mc** joined, void* context) {
  return at_boundary([&]() -> Result<> {
    // fi_join_collective comes here too, and its address is of another kind.
    if ((flags & FI_COLLECTIVE) != 0) return refuse(FI_ENOSYS, "weft has no collectives");
    WEFT_TRY(require("fi_join", address, joined));
    Endpoint& endpoint = *static_cast<EndpointHandle*>(ep)->endpoint;
    const Address group = WEFT_TRY(Address::from(address)).unmapped();
    const ControlCall call(endpoint.domain());
    *joined =
        WEFT_TRY(MulticastGroup::join(endpoint, group, flags, group_fid_table, context)).release();
    return {};
  });
}

}  // namespace weft::abi
