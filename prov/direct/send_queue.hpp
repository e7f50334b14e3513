// The sending half of a plain MSG endpoint: one work request for each send, write or read.
#pragma once

#include <arpa/inet.h>

#include "direct/pieces.hpp"
#include "direct/ring.hpp"
#include "memory/buffer_pool.hpp"
#include "object/memory_region.hpp"

namespace weft::direct {

/// A request is signalled only if something waits for its end, or to reclaim a run of others. Its
/// completion also ends all before it.
class SendQueue : Immovable {
 public:
  struct Limits {
    size_t depth;
    size_t inline_size;
    size_t message_size;
    bool signals_all;  ///< Or the device might blame one request for the failure of a later one.
  };

  /// The queue pair has one slot more than `limits.depth`, for the marker.
  SendQueue(const Limits& limits, const Bindings& bindings);

  /// Has it copy what would go inline to here, where each slot of the queue pair has
  /// `limits.inline_size` bytes.
  void copy_inline_to(const memory::Buffer& buffer) { copies_ = &buffer; }

  /// It takes nothing until it is opened, and nothing after it is closed.
  void open(ibv_qp* queue_pair);
  void close();
  bool is_open() const { return open_; }
  bool is_full() const { return ring_.is_full(); }

  /// Makes a send of one buffer ready for post_staged(), unless it needs more care.
  [[gnu::always_inline]] bool stage(const void* buffer, size_t length, void* descriptor,
                                    uint64_t flags, uint64_t data, void* context) {
    if (ring_.is_full() || (flags & FI_MORE) != 0) [[unlikely]]
      return false;
    unsigned send_flags = IBV_SEND_INLINE;
    if (length >= inline_bound_) {
      if (length >= message_bound_ || (flags & FI_INJECT) != 0 || descriptor == nullptr)
        return false;
      const MemoryRegion& region = MemoryRegion::of(descriptor);
      if (!region.serves(buffer, length, false)) return false;
      staged_piece_.lkey = region.local_key();
      send_flags = 0;
    }
    const bool has_data = (flags & FI_REMOTE_CQ_DATA) != 0;
    if (has_data) staged_.imm_data = htonl(static_cast<uint32_t>(data));
    staged_.opcode = has_data ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
    staged_piece_.addr = reinterpret_cast<uintptr_t>(buffer);
    staged_piece_.length = static_cast<uint32_t>(length);
    const Pending pending = {context, flags, counter_};
    const Ring::Slot& slot = ring_.push(pending);
    staged_.wr_id = id_of(slot);
    staged_.send_flags =
        send_flags | (pending.is_awaited() ? unsigned{IBV_SEND_SIGNALED} : slot.send_flags);
    return true;
  }

  /// Returns ibv_post_send's status. Pass a failure to withdraw().
  [[gnu::always_inline]] int post_staged() {
    return ibv_post_send(queue_pair_, &staged_, &refused_);
  }

  /// Adds any operation to the chain. True if the chain may wait for the next one.
  Result<bool> append(const Transfer& transfer);
  bool has_chain() const { return chained_ != 0; }
  /// As post_staged().
  int post_chain();
  /// Fails the requests that the device did not take.
  void withdraw(Error error);

  /// Handles a success that needs no more than one entry in the reader's array. It makes no call.
  [[gnu::always_inline]] bool try_retire(uint64_t wr_id) {
    if (wr_id != id_of(*ring_.tail) || !ring_.tail->pending.is_plain() || !queue_->has_room())
      return false;
    const Pending& done = ring_.pop();
    queue_->push({.context = done.context, .flags = done.flags & kKindFlags});
    return true;
  }
  /// Handles any completion. `error` may be none.
  void on_completion(uint64_t wr_id, Error error);

  /// Has a completion tell the fate of every request. It is the last that is ever posted.
  Result<> post_marker();
  bool awaits_marker() const { return awaits_marker_; }
  /// True while the device holds something that the application takes as sent.
  bool holds_inject() const;
  /// True while the device holds another kind of request, which may name an application's buffer.
  bool holds_buffer() const;

  void silence() const { ring_.silence(); }
  void fail_all(Error error) { ring_.fail_from(ring_.tail, queue_, error); }

 private:
  static constexpr size_t kChainLimit = 16;

  struct Link {
    ibv_send_wr request;
    Pieces pieces;
  };

  static uint64_t id_of(const Ring::Slot& slot) { return reinterpret_cast<uintptr_t>(&slot); }
  void allow_staging(bool allowed);
  ibv_sge copy_of(const Transfer& transfer);

  Ring ring_;
  // stage() takes lengths below these. They are zero while it is closed, or has a chain.
  size_t inline_bound_ = 0;
  size_t message_bound_ = 0;
  ibv_qp* queue_pair_ = nullptr;
  CompletionQueue* queue_;
  Counter* counter_;
  size_t chained_ = 0;
  ibv_sge staged_piece_ = {};
  ibv_send_wr staged_ = {.sg_list = &staged_piece_, .num_sge = 1};
  ibv_send_wr* refused_ = &staged_;
  Limits limits_;
  const memory::Buffer* copies_ = nullptr;
  bool open_ = false;
  bool awaits_marker_ = false;
  std::array<Link, kChainLimit> chain_;
};

}  // namespace weft::direct
