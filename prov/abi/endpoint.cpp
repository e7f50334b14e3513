#include "abi/endpoint.hpp"

#include <rdma/fi_cm.h>

#include <cinttypes>

#include "abi/multicast.hpp"
#include "abi/objects.hpp"
#include "abi/transfers.hpp"
#include "object/exit_hook.hpp"
#include "object/trigger_source.hpp"

namespace weft::abi {
namespace {

/// Runs `body(Endpoint&)`, or `body(Endpoint&, Domain::Guard&)`, as a control call.
template <typename Body>
int on_endpoint(::fid& handle, const Body& body) {
  return at_boundary([&]() -> Result<> {
    Endpoint& endpoint = *object_of<EndpointHandle>(handle).endpoint;
    ControlCall call(endpoint.domain());
    if constexpr (requires { body(endpoint); }) {
      return body(endpoint);
    } else {
      return body(endpoint, call.guard());
    }
  });
}

int close_endpoint(fid_t handle) {
  const auto permit = ExitHook::permit_closing();
  return on_endpoint(*handle, [&](Endpoint& endpoint, Domain::Guard& guard) -> Result<> {
    if (handle != &endpoint.fid) {
      endpoint.close_alias(object_of<EndpointHandle>(*handle));
      return {};
    }
    if (!endpoint.aliases().empty()) return refuse(FI_EBUSY, "the endpoint has an open alias");
    WEFT_TRY(require_unreferenced(endpoint, "endpoint"));
    endpoint.trigger_source().drop_all();
    endpoint.finish(guard);
    delete &endpoint;
    return {};
  });
}

int bind_endpoint(fid_t handle, fid_t other, uint64_t flags) {
  return on_endpoint(*handle, [&](Endpoint& endpoint) -> Result<> {
    if (!is_ours(other)) return invalid("only weft's objects can be bound to its endpoints");
    return endpoint.bind(*other, flags);
  });
}

Result<> enable(Endpoint& endpoint) {
  if (endpoint.is_enabled()) return {};
  WEFT_TRY(endpoint.enable());
  install_transfer_tables(endpoint);
  for (const auto& alias : endpoint.aliases()) install_transfer_tables(*alias);
  return {};
}

Result<> open_alias(const EndpointHandle& original, const struct fi_alias& request) {
  WEFT_TRY(require("fi_ep_alias", request.fid));
  EndpointHandle* alias = WEFT_TRY(original.endpoint->open_alias(original, request.flags));
  install_transfer_tables(*alias);
  *request.fid = &alias->fid;
  return {};
}

int control_endpoint(fid_t target, int command, void* argument) {
  return on_endpoint(*target, [&](Endpoint& endpoint) -> Result<> {
    auto& handle = object_of<EndpointHandle>(*target);
    if (command == FI_ENABLE) return enable(endpoint);
    if (command != FI_ALIAS && command != FI_GETOPSFLAG && command != FI_SETOPSFLAG)
      return refuse(FI_ENOSYS, "an endpoint has no fi_control command %d", command);
    WEFT_TRY(require("fi_control", argument));
    if (command == FI_ALIAS) return open_alias(handle, *static_cast<struct fi_alias*>(argument));
    uint64_t& flags = *static_cast<uint64_t*>(argument);
    if (command == FI_GETOPSFLAG) return endpoint.get_flags(handle, flags);
    WEFT_TRY(endpoint.set_flags(handle, flags));
    install_transfer_tables(handle);
    return {};
  });
}

ssize_t cancel(fid_t handle, void* context) {
  return at_boundary([&] {
    Endpoint& endpoint = *object_of<EndpointHandle>(*handle).endpoint;
    const GroupGuard guard(endpoint.lock());
    return endpoint.cancel_operation(context);
  });
}

Result<> check_level(int level) {
  if (level != FI_OPT_ENDPOINT) return refuse(FI_ENOPROTOOPT, "option level %d is unknown", level);
  return {};
}

int get_option(fid_t handle, int level, int name, void* value, size_t* length) {
  return on_endpoint(*handle, [&](const Endpoint& endpoint) -> Result<> {
    WEFT_TRY(check_level(level));
    WEFT_TRY(require("fi_getopt", value, length));
    return endpoint.get_option(name, value, length);
  });
}

int set_option(fid_t handle, int level, int name, const void* value, size_t length) {
  return on_endpoint(*handle, [&](Endpoint& endpoint) -> Result<> {
    WEFT_TRY(check_level(level));
    WEFT_TRY(require("fi_setopt", value));
    return endpoint.set_option(name, value, length);
  });
}

/// Only the capabilities and flags can differ from the scalable endpoint's. What the context really
/// has goes back into `attributes`.
template <uint64_t kDirection, auto kUsual, typename Attributes>
int open_context(fid_ep* scalable, int index, Attributes* attributes, fid_ep** opened,
                 void* context) {
  return on_endpoint(scalable->fid, [&](Endpoint& endpoint) -> Result<> {
    WEFT_TRY(require("fi_tx_context or fi_rx_context", opened));
    const Attributes& usual = *(endpoint.info().*kUsual);
    const Attributes& wanted = attributes != nullptr ? *attributes : usual;
    WEFT_TRY(check_op_flags(wanted.op_flags));
    const uint64_t capabilities = wanted.caps != 0 ? wanted.caps : usual.caps;
    *opened = publish(
        WEFT_TRY(endpoint.open_context(kDirection, index, capabilities, wanted.op_flags, context)));
    if (attributes != nullptr) {
      const uint64_t op_flags = std::exchange(*attributes, usual).op_flags;
      attributes->caps = capabilities;
      attributes->op_flags = op_flags;
    }
    return {};
  });
}

int set_name(fid_t handle, void* address, size_t length) {
  return on_endpoint(*handle, [&](Endpoint& endpoint) -> Result<> {
    return endpoint.set_name(WEFT_TRY(Address::from(address, length)));
  });
}

int get_name(fid_t handle, void* buffer, size_t* length) {
  return on_endpoint(*handle, [&](Endpoint& endpoint) -> Result<> {
    return copy_out(WEFT_TRY(endpoint.name()), buffer, length);
  });
}

int get_peer(fid_ep* handle, void* buffer, size_t* length) {
  return on_endpoint(handle->fid, [&](const Endpoint& endpoint) -> Result<> {
    return copy_out(WEFT_TRY(endpoint.peer()), buffer, length);
  });
}

/// What fi_connect and fi_accept do first. Gives their private data.
Result<std::span<const std::byte>> prepare_connection(Endpoint& endpoint, const void* data,
                                                      size_t length) {
  if (endpoint.info().ep_attr->type != FI_EP_MSG)
    return refuse(FI_ENOSYS, "only MSG endpoints connect and accept");
  if (length != 0) WEFT_TRY(require("fi_connect or fi_accept", data));
  WEFT_TRY(enable(endpoint));
  return std::span(static_cast<const std::byte*>(data), length);
}

int connect_endpoint(fid_ep* handle, const void* address, const void* data, size_t length) {
  return on_endpoint(handle->fid, [&](Endpoint& endpoint) -> Result<> {
    const fi_info& info = endpoint.info();
    const Address given =
        WEFT_TRY(address != nullptr ? Address::from(address)
                                    : Address::from(info.dest_addr, info.dest_addrlen));
    const Address peer = WEFT_TRY(endpoint.meaning_of(given));
    return endpoint.connect(peer, WEFT_TRY(prepare_connection(endpoint, data, length)));
  });
}

int accept_request(fid_ep* handle, const void* data, size_t length) {
  return on_endpoint(handle->fid, [&](Endpoint& endpoint) -> Result<> {
    return endpoint.accept(WEFT_TRY(prepare_connection(endpoint, data, length)));
  });
}

int shut_down(fid_ep* handle, uint64_t flags) {
  return on_endpoint(handle->fid, [&](Endpoint& endpoint, Domain::Guard& guard) -> Result<> {
    if (flags != 0) return refuse(FI_EBADFLAGS, "fi_shutdown takes no flags");
    return endpoint.shutdown(guard);
  });
}

constinit fi_ops endpoint_fid_table = fid_table(close_endpoint, bind_endpoint, control_endpoint);

constinit auto endpoint_table = with_xpu_slot(fi_ops_ep{
    .size = sizeof(fi_ops_ep),
    .cancel = cancel,
    .getopt = get_option,
    .setopt = set_option,
    .tx_ctx = open_context<FI_TRANSMIT, &fi_info::tx_attr>,
    .rx_ctx = open_context<FI_RECV, &fi_info::rx_attr>,
    .rx_size_left = kNotImplemented,
    .tx_size_left = kNotImplemented,
});

constinit fi_ops_cm connection_table = {
    .size = sizeof(fi_ops_cm),
    .setname = set_name,
    .getname = get_name,
    .getpeer = get_peer,
    .connect = connect_endpoint,
    .listen = kNotImplemented,
    .accept = accept_request,
    .reject = kNotImplemented,
    .shutdown = shut_down,
    .join = join,
};

}  // namespace

Result<> copy_out(const Address& address, void* buffer, size_t* length) {
  WEFT_TRY(require("fi_getname or fi_getpeer", length));
  // No warning: this is how applications ask for the length.
  if (!address.copy_to(buffer, length)) return fail(Error::refusal(FI_ETOOSMALL));
  return {};
}

Result<> check_op_flags(uint64_t flags) {
  constexpr uint64_t kKnown = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE |
                              FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MULTI_RECV |
                              FI_MULTICAST | FI_TRIGGER | FI_FENCE | FI_REMOTE_CQ_DATA | kKindFlags;
  if (const uint64_t unknown = flags & ~kKnown)
    return refuse(FI_EBADFLAGS, "weft has no op_flags %#" PRIx64, unknown);
  return {};
}

fid_ep* publish(std::unique_ptr<Endpoint> endpoint) {
  endpoint->fid.ops = &endpoint_fid_table;
  endpoint->ops = &endpoint_table.ops;
  endpoint->cm = &connection_table;
  install_transfer_tables(*endpoint);
  return endpoint.release();
}

}  // namespace weft::abi
