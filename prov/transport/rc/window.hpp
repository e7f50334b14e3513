// The receiving half of flow control. A link's window is the number of frames that its peer may
// have sent beyond the last count that it has heard, and a receive buffer stands behind each of
// them. Only the few frames of quiet links share their buffers, where the device has a shared
// receive queue.
#pragma once

#include <atomic>

#include "transport/rc/receive_ring.hpp"

namespace weft::rc {

struct Link;
struct Fresh;
struct Widened;
class Window;

/// Shares a rail's spare buffers among the links that are busy. Every other link keeps a few.
class Windows : Immovable {
 public:
  /// `depth` is what the ring starts with, and `deepest` the device's limit for a link's own queue.
  Windows(ReceiveRing& ring, uint32_t depth, uint32_t deepest);

  static uint32_t least(bool is_shared);
  uint32_t most() const { return most_; }

 private:
  friend class Window;

  /// Notes that the link has taken `frames` more, and returns its fair window.
  uint32_t share_of(Window& window, uint32_t frames);
  /// Narrows the windows of links that have gone quiet, until `wanted` spare buffers are free.
  void recall(uint32_t wanted);

  ReceiveRing& ring_;
  uint32_t least_;
  uint32_t spare_;
  uint32_t most_;
  // The sums, over all links, of what their windows and their buffers have beyond the least.
  std::atomic<uint32_t> granted_ = 0;
  std::atomic<uint32_t> held_ = 0;

  // The worker's.
  uint64_t clock_ = 0;  // In frames.
  uint32_t busy_count_ = 0;
  List<Window, Widened> busy_;   // The least recent first.
  List<Window, Widened> quiet_;  // Those that are wider than the least.
  List<Window, Fresh> fresh_;    // New links, which count as quiet once they have been used.
};

/// The event thread opens it and posts its buffers. After that it is the worker's.
class Window : public Hook<Widened>, public Hook<Fresh>, Immovable {
 public:
  Window(Windows& windows, Link& link) : windows_(windows), link_(link) {}
  /// The link's queue pair must be gone.
  ~Window();

  Result<> open();
  /// For a frame that takes no place in the window.
  Result<> add_one_use_buffer() { return hold(1) ? Result<>() : fail(FI_WEFT_E_NO_MEMORY); }
  /// Posts the buffers that the link's own queue is still to get.
  Result<> post();
  /// The worker has the link.
  void join();
  /// The link has failed, and needs no more buffers.
  void close();

  /// What the peer has been told.
  uint32_t announced() const { return announced_; }
  bool is_announced() const { return announced_ == size_; }
  uint32_t announce() { return announced_ = size_; }
  /// The peer hears its count again after this many frames.
  uint32_t period() const { return std::max(announced_ / 2, 2U); }

  /// A period's frames have come, with nothing sent the other way. It may change the window.
  void note_use();
  /// It still has buffers of a wider window.
  bool has_surplus() const { return held_ > std::max(size_, announced_); }
  /// The peer has heard the last announcement.
  void confirm();

  // Without a shared queue:
  /// Posts a spent buffer again, unless it is one too many.
  void recycle(ReceiveRing::Slot& slot);
  bool has_posted_receives() const { return unposted_ != held_; }

 private:
  friend class Windows;

  /// Of the least window, on a shared queue.
  enum class Backing : uint8_t { kNone, kPromised, kReserved };

  void back(Backing backing);
  void go_quiet();
  void resize(uint32_t size);
  bool hold(uint32_t count);
  void release(uint32_t count);
  uint32_t beyond_least(uint32_t count) const { return count - std::min(count, windows_.least_); }
  int post(ReceiveRing::Slot& slot);

  Windows& windows_;
  Link& link_;
  uint32_t size_ = 0;
  uint32_t announced_ = 0;
  uint32_t held_ = 0;      // Buffers, with the least window's however that is backed.
  uint32_t unposted_ = 0;  // Of those, at the back of slots_.
  uint64_t used_at_ = 0;
  uint8_t uses_ = 0;  // Since it was last quiet. It stops counting at kUsesToWiden.
  Backing backing_ = Backing::kNone;
  bool is_closed_ = false;
  ReceiveRing::Slots slots_;
};

}  // namespace weft::rc
