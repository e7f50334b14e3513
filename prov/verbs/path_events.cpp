#include "verbs/path_events.hpp"

#include <fcntl.h>
#include <unistd.h>

namespace weft::verbs {

Result<> PathEvents::open(ibv_context* context, size_t depth) {
  signal_ = WEFT_TRY(Signal::open());
  queue_ = WEFT_TRY(CompletionQueue::create(context, static_cast<int>(depth)));
  return {};
}

void PathEvents::send_mail(uint16_t kinds) {
  if (mail_.fetch_or(kinds, std::memory_order_release) == 0) signal_.raise();
}

Result<> PathEvents::arm() {
  signal_.clear();
  if (lost_) return {};
  const Result<> armed = queue_.arm();
  if (!armed) give_up();
  return armed;
}

// An unplugged device's channel is readable for ever, and some drivers arm its CQ without an error.
// Closing it takes it out of every epoll set, and putting another file in its place keeps the
// number ours.
void PathEvents::give_up() {
  if (!std::exchange(lost_, true)) dup3(signal_.descriptor(), queue_.descriptor(), O_CLOEXEC);
}

}  // namespace weft::verbs
