#include "transport/shm/interface.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "base/log.hpp"

namespace weft::shm {
namespace {

/// How often every ring is checked for damage that hides its records.
constexpr Milliseconds kLongestAuditPeriod = 10'000;

/// The label of a socket that only the event thread may read. Others have their descriptor.
constexpr uint64_t kStillConnecting = UINT64_MAX;

}  // namespace

Interface::Interface(Domain& domain, transport::Interface& host)
    : domain_(domain),
      host_(host),
      audit_timer_(verbs::Timer::calling<&Interface::on_audit_timer>(events(), *this)) {}

void Interface::open() {
  scratch_ = std::make_unique_for_overwrite<std::byte[]>(sizeof(wire::Header) + kBufferSize);
  const Result<> opened = [this]() -> Result<> {
    if (!LocalSocket::has_ration()) return fail(FI_WEFT_E_DESCRIPTOR, EMFILE);
    Descriptor file = WEFT_TRY(create_memory_file("weft-commons", sizeof(Commons)));
    commons_ = WEFT_TRY(SharedPages::of(file, sizeof(Commons), sizeof(Commons)));
    sockets_ = WEFT_TRY(Poller::open());
    commons_file_ = std::move(file);
    return {};
  }();
  if (opened) return host_.set_guest(*this);
  WEFT_INFO("an endpoint shares no memory: %s", opened.error().sentence().c_str());
}

// ---- Lanes

void Interface::add(Lane& lane) {
  lanes_[lane.doorbell_bit()].push_back(lane);
  host_.set_guest_busy(true);
  if (lane_count_++ == 0) host_.want_tick();  // Which starts the audits.
}

void Interface::remove(Lane& lane) {
  if (!is_listed<OfDoorbell>(lane)) return;
  unlist<OfDoorbell>(lane);
  host_.set_guest_busy(--lane_count_ != 0);
  // The null at the end moves up.
  (void)std::ranges::remove(watched_, &lane);
}

void Interface::poll_device() {
  awaits_device_ = false;
  host_.take_arrivals();
  ++device_rounds_;
}

// A peer publishes a record and then looks whether it is watched, with no fence in between, since
// that would cost as much as the rest of its send. So a record may still be on its way to memory
// when we stop watching, and its writer may never ring. Therefore a lane that loses its place is
// first only told so, and stays polled until another asks for the place again. The tick makes that
// certain.
void Interface::watch(Lane& lane) {
  Lane** place = std::ranges::find_if(
      watched_, [&](const Lane* each) { return each == &lane || each == nullptr; });
  if (place == &watched_.back()) {
    place = &watched_[next_to_leave_];
    host_.want_tick();
    if ((*place)->is_watched()) return (*place)->set_watched(false);
    look_at(**place);
    next_to_leave_ = (next_to_leave_ + 1) % kMostWatched;
  }
  *place = &lane;
  lane.set_watched(true);
}

// ---- Sleeping

Result<> Interface::make_room_for(const LocalSocket& socket) const {
  return sockets_.add(socket.descriptor(), Poller::Event::kHungUp, kStillConnecting);
}

void Interface::sleep_on(const LocalSocket& socket) const {
  sockets_.change(socket.descriptor(), Poller::Event::kReadable, socket.descriptor());
}

void Interface::prepare_to_sleep() {
  for (Lane* lane : watched_) {
    if (lane == nullptr || !lane->is_watched()) continue;
    lane->set_watched(false);
    host_.want_tick();  // As in watch(). The system call below gives a record its time.
  }
  // A peer wakes us once for each sleep, so its byte for the next one must not be taken here.
  std::array<uint64_t, Poller::kMostReady> ready = {};
  for (const uint64_t socket : sockets_.take(ready)) {
    if (socket == kStillConnecting) continue;
    for (std::byte byte{}; recv(static_cast<int>(socket), &byte, 1, MSG_DONTWAIT) > 0;) {
    }
  }
  doorbell().sleeps.store(++sleeps_);
}

// ---- Mail and timers

void Interface::post_news(Connector& connector) {
  if (!is_listed<WithNews>(connector)) news_.push_back(connector);
  host_.post_guest_mail();
}

void Interface::on_audit_timer() {
  is_audit_due_ = true;
  host_.post_guest_mail();
}

void Interface::read_mail() {
  const auto lock = events().lock();
  while (!news_.empty()) {
    Lane& lane = news_.front().lane();
    news_.pop_front();
    lane.read_news();
  }
  if (std::exchange(is_audit_due_, false)) host_.want_tick();
}

bool Interface::tick() {
  bool is_waiting = buffers_.collect_kept();
  for (List<Lane, OfDoorbell>& lanes : lanes_) {
    for (Lane& lane : lanes) is_waiting |= lane.tick();
  }
  if (!is_waiting && has_lanes())
    audit_timer_.start(std::min(domain_.settings().peer_timeout / 3, kLongestAuditPeriod));
  return is_waiting;
}

}  // namespace weft::shm
