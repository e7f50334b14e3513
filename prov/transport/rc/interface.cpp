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
    : send_pool_(domain, events_, geometry),
      ring_(domain.protection(), geometry.frame_size, domain.port().shares_receives(),
            geometry.receive_depth, geometry.receive_capacity),
      windows_(ring_, geometry.receive_depth, domain.port().device.max_qp_wr),
      budget_(*this, geometry.links),
      domain_(domain),
      user_(user),
      geometry_(geometry),
      largest_transfer_(std::min<uint64_t>(domain.port().attributes.max_msg_sz, kLongestTransfer)),
      cache_(domain.caches(), domain.protection()),
      tick_timer_(
          verbs::Timer::calling<&Interface::on_tick_timer>(domain.fabric().events(), *this)),
      keepalive_timer_(
          verbs::Timer::calling<&Interface::on_keepalive_timer>(domain.fabric().events(), *this)),
      watch_(domain.fabric().events(), *this) {}

Interface::~Interface() {
  const auto lock = lock_control();
  canceled_calls_.clear();
}

Result<std::optional<uint32_t>> Interface::pin_buffers() {
  Result<> pinned = ring_.pin_buffers();
  if (pinned) pinned = send_pool_.pin_buffers(geometry_.send_buffers);
  if (pinned) pinned = flush_page_.pin(domain_.protection(), domain_.port());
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
  WEFT_TRY(events_.open(domain_.port().context,
                        geometry_.receive_capacity + geometry_.send_slots + geometry_.spare_slots));
  WEFT_TRY(ring_.start());
  return watch_.start(domain_.port().context);
}

uint32_t Interface::signal_period() const {
  return std::clamp(link_depth() / 2, 1U, kLongestSignalPeriod);
}

ibv_qp_init_attr Interface::link_attributes() const {
  return {
      .send_cq = events_.queue().get(),
      .recv_cq = events_.queue().get(),
      .srq = ring_.queue(),
      .cap = {.max_send_wr = geometry_.link_capacity,
              .max_recv_wr = ring_.is_shared() ? 0 : windows_.most() + 1,
              .max_send_sge = 1,
              .max_recv_sge = ring_.is_shared() ? 0U : 1U,
              .max_inline_data = static_cast<uint32_t>(send_pool_.inline_limit())},
      .qp_type = IBV_QPT_RC,
  };
}

// ---- Progress

/// True if it found the CQ empty.
bool Interface::progress_with_chores() noexcept {
  if (events_.has_mail()) read_mail();
  int count = std::exchange(untaken_, 0);
  if (failure_) {
    run_lanes();
    return true;
  }
  if (count == 0) count = events_.queue().poll(completions_.data(), kBatch);
  if (count < 0) {
    on_poll_failed();
    return true;
  }
  if (count == 0) {
    if (links_.has_retired()) send_pool_.give_slots(links_.destroy_retired());
    ++empty_polls_;
    runnable_.splice(runnable_.end(), settling_);
  }
  has_.chores = true;
  count == 0 ? finish_batch() : (this->*take_)(count);
  if (is_short_of_links_ && count != 0) make_room(2 * kBatch, false);
  if (tick_due_in_ != 0) {
    tick_due_in_ = count < kBatch ? 0 : tick_due_in_ - 1;
    if (tick_due_in_ == 0) tick();
  }
  // Retired links wait for an empty CQ, which only this function looks out for.
  has_.chores |= links_.has_due() || is_short_of_links_;
  return count == 0;
}

void Interface::take_arrivals() {
  for (int left = batches_in_full_queue(); left != 0 && !progress_with_chores(); --left) {
  }
}

void Interface::keep_untaken(const ibv_wc* first, int count) noexcept {
  std::memmove(completions_.data(), first, count * sizeof *first);
  untaken_ = count;
  has_.chores = true;
}

/// False if memory ran out, and the completion must be taken again.
bool Interface::take_slowly(const ibv_wc& completion) noexcept {
  Link* link = links_.find(completion.qp_num);
  if (link == nullptr) [[unlikely]] {
    read_news();  // A frame can outrun the news of its link.
    link = links_.find(completion.qp_num);
  }
  if (ReceiveRing::is_receive(completion)) return take_receive(completion, link);
  if (link != nullptr && link->lane != nullptr) take_sent<transport::LaneUser>(*link, completion);
  return true;
}

bool Interface::take_receive(const ibv_wc& completion, Link* link) noexcept {
  ReceiveRing::Slot& slot = ReceiveRing::slot_of(completion);
  // A link that has been destroyed has given its own buffers back.
  if (!ring_.is_shared() && (link == nullptr || slot.borrower != &link->window)) return true;
  Lane* lane = link != nullptr ? link->lane : nullptr;
  if (lane != nullptr && completion.status != IBV_WC_SUCCESS) {
    if (completion.status != IBV_WC_WR_FLUSH_ERR) {
      WEFT_INFO("a receive from %s failed: %s", lane->address().text().c_str(),
                verbs::completion_error(completion).sentence().c_str());
    }
    if (!ring_.is_shared()) link->has_last_receive = true;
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
  ring_.spend(slot);
  return true;
}

/// After the completions have been handed over, so that it adds nothing to their latency.
void Interface::finish_batch() noexcept {
  // Before any frame, whose count tells the peer that there is room.
  if (ring_.needs_repost() && !failure_ && !ring_.repost()) has_.chores = true;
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
  has_.chores = untaken_ != 0 || failure_ || links_.has_due() || tick_due_in_ != 0 ||
                is_short_of_links_ || ring_.needs_repost() || !settling_.empty();
}

bool Interface::arm() noexcept {
  if (const Result<> armed = events_.arm(); !armed) fail(armed.error());
  // Frames that complete nothing shouldn't keep the caller awake, but a flood mustn't trap it here.
  constexpr int kMostBatches = 16;
  for (int batch = 0; batch < kMostBatches; ++batch) {
    if (!progress_with_chores()) continue;
    // A shortage of links is looked at again after a completion, mail or a tick, which all wake it.
    return failure_ || !has_.chores ||
           (is_short_of_links_ && runnable_.empty() && settling_.empty() && !links_.has_due() &&
            !ring_.needs_repost());
  }
  return false;
}

// ---- Lanes and links

void Interface::add(Link& link) {
  links_.add(link);
  link.window.join();
  if (link.lane->may_park()) parkable_.push_back(link);
  if (!keeps_alive_) start_keepalive();
}

void Interface::retire(Link& link) {
  links_.retire(link);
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
  events_.send_mail(kNews);
}

void Interface::post_failure(Error error) {
  if (!posted_failure_) posted_failure_ = error;
  events_.send_mail(kNews);
}

void Interface::read_mail() {
  const uint16_t mail = events_.take_mail();
  if ((mail & kNews) != 0) read_news();
  if ((mail & kForGuest) != 0) guest_->read_mail();
  if ((mail & kTick) != 0) {
    tick_due_in_ = batches_in_full_queue();
    has_.chores = true;
  }
  if ((mail & kKeepalive) != 0) probe_idle_links();
  if ((mail & kShortage) != 0) make_room(2 * links_.size(), false);
}

void Interface::read_news() {
  auto lock = lock_control();
  while (!news_.empty()) {
    Lane& lane = news_.front().lane();
    news_.pop_front();
    lane.read_news();
  }
  const Error failure = posted_failure_;
  lock.unlock();
  if (failure) fail(failure);
  wake_starved();  // They may be waiting for a link's last receive.
}

void Interface::on_device_event(const verbs::DeviceEvent& event) {
  const bool is_ours = (event.type == IBV_EVENT_CQ_ERR && event.element == events_.queue().get()) ||
                       (event.type == IBV_EVENT_SRQ_ERR && event.element == ring_.queue());
  if (is_ours || event.type == IBV_EVENT_DEVICE_FATAL)
    return post_failure(verbs::device_error(event.type));
  if (event.type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element == ring_.queue())
    return ring_.on_low();
  if (event.queue == events_.queue().get()) {
    Link& link = *static_cast<Link*>(event.context);
    if (event.type == IBV_EVENT_COMM_EST) return link.connection.note_traffic();
    link.has_last_receive = true;
    return events_.send_mail(kNews);
  }
  if (event.port != domain_.port().number) return;
  // A port may be back before the links' patience runs out, so this only explains a later failure.
  if (event.type == IBV_EVENT_PORT_ERR) is_port_down_ = true;
  if (event.type == IBV_EVENT_PORT_ACTIVE) is_port_down_ = false;
}

void Interface::on_poll_failed() noexcept { fail(Error(FI_WEFT_E_POLL_CQ, EIO)); }

void Interface::fail(Error error) {
  if (failure_) return;
  WEFT_WARN("%s: %s", domain_.port().name.c_str(), error.sentence().c_str());
  failure_ = error;
  has_.chores = true;
  user_.on_failure(error);
}

// ---- Timers

void Interface::start_ticking() {
  is_ticking_ = true;
  tick_timer_.start(kTickPeriod);
}

void Interface::tick() {
  is_ticking_ = is_reclaiming_ = false;
  bool is_waiting = links_.has_retired() || !starved_.empty();
  size_t stalled_buffers = 0;
  for (Lane& lane : lanes_) {
    stalled_buffers += lane.stalled_buffers();
    is_waiting |= lane.tick();
  }
  if (guest_ != nullptr) is_waiting |= guest_->tick();
  links_.age_retired();
  if (is_short_of_links_) make_room(2 * links_.size(), true);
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
  const size_t turns = std::max<size_t>(links_.bucket_count() / kKeepaliveBatch, 1);
  keepalive_timer_.start(
      std::max(keepalive_period() / static_cast<Milliseconds>(turns), kTickPeriod));
}

void Interface::probe_idle_links() {
  keeps_alive_ = false;
  if ((links_.empty() && parked_.empty()) || failure_) return;
  check_parked_peers();
  links_.visit_next(kKeepaliveBatch, [](const Link& link) {
    if (link.lane != nullptr) link.lane->keep_alive();
  });
  start_keepalive();
}

}  // namespace weft::rc
