// The operations that one of a queue pair's two queues holds. They end in the order of posting.
#pragma once

#include <vector>

#include "object/bindings.hpp"
#include "object/data_path.hpp"

namespace weft::direct {

/// An operation, with all of its flags. One of weft's own, or one that was silenced, has no kind.
struct Pending {
  void* context;
  uint64_t flags;
  Counter* counter;

  bool is_awaited() const { return (flags & FI_COMPLETION) != 0 || counter != nullptr; }
  /// The common case: success means an entry, and nothing else.
  bool is_plain() const { return (flags & FI_COMPLETION) != 0 && counter == nullptr; }
  Report report() const { return {context, flags & (kKindFlags | FI_COMPLETION), counter}; }

  void fail(CompletionQueue* queue, Error error) const {
    if ((flags & kKindFlags) != 0) report().fail(queue, error);
  }
};

/// Linked, because following a pointer is cheaper than indexing.
class Ring {
 public:
  struct Slot {
    Pending pending;
    Slot* next;
    unsigned send_flags;  ///< That every request in this slot of a send queue has.
  };

  explicit Ring(size_t depth) : slots_(depth + 1) {
    for (size_t i = 0; i <= depth; ++i) slots_[i].next = &slots_[(i + 1) % slots_.size()];
    head = tail = slots_.data();
  }

  std::span<Slot> slots() { return slots_; }
  bool is_empty() const { return head == tail; }
  bool is_full() const { return head->next == tail; }

  Slot& push(const Pending& pending) {
    head->pending = pending;
    return *std::exchange(head, head->next);
  }
  const Pending& pop() { return std::exchange(tail, tail->next)->pending; }

  /// Leaves the pending operations with nothing to report. An inject stays known as one.
  void silence() const {
    for (Slot* slot = tail; slot != head; slot = slot->next) {
      const uint64_t flags = slot->pending.flags;
      slot->pending = {.flags = (flags & FI_COMPLETION) != 0 ? 0 : flags & FI_INJECT};
    }
  }

  /// Fails the operations from `first` on, and forgets them.
  void fail_from(Slot* first, CompletionQueue* queue, Error error) {
    for (const Slot* slot = first; slot != head; slot = slot->next)
      slot->pending.fail(queue, error);
    head = first;
  }

  Slot* head;  ///< The next to be used.
  Slot* tail;  ///< The oldest in use.

 private:
  std::vector<Slot> slots_;
};

/// Every receive completes, and in order, so all have this wr_id. A send's is its slot.
inline constexpr uint64_t kReceiveId = 0;

}  // namespace weft::direct
