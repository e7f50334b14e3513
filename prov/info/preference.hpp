// The order in which fi_getinfo lists ports that suit a request equally well.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace weft::info {

struct Merit {
  size_t speed;  ///< Zero if unknown.
  int distance;
};

/// The indices of the ports, best first. Those with more than half the speed of the fastest come
/// first, nearest first, and the rest follow by the same rule. Ties keep their order.
std::vector<size_t> order_of_preference(std::span<const Merit> ports);

}  // namespace weft::info
