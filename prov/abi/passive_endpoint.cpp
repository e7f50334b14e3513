#include "abi/passive_endpoint.hpp"

#include <rdma/fi_cm.h>

#include "abi/endpoint.hpp"
#include "abi/objects.hpp"
#include "endpoint/passive_endpoint.hpp"

namespace weft::abi {
namespace {

PassiveEndpoint& passive(fid_t handle) { return object_of<PassiveEndpoint>(*handle); }

int close_passive(fid_t handle) {
  delete &passive(handle);
  return 0;
}

int bind_passive(fid_t handle, fid_t other, uint64_t flags) {
  return at_boundary([&]() -> Result<> {
    if (other == nullptr || other->fclass != FI_CLASS_EQ)
      return invalid("a passive endpoint binds only to an event queue");
    if (!is_ours(other)) return invalid("the event queue belongs to another fabric's provider");
    return passive(handle).bind(object_of<EventQueue>(*other), flags);
  });
}

int control_passive(fid_t handle, int command, void* argument) {
  return at_boundary([&]() -> Result<> {
    if (command != FI_BACKLOG)
      return refuse(FI_ENOSYS, "a passive endpoint has no fi_control command %d", command);
    WEFT_TRY(require("fi_control", argument));
    return passive(handle).set_backlog(*static_cast<const int*>(argument));
  });
}

int get_passive_option(fid_t handle, int level, int name, void* value, size_t* length) {
  return at_boundary([&]() -> Result<> {
    if (level != FI_OPT_ENDPOINT || name != FI_OPT_CM_DATA_SIZE)
      return refuse(FI_ENOPROTOOPT, "a passive endpoint's one option is FI_OPT_CM_DATA_SIZE");
    WEFT_TRY(require("fi_getopt", value, length));
    return give_size(passive(handle).connection_data_limit(), value, length);
  });
}

int set_passive_option(fid_t /*handle*/, int /*level*/, int /*name*/, const void* /*value*/,
                       size_t /*length*/) {
  return code_of(Result<>(refuse(FI_ENOPROTOOPT, "a passive endpoint has no option to set")));
}

int set_passive_name(fid_t handle, void* address, size_t length) {
  return at_boundary([&]() -> Result<> {
    return passive(handle).set_name(WEFT_TRY(Address::from(address, length)));
  });
}

int get_passive_name(fid_t handle, void* buffer, size_t* length) {
  return at_boundary(
      [&]() -> Result<> { return copy_out(WEFT_TRY(passive(handle).name()), buffer, length); });
}

int start_listening(fid_pep* pep) {
  return at_boundary([&] { return passive(&pep->fid).listen(); });
}

int reject(fid_pep* pep, fid_t request, const void* data, size_t length) {
  return at_boundary([&]() -> Result<> {
    if (length != 0) WEFT_TRY(require("fi_reject", data));
    return passive(&pep->fid).reject(request, {static_cast<const std::byte*>(data), length});
  });
}

constinit fi_ops passive_fid_table = fid_table(close_passive, bind_passive, control_passive);

constinit auto passive_table = with_xpu_slot(fi_ops_ep{
    .size = sizeof(fi_ops_ep),
    .cancel = kNotImplemented,
    .getopt = get_passive_option,
    .setopt = set_passive_option,
    .tx_ctx = kNotImplemented,
    .rx_ctx = kNotImplemented,
    .rx_size_left = kNotImplemented,
    .tx_size_left = kNotImplemented,
});

constinit fi_ops_cm passive_connection_table = {
    .size = sizeof(fi_ops_cm),
    .setname = set_passive_name,
    .getname = get_passive_name,
    .getpeer = kNotImplemented,
    .connect = kNotImplemented,
    .listen = start_listening,
    .accept = kNotImplemented,
    .reject = reject,
    .shutdown = kNotImplemented,
    .join = kNotImplemented,
};

}  // namespace

int open_passive_endpoint(fid_fabric* fabric, fi_info* info, fid_pep** opened, void* context) {
  return at_boundary([&]() -> Result<> {
    WEFT_TRY(require("fi_passive_ep", info, opened));
    auto endpoint = WEFT_TRY(PassiveEndpoint::open(static_cast<Fabric&>(*fabric), *info, context));
    endpoint->fid.ops = &passive_fid_table;
    endpoint->ops = &passive_table.ops;
    endpoint->cm = &passive_connection_table;
    *opened = endpoint.release();
    return {};
  });
}

}  // namespace weft::abi
