// The order in which fi_getinfo lists ports that suit a request equally well.
#pragma once

#include <sched.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "verbs/port.hpp"

namespace weft::info {

struct Merit {
  size_t speed;  ///< Zero if unknown.
  int distance;
};

/// The distance is to the nearest of `cpus`.
Merit merit_of(const verbs::Port& port, const cpu_set_t& cpus);

/// The indices of the ports, best first. Those with more than half the speed of the fastest come
/// first, nearest first, and the rest follow by the same rule. Ties keep their order.
std::vector<size_t> order_of_preference(std::span<const Merit> ports);

/// How many of these, which are in the order of preference, are as good as the first: as near, and
/// with more than half the speed of the fastest.
size_t count_of_best(std::span<const Merit> ports);

/// Which of `count` equally good ports a rank takes. Consecutive ranks take each in turn, and so do
/// every second, fourth or eighth, which are those of one socket when sockets get ranks in turn.
size_t turn_of(uint32_t local_rank, size_t count);

}  // namespace weft::info
