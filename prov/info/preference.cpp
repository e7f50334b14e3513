#include "info/preference.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

#include "base/topology.hpp"

namespace weft::info {
namespace {

bool is_much_slower(size_t speed, size_t fastest) { return fastest != 0 && speed <= fastest / 2; }

}  // namespace

Merit merit_of(const verbs::Port& port, const cpu_set_t& cpus) {
  return {port.speed(), numa_distance(numa_node_of(port.context->device->ibdev_path), cpus)};
}

std::vector<size_t> order_of_preference(std::span<const Merit> ports) {
  std::vector<size_t> order(ports.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](size_t index) { return ports[index].speed; });
  for (auto first = order.begin(); first != order.end();) {
    const size_t fastest = ports[*first].speed;
    const auto last = std::find_if(first, order.end(), [&](size_t index) {
      return is_much_slower(ports[index].speed, fastest);
    });
    std::ranges::sort(first, last, {}, [&](size_t index) {
      return std::tuple(ports[index].distance, SIZE_MAX - ports[index].speed, index);
    });
    first = last;
  }
  return order;
}

size_t count_of_best(std::span<const Merit> ports) {
  if (ports.empty()) return 0;
  const size_t fastest = std::ranges::max(ports, {}, &Merit::speed).speed;
  const auto worse = std::find_if(ports.begin() + 1, ports.end(), [&](const Merit& port) {
    return port.distance != ports.front().distance || is_much_slower(port.speed, fastest);
  });
  return worse - ports.begin();
}

// The plain remainder would give all even ranks the same one of two ports. It serves for the odd
// factor of `count`. For the factor that is a power of two, the sum of the rank's digits in that
// base does, since it depends on the high bits as much as on the low.
size_t turn_of(uint32_t local_rank, size_t count) {
  const size_t base = size_t{1} << std::countr_zero(count);
  const size_t odd = count / base;
  size_t digits = 0;
  for (size_t rest = local_rank / odd; base > 1 && rest != 0; rest /= base) digits += rest % base;
  return local_rank % odd + odd * (digits % base);
}

}  // namespace weft::info
