#include "endpoint/shared_context.hpp"

#include <cinttypes>

namespace weft {

SharedTransmit::SharedTransmit(Domain& domain, void* context) : fid_stx(), domain_(domain) {
  fid = {.fclass = FI_CLASS_STX_CTX, .context = context};
}

Result<std::unique_ptr<Endpoint>> SharedReceive::open(Domain& domain, const fi_rx_attr* attributes,
                                                      PathFactory open_path, void* context) {
  fi_info info = domain.info();
  const fi_rx_attr& usual = *info.rx_attr;
  fi_rx_attr receive = attributes != nullptr ? *attributes : usual;
  if (receive.caps == 0) receive.caps = usual.caps;
  if (const uint64_t extra = receive.caps & ~(info.caps | usual.caps))
    return invalid("the domain was opened without the capabilities %#" PRIx64, extra);
  if (const uint64_t unknown = receive.op_flags & ~(FI_COMPLETION | FI_MULTI_RECV))
    return refuse(FI_EBADFLAGS, "%#" PRIx64 " can't be default receive flags", unknown);
  if (receive.iov_limit > kIovLimit) return invalid("iov_limit can be at most %zu", kIovLimit);
  info.rx_attr = &receive;

  std::unique_ptr<SharedReceive> shared(new SharedReceive(domain, info, context));
  shared->shared_path_ = WEFT_TRY(open_path(domain, shared->info()));
  WEFT_TRY(shared->enable());
  return shared;
}

Result<> SharedReceive::get_option(int name, void* value, size_t* length) const {
  const size_t* minimum =
      name == FI_OPT_MIN_MULTI_RECV ? shared_path_->multi_receive_minimum() : nullptr;
  return minimum != nullptr ? give_size(*minimum, value, length)
                            : Endpoint::get_option(name, value, length);
}

Result<> SharedReceive::set_option(int name, const void* value, size_t length) {
  size_t* minimum = name == FI_OPT_MIN_MULTI_RECV ? shared_path_->multi_receive_minimum() : nullptr;
  if (minimum == nullptr) return Endpoint::set_option(name, value, length);
  *minimum = WEFT_TRY(take_size(value, length));
  return {};
}

Result<> SharedContexts::bind(Endpoint& endpoint, ::fid& context) {
  const auto share = [&]<typename Context>(Ref<Context>& binding, Context& shared) -> Result<> {
    if (&shared.domain() != &endpoint.domain())
      return invalid("the shared context belongs to another domain");
    if (binding) return invalid("a shared context is already bound for that direction");
    if constexpr (requires { shared.lock(); }) endpoint.lock().merge(shared.lock());
    binding = Ref(shared);
    return {};
  };
  if (context.fclass == FI_CLASS_STX_CTX)
    return share(transmitter_, object_of<SharedTransmit>(context));
  auto& shared = static_cast<SharedReceive&>(*object_of<EndpointHandle>(context).endpoint);
  if (shared.info().ep_attr->type != endpoint.info().ep_attr->type) {
    return invalid("the shared context is of a domain for another type of endpoint");
  }
  return share(receiver_, shared);
}

Result<> SharedContexts::check(const fi_info& info) const {
  if (info.ep_attr->rx_ctx_cnt == FI_SHARED_CONTEXT && !receiver_) {
    return refuse(FI_EOPBADSTATE,
                  "the endpoint asked for a shared receive context, and none is bound");
  }
  return {};
}

}  // namespace weft
