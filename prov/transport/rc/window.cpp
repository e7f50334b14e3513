#include "transport/rc/window.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "transport/rc/lane.hpp"

namespace weft::rc {
namespace {

/// The peer hears its count after half of it, which is what a link's send queue holds by default.
constexpr uint32_t kWidestShared = 256;
/// Each link's own queue is made this deep.
constexpr uint32_t kWidestOwn = 64;
/// A buffer that is on a link's own queue comes back only when the peer uses it, so a few frames in
/// a row don't earn more.
constexpr uint8_t kUsesToWiden = 4;

}  // namespace

// ---- Sharing out

Windows::Windows(ReceiveRing& ring, uint32_t depth, uint32_t deepest)
    : ring_(ring),
      least_(least(ring.is_shared())),
      spare_(depth - std::min(depth, ring.slack() + 2 * least_)),
      most_(std::min(least_ + spare_,
                     ring.is_shared() ? kWidestShared : std::min(kWidestOwn, deepest - 1))) {}

uint32_t Windows::least(bool is_shared) { return kSmallestWindow + (is_shared ? 1 : 0); }

uint32_t Windows::share_of(Window& window, uint32_t frames) {
  if (window.uses_ == 0) {
    ++busy_count_;
    unlist<Fresh>(window);
    window.back(Window::Backing::kReserved);
  }
  if (window.uses_ < kUsesToWiden) ++window.uses_;
  window.used_at_ = clock_ += frames;
  unlist<Widened>(window);
  busy_.push_back(window);

  // A link that keeps sending has its turn within one round of all the windows.
  const uint64_t round = most_ + spare_ + least_ * busy_count_;
  while (clock_ - busy_.front().used_at_ > 4 * round) {
    Window& oldest = busy_.front();
    busy_.pop_front();
    --busy_count_;
    oldest.uses_ = 0;
    oldest.go_quiet();
    if (oldest.size_ > least_) quiet_.push_back(oldest);
  }
  return std::min(least_ + spare_ / busy_count_, most_);
}

void Windows::recall(uint32_t wanted) {
  while (granted_ + wanted > spare_ && !quiet_.empty()) {
    Window& window = quiet_.front();
    quiet_.pop_front();
    window.resize(least_);
    window.link_.lane->announce_window();
  }
}

// ---- One link's window

Window::~Window() {
  resize(0);
  release(windows_.ring_.is_shared() ? beyond_least(held_) : held_);
  back(Backing::kNone);
}

Result<> Window::open() {
  if (windows_.ring_.is_shared()) {
    back(Backing::kReserved);
  } else {
    WEFT_TRY(windows_.ring_.reserve(windows_.least_, slots_));
    unposted_ = windows_.least_;
  }
  held_ = windows_.least_;
  // The first few peers can send a burst before we have polled.
  const uint32_t allowance = windows_.spare_ / 2;
  const uint32_t left = allowance - std::min<uint32_t>(allowance, windows_.held_);
  hold(std::min({left / 2, windows_.most_ - held_, UINT8_MAX - held_}));  // A hello has one byte.
  resize(held_);
  announce();
  return {};
}

void Window::join() {
  if (size_ > windows_.least_) windows_.quiet_.push_back(*this);
  // Two for each that comes, so that the list doesn't grow with links that come one by one.
  for (int left = 2; left != 0 && !windows_.fresh_.empty(); --left) {
    Window& oldest = windows_.fresh_.front();
    windows_.fresh_.shift_forward();
    if (oldest.link_.lane->has_used_link()) oldest.go_quiet();
  }
  windows_.fresh_.push_back(*this);
}

void Window::go_quiet() {
  unlist<Fresh>(*this);
  back(Backing::kPromised);
}

/// Where the queue can't grow, the window is promised all the same, and the device's retries cover
/// it.
void Window::back(Backing backing) {
  ReceiveRing& ring = windows_.ring_;
  if (!ring.is_shared() || backing == backing_) return;
  const auto least = static_cast<int>(windows_.least_);
  if (backing_ == Backing::kReserved) ring.release(least, slots_);
  if (backing_ == Backing::kPromised) ring.promise(-least);
  backing_ =
      backing == Backing::kReserved && !ring.reserve(least, slots_) ? Backing::kPromised : backing;
  if (backing_ == Backing::kPromised) ring.promise(least);
}

void Window::close() {
  is_closed_ = true;
  unlist<Widened>(*this);
  unlist<Fresh>(*this);
  if (std::exchange(uses_, 0) != 0) --windows_.busy_count_;
  resize(0);
  if (windows_.ring_.is_shared()) release(beyond_least(held_));
  back(Backing::kNone);
}

void Window::note_use() {
  const uint32_t share = windows_.share_of(*this, period());
  // Small differences aren't worth a frame.
  if (size_ > share + share / 4) return resize(share);
  const uint32_t wider = std::min(share, 2 * size_);
  if (wider <= size_ + size_ / 4 && (wider != windows_.most_ || wider == size_)) return;
  if (uses_ < kUsesToWiden && !windows_.ring_.is_shared()) return;

  windows_.recall(wider - size_);
  // Buffers that have been recalled take a while to come back, and the ring grows meanwhile.
  const uint32_t more = wider - std::min(wider, held_);
  if (windows_.held_ + more > 2 * windows_.spare_ || !hold(more)) return;
  if (post()) return resize(wider);
  link_.lane->break_link(link_);
}

void Window::confirm() {
  if (has_surplus() && windows_.ring_.is_shared()) release(held_ - std::max(size_, announced_));
}

void Window::resize(uint32_t size) {
  windows_.granted_ += beyond_least(size) - beyond_least(size_);
  size_ = size;
}

bool Window::hold(uint32_t count) {
  if (!windows_.ring_.reserve(count, slots_)) return false;
  windows_.held_ += beyond_least(held_ + count) - beyond_least(held_);
  held_ += count;
  if (!windows_.ring_.is_shared()) unposted_ += count;
  return true;
}

void Window::release(uint32_t count) {
  windows_.ring_.release(count, slots_);
  windows_.held_ -= beyond_least(held_) - beyond_least(held_ - count);
  held_ -= count;
}

// ---- A link's own receive queue

Result<> Window::post() {
  for (auto slot = std::prev(slots_.end(), unposted_); unposted_ != 0; --unposted_)
    WEFT_TRY(check_status(FI_WEFT_E_POST_RECV, post(*slot++)));
  return {};
}

int Window::post(ReceiveRing::Slot& slot) {
  slot.borrower = this;
  slot.work.next = nullptr;
  ibv_recv_wr* refused = nullptr;
  return ibv_post_recv(link_.queue_pair(), &slot.work, &refused);
}

void Window::recycle(ReceiveRing::Slot& slot) {
  // What is still posted covers all that the peer may have sent under the wider window.
  if (has_surplus() || is_closed_) {
    slots_.splice(slots_.begin(), slots_, slots_.iterator_to(slot));
    return release(1);
  }
  if (post(slot) == 0) return;
  link_.lane->break_link(link_);
  recycle(slot);
}

}  // namespace weft::rc
