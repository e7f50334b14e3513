#include "late_writes.hpp"

#include "faults.hpp"
#include "visit.hpp"

namespace softnic {

bool LateWrites::full() const {
  constexpr size_t kMostBytes = size_t{64} << 20;  // A long delay must not eat the machine.
  return bytes_ >= kMostBytes;
}

void LateWrites::hold(const ibv_send_wr& wr, std::span<const iovec> buffers, uint32_t pd) {
  if (empty()) keep_instrumented(true);
  const Microseconds due = now() + random_delay(settings.write_delay);
  Write& write = writes_.emplace_back(wr.wr.rdma.rkey, pd, wr.wr.rdma.remote_addr, due);
  for (const iovec& part : buffers) {
    const auto* start = static_cast<const std::byte*>(part.iov_base);
    write.bytes.insert(write.bytes.end(), start, start + part.iov_len);
  }
  bytes_ += write.bytes.size();
}

void LateWrites::place(Device& device, Peer& responder, Microseconds time) {
  if (responder.dead) return discard();
  for (; !empty() && writes_.front().due <= time; pop()) {
    Write& write = writes_.front();
    const Visit visit(device, responder, *responder.arena);
    const iovec source{write.bytes.data(), write.bytes.size()};
    const iovec target{visit.arena().translate(write.key, write.pd, IBV_ACCESS_REMOTE_WRITE,
                                               write.iova, source.iov_len),
                       source.iov_len};
    if (target.iov_base != nullptr) process_vm_writev(visit.pid(), &source, 1, &target, 1, 0);
  }
}

void LateWrites::discard() {
  while (!empty()) pop();
}

void LateWrites::pop() {
  bytes_ -= writes_.front().bytes.size();
  writes_.pop_front();
  if (empty()) keep_instrumented(false);
}

}  // namespace softnic
