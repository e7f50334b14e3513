// Owners for what libibverbs creates.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>

#include "base/error.hpp"
#include "verbs/owned.hpp"

namespace weft::verbs {

Result<Owned<ibv_pd>> allocate_protection_domain(ibv_context* context);

/// Logs nothing: callers often have another way to go.
Result<Owned<ibv_mr>> register_memory(ibv_pd* domain, const void* address, size_t length,
                                      unsigned access);

Result<Owned<ibv_srq>> create_shared_receive_queue(ibv_pd* domain, uint32_t depth, uint32_t sges);

/// A hardware CQ, with a channel to sleep on.
class CompletionQueue {
 public:
  static Result<CompletionQueue> create(ibv_context* context, int depth);

  ibv_cq* get() const { return queue_.get(); }
  /// The number of completions, or a negative number if the device failed.
  int poll(ibv_wc* completions, int count) const { return ibv_poll_cq(get(), count, completions); }

  /// False if the device can't do it.
  bool resize(int depth) const { return ibv_resize_cq(get(), depth) == 0; }

  /// Makes descriptor() unreadable until the next completion arrives. Poll once more afterwards:
  /// completions that are there already raise no event.
  Result<> arm() const;
  int descriptor() const { return channel_->fd; }

 private:
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> queue_;
};

}  // namespace weft::verbs
