#include "transport/rc/router.hpp"

#include <algorithm>

namespace weft::rc {
namespace {

/// Home must answer two scouts this far apart. It doubles with each relapse, so a port that flaps
/// is soon left alone.
constexpr Milliseconds kFirstHoldDown = 1000;
constexpr uint8_t kMostRelapses = 6;
constexpr Milliseconds kRelapseTime = 60'000;
constexpr uint8_t kMostMisses = 5;

}  // namespace

Address Router::destination(const Address& home) const {
  if (route_.peer == 0) return home;
  if (!knows_destination()) return {};
  const Address& spare = table_->peer().rails[route_.peer].address;
  return spare.port() != 0 ? spare : spare.with_port(home.port());
}

bool Router::knows_destination() const {
  return route_.peer == 0 || (table_ != nullptr && route_.peer < table_->peer().rails.size() &&
                              table_->peer().rails[route_.peer].address);
}

void Router::choose(unsigned own_down) {
  if (!knows_destination()) take({});
  if (!is_up(route_, own_down, peer_down_)) leave(own_down);
}

void Router::take(Route route) {
  if (route_.is_home() && !route.is_home()) {
    const bool is_relapse = returned_at_ != 0 && now() - returned_at_ < kRelapseTime;
    relapses_ = is_relapse ? std::min<uint8_t>(relapses_ + 1, kMostRelapses) : 0;
    restart_scouts();
  }
  route_ = route;
}

void Router::arrive(Route route) {
  peer_down_ &= ~(1U << route.peer);
  linked_rail_ = route.peer;
  denials_ = 0;
  take(route);
}

bool Router::leave(unsigned own_down) {
  if (!has_choice()) return false;
  // Unless a port is known to be down, the fault may be at either end.
  const bool is_explained = !is_up(route_, own_down, peer_down_);
  for (const bool may_share_rail : {is_explained, true}) {
    for (const Route other : table_->routes()) {
      if (other == route_ || !is_up(other, own_down, peer_down_) ||
          (!may_share_rail && other.shares_rail_with(route_)))
        continue;
      take(other);
      return true;
    }
  }
  return false;
}

bool Router::advance(unsigned own_down) {
  if (!has_choice()) {
    take({});
    return false;
  }
  // Without a link, nothing tells us that a port of the peer's is back.
  peer_down_ = 0;
  const std::vector<RatedRoute>& routes = table_->routes();
  const size_t present =
      std::ranges::find_if(routes, [this](Route each) { return each == route_; }) - routes.begin();
  for (size_t step = 1; step <= routes.size(); ++step) {
    const size_t next = (std::min(present, routes.size() - 1) + step) % routes.size();
    if (!is_up(routes[next], own_down, 0)) continue;
    take(routes[next]);
    return next > present;
  }
  return false;
}

// A stranger may have the address of a spare, on another network with the same numbers. And a host
// whose device has been reset or removed may answer that nobody listens, although its spares do.
bool Router::note_denial() {
  const bool is_second = denials_ != 0;
  denials_ |= 1U << route_.peer;
  return is_second && (denials_ & (1U | 1U << linked_rail_)) != 0;
}

void Router::go_home() {
  returned_at_ = now();
  arrive({});
}

Milliseconds Router::note_scout() {
  if (misses_ != 0) was_home_reached_ = false;
  misses_ = std::min<uint8_t>(misses_ + 1, kMostMisses);
  return kFirstScoutPause << (misses_ - 1);
}

Milliseconds Router::note_home_reached() {
  misses_ = 0;
  return std::exchange(was_home_reached_, true) ? 0 : kFirstHoldDown << relapses_;
}

}  // namespace weft::rc
