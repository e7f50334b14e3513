#include "transport/rc/route_table.hpp"

#include <algorithm>
#include <tuple>

#include "verbs/naming.hpp"

namespace weft::rc {
namespace {

/// A slower route adds little, and its share of a message would often finish last.
constexpr uint64_t kMostTimesSlower = 4;

bool share_subnet(const RailAddress& one, const RailAddress& other) {
  return verbs::is_on_subnet(one.address,
                             {.address = other.address,
                              .prefix_length = std::max(one.prefix_length, other.prefix_length)});
}

uint32_t speed_between(const RailAddress& one, const RailAddress& other) {
  const auto [slower, faster] = std::minmax(one.megabits, other.megabits);
  return std::max(slower != 0 ? slower : faster, 1U);
}

bool uses_a_home(Route route) { return route.own == 0 || route.peer == 0; }

}  // namespace

RouteTable::RouteTable(const RailList& own, RailList peer)
    : peer_(std::move(peer)), width_(std::min(own.width, peer_.width)) {
  const auto is_on_link = [&](Route route) {
    return share_subnet(own.rails[route.own], peer_.rails[route.peer]);
  };
  // Where only a router joins the homes, it may well join the others too.
  std::vector<RatedRoute> candidates;
  for (size_t ours = 0; ours < own.rails.size(); ++ours) {
    for (size_t theirs = 0; theirs < peer_.rails.size(); ++theirs) {
      const Route route = {static_cast<uint8_t>(ours), static_cast<uint8_t>(theirs)};
      if (!route.is_home() && own.rails[ours].address && peer_.rails[theirs].address &&
          (!is_on_link({}) || is_on_link(route)))
        candidates.push_back({route, speed_between(own.rails[ours], peer_.rails[theirs])});
    }
  }
  const bool is_lower = own.rails[0].address < peer_.rails[0].address;
  std::ranges::sort(candidates, {}, [&](const RatedRoute& route) {
    return std::tuple(!is_on_link(route), uses_a_home(route), UINT32_MAX - route.megabits,
                      route.own + route.peer, is_lower ? route.own : route.peer);
  });

  // Each spare is paired with one of the other end's, and each home with the best of them.
  routes_.push_back({{}, speed_between(own.rails[0], peer_.rails[0])});
  for (const RatedRoute& route : candidates) {
    const auto is_rival = [route](Route taken) {
      return uses_a_home(taken) == uses_a_home(route) && taken.shares_rail_with(route);
    };
    if (std::none_of(routes_.begin() + 1, routes_.end(), is_rival)) routes_.push_back(route);
  }
  pair_count_ = static_cast<uint8_t>(routes_.size());
  // The two ends may have lost different rails, or one may have more than the other.
  for (const RatedRoute& route : candidates) {
    if (std::ranges::none_of(pairs(), [route](Route taken) { return taken == route; }))
      routes_.push_back(route);
  }
  is_home_doubtful_ = !is_on_link({}) && routes_.size() > 1 && is_on_link(routes_[1]);
}

transport::RouteSet RouteTable::stripes(Route first, unsigned own_down, unsigned peer_down) const {
  const auto rated = std::ranges::find_if(routes_, [first](Route each) { return each == first; });
  transport::RouteSet chosen = {{first, (rated != routes_.end() ? *rated : routes_[0]).megabits}};
  uint32_t fastest = chosen[0].megabits;
  // A lane leaves home only when that doesn't work.
  for (const RatedRoute& route : pairs().subspan(1)) {
    const auto is_rival = [route](Route taken) { return taken.shares_rail_with(route); };
    if (chosen.size() >= width_ || !is_up(route, own_down, peer_down) ||
        route.megabits * kMostTimesSlower < fastest || std::ranges::any_of(chosen, is_rival))
      continue;
    chosen.push_back(route);
    fastest = std::max(fastest, route.megabits);
  }
  return chosen;
}

}  // namespace weft::rc
