#include "transport/rc/interface.hpp"

#include <algorithm>
#include <new>

#include "base/log.hpp"
#include "verbs/faults.hpp"

namespace weft::rc {
namespace {

/// Room for the headers, so that a payload of the setting's size fits one buffer.
constexpr size_t kFrameOverhead = 64;
/// Of the hardware CQ, for the lanes to share. On a NIC each costs 64 pinned bytes.
constexpr int kMostSlots = 4096;
constexpr uint32_t kLongestSignalPeriod = 64;
/// How often a lane that waits for its peer checks that the peer is still there.
constexpr Milliseconds kTickPeriod = 250;
/// An idle link is probed three times in FI_WEFT_PEER_TIMEOUT, and at least this often.
constexpr Milliseconds kLongestKeepalive = 60'000;
/// Buckets of the link table in one turn. With at most one turn a tick, that keeps the probes of
/// idle links to about a thousand a second, however many there are.
constexpr size_t kKeepaliveBatch = 256;

size_t frame_size(const Settings& settings) { return settings.buffer_size + kFrameOverhead; }

uint32_t at_most(size_t wanted, int limit) {
  return static_cast<uint32_t>(std::min<size_t>(wanted, std::max(limit, 1)));
}

int slots_beside(const Domain& domain, uint32_t receive_depth) {
  return std::min(kMostSlots, domain.port().device.max_cqe - static_cast<int>(receive_depth));
}

size_t send_buffers_for(size_t receive_depth) { return std::max<size_t>(receive_depth / 2, 2); }

}  // namespace

// ---- Setting up

uint32_t Interface::wanted_depth(const Domain& domain, bool single_peer) {
  const ibv_device_attr& device = domain.port().device;
  const size_t wanted = domain.settings().receive_queue / (single_peer ? 4 : 1);
  return at_most(std::max<size_t>(wanted, kFewestReceives),
                 std::min(device.max_srq_wr, device.max_cqe / 2));
}

size_t Interface::pinned_for(const Settings& settings, size_t receive_depth) {
  return (receive_depth + send_buffers_for(receive_depth)) * frame_size(settings);
}

Interface::Interface(Domain& domain, transport::InterfaceUser& user, uint32_t receive_depth)
    : send_pool_(domain, events_, frame_size(domain.settings()),
                 slots_beside(domain, receive_depth), static_cast<int>(receive_depth)),
      ring_(domain.protection(), frame_size(domain.settings())),
      domain_(domain),
      user_(user),
      receive_depth_(receive_depth),
      // One more request is kept for the drain marker.
      link_depth_(at_most(domain.settings().send_queue, domain.port().device.max_qp_wr - 1)),
      largest_transfer_(domain.port().attributes.max_msg_sz),
      cache_(domain.caches(), domain.protection()),
      tick_timer_(
          verbs::Timer::calling<&Interface::on_tick_timer>(domain.fabric().events(), *this)),
      keepalive_timer_(
          verbs::Timer::calling<&Interface::on_keepalive_timer>(domain.fabric().events(), *this)),
      watch_(domain.fabric().events(), *this) {}

Result<std::optional<uint32_t>> Interface::pin_buffers() {
  Result<> pinned = ring_.buffers().grow(receive_depth_);
  if (pinned) pinned = send_pool_.pin_buffers(send_buffers_for(receive_depth_));
  if (pinned) return std::nullopt;
  if (domain_.caches().trim()) return receive_depth_;
  if (receive_depth_ <= kFewestReceives) {
    return memory::registration_failed(pinned.error(),
                                       pinned_for(domain_.settings(), receive_depth_));
  }
  const uint32_t depth = std::max(receive_depth_ / 2, kFewestReceives);
  WEFT_INFO("%s; trying with %u receive buffers", pinned.error().sentence().c_str(), depth);
  return depth;
}

Result<> Interface::open_queues() {
  WEFT_TRY(
      events_.open(domain_.port().context, receive_depth_ + slots_beside(domain_, receive_depth_)));
  WEFT_TRY(ring_.start(domain_.protection()));
  return watch_.start(domain_.port().context);
}

uint32_t Interface::signal_period() const {
  return std::clamp(link_depth_ / 2, 1U, kLongestSignalPeriod);
}

ibv_qp_init_attr Interface::link_attributes() const {
  return {
      .send_cq = events_.queue().get(),
      .recv_cq = events_.queue().get(),
      .srq = ring_.queue(),
      .cap = {.max_send_wr = link_depth_ + 1,
              .max_send_sge = 1,
              .max_inline_data = static_cast<uint32_t>(send_pool_.inline_limit())},
      .qp_type = IBV_QPT_RC,
  };
}

// ---- Progress

/// True if it found the CQ empty.
bool Interface::progress_with_chores() noexcept {
  if (events_.has_mail()) read_mail();
  std::span<const ibv_wc> batch = std::exchange(untaken_, {});
  if (failure_) {
    run_lanes();
    return true;
  }
  if (batch.empty()) {
    const int count = events_.queue().poll(completions_.data(), kBatch);
    if (count < 0) {
      fail(Error(FI_WEFT_E_POLL_CQ, EIO));
      return true;
    }
    batch = {completions_.data(), static_cast<size_t>(count)};
  }
  if (batch.empty() && links_.has_retired()) send_pool_.give_slots(links_.destroy_retired());
  has_chores_ = true;
  (this->*take_)(batch.data(), batch.data() + batch.size());
  if (tick_due_in_ != 0) {
    tick_due_in_ = batch.size() < kBatch ? 0 : tick_due_in_ - 1;
    if (tick_due_in_ == 0) tick();
  }
  // Retired links wait for an empty CQ, which only this function looks out for.
  has_chores_ |= links_.has_due();
  return batch.empty();
}

/// False if memory ran out, and the completion must be taken again.
bool Interface::take_slowly(const ibv_wc& completion) noexcept {
  Link* link = links_.find(completion.qp_num);
  if (link == nullptr) [[unlikely]] {
    read_news();  // A frame can outrun the news of its link.
    link = links_.find(completion.qp_num);
  }
  Lane* lane = link != nullptr ? link->lane : nullptr;

  if (!ReceiveRing::is_receive(completion)) {
    if (lane != nullptr) lane->on_sent(*link, completion);
    is_reclaiming_ = is_reclaiming_ && !send_pool_.slots_are_abundant();
    if (!starved_.empty()) wake_starved();
    return true;
  }

  ReceiveRing::Slot& slot = ReceiveRing::slot_of(completion);
  if (lane != nullptr && completion.status != IBV_WC_SUCCESS) {
    WEFT_INFO("a receive from %s failed: %s", lane->address().text().c_str(),
              verbs::completion_error(completion).sentence().c_str());
    lane->break_link(*link);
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
  // Where there is more to send, the acknowledgement may ride on that.
  Lane* lane = std::exchange(to_acknowledge_, nullptr);
  if (lane != nullptr && (has_chores_ || !lane->try_acknowledge())) lane->acknowledge_later();
  if (has_chores_) run_lanes();
  if (ring_.needs_repost() && !failure_ && !ring_.repost()) has_chores_ = true;
}

[[gnu::noinline]] void Interface::run_lanes() {
  while (!runnable_.empty()) {
    auto& lane = static_cast<Lane&>(runnable_.front());
    runnable_.pop_front();
    lane.run();
  }
  has_deferred_ = false;
  send_pool_.close_short_path(false);
  has_chores_ = !untaken_.empty() || failure_ || links_.is_crowded() || tick_due_in_ != 0;
}

bool Interface::arm() noexcept {
  if (const Result<> armed = events_.arm(); !armed) fail(armed.error());
  // Frames that complete nothing shouldn't keep the caller awake, but a flood mustn't trap it here.
  constexpr int kMostBatches = 16;
  for (int batch = 0; batch < kMostBatches; ++batch) {
    if (progress_with_chores()) return failure_ || !has_chores_;
  }
  return false;
}

// ---- Lanes and links

void Interface::add(Link& link) {
  links_.add(link);
  if (!keeps_alive_) start_keepalive();
}

void Interface::retire(Link& link) {
  links_.retire(link);
  has_chores_ = true;
  want_tick();
}

void Interface::starve(Lane& lane) {
  if (!is_listed<transport::Runnable>(lane)) starved_.push_back(lane);
  want_tick();
}

void Interface::defer(Lane& lane) {
  has_deferred_ = true;
  send_pool_.close_short_path(true);  // So that the next call can't miss what is held back.
  want_tick();                        // In case what follows is only a receive, and then a sleep.
  wake(lane);
}

[[gnu::noinline]] void Interface::reclaim_slots() {
  if (std::exchange(is_reclaiming_, true)) return;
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
  const uint8_t mail = events_.take_mail();
  if ((mail & kNews) != 0) read_news();
  if ((mail & kTick) != 0) {
    tick_due_in_ = events_.queue().get()->cqe / kBatch + 1;
    has_chores_ = true;
  }
  if ((mail & kKeepalive) != 0) probe_idle_links();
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
  if (event.shared_queue == ring_.queue()) {
    static_cast<Link*>(event.context)->has_last_receive = true;
    return events_.send_mail(kNews);
  }
  if (event.port != domain_.port().number) return;
  // A port may be back before the links' patience runs out, so this only explains a later failure.
  if (event.type == IBV_EVENT_PORT_ERR) is_port_down_ = true;
  if (event.type == IBV_EVENT_PORT_ACTIVE) is_port_down_ = false;
}

void Interface::fail(Error error) {
  if (failure_) return;
  WEFT_WARN("%s: %s", domain_.port().name.c_str(), error.sentence().c_str());
  failure_ = error;
  has_chores_ = true;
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
  links_.age_retired();
  send_pool_.note_stalled_buffers(stalled_buffers);
  wake_starved();
  run_lanes();
  if (is_waiting && !failure_) want_tick();
}

void Interface::start_keepalive() {
  keeps_alive_ = true;
  const Milliseconds period = std::min(domain_.settings().peer_timeout / 3, kLongestKeepalive);
  const size_t turns = std::max<size_t>(links_.bucket_count() / kKeepaliveBatch, 1);
  keepalive_timer_.start(std::max(period / static_cast<Milliseconds>(turns), kTickPeriod));
}

void Interface::probe_idle_links() {
  keeps_alive_ = false;
  if (links_.empty() || failure_) return;
  links_.visit_next(kKeepaliveBatch, [](const Link& link) {
    if (link.lane != nullptr) link.lane->keep_alive();
  });
  start_keepalive();
}

}  // namespace weft::rc
