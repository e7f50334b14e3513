// An engine's set-up, its mail and its timer.
#include "engine/engine.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "engine/station.hpp"
#include "verbs/faults.hpp"

namespace weft::engine {
namespace {

/// Room for the headers, so that a payload of the setting's size fits one buffer.
constexpr size_t kFrameOverhead = 64;
constexpr uint32_t kFewestReceives = 2;
/// On a NIC each costs 64 pinned bytes.
constexpr int kMostSlots = 4096;
constexpr uint32_t kLongestSignalPeriod = 64;
/// How often a session that waits for its peer checks that the peer is still there.
constexpr Milliseconds kTickPeriod = 250;
/// An idle link is probed three times in FI_WEFT_PEER_TIMEOUT, and at least this often.
constexpr Milliseconds kLongestKeepalive = 60'000;
/// Buckets of the link table in one turn. With at most one turn a tick, that keeps the probes of
/// idle links to about a thousand a second, however many there are.
constexpr size_t kKeepaliveBatch = 256;

size_t frame_size(const Domain& domain) { return domain.settings().buffer_size + kFrameOverhead; }

uint32_t at_most(size_t wanted, int limit) {
  return static_cast<uint32_t>(std::min<size_t>(wanted, std::max(limit, 1)));
}

int slots_beside(const Domain& domain, uint32_t receive_depth) {
  return std::min(kMostSlots, domain.port().device.max_cqe - static_cast<int>(receive_depth));
}

uint32_t send_buffers_for(uint32_t receive_depth) { return std::max(receive_depth / 2, 2U); }

}  // namespace

Result<std::shared_ptr<Engine>> Engine::open(Domain& domain, Shape shape) {
  const ibv_device_attr& device = domain.port().device;
  const size_t wanted = domain.settings().receive_queue / (shape.single_peer ? 4 : 1);
  uint32_t depth = at_most(std::max<size_t>(wanted, kFewestReceives),
                           std::min(device.max_srq_wr, device.max_cqe / 2));
  // Under a low lock limit it makes do with fewer buffers.
  for (;;) {
    auto engine = std::make_shared<Engine>(domain, shape, depth);
    const Result<> pinned = engine->pin_buffers();
    if (pinned) {
      WEFT_TRY(engine->start());
      return engine;
    }
    if (domain.caches().trim()) continue;
    if (depth <= kFewestReceives) {
      return memory::registration_failed(pinned.error(),
                                         (depth + send_buffers_for(depth)) * frame_size(domain));
    }
    depth = std::max(depth / 2, kFewestReceives);
    WEFT_INFO("%s; trying with %u receive buffers", pinned.error().sentence().c_str(), depth);
  }
}

Engine::Engine(Domain& domain, Shape shape, uint32_t receive_depth)
    : transmitter_(domain, queue_, frame_size(domain), slots_beside(domain, receive_depth),
                   static_cast<int>(receive_depth)),
      ring_(domain.protection(), frame_size(domain)),
      inbox_(*this, shape.directed, domain.settings()),
      domain_(domain),
      receive_depth_(receive_depth),
      // One more request is kept for the drain marker.
      link_depth_(at_most(domain.settings().send_queue, domain.port().device.max_qp_wr - 1)),
      signal_period_(std::clamp(link_depth_ / 2, 1U, kLongestSignalPeriod)),
      cache_(domain.caches(), domain.protection()),
      timer_(verbs::Timer::calling<&Engine::on_timer>(domain.fabric().events(), *this)),
      keepalive_timer_(
          verbs::Timer::calling<&Engine::on_keepalive_timer>(domain.fabric().events(), *this)),
      watch_(domain.fabric().events(), *this) {}

Result<> Engine::pin_buffers() {
  WEFT_TRY(ring_.buffers().grow(receive_depth_));
  return transmitter_.pin_buffers(send_buffers_for(receive_depth_));
}

Result<> Engine::start() {
  mailbox_.signal = WEFT_TRY(Signal::open());
  const int entries = static_cast<int>(receive_depth_) + slots_beside(domain_, receive_depth_);
  queue_ = WEFT_TRY(verbs::CompletionQueue::create(domain_.port().context, entries));
  WEFT_TRY(ring_.start(domain_.protection()));
  return watch_.start(domain_.port().context);
}

ibv_qp_init_attr Engine::link_attributes() const {
  return {
      .send_cq = queue_.get(),
      .recv_cq = queue_.get(),
      .srq = ring_.queue(),
      .cap = {.max_send_wr = link_depth_ + 1,
              .max_send_sge = 1,
              .max_inline_data = static_cast<uint32_t>(transmitter_.inline_limit())},
      .qp_type = IBV_QPT_RC,
  };
}

std::array<int, 2> Engine::descriptors() const {
  return {queue_.descriptor(), mailbox_.signal.descriptor()};
}

Result<> Engine::receive(const Transfer& transfer) {
  // A peek is usually a poll, and should see what has just arrived.
  if ((transfer.flags & FI_PEEK) != 0) progress();
  if (failure_) return weft::fail(failure_);
  WEFT_TRY(inbox_.post(transfer));
  pump_scheduled();
  return {};
}

void Engine::add(Station& station) { stations_.push_back(&station); }
void Engine::remove(Station& station) { std::erase(stations_, &station); }

const Station* Engine::receiving_station() const {
  const auto found = std::ranges::find_if(stations_, &Station::receive_queue);
  return found != stations_.end() ? *found : stations_.empty() ? nullptr : stations_.front();
}

CompletionQueue* Engine::receive_queue() const {
  const Station* station = receiving_station();
  return station != nullptr ? station->receive_queue() : nullptr;
}

Counter* Engine::receive_counter() const {
  const Station* station = receiving_station();
  return station != nullptr ? station->receive_bindings().receives.get() : nullptr;
}

void Engine::starve(Session& session) {
  if (!is_listed<Scheduled>(session)) starved_.push_back(session);
  want_tick();
}

void Engine::reclaim_slots() {
  if (std::exchange(reclaiming_, true)) return;
  for (Station* station : stations_)
    station->for_each_session([](Session& session) { session.reclaim(); });
}

void Engine::bury(Link& link) {
  links_.bury(link);
  has_chores_ = true;
  want_tick();
}

void Engine::read_mail() {
  auto lock = domain_.fabric().events().lock();
  while (!mailbox_.lines.empty()) {
    Session& session = mailbox_.lines.front().session();
    mailbox_.lines.pop_front();
    session.read_news();
  }
  mailbox_.flag = false;
  mailbox_.has_news = false;
  const Error failure = mailbox_.failure;
  lock.unlock();

  if (failure) fail(failure);
  read_timers();
  feed_starved();  // A link that has let go of its receives may be what they wait for.
}

void Engine::read_timers() {
  if (mailbox_.tick.exchange(false)) {
    tick_due_in_ = queue_.get()->cqe / kBatch + 1;
    has_chores_ = true;
  }
  if (mailbox_.keepalive.exchange(false)) probe_idle_links();
}

void Engine::add(Link& link) {
  links_.add(link);
  if (!keeps_alive_) start_keepalive();
}

void Engine::start_keepalive() {
  keeps_alive_ = true;
  const Milliseconds period = std::min(domain_.settings().peer_timeout / 3, kLongestKeepalive);
  const size_t turns = std::max<size_t>(links_.bucket_count() / kKeepaliveBatch, 1);
  keepalive_timer_.start(std::max(period / static_cast<Milliseconds>(turns), kTickPeriod));
}

void Engine::on_keepalive_timer() {
  mailbox_.keepalive = true;
  mailbox_.ring();
}

void Engine::probe_idle_links() {
  keeps_alive_ = false;
  if (links_.empty() || failure_) return;
  links_.visit_next(kKeepaliveBatch, [](const Link& link) {
    if (link.session != nullptr) link.session->keep_alive();
  });
  start_keepalive();
}

void Engine::start_ticking() {
  ticking_ = true;
  timer_.start(kTickPeriod);
}

void Engine::on_timer() {
  mailbox_.tick = true;
  mailbox_.ring();
}

void Engine::tick() {
  ticking_ = false;
  reclaiming_ = false;
  bool waiting = links_.has_buried() || !starved_.empty();
  size_t stalled_buffers = 0;
  for (Station* station : stations_) {
    station->for_each_session([&](Session& session) {
      stalled_buffers += session.stalled_buffers();
      waiting |= session.tick();
    });
  }
  links_.age_buried();
  transmitter_.note_stalled_buffers(stalled_buffers);
  feed_starved();
  pump_ready();
  if (waiting && !failure_) want_tick();
}

void Engine::on_device_event(const verbs::DeviceEvent& event) {
  const bool our_queue = (event.type == IBV_EVENT_CQ_ERR && event.element == queue_.get()) ||
                         (event.type == IBV_EVENT_SRQ_ERR && event.element == ring_.queue());
  if (our_queue || event.type == IBV_EVENT_DEVICE_FATAL)
    return mailbox_.post_failure(verbs::device_error(event.type));
  if (event.shared_queue == ring_.queue()) {
    static_cast<Link*>(event.context)->has_let_go = true;
    return mailbox_.raise();
  }
  if (event.port != domain_.port().number) return;
  // A port may be back before the links' patience runs out, so this only explains a later failure.
  if (event.type == IBV_EVENT_PORT_ERR) mailbox_.port_is_down = true;
  if (event.type == IBV_EVENT_PORT_ACTIVE) mailbox_.port_is_down = false;
}

void Engine::fail(Error error) {
  if (failure_) return;
  WEFT_WARN("%s: %s", domain_.port().name.c_str(), error.sentence().c_str());
  failure_ = error;
  has_chores_ = true;
  for (Station* station : stations_) {
    station->stop_accepting();
    station->for_each_session([&](Session& session) { session.abandon(error); });
    station->report_event(error);
  }
  inbox_.remove_receives(error);
  inbox_.stop_fast_path();
}

}  // namespace weft::engine
