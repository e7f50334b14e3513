#include "abi/rma.hpp"

#include "abi/submit.hpp"

namespace weft::abi::rma {
namespace {

// The usual calls are flattened, so that the checks which their kind or their single piece settles
// cost nothing.

/// For the calls that name one remote piece, as long as the local ones together.
ssize_t submit_at(fid_ep* ep, uint64_t kind, Style style, uint64_t address, uint64_t key,
                  Transfer&& transfer) {
  const fi_rma_iov target = {address, length_of(transfer.local), key};
  transfer.remote = {&target, 1};
  return submit(ep, kind, style, transfer);
}

template <uint64_t kKind>
ssize_t move_vector(fid_ep* ep, const iovec* pieces, void** descriptors, size_t count,
                    fi_addr_t peer, uint64_t address, uint64_t key, void* context) noexcept {
  return submit_at(
      ep, kKind, Style::kUsual, address, key,
      {.local = {pieces, count}, .descriptors = descriptors, .peer = peer, .context = context});
}

template <uint64_t kKind, typename Buffer>
[[gnu::flatten]] ssize_t move_buffer(fid_ep* ep, Buffer* buffer, size_t length, void* descriptor,
                                     fi_addr_t peer, uint64_t address, uint64_t key,
                                     void* context) noexcept {
  const iovec piece = piece_of(buffer, length);
  return move_vector<kKind>(ep, &piece, &descriptor, 1, peer, address, key, context);
}

template <uint64_t kKind>
[[gnu::flatten]] ssize_t move_message(fid_ep* ep, const fi_msg_rma* message,
                                      uint64_t flags) noexcept {
  return submit(ep, kKind, Style::kFlagged, transfer_of(*message, flags));
}

[[gnu::flatten]] ssize_t inject(fid_ep* ep, const void* buffer, size_t length, fi_addr_t peer,
                                uint64_t address, uint64_t key) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit_at(ep, kWrite, Style::kInject, address, key, {.local = {&piece, 1}, .peer = peer});
}

ssize_t write_data(fid_ep* ep, const void* buffer, size_t length, void* descriptor, uint64_t data,
                   fi_addr_t peer, uint64_t address, uint64_t key, void* context) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit_at(ep, kWrite, Style::kUsual, address, key,
                   {.local = {&piece, 1},
                    .descriptors = &descriptor,
                    .peer = peer,
                    .context = context,
                    .flags = FI_REMOTE_CQ_DATA,
                    .data = data});
}

ssize_t inject_data(fid_ep* ep, const void* buffer, size_t length, uint64_t data, fi_addr_t peer,
                    uint64_t address, uint64_t key) noexcept {
  const iovec piece = piece_of(buffer, length);
  return submit_at(ep, kWrite, Style::kInject, address, key,
                   {.local = {&piece, 1}, .peer = peer, .flags = FI_REMOTE_CQ_DATA, .data = data});
}

}  // namespace

constinit fi_ops_rma table = {
    .size = sizeof table,
    .read = move_buffer<kRead, void>,
    .readv = move_vector<kRead>,
    .readmsg = move_message<kRead>,
    .write = move_buffer<kWrite, const void>,
    .writev = move_vector<kWrite>,
    .writemsg = move_message<kWrite>,
    .inject = inject,
    .writedata = write_data,
    .injectdata = inject_data,
};

}  // namespace weft::abi::rma
