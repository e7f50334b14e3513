// Where every variant of every data call meets: it is checked, and handed to the data path.
#pragma once

#include <rdma/fi_tagged.h>

#include "endpoint/endpoint.hpp"

namespace weft::abi {

// The kinds of operation, as Transfer::flags and completions name them.
inline constexpr uint64_t kSend = FI_MSG | FI_SEND;
inline constexpr uint64_t kReceive = FI_MSG | FI_RECV;
inline constexpr uint64_t kTaggedSend = FI_TAGGED | FI_SEND;
inline constexpr uint64_t kTaggedReceive = FI_TAGGED | FI_RECV;
inline constexpr uint64_t kWrite = FI_RMA | FI_WRITE;
inline constexpr uint64_t kRead = FI_RMA | FI_READ;
inline constexpr uint64_t kAtomic = FI_ATOMIC | FI_WRITE;
inline constexpr uint64_t kFetchingAtomic = FI_ATOMIC | FI_READ;

inline constexpr uint64_t kCompletionLevels =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;

/// Where a call's operation flags come from.
enum class Style : uint8_t {
  kUsual,    ///< The endpoint's defaults: fi_send, fi_sendv, fi_senddata.
  kInject,   ///< The same, but never a completion: fi_inject, fi_injectdata.
  kFlagged,  ///< The caller: fi_sendmsg.
};

/// The flags of the fi_inject family, given the endpoint's defaults.
constexpr uint64_t as_inject(uint64_t defaults) {
  return (defaults & ~FI_COMPLETION) | FI_INJECT | kInjectCall;
}

inline EndpointHandle& handle_of(fid_ep* ep) { return *static_cast<EndpointHandle*>(ep); }

/// Checks `transfer`, whose flags are the call's own, and settles its flags, length and counter.
/// Needs no lock.
Result<> prepare(const EndpointHandle& handle, uint64_t kind, Style style, Transfer& transfer,
                 const AtomicPart* atomic = nullptr);

/// Prepares the operation, and starts it under the endpoint's lock.
ssize_t submit(fid_ep* ep, uint64_t kind, Style style, Transfer& transfer,
               const AtomicPart* atomic = nullptr) noexcept;

inline ssize_t submit(fid_ep* ep, uint64_t kind, Style style, Transfer&& transfer) noexcept {
  return submit(ep, kind, style, transfer);
}

/// SIZE_MAX if the pieces are missing, too many or too long, which prepare() then refuses.
size_t length_of(std::span<const iovec> pieces);

inline iovec piece_of(const void* buffer, size_t length) {
  return {const_cast<void*>(buffer), length};
}

inline Transfer transfer_of(const fi_msg& message, uint64_t flags) {
  return {.local = {message.msg_iov, message.iov_count},
          .descriptors = message.desc,
          .peer = message.addr,
          .context = message.context,
          .flags = flags,
          .data = message.data};
}

inline Transfer transfer_of(const fi_msg_tagged& message, uint64_t flags) {
  return {.local = {message.msg_iov, message.iov_count},
          .descriptors = message.desc,
          .peer = message.addr,
          .context = message.context,
          .flags = flags,
          .data = message.data,
          .tag = message.tag,
          .ignore = message.ignore};
}

inline Transfer transfer_of(const fi_msg_rma& message, uint64_t flags) {
  return {.local = {message.msg_iov, message.iov_count},
          .descriptors = message.desc,
          .peer = message.addr,
          .context = message.context,
          .flags = flags,
          .data = message.data,
          .remote = {message.rma_iov, message.rma_iov_count}};
}

}  // namespace weft::abi
