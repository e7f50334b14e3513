#include "abi/submit.hpp"

#include <algorithm>
#include <cinttypes>

#include "abi/boundary.hpp"

namespace weft::abi {
namespace {

constexpr uint64_t kCommonFlags = FI_COMPLETION | FI_MORE | FI_TRIGGER;
constexpr uint64_t kTransmitFlags = kCommonFlags | kCompletionLevels | FI_FENCE;
constexpr uint64_t kOutboundFlags = kTransmitFlags | FI_INJECT | FI_REMOTE_CQ_DATA;
constexpr uint64_t kSearchFlags = FI_PEEK | FI_CLAIM | FI_DISCARD;

/// Applications keep one set of flags for several calls. These ask nothing of a call that they
/// don't apply to.
constexpr uint64_t kHarmlessFlags = kOutboundFlags | FI_SEND | FI_RECV | FI_READ | FI_WRITE;

/// Flags that are also the capability that they need.
constexpr uint64_t kGatedFlags = FI_TRIGGER | FI_MULTI_RECV | FI_MULTICAST;

constexpr uint64_t flags_for(uint64_t kind) {
  switch (kind) {
    case kSend:
      return kOutboundFlags | FI_MULTICAST;
    case kReceive:
      return kCommonFlags | FI_MULTI_RECV;
    case kTaggedReceive:
      return kCommonFlags | kSearchFlags;
    case kRead:
      return kTransmitFlags;
    default:
      return kOutboundFlags;
  }
}

Result<uint64_t> settle_flags(const EndpointHandle& handle, uint64_t kind, Style style,
                              uint64_t own) {
  const bool receives = (kind & FI_RECV) != 0;
  const uint64_t applicable = flags_for(kind);
  if (style != Style::kFlagged) {
    // Only a call that has an argument for it carries CQ data.
    const uint64_t defaults =
        (receives ? handle.receive_flags : handle.transmit_flags) & applicable & ~FI_REMOTE_CQ_DATA;
    return kind | own | (style == Style::kInject ? as_inject(defaults & ~FI_TRIGGER) : defaults);
  }
  if (const uint64_t unknown = own & ~(applicable | kHarmlessFlags | kind); unknown != 0)
    return refuse(FI_EBADFLAGS, "this call doesn't take the flags %#" PRIx64, unknown);
  const Endpoint& endpoint = *handle.endpoint;
  own &= applicable;
  return kind | (receives ? endpoint.settle_receive(own) : endpoint.settle_transmit(own));
}

Result<> check_capabilities(const Endpoint& endpoint, uint64_t flags) {
  const uint64_t missing = flags & (kKindFlags | kGatedFlags) & ~endpoint.capabilities();
  if (missing == 0) return {};
  char names[128];
  return refuse(FI_EOPNOTSUPP, "the endpoint was opened without %s",
                fi_tostr_r(names, sizeof names, &missing, FI_TYPE_CAPS));
}

template <typename Piece>
Result<size_t> measure(std::span<const Piece> pieces, size_t Piece::* length, size_t limit,
                       const char* limit_name) {
  limit = std::clamp<size_t>(limit, 1, kIovLimit);
  if (pieces.size() > limit)
    return invalid("%zu pieces are more than the %s of %zu", pieces.size(), limit_name, limit);
  if (!pieces.empty() && pieces.data() == nullptr) return invalid("the array of pieces is null");
  size_t total = 0;
  for (const Piece& piece : pieces) {
    if (__builtin_add_overflow(total, piece.*length, &total))
      return refuse(FI_EMSGSIZE, "the lengths of the pieces overflow");
  }
  return total;
}

Result<> prepare_receive(const Endpoint& endpoint, Transfer& transfer) {
  if ((transfer.flags & FI_DISCARD) != 0) {
    const uint64_t search = transfer.flags & (FI_PEEK | FI_CLAIM);
    if (search != FI_PEEK && search != FI_CLAIM)
      return refuse(FI_EBADFLAGS, "FI_DISCARD goes with one of FI_PEEK and FI_CLAIM");
    transfer.local = {};
  }
  if ((transfer.flags & FI_CLAIM) != 0 && transfer.context == nullptr)
    return invalid("FI_CLAIM needs a context to name the message");
  if ((transfer.flags & FI_MULTI_RECV) != 0 && transfer.local.size() != 1)
    return invalid("a multi-receive buffer is one piece");
  transfer.length = WEFT_TRY(
      measure(transfer.local, &iovec::iov_len, endpoint.info().rx_attr->iov_limit, "iov_limit"));

  // A shared context reports to the queue of the endpoint that a message comes to.
  const bool needs_queue =
      (transfer.flags & (FI_COMPLETION | FI_PEEK)) != 0 && endpoint.fid.fclass != FI_CLASS_SRX_CTX;
  if (needs_queue && !endpoint.bindings().receive_queue)
    return refuse(FI_ENOCQ, "a completion is wanted, but no CQ is bound with FI_RECV");
  transfer.counter = endpoint.bindings().receives.get();
  return {};
}

Counter* transmit_counter(const Bindings& bindings, uint64_t flags) {
  if ((flags & FI_SEND) != 0) return bindings.sends.get();
  return (flags & FI_WRITE) != 0 ? bindings.writes.get() : bindings.reads.get();
}

Result<> prepare_transmit(const Endpoint& endpoint, Transfer& transfer, const AtomicPart* atomic) {
  const fi_tx_attr& limits = *endpoint.info().tx_attr;
  const bool has_no_operand = atomic != nullptr && atomic->operation == FI_ATOMIC_READ;
  const size_t length = WEFT_TRY(measure(has_no_operand ? atomic->result : transfer.local,
                                         &iovec::iov_len, limits.iov_limit, "iov_limit"));
  if (const size_t most = endpoint.info().ep_attr->max_msg_size; length > most)
    return refuse(FI_EMSGSIZE, "%zu bytes are more than the max_msg_size of %zu", length, most);
  if ((transfer.flags & FI_INJECT) != 0 && length > limits.inject_size) {
    return refuse(FI_EMSGSIZE, "%zu bytes are more than the inject_size of %zu", length,
                  limits.inject_size);
  }
  if ((transfer.flags & FI_SEND) == 0) {
    if (transfer.remote.empty()) return invalid("the operation names no remote memory");
    const size_t remote =
        WEFT_TRY(measure(transfer.remote, &fi_rma_iov::len, limits.rma_iov_limit, "rma_iov_limit"));
    if (remote != length) return invalid("%zu local bytes, but %zu remote ones", length, remote);
  }
  if ((transfer.flags & FI_COMPLETION) != 0 && !endpoint.bindings().transmit_queue)
    return refuse(FI_ENOCQ, "a completion is wanted, but no CQ is bound with FI_TRANSMIT");
  transfer.length = length;
  transfer.counter = transmit_counter(endpoint.bindings(), transfer.flags);
  return {};
}

/// A trigger may wait for any counter of the domain.
[[gnu::noinline]] Result<> defer(Endpoint& endpoint, const Transfer& transfer,
                                 const AtomicPart* atomic) {
  const Domain::Guard guard(endpoint.domain());
  return endpoint.defer(transfer, atomic);
}

/// fi_msg(3): a call that fails must not strand those that FI_MORE held back for it.
[[gnu::noinline]] void flush_after_refusal(const EndpointHandle& handle) noexcept {
  if (handle.path == nullptr) return;
  const GroupGuard guard(handle.endpoint->lock());
  handle.path->flush();
}

}  // namespace

size_t length_of(std::span<const iovec> pieces) {
  if (pieces.size() > kIovLimit || (!pieces.empty() && pieces.data() == nullptr)) return SIZE_MAX;
  size_t total = 0;
  for (const iovec& piece : pieces) {
    if (__builtin_add_overflow(total, piece.iov_len, &total)) return SIZE_MAX;
  }
  return total;
}

Result<> prepare(const EndpointHandle& handle, uint64_t kind, Style style, Transfer& transfer,
                 const AtomicPart* atomic) {
  const Endpoint& endpoint = *handle.endpoint;
  if (handle.path == nullptr) return refuse(FI_EOPBADSTATE, "the endpoint isn't enabled");
  transfer.flags = WEFT_TRY(settle_flags(handle, kind, style, transfer.flags));
  WEFT_TRY(check_capabilities(endpoint, transfer.flags));
  if ((kind & FI_RECV) != 0) return prepare_receive(endpoint, transfer);
  return prepare_transmit(endpoint, transfer, atomic);
}

[[gnu::flatten]] ssize_t submit(fid_ep* ep, uint64_t kind, Style style, Transfer& transfer,
                                const AtomicPart* atomic) noexcept {
  const EndpointHandle& handle = handle_of(ep);
  const int code = at_boundary([&]() -> Result<> {
    WEFT_TRY(prepare(handle, kind, style, transfer, atomic));
    if ((transfer.flags & FI_TRIGGER) != 0) [[unlikely]]
      return defer(*handle.endpoint, transfer, atomic);
    const GroupGuard guard(handle.endpoint->lock());
    return handle.path->submit(transfer, atomic);
  });
  if (code != 0) [[unlikely]]
    flush_after_refusal(handle);
  return code;
}

}  // namespace weft::abi
