// The sending half of a plain MSG endpoint: one work request for each send, write or read.
#pragma once

#include <arpa/inet.h>

#include <memory>

#include "direct/pieces.hpp"
#include "direct/ring.hpp"
#include "object/memory_region.hpp"

namespace weft::direct {

/// A request is signalled only if something waits for its end, or to reclaim a run of others. Its
/// wr_id is its number plus one, and its completion also ends all before it.
class SendQueue {
 public:
  struct Limits {
    size_t depth;
    size_t inline_size;
    size_t message_size;
  };

  /// The queue pair has one slot more than `limits.depth`, for a marker.
  SendQueue(const Limits& limits, const Bindings& bindings);

  /// It takes nothing until it is opened, and nothing after it is closed.
  void open(ibv_qp* queue_pair);
  void close();
  bool is_open() const { return open_; }
  bool is_full() const { return ring_.size() >= limits_.depth; }

  /// Makes a send of one buffer ready for post_staged(), unless it needs more care.
  [[gnu::always_inline]] bool stage(const void* buffer, size_t length, void* descriptor,
                                    uint64_t flags, uint64_t data, void* context) {
    const uint64_t number = ring_.head;
    if (number >= fast_limit_ || (flags & FI_MORE) != 0) [[unlikely]]
      return false;
    unsigned send_flags = IBV_SEND_INLINE;
    if (length > limits_.inline_size) {
      if ((flags & FI_INJECT) != 0 || descriptor == nullptr || length > limits_.message_size)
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
    ring_[number] = {context, flags, counter_};
    staged_.wr_id = ring_.head = number + 1;
    if ((flags & FI_COMPLETION) != 0 || counter_ != nullptr || number >= signal_due_) {
      send_flags |= IBV_SEND_SIGNALED;
      signal_due_ = number + interval_;
    }
    staged_.send_flags = send_flags;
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

  [[gnu::always_inline]] void retire_before(uint64_t end) {
    for (uint64_t number = ring_.tail; number != end; ++number)
      ring_[number].report().succeed(queue_);
    ring_.tail = end;
    if (fast_limit_ != 0) fast_limit_ = end + limits_.depth;
  }
  void on_failure(uint64_t wr_id, Error error);

  /// Sees to it that a completion will tell the fate of every request. There must be no chain.
  int post_marker();
  /// True while a signalled request is out.
  bool awaits_completion() const { return ring_.tail < std::min(signalled_end(), ring_.head); }
  /// True while the device holds something that the application takes as sent.
  bool holds_inject() const;

  void silence() const { ring_.silence(); }
  void fail_all(Error error) { ring_.fail_from(ring_.tail, queue_, error); }

 private:
  static constexpr size_t kChainLimit = 16;

  struct Link {
    ibv_send_wr request;
    Pieces pieces;
  };

  /// The number after the last signalled request's.
  uint64_t signalled_end() const { return signal_due_ + 1 - interval_; }
  void signal(ibv_send_wr& request);

  Ring ring_;
  uint64_t fast_limit_ = 0;  // stage() takes numbers below it. Zero if closed, or with a chain.
  uint64_t interval_;        // At least one request in so many is signalled.
  uint64_t signal_due_;
  Limits limits_;
  ibv_qp* queue_pair_ = nullptr;
  CompletionQueue* queue_;
  Counter* counter_;
  size_t chained_ = 0;
  bool open_ = false;
  ibv_sge staged_piece_ = {};
  ibv_send_wr staged_ = {.sg_list = &staged_piece_, .num_sge = 1};
  ibv_send_wr* refused_ = &staged_;
  std::array<Link, kChainLimit> chain_;
};

}  // namespace weft::direct
