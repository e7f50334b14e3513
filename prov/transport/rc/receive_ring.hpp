// An interface's shared receive queue, and the buffers that cycle through it.
#pragma once

#include <infiniband/verbs.h>

#include <vector>

#include "memory/buffer_pool.hpp"
#include "verbs/resources.hpp"

namespace weft::rc {

class ReceiveRing : Immovable {
 public:
  /// A buffer with its prebuilt request.
  struct Slot {
    const std::byte* bytes() const { return reinterpret_cast<const std::byte*>(piece.addr); }

    ibv_recv_wr work;
    ibv_sge piece;
  };

  ReceiveRing(memory::Protection domain, size_t buffer_size) : buffers_(domain, buffer_size) {}

  memory::BufferPool& buffers() { return buffers_; }
  /// Creates the queue, and posts all that buffers() has.
  Result<> start(ibv_pd* domain);
  ibv_srq* queue() const { return queue_.get(); }

  /// A failed completion has no opcode, so a receive's wr_id is its slot's address plus one.
  static bool is_receive(const ibv_wc& completion) { return (completion.wr_id & 1) != 0; }
  static Slot& slot_of(const ibv_wc& completion) {
    return *reinterpret_cast<Slot*>(completion.wr_id - 1);
  }

  void spend(Slot& slot) {
    slot.work.next = spent_;
    spent_ = &slot.work;
    --until_repost_;
  }
  bool needs_repost() const { return until_repost_ <= 0; }
  /// What fails stays spent, for the next try.
  Result<> repost();

 private:
  ibv_recv_wr* spent_ = nullptr;
  int until_repost_ = 0;
  int batch_ = 1;
  std::vector<Slot> slots_;
  memory::BufferPool buffers_;
  verbs::Owned<ibv_srq> queue_;
};

}  // namespace weft::rc
