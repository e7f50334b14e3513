// What a data path polls and sleeps on: its hardware CQ, and word from the event thread.
#pragma once

#include <array>
#include <atomic>

#include "base/descriptor.hpp"
#include "verbs/resources.hpp"

namespace weft::verbs {

class PathEvents {
 public:
  Result<> open(ibv_context* context, size_t depth);

  const CompletionQueue& queue() const { return queue_; }
  std::array<int, 2> descriptors() const { return {queue_.descriptor(), signal_.descriptor()}; }

  /// From any thread. What it wrote before is visible after take_mail().
  void send_mail();
  bool has_mail() const { return mail_.load(std::memory_order_relaxed); }
  bool take_mail() { return mail_.exchange(false, std::memory_order_acquire); }

  /// Makes the descriptors unreadable. Poll and look for mail once more afterwards.
  Result<> arm();

 private:
  CompletionQueue queue_;
  std::atomic<bool> mail_ = false;
  bool lost_ = false;
  Signal signal_;
};

}  // namespace weft::verbs
