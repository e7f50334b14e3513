// A rail's receive buffers. They cycle through its shared receive queue or, on a device that
// has none, through the queues of the links that borrow them.
#pragma once

#include <infiniband/verbs.h>

#include <climits>
#include <mutex>
#include <vector>

#include "base/list.hpp"
#include "memory/buffer_pool.hpp"
#include "verbs/resources.hpp"

namespace weft::rc {

class Window;

class ReceiveRing : Immovable {
 public:
  /// A buffer with its prebuilt request.
  struct Slot {
    const std::byte* bytes() const { return reinterpret_cast<const std::byte*>(piece.addr); }

    ibv_recv_wr work;
    ibv_sge piece;
    // Without a shared queue:
    Window* borrower;
    boost::intrusive::list_member_hook<> hook;
  };
  using Slots = boost::intrusive::list<
      Slot, boost::intrusive::member_hook<Slot, decltype(Slot::hook), &Slot::hook>>;

  /// It starts with `depth` buffers, and never has more than `capacity`.
  ReceiveRing(memory::Protection domain, size_t buffer_size, bool is_shared, uint32_t depth,
              uint32_t capacity);

  Result<> pin_buffers() { return buffers_.grow(depth_); }
  /// Creates the shared queue, and posts the buffers.
  Result<> start();
  /// Null if there is no shared queue.
  ibv_srq* queue() const { return queue_.get(); }
  bool is_shared() const { return is_shared_; }
  /// The most buffers that are spent, and not yet posted again, once a batch has been finished.
  uint32_t slack() const { return is_shared_ ? batch_ : 0; }

  // ---- For the worker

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
  /// Its device has failed, so nothing is posted again.
  void stop() { until_repost_ = INT_MAX; }
  /// What fails stays spent, for the next try.
  Result<> repost();

  // ---- For either thread

  /// Sets buffers aside for one link, and pins more if it must. Without a shared queue it moves
  /// them to `slots`.
  Result<> reserve(uint32_t count, Slots& slots);
  /// Without a shared queue it takes them from the front of `slots`.
  void release(uint32_t count, Slots& slots);
  /// Counts frames that quiet links may send, for which no buffers of the shared queue are set
  /// aside.
  void promise(int count);
  /// The shared queue has run low, so it grows toward what has been promised.
  void on_low();

 private:
  Result<> grow(uint32_t count);
  uint32_t shortfall() const;
  void watch_level();

  ibv_recv_wr* spent_ = nullptr;
  int until_repost_;
  int batch_;
  bool is_shared_;
  uint32_t depth_;
  uint32_t capacity_;
  ibv_pd* domain_;

  std::mutex mutex_;  // Taken only when a link comes or goes, or its window changes.
  uint32_t total_ = 0;
  uint32_t reserved_ = 0;
  uint32_t promised_ = 0;
  bool is_watched_ = false;
  std::vector<std::vector<Slot>> chunks_;
  Slots free_;  // Neither lent nor on the shared queue.
  memory::BufferPool buffers_;
  verbs::Owned<ibv_srq> queue_;
};

}  // namespace weft::rc
