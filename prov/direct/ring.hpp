// The operations that one of a queue pair's two queues holds. They end in the order of posting.
#pragma once

#include <bit>
#include <memory>

#include "object/bindings.hpp"
#include "object/data_path.hpp"

namespace weft::direct {

/// An operation, with all of its flags.
struct Pending {
  void* context;
  uint64_t flags;
  Counter* counter;

  Report report() const { return {context, flags & (kKindFlags | FI_COMPLETION), counter}; }

  void fail(CompletionQueue* queue, Error error) const {
    // weft's own requests are of no kind.
    if ((flags & kKindFlags) != 0) report().fail(queue, error);
  }
};

/// Operations are numbered from 0. Those from `tail` up to `head` are pending.
class Ring {
 public:
  explicit Ring(size_t capacity)
      : mask_(std::bit_ceil(capacity) - 1), slots_(std::make_unique<Pending[]>(mask_ + 1)) {}

  Pending& operator[](uint64_t number) const { return slots_[number & mask_]; }
  size_t size() const { return head - tail; }

  /// Leaves the pending operations with nothing to report. An inject stays known as one.
  void silence() const {
    for (uint64_t number = tail; number != head; ++number) {
      Pending& pending = (*this)[number];
      pending = {.flags = (pending.flags & FI_COMPLETION) != 0 ? 0 : pending.flags & FI_INJECT};
    }
  }

  /// Fails the operations from `first` on, and forgets them.
  void fail_from(uint64_t first, CompletionQueue* queue, Error error) {
    for (uint64_t number = first; number != head; ++number) (*this)[number].fail(queue, error);
    head = first;
  }

  uint64_t head = 0;
  uint64_t tail = 0;

 private:
  uint64_t mask_;
  std::unique_ptr<Pending[]> slots_;
};

}  // namespace weft::direct
