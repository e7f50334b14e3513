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

}  // namespace weft
