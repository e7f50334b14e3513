#include "abi/messages.hpp"

#include "abi/submit.hpp"

namespace weft::abi::messages {

ssize_t receive(fid_ep* ep, void* buffer, size_t length, void* descriptor, fi_addr_t peer,
                void* context) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit(
      ep, kReceive, Style::kUsual,
      {.local = {&piece, 1}, .descriptors = &descriptor, .peer = peer, .context = context});
}

ssize_t receive_vector(fid_ep* ep, const iovec* pieces, void** descriptors, size_t count,
                       fi_addr_t peer, void* context) noexcept {
  return submit(
      ep, kReceive, Style::kUsual,
      {.local = {pieces, count}, .descriptors = descriptors, .peer = peer, .context = context});
}

ssize_t receive_message(fid_ep* ep, const fi_msg* message, uint64_t flags) noexcept {
  return submit(ep, kReceive, Style::kFlagged, transfer_of(*message, flags));
}

ssize_t send(fid_ep* ep, const void* buffer, size_t length, void* descriptor, fi_addr_t peer,
             void* context) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit(
      ep, kSend, Style::kUsual,
      {.local = {&piece, 1}, .descriptors = &descriptor, .peer = peer, .context = context});
}

ssize_t send_vector(fid_ep* ep, const iovec* pieces, void** descriptors, size_t count,
                    fi_addr_t peer, void* context) noexcept {
  return submit(
      ep, kSend, Style::kUsual,
      {.local = {pieces, count}, .descriptors = descriptors, .peer = peer, .context = context});
}

ssize_t send_message(fid_ep* ep, const fi_msg* message, uint64_t flags) noexcept {
  return submit(ep, kSend, Style::kFlagged, transfer_of(*message, flags));
}

ssize_t inject(fid_ep* ep, const void* buffer, size_t length, fi_addr_t peer) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit(ep, kSend, Style::kInject, {.local = {&piece, 1}, .peer = peer});
}

ssize_t send_data(fid_ep* ep, const void* buffer, size_t length, void* descriptor, uint64_t data,
                  fi_addr_t peer, void* context) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit(ep, kSend, Style::kUsual,
                {.local = {&piece, 1},
                 .descriptors = &descriptor,
                 .peer = peer,
                 .context = context,
                 .flags = FI_REMOTE_CQ_DATA,
                 .data = data});
}

ssize_t inject_data(fid_ep* ep, const void* buffer, size_t length, uint64_t data,
                    fi_addr_t peer) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit(ep, kSend, Style::kInject,
                {.local = {&piece, 1}, .peer = peer, .flags = FI_REMOTE_CQ_DATA, .data = data});
}

}  // namespace weft::abi::messages
