// The calls of fi_tagged(3), by the general route.
#pragma once

#include <rdma/fi_tagged.h>

namespace weft::abi::tagged {

ssize_t receive(fid_ep* ep, void* buffer, size_t length, void* descriptor, fi_addr_t peer,
                uint64_t tag, uint64_t ignore, void* context) noexcept;
ssize_t receive_vector(fid_ep* ep, const iovec* pieces, void** descriptors, size_t count,
                       fi_addr_t peer, uint64_t tag, uint64_t ignore, void* context) noexcept;
ssize_t receive_message(fid_ep* ep, const fi_msg_tagged* message, uint64_t flags) noexcept;
ssize_t send(fid_ep* ep, const void* buffer, size_t length, void* descriptor, fi_addr_t peer,
             uint64_t tag, void* context) noexcept;
ssize_t send_vector(fid_ep* ep, const iovec* pieces, void** descriptors, size_t count,
                    fi_addr_t peer, uint64_t tag, void* context) noexcept;
ssize_t send_message(fid_ep* ep, const fi_msg_tagged* message, uint64_t flags) noexcept;
ssize_t inject(fid_ep* ep, const void* buffer, size_t length, fi_addr_t peer,
               uint64_t tag) noexcept;
ssize_t send_data(fid_ep* ep, const void* buffer, size_t length, void* descriptor, uint64_t data,
                  fi_addr_t peer, uint64_t tag, void* context) noexcept;
ssize_t inject_data(fid_ep* ep, const void* buffer, size_t length, uint64_t data, fi_addr_t peer,
                    uint64_t tag) noexcept;

inline constexpr fi_ops_tagged kCalls = {
    .size = sizeof(fi_ops_tagged),
    .recv = receive,
    .recvv = receive_vector,
    .recvmsg = receive_message,
    .send = send,
    .sendv = send_vector,
    .sendmsg = send_message,
    .inject = inject,
    .senddata = send_data,
    .injectdata = inject_data,
};

}  // namespace weft::abi::tagged
