#include "transport/rc/interface.hpp"

#include <algorithm>
#include <new>

#include "base/log.hpp"
#include "verbs/faults.hpp"

namespace weft::rc {
namespace {

constexpr uint32_t kLongestSignalPeriod = 64;
/// How often a lane that waits for its peer checks that the peer is still there.
constexpr Milliseconds kTickPeriod = 250;
/// An idle link is probed three times in FI_WEFT_PEER_TIMEOUT, and at least this often.
constexpr Milliseconds kLongestKeepalive = 60'000;
/// Buckets of the link table in one turn. With at most one turn a tick, that keeps the probes of
/// idle links to about a thousand a second, however many there are.
constexpr size_t kKeepaliveBatch = 256;

/// No device is better for longer requests, and some take their length as signed.
constexpr uint64_t kLongestTransfer = uint64_t{1} << 30;

}  // namespace

// ---- Setting up

Interface::Interface(Domain& domain, transport::InterfaceUser& user, const Geometry& geometry)
    : send_pool_(domain, *this, geometry),
      budget_(*this, geometry.links),
      home_(*this, domain, 0, geometry),
      domain_(domain),
      user_(user),
      geometry_(geometry),
      largest_transfer_(std::min<uint64_t>(domain.port().attributes.max_msg_sz, kLongestTransfer)),
      queue_entries_(static_cast<int>(geometry.receive_capacity) + geometry.send_slots +
                     geometry.spare_slots),
      tick_timer_(
          verbs::Timer::calling<&Interface::on_tick_timer>(domain.fabric().events(), *this)),
      keepalive_timer_(
          verbs::Timer::calling<&Interface::on_keepalive_timer>(domain.fabric().events(), *this)) {
  for (size_t index = 1; index < domain.rail_count(); ++index)
    spares_.push_back(std::make_unique<Rail>(*this, domain, index, geometry));
}

Interface::~Interface() {
  const auto lock = lock_control();
  canceled_calls_.clear();
}

Result<std::optional<uint32_t>> Interface::pin_buffers() {
  Result<> pinned = flush_page_.map();
  if (pinned) pinned = home_.pin_buffers(flush_page_);
  if (pinned) pinned = send_pool_.pin_buffers(geometry_.send_buffers);
  if (pinned) return std::nullopt;
  const uint32_t tried = geometry_.receive_depth;
  if (domain_.caches().trim()) return tried;
  if (tried <= Geometry::kFewestReceives)
    return memory::registration_failed(pinned.error(),
                                       Geometry::pinned_for(domain_.settings(), tried));
  const uint32_t depth = std::max(tried / 2, Geometry::kFewestReceives);
  WEFT_INFO("%s; trying with %u receive buffers", pinned.error().sentence().c_str(), depth);
  return depth;
}

Result<> Interface::open_queues() {
  WEFT_TRY(home_.open(queue_entries_));
  WEFT_TRY(home_.watch());
  return watch_spares();
}

uint32_t Interface::signal_period() const {
  return std::clamp(link_depth() / 2, 1U, kLongestSignalPeriod);
}

ibv_qp_init_attr Interface::link_attributes(const Rail& rail) const {
  return {
      .send_cq = rail.events.queue().get(),
      .recv_cq = rail.events.queue().get(),
      .srq = rail.ring.queue(),
      .cap = {.max_send_wr = geometry_.link_capacity,
              .max_recv_wr = rail.ring.is_shared() ? 0 : rail.windows.most() + 1,
              .max_send_sge = 1,
              .max_recv_sge = rail.ring.is_shared() ? 0U : 1U,
              .max_inline_data = static_cast<uint32_t>(send_pool_.inline_limit())},
      .qp_type = IBV_QPT_RC,
  };
}

// ---- Progress

/// True if it found every CQ empty.
bool Interface::progress_with_chores() noexcept {
  if (home_.events.has_mail()) read_mail();
  const int from_spares = (standing_ & kPollsSpares) != 0 ? poll_spares() : 0;
  const int from_home = fetch(home_);
  if (failure_) {
    run_lanes();
    return true;
  }
  const int count = std::max(from_home, from_spares);
  if (count == 0) {
    ++empty_polls_;
    runnable_.splice(runnable_.end(), settling_);
  }
  has_.chores = true;
  from_home == 0 ? finish_batch() : (this->*take_)(from_home);
  if ((standing_ & kShortOfLinks) != 0 && count != 0) make_room(2 * kBatch, false);
  if (tick_due_in_ != 0) {
    tick_due_in_ = count < kBatch ? 0 : tick_due_in_ - 1;
    if (tick_due_in_ == 0) tick();
  }
  // Retired links wait for an empty CQ, which only this function looks out for.
  has_.chores |= home_.links.has_due() || standing_ != 0;
  return count == 0;
}

/// Fills the rail's array of completions, and returns how many there are.
inline int Interface::fetch(Rail& rail) noexcept {
  int count = std::exchange(rail.untaken, 0);
  if (failure_) return 0;
  if (count == 0) count = rail.events.queue().poll(rail.completions.data(), kBatch);
  if (count > 0) return count;
  if (count < 0) fail(rail, Error(FI_WEFT_E_POLL_CQ, EIO));
  if (rail.links.has_retired() && !failure_) send_pool_.give_slots(rail.links.destroy_retired());
  if (rail.failure && !std::exchange(rail.is_exhausted, true))
    runnable_.splice(runnable_.end(), settling_);
  return 0;
}

void Interface::take_arrivals() {
  for (int left = batches_in_full_queue(); left != 0 && !progress_with_chores(); --left) {
  }
}

void Interface::keep_untaken(Rail& rail, const ibv_wc* first, int count) noexcept {
  std::memmove(rail.completions.data(), first, count * sizeof *first);
  rail.untaken = count;
  has_.chores = true;
}

/// False if memory ran out, and the completion must be taken again.
bool Interface::take_slowly(Rail& rail, const ibv_wc& completion) noexcept {
  Link* link = rail.links.find(completion.qp_num);
  if (link == nullptr) [[unlikely]] {
    read_news();  // A frame can outrun the news of its link.
    link = rail.links.find(completion.qp_num);
  }
  if (ReceiveRing::is_receive(completion)) return take_receive(rail, completion, link);
  if (link != nullptr && link->lane != nullptr) take_sent<transport::LaneUser>(*link, completion);
  return true;
}

bool Interface::take_receive(Rail& rail, const ibv_wc& completion, Link* link) noexcept {
  ReceiveRing::Slot& slot = ReceiveRing::slot_of(completion);
  // A link that has been destroyed has given its own buffers back.
  if (!rail.ring.is_shared() && (link == nullptr || slot.borrower != &link->window)) return true;
  Lane* lane = link != nullptr ? link->lane : nullptr;
  if (lane != nullptr && completion.status != IBV_WC_SUCCESS) {
    if (completion.status != IBV_WC_WR_FLUSH_ERR) {
      WEFT_INFO("a receive from %s failed: %s", lane->address().text().c_str(),
                verbs::completion_error(completion).sentence().c_str());
    }
    if (!rail.ring.is_shared()) link->has_last_receive = true;
    lane->break_link(*link);
    lane->wake();
  } else if (lane != nullptr) {
    try {
      // An RDMA write with immediate data has a length, but puts nothing in the buffer.
      lane->receive(*link,
                    {slot.bytes(), completion.opcode == IBV_WC_RECV ? completion.byte_len : 0});
    } catch (const std::bad_alloc&) {
      return false;
    }
  }
  rail.ring.spend(slot);
  return true;
}

/// After the completions have been handed over, so that it adds nothing to their latency.
void Interface::finish_batch() noexcept {
  // Before any frame, whose count tells the peer that there is room.
  if (home_.ring.needs_repost() && !failure_ && !home_.ring.repost()) has_.chores = true;
  // Where there is more to send, the acknowledgement may ride on that.
  Lane* lane = std::exchange(to_acknowledge_, nullptr);
  if (lane != nullptr && (has_.chores || !lane->try_acknowledge())) lane->acknowledge_later();
  if (has_.chores) run_lanes();
}

[[gnu::noinline]] void Interface::run_lanes() {
  while (!runnable_.empty()) {
    transport::Lane& lane = runnable_.front();
    runnable_.pop_front();
    lane.run();
  }
  has_deferred_ = false;
  send_pool_.close_short_path(false);
  has_.chores =
      home_.has_chores() || failure_ || tick_due_in_ != 0 || standing_ != 0 || !settling_.empty();
}

bool Interface::arm() noexcept {
  each_rail([this](Rail& rail) {
    if (!rail.is_open()) return;
    if (const Result<> armed = rail.events.arm(); !armed) fail(rail, armed.error());
    if (&rail != &home_) set_standing(kPollsSpares, true);
  });
  // Frames that complete nothing shouldn't keep the caller awake, but a flood mustn't trap it here.
  constexpr int kMostBatches = 16;
  for (int batch = 0; batch < kMostBatches; ++batch) {
    if (!progress_with_chores()) continue;
    if (failure_ || !has_.chores) return true;
    // Standing chores are looked at again after a completion, mail or a tick, which all wake it.
    bool is_idle = standing_ != 0 && runnable_.empty() && settling_.empty();
    each_rail([&](const Rail& rail) { is_idle &= !rail.has_chores(); });
    return is_idle;
  }
  return false;
}

// ---- Lanes and links

void Interface::add(Link& link) {
  link.rail.links.add(link);
  poll_for(link);
  link.window.join();
  if (link.lane->may_park()) parkable_.push_back(link);
  if (!keeps_alive_) start_keepalive();
}

void Interface::retire(Link& link) {
  link.rail.links.retire(link);
  poll_for(link);
  has_.chores = true;
  want_tick();
}

void Interface::starve(Lane& lane) {
  if (!is_listed<transport::Runnable>(lane)) starved_.push_back(lane);
  is_short_of_resources_ = true;
  want_tick();
}

void Interface::on_resources_back() {
  is_short_of_resources_ = is_reclaiming_ = is_reclaiming_ && !send_pool_.slots_are_abundant();
  wake_starved();
}

void Interface::await_empty_queue(Lane& lane) {
  if (!is_listed<transport::Runnable>(lane)) settling_.push_back(lane);
}

void Interface::defer(Lane& lane) {
  has_deferred_ = true;
  send_pool_.close_short_path(true);  // So that the next call can't miss what is held back.
  want_tick();                        // In case what follows is only a receive, and then a sleep.
  wake(lane);
}

[[gnu::noinline]] void Interface::reclaim_slots() {
  if (std::exchange(is_reclaiming_, true)) return;
  is_short_of_resources_ = true;
  for (Lane& lane : lanes_) lane.poll_arrivals();
}

// ---- Mail

std::unique_lock<std::recursive_mutex> Interface::lock_control() const {
  return domain_.fabric().events().lock();
}

void Interface::post_news(Connector& connector) {
  if (!is_listed<WithNews>(connector)) news_.push_back(connector);
  post_news();
}

void Interface::read_mail() {
  const uint16_t mail = home_.events.take_mail();
  if ((mail & kRails) != 0) read_rail_news();
  if ((mail & kNews) != 0) read_news();
  if ((mail & kForGuest) != 0) guest_->read_mail();
  if ((mail & kTick) != 0) {
    tick_due_in_ = batches_in_full_queue();
    has_.chores = true;
  }
  if ((mail & kKeepalive) != 0) probe_idle_links();
  if ((mail & kShortage) != 0) make_room(2 * link_count(), false);
}

void Interface::read_news() {
  auto lock = lock_control();
  while (!news_.empty()) {
    Lane& lane = news_.front().lane();
    news_.pop_front();
    lane.read_news();
  }
  lock.unlock();
  wake_starved();  // They may be waiting for a link's last receive.
}

void Interface::on_poll_failed() noexcept { fail(home_, Error(FI_WEFT_E_POLL_CQ, EIO)); }

void Interface::update_statistics() {
  for (Lane& lane : lanes_) lane.update_statistics();
}

// ---- Timers

void Interface::start_ticking() {
  is_ticking_ = true;
  tick_timer_.start(kTickPeriod);
}

void Interface::tick() {
  is_ticking_ = is_reclaiming_ = false;
  bool is_waiting = !starved_.empty();
  each_rail([&](const Rail& rail) { is_waiting |= rail.links.has_retired(); });
  size_t stalled_buffers = 0;
  for (Lane& lane : lanes_) {
    stalled_buffers += lane.stalled_buffers();
    is_waiting |= lane.tick();
  }
  if (guest_ != nullptr) is_waiting |= guest_->tick();
  each_rail([](Rail& rail) { rail.links.age_retired(); });
  if ((standing_ & kShortOfLinks) != 0) make_room(2 * link_count(), true);
  send_pool_.note_stalled_buffers(stalled_buffers);
  wake_starved();
  run_lanes();
  if (is_waiting && !failure_) want_tick();
}

Milliseconds Interface::keepalive_period() const {
  return std::min(domain_.settings().peer_timeout / 3, kLongestKeepalive);
}

void Interface::start_keepalive() {
  keeps_alive_ = true;
  size_t turns = 1;
  each_rail([&](const Rail& rail) {
    turns = std::max(turns, rail.links.bucket_count() / kKeepaliveBatch);
  });
  keepalive_timer_.start(
      std::max(keepalive_period() / static_cast<Milliseconds>(turns), kTickPeriod));
}

void Interface::probe_idle_links() {
  keeps_alive_ = false;
  if ((link_count() == 0 && parked_.empty()) || failure_) return;
  check_parked_peers();
  each_rail([](Rail& rail) {
    rail.links.visit_next(kKeepaliveBatch, [](const Link& link) {
      if (link.lane != nullptr) link.lane->keep_alive();
    });
  });
  start_keepalive();
}

}  // namespace weft::rc
