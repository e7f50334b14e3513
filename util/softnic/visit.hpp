// A spell as some process's NIC: holds its arena's lock, and writes its completions.
#pragma once

#include <algorithm>

#include "device.hpp"
#include "layout.hpp"

namespace softnic {

/// For Visit::fail, when a completion reports the error instead.
inline constexpr ibv_event_type kNoEvent = IBV_EVENT_COMM_EST;

/// A failed completion has no opcode. This one matches nothing, so code that relies on it is
/// caught.
inline constexpr auto kUndefinedOpcode = static_cast<ibv_wc_opcode>(0x7f);

class Visit {
 public:
  Visit(Device& device, Peer& host, Arena& arena) : device_(device), host_(host), arena_(arena) {
    enter();
  }
  /// To this process itself.
  explicit Visit(Device& device) : Visit(device, device.fabric().self(), device.arena()) {}
  Visit(const Visit&) = delete;

  [[gnu::always_inline]] ~Visit() {
    arena_.lock.unlock();
    // Only now, or the thread that this wakes would find the lock taken.
    if (fired_ != 0) [[unlikely]] {
      announce(device_, host_, fired_);
    }
  }

  Arena& arena() const { return arena_; }
  pid_t pid() const { return host_.pid; }

  /// The place for a CQ's next record. If it is full: null, and the CQ is broken for good.
  [[gnu::always_inline]] Completion* reserve(SharedCq& cq) {
    const Position tail = cq.tail.load(std::memory_order_relaxed);
    if (tail.entries - cq.known_head.entries >= cq.capacity) [[unlikely]] {
      if (!make_room(device_, host_, arena_, cq)) return nullptr;
    }
    return &arena_.record(cq, tail);
  }

  /// Whether the stage has this many bytes free, beyond room for the next list of targets.
  [[gnu::always_inline]] static bool can_stage(SharedCq& cq, uint32_t size) {
    const uint32_t end = cq.tail.load(std::memory_order_relaxed).bytes + size + kMaxTargetList;
    if (end - cq.known_head.bytes <= kStageSize) return true;
    cq.known_head = cq.head.load(std::memory_order_acquire);
    return end - cq.known_head.bytes <= kStageSize;
  }

  /// Shows the reserved record to the poller.
  [[gnu::always_inline]] void publish(SharedCq& cq, const Completion& record, bool solicited) {
    const bool urgent = solicited || record.wc.status != IBV_WC_SUCCESS;
    cq.tail.store(cq.tail.load(std::memory_order_relaxed).after(record), std::memory_order_release);
    if (cq.armed == Armed::kNo || (cq.armed == Armed::kSolicited && !urgent)) return;
    fire(cq);
  }

  /// Publishes the record of the queue's next receive, and consumes that receive.
  [[gnu::always_inline]] void publish_receive(SharedCq& cq, Completion& record, ReceiveQueue& queue,
                                              bool solicited) {
    record.queue = arena_.offset_of(&queue);
    record.slots = 1;
    Journal& journal = arena_.journal;
    journal.consumed = queue.consumed + 1;
    journal.cq = arena_.offset_of(&cq);
    journal.tail = cq.tail.load(std::memory_order_relaxed).after(record);
    // A kill stops this thread as a signal would, so only the compiler could reorder these.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    journal.queue = record.queue;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    ++queue.consumed;
    publish(cq, record, solicited);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    journal.queue = 0;
    if (queue.limit != 0) [[unlikely]] {
      check_limit(device_, host_, arena_, queue);
    }
  }

  /// Completes a queue pair's next receive, which must exist, with no message to copy.
  void complete_receive(const SharedQp& qp, ibv_wc wc, bool solicited = false);

  /// Uses up an armed CQ's request for an event.
  void fire(SharedCq& cq) {
    cq.fired.fetch_add(1);
    cq.armed = Armed::kNo;
    if (fired_ != 0) announce(device_, host_, fired_);
    fired_ = arena_.offset_of(&cq);
  }

  /// Runs `copy` with the lock released. Its region and queue pair may be closed meanwhile, but
  /// whoever does that waits for it with await_transfers().
  template <class Copy>
  ibv_wc_status transfer(uint32_t key, uint32_t qp_number, const Copy& copy) {
    Transfer* entry = std::ranges::find(arena_.transfers, 0, &Transfer::requester);
    if (entry == arena_.transfers.end()) return copy();
    *entry = {this_process, key, qp_number};
    arena_.lock.unlock();
    const ibv_wc_status status = copy();
    enter();
    *entry = {};
    return status;
  }

  /// Returns once no transfer has this key, or queue pair number.
  void await_transfers(uint32_t Transfer::* field, uint32_t value);

  /// Puts one of the host's queue pairs in error. The host flushes it and raises `event`.
  void fail(SharedQp& qp, ibv_event_type event);

 private:
  // Static, so that a Visit can live in registers.
  [[gnu::cold]] static void finish_journal(Arena& arena);
  [[gnu::cold]] static bool make_room(Device& device, Peer& host, Arena& arena, SharedCq& cq);
  [[gnu::cold]] static void announce(Device& device, Peer& host, Offset cq);
  [[gnu::cold]] static void check_limit(Device& device, Peer& host, Arena& arena,
                                        ReceiveQueue& queue);

  void enter() {
    if (arena_.lock.lock()) finish_journal(arena_);
  }

  Device& device_;
  Peer& host_;
  Arena& arena_;
  Offset fired_ = 0;
};

/// Calls `action` on each record that has not been polled, while nobody can poll.
template <class Action>
void for_each_record(Arena& arena, SharedCq& cq, const Action& action) {
  const Position tail = cq.tail.load(std::memory_order_acquire);
  if (cq.head.load(std::memory_order_acquire).entries == tail.entries) return;
  const std::lock_guard lock(cq.poll_lock);
  Position position = cq.head.load(std::memory_order_relaxed);
  while (static_cast<int32_t>(tail.entries - position.entries) > 0) {
    Completion& record = arena.record(cq, position);
    action(record, cq.targets(position));
    position = position.after(record);
  }
}

/// Copies a record's message to its receive buffer in `owner` now, rather than when it is polled.
/// If the kernel denies access to `owner`, the message stays staged.
void land(pid_t owner, Completion& record, iovec* targets);

}  // namespace softnic
