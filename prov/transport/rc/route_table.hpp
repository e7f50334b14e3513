// Which of our rails reach which of a peer's. Both ends pair them by the same rule, from the same
// facts, and so agree without asking each other.
#pragma once

#include <span>
#include <vector>

#include "base/address.hpp"
#include "transport/rails.hpp"

namespace weft::rc {

using transport::kMostRails;
using transport::RatedRoute;
using transport::Route;

/// Where an endpoint listens on one rail.
struct RailAddress {
  bool operator==(const RailAddress&) const = default;

  /// Empty if it doesn't. The port is zero if it is that of the endpoint's own address, so that the
  /// ranks of a host say the same.
  Address address;
  uint8_t prefix_length = 0;
  uint32_t megabits = 0;  ///< Zero if unknown.
};

struct RailList {
  bool operator==(const RailList&) const = default;

  boost::container::static_vector<RailAddress, kMostRails> rails;  ///< Never empty.
  uint8_t width = kMostRails;  ///< The most that are to carry one message.
};

class RouteTable {
 public:
  /// May throw std::bad_alloc.
  RouteTable(const RailList& own, RailList peer);

  const RailList& peer() const { return peer_; }
  /// Home to home, and then the others, likeliest to work first.
  const std::vector<RatedRoute>& routes() const { return routes_; }
  /// The first of those: each rail with its best partners. The rest are only a last resort.
  std::span<const RatedRoute> pairs() const { return {routes_.data(), pair_count_}; }
  /// The homes are on different subnets, and the best of the other routes needs no router.
  bool is_home_doubtful() const { return is_home_doubtful_; }

  /// `first`, and then the best routes that are up and worth striping over beside it. `own_down`
  /// and `peer_down` have a bit for each rail.
  transport::RouteSet stripes(Route first, unsigned own_down, unsigned peer_down) const;

 private:
  RailList peer_;
  std::vector<RatedRoute> routes_;
  uint8_t pair_count_ = 0;
  uint8_t width_;
  bool is_home_doubtful_ = false;
};

inline bool is_up(Route route, unsigned own_down, unsigned peer_down) {
  return ((own_down >> route.own | peer_down >> route.peer) & 1) == 0;
}

}  // namespace weft::rc
