#include "info/preference.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace weft::info {

std::vector<size_t> order_of_preference(std::span<const Merit> ports) {
  std::vector<size_t> order(ports.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](size_t index) { return ports[index].speed; });
  for (auto first = order.begin(); first != order.end();) {
    const size_t fastest = ports[*first].speed;
    const auto last = std::find_if(first, order.end(), [&](size_t index) {
      return fastest != 0 && ports[index].speed <= fastest / 2;
    });
    std::ranges::sort(first, last, {}, [&](size_t index) {
      return std::tuple(ports[index].distance, SIZE_MAX - ports[index].speed, index);
    });
    first = last;
  }
  return order;
}

}  // namespace weft::info
