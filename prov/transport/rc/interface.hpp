// What the RC lanes of one worker share: its rails, the send buffers and a budget of links. Its
// progress takes a batch of completions, and then runs the lanes that they woke. spares.cpp has all
// that concerns more than the home rail.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "transport/rc/canceled_calls.hpp"
#include "transport/rc/rail.hpp"
#include "transport/rc/short_path.hpp"

namespace weft::rc {

class Interface final : public transport::Interface {
 public:
  Interface(Domain& domain, transport::InterfaceUser& user, const Geometry& geometry);
  ~Interface();
  /// Pins the buffers. If that fails, the result is a smaller depth for another interface to try.
  Result<std::optional<uint32_t>> pin_buffers();
  /// Every lane's user will be a `User`.
  template <typename User>
  Result<> start() {
    take_ = &Interface::take<User>;
    return open_queues();
  }

  // ---- For the worker

  template <typename User>
  [[gnu::always_inline]] void progress() noexcept;
  /// True if there is nothing to do but to poll().
  bool is_calm() const { return (std::bit_cast<uint16_t>(has_) | home_.events.mail()) == 0; }
  template <typename User>
  [[gnu::always_inline]] void poll() noexcept;
  /// As Driver::arm().
  bool arm() noexcept;
  Descriptors descriptors(int guests) const;
  /// False if progress() would find nothing, whatever the device does.
  bool needs_progress() const {
    return (static_cast<size_t>(has_.chores) | home_.events.mail() | home_.links.size()) != 0;
  }

  Result<memory::Registration> pin(const void* address, size_t length, memory::Use use,
                                   memory::Voucher voucher, uint8_t index) override {
    return rail(index).cache.acquire(address, length, use, voucher);
  }
  void update_statistics() override;
  void read_mail() override;
  void take_arrivals() override;
  void post_guest_mail() override { home_.events.send_mail(kForGuest); }

  // ---- For the lanes

  Domain& domain() const { return domain_; }
  SendPool& send_pool() { return send_pool_; }
  /// Requests on one link, and of how many one is signalled.
  uint32_t link_depth() const { return geometry_.link_depth; }
  uint32_t signal_period() const;
  /// How long a peer may be silent before it is checked on.
  Milliseconds keepalive_period() const;
  uint64_t largest_transfer() const { return largest_transfer_; }
  ibv_qp_init_attr link_attributes(const Rail& rail) const;
  const FlushPage& flush_page() const { return flush_page_; }
  /// False if the device can't.
  bool resize_queues(int entries);
  /// Whether so many receives are spent that they must be posted again before any frame is sent.
  bool owes_receives() const { return home_.ring.needs_repost(); }

  Rail& rail(uint8_t index) { return index == 0 ? home_ : *spares_[index - 1]; }
  /// A bit for each rail that is_down(). From either thread.
  uint8_t down_rails() const;
  /// Has a link's rail polled until its lane is at rest.
  void poll_for(Link& link);
  /// Tells the user if the rail works now and didn't, or the reverse.
  void report(Rail& rail);

  void add(Lane& lane) { lanes_.push_back(lane); }
  void add(Link& link);
  /// Takes over a link that has drained.
  void retire(Link& link);
  /// The lane has no link, and wants none.
  void add_parked(Lane& lane) { parked_.push_back(lane); }
  /// Wakes the lane once others have given back slots or buffers, or at the next tick.
  void starve(Lane& lane);
  /// From the lane's run(): wakes it once empty_polls() has changed.
  void await_empty_queue(Lane& lane);
  uint32_t empty_polls() const { return empty_polls_; }
  void defer(Lane& lane);
  /// Brings slots back from quiet links, once for each time that they run short.
  void reclaim_slots();
  /// Has the lane acknowledge once the completions at hand have been handed over.
  [[gnu::always_inline]] void acknowledge_after_batch(Lane& lane) {
    Lane* earlier = std::exchange(to_acknowledge_, &lane);
    if (earlier != nullptr && earlier != &lane) [[unlikely]]
      earlier->acknowledge_later();
  }

  // ---- For the event thread. Leaving mail never allocates, and is done under the control mutex.

  std::unique_lock<std::recursive_mutex> lock_control() const;
  void post_news(Connector& connector);
  void post_news() { home_.events.send_mail(kNews); }
  void post_rail_news() { home_.events.send_mail(kNews | kRails); }
  void post_shortage() { home_.events.send_mail(kShortage); }
  Budget& budget() { return budget_; }
  CanceledCalls& canceled_calls() { return canceled_calls_; }
  /// Makes its queues and buffers, the first time.
  Result<Rail*> open_rail(uint8_t index);
  /// Whether every rail has posted a failure.
  bool is_lost() const;

 private:
  static constexpr int kBatch = Rail::kBatch;

  /// The kinds of mail. Only news needs the control mutex to be read.
  enum Mail : uint8_t {
    kNews = 1,
    kTick = 2,
    kKeepalive = 4,
    kShortage = 8,
    kForGuest = 16,
    kRails = 32
  };
  /// Chores that last, and so are no reason to stay awake.
  enum Standing : uint8_t { kShortOfLinks = 1, kPollsSpares = 2 };

  Result<> open_queues();
  int batches_in_full_queue() const { return home_.events.queue().get()->cqe / kBatch + 1; }
  void read_news();
  bool progress_with_chores() noexcept;
  template <typename User>
  [[gnu::noinline]] void take(int count) noexcept;
  template <typename User>
  [[gnu::always_inline]] bool try_take(const ibv_wc& completion);
  template <typename User>
  [[gnu::always_inline]] void take_sent(Link& link, const ibv_wc& completion);
  int fetch(Rail& rail) noexcept;
  bool take_slowly(Rail& rail, const ibv_wc& completion) noexcept;
  static bool take_receive(Rail& rail, const ibv_wc& completion, Link* link) noexcept;
  [[gnu::cold]] void keep_untaken(Rail& rail, const ibv_wc* first, int count) noexcept;
  void finish_batch() noexcept;
  void run_lanes() override;
  [[gnu::noinline]] void on_resources_back();
  void wake_starved() {
    has_.chores |= !starved_.empty();
    runnable_.splice(runnable_.end(), starved_);
  }

  void set_standing(Standing chore, bool is_on) {
    standing_ = is_on ? standing_ | chore : standing_ & ~chore;
  }

  // spares.cpp
  void each_rail(const auto& visit) {
    visit(home_);
    for (const std::unique_ptr<Rail>& spare : spares_) visit(*spare);
  }
  Result<> watch_spares();
  int poll_spares() noexcept;
  void read_rail_news();
  void fail(Rail& rail, Error error);

  // parking.cpp
  size_t link_count();
  void make_room(size_t looks, bool by_force);
  void check_parked_peers();

  void start_ticking() override;
  void on_tick_timer() { home_.events.send_mail(kTick); }
  void tick();
  void start_keepalive();
  void on_keepalive_timer() { home_.events.send_mail(kKeepalive); }
  void probe_idle_links();
  [[gnu::cold, gnu::noinline]] void on_poll_failed() noexcept;

  // The rails' links must go before all of these.
  Lane* to_acknowledge_ = nullptr;
  SendPool send_pool_;
  FlushPage flush_page_;
  Budget budget_;
  Rail home_;
  void (Interface::*take_)(int) noexcept = nullptr;

  Domain& domain_;
  transport::InterfaceUser& user_;
  Geometry geometry_;
  uint64_t largest_transfer_;
  List<Lane, OfInterface> lanes_;
  List<transport::Lane, transport::Runnable> starved_;
  List<transport::Lane, transport::Runnable> settling_;
  uint32_t empty_polls_ = 0;
  List<Link, Parkable> parkable_;
  List<Lane, Parked> parked_;  // The longest first.
  uint8_t standing_ = 0;
  bool is_reclaiming_ = false;
  bool is_short_of_resources_ = false;  // It is reclaiming, or a lane has starved.
  bool keeps_alive_ = false;
  // A tick judges the peers' silence, so it waits until what they have sent has been taken. This
  // is how many more batches it waits at most, or zero if none is due.
  int tick_due_in_ = 0;

  // Under the control mutex.
  List<Connector, WithNews> news_;
  CanceledCalls canceled_calls_;
  int queue_entries_;

  verbs::Timer tick_timer_;
  verbs::Timer keepalive_timer_;

  Poller spare_events_;  // Of their CQs, and of the mailbox.
  std::vector<std::unique_ptr<Rail>> spares_;
};

template <typename User>
inline void Interface::progress() noexcept {
  if ((static_cast<uint8_t>(has_.chores) | home_.events.mail()) != 0) [[unlikely]] {
    progress_with_chores();
    return;
  }
  poll<User>();
}

template <typename User>
inline void Interface::poll() noexcept {
  const int count = home_.events.queue().poll(home_.completions.data(), kBatch);
  if (count > 0) return take<User>(count);
  if (count < 0) [[unlikely]]
    on_poll_failed();
}

/// `count` is not zero.
template <typename User>
void Interface::take(int count) noexcept {
  const ibv_wc* next = home_.completions.data();
  do {
    if (!try_take<User>(*next) && !take_slowly(home_, *next)) [[unlikely]] {
      keep_untaken(home_, next, count);
      break;
    }
    ++next;
  } while (--count != 0);
  if (to_acknowledge_ != nullptr || has_.chores || home_.ring.needs_repost()) finish_batch();
}

template <typename User>
inline bool Interface::try_take(const ibv_wc& completion) {
  Link* link = home_.links.find(completion.qp_num);
  if (link == nullptr) [[unlikely]]
    return false;
  if (completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV) {
    if (ReceiveRing::is_receive(completion) || link->lane == nullptr) [[unlikely]]
      return false;
    take_sent<User>(*link, completion);
    return true;
  }
  if (link->short_lane == nullptr) [[unlikely]]
    return false;
  ReceiveRing::Slot& slot = ReceiveRing::slot_of(completion);
  if (!link->short_lane->try_receive<User>(slot.bytes(), completion.byte_len, *this)) [[unlikely]]
    return false;
  home_.ring.spend(slot);
  return true;
}

template <typename User>
inline void Interface::take_sent(Link& link, const ibv_wc& completion) {
  link.lane->on_sent<User>(link, completion);
  if (is_short_of_resources_) [[unlikely]]
    on_resources_back();
}

}  // namespace weft::rc
