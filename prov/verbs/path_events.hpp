// What a data path polls and sleeps on: its hardware CQ, and its mailbox from the event thread.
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
  int mail_descriptor() const { return signal_.descriptor(); }
  /// With one more that the path may have.
  std::array<int, 3> descriptors(int other = -1) const {
    return {queue_.descriptor(), signal_.descriptor(), other};
  }

  /// From any thread. Each bit is a kind of mail, and what the thread wrote before is visible after
  /// take_mail().
  void send_mail(uint16_t kinds = 1);
  uint16_t mail() const { return mail_.load(std::memory_order_relaxed); }
  bool has_mail() const { return mail() != 0; }
  uint16_t take_mail() { return mail_.exchange(0, std::memory_order_acquire); }

  /// Makes the descriptors unreadable. Poll and look for mail once more afterwards.
  Result<> arm();
  /// The device has failed, and its channel is to wake nobody again.
  void give_up();

 private:
  CompletionQueue queue_;
  std::atomic<uint16_t> mail_ = 0;
  bool lost_ = false;
  Signal signal_;
};

}  // namespace weft::verbs
