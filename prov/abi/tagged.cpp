#include "abi/tagged.hpp"

#include "abi/submit.hpp"

namespace weft::abi::tagged {

// Inlined, its stack frame would burden the fast call that falls back on it.
[[gnu::noinline]] ssize_t receive(fid_ep* ep, void* buffer, size_t length, void* descriptor,
                                  fi_addr_t peer, uint64_t tag, uint64_t ignore,
                                  void* context) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit(ep, kTaggedReceive, Style::kUsual,
                {.local = {&piece, 1},
                 .descriptors = &descriptor,
                 .peer = peer,
                 .context = context,
                 .tag = tag,
                 .ignore = ignore});
}

ssize_t receive_vector(fid_ep* ep, const iovec* pieces, void** descriptors, size_t count,
                       fi_addr_t peer, uint64_t tag, uint64_t ignore, void* context) noexcept {
  return submit(ep, kTaggedReceive, Style::kUsual,
                {.local = {pieces, count},
                 .descriptors = descriptors,
                 .peer = peer,
                 .context = context,
                 .tag = tag,
                 .ignore = ignore});
}

ssize_t receive_message(fid_ep* ep, const fi_msg_tagged* message, uint64_t flags) noexcept {
  return submit(ep, kTaggedReceive, Style::kFlagged, transfer_of(*message, flags));
}

ssize_t send(fid_ep* ep, const void* buffer, size_t length, void* descriptor, fi_addr_t peer,
             uint64_t tag, void* context) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit(ep, kTaggedSend, Style::kUsual,
                {.local = {&piece, 1},
                 .descriptors = &descriptor,
                 .peer = peer,
                 .context = context,
                 .tag = tag});
}

ssize_t send_vector(fid_ep* ep, const iovec* pieces, void** descriptors, size_t count,
                    fi_addr_t peer, uint64_t tag, void* context) noexcept {
  return submit(ep, kTaggedSend, Style::kUsual,
                {.local = {pieces, count},
                 .descriptors = descriptors,
                 .peer = peer,
                 .context = context,
                 .tag = tag});
}

ssize_t send_message(fid_ep* ep, const fi_msg_tagged* message, uint64_t flags) noexcept {
  return submit(ep, kTaggedSend, Style::kFlagged, transfer_of(*message, flags));
}

ssize_t inject(fid_ep* ep, const void* buffer, size_t length, fi_addr_t peer,
               uint64_t tag) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit(ep, kTaggedSend, Style::kInject, {.local = {&piece, 1}, .peer = peer, .tag = tag});
}

ssize_t send_data(fid_ep* ep, const void* buffer, size_t length, void* descriptor, uint64_t data,
                  fi_addr_t peer, uint64_t tag, void* context) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit(ep, kTaggedSend, Style::kUsual,
                {.local = {&piece, 1},
                 .descriptors = &descriptor,
                 .peer = peer,
                 .context = context,
                 .flags = FI_REMOTE_CQ_DATA,
                 .data = data,
                 .tag = tag});
}

ssize_t inject_data(fid_ep* ep, const void* buffer, size_t length, uint64_t data, fi_addr_t peer,
                    uint64_t tag) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit(
      ep, kTaggedSend, Style::kInject,
      {.local = {&piece, 1}, .peer = peer, .flags = FI_REMOTE_CQ_DATA, .data = data, .tag = tag});
}

}  // namespace weft::abi::tagged
