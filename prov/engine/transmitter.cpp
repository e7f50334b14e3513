#include "engine/transmitter.hpp"

#include <algorithm>
#include <new>

namespace weft::engine {

Transmitter::Transmitter(ibv_pd* domain, size_t buffer_size, uint32_t max_inline, int slots)
    : slots_(slots),
      fast_floor_(slots / 2),
      total_slots_(slots),
      inline_limit_(std::min<size_t>(max_inline, Packet::kInlineCapacity)),
      buffers_(domain, buffer_size) {
  inline_payloads_ =
      inline_limit_ < sizeof(wire::Header) ? 0 : inline_limit_ - sizeof(wire::Header) + 1;
  lone_.work = {.sg_list = &lone_.piece, .num_sge = 1, .opcode = IBV_WR_SEND};
  for (Request& request : chain_) request.work.sg_list = &request.piece;
}

Packet* Transmitter::take_packet() noexcept {
  try {
    return &packets_.take();
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

int Transmitter::post_marker(ibv_qp* queue_pair) {
  --slots_;
  ibv_send_wr marker = {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  return ibv_post_send(queue_pair, &marker, &refused_);
}

void Transmitter::chain(Packet& packet, bool signalled) {
  --slots_;
  auto& [work, piece] = chain_[chained_];
  if (chained_ != 0) chain_[chained_ - 1].work.next = &work;
  ++chained_;

  work.wr_id = reinterpret_cast<uintptr_t>(&packet);
  work.next = nullptr;
  work.num_sge = packet.length != 0 ? 1 : 0;
  work.send_flags = signalled ? IBV_SEND_SIGNALED : 0;
  work.opcode = IBV_WR_SEND;
  if (!packet.is_send()) {
    work.opcode = packet.state.kind == Packet::Kind::kRead ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
    work.wr.rdma = {.remote_addr = packet.rdma.remote, .rkey = packet.rdma.remote_key};
  }

  piece = {.addr = reinterpret_cast<uintptr_t>(packet.bytes()), .length = packet.length};
  if (packet.buffer != nullptr) {
    piece.lkey = packet.buffer->key;
  } else if (!packet.is_send() && packet.rdma.local != 0) {
    piece.addr = packet.rdma.local;
    piece.lkey = packet.rdma.local_key;
  } else if (packet.length != 0) {
    work.send_flags |= IBV_SEND_INLINE;
  }
}

int Transmitter::ring(ibv_qp* queue_pair) {
  return std::exchange(chained_, 0) == 0 ? 0
                                         : ibv_post_send(queue_pair, &chain_[0].work, &refused_);
}

}  // namespace weft::engine
