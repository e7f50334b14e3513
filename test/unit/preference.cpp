// The order of ports by speed and distance, and the turns that ranks take among the best.
#include "info/preference.hpp"

#include <algorithm>
#include <climits>

extern "C" {
#include "../api/support.h"
}

namespace {

bool is_ordered(const std::vector<weft::info::Merit>& ports, const std::vector<size_t>& expected) {
  return weft::info::order_of_preference(ports) == expected;
}

size_t best_of(const std::vector<weft::info::Merit>& ports) {
  return weft::info::count_of_best(ports);
}

/// How many ranks each port gets, of `ranks` that are `stride` apart.
std::vector<size_t> loads(size_t ports, uint32_t first, uint32_t stride, size_t ranks) {
  std::vector<size_t> load(ports);
  for (uint32_t i = 0; i < ranks; ++i) ++load.at(weft::info::turn_of(first + i * stride, ports));
  return load;
}

}  // namespace

TEST(a_much_faster_port_comes_before_a_nearer_one) {
  assert_true(is_ordered({{25, 10}, {400, 32}}, {1, 0}));
  assert_true(is_ordered({{100, 10}, {200, INT_MAX}}, {1, 0}));
}

TEST(distance_decides_between_ports_of_like_speed) {
  assert_true(is_ordered({{400, 32}, {400, 10}}, {1, 0}));
  assert_true(is_ordered({{100, 32}, {56, 10}}, {1, 0}));
  assert_true(is_ordered({{25, 21}, {400, 21}, {25, 10}, {400, 10}}, {3, 1, 2, 0}));
}

TEST(a_port_of_middling_speed_does_not_lift_a_slow_one_past_the_fastest) {
  assert_true(is_ordered({{40, 10}, {56, 21}, {100, 32}}, {1, 2, 0}));
}

TEST(at_one_distance_the_faster_port_comes_first_and_equal_ones_keep_their_order) {
  assert_true(is_ordered({{56, 10}, {100, 10}, {56, 10}, {100, 10}}, {1, 3, 0, 2}));
}

TEST(ports_of_unknown_speed_come_last_and_nearest_first) {
  assert_true(is_ordered({{0, 21}, {0, 10}, {1, 32}}, {2, 1, 0}));
  assert_true(is_ordered({}, {}));
}

TEST(the_best_ports_are_as_near_as_the_first_and_of_its_class_of_speed) {
  assert_int_equal(best_of({{400, 10}, {400, 10}, {400, 32}}), 2);
  assert_int_equal(best_of({{100, 10}, {56, 10}, {50, 10}}), 2);
  assert_int_equal(best_of({{56, 10}, {100, 32}, {40, 10}}), 1);
  assert_int_equal(best_of({{0, INT_MAX}, {0, INT_MAX}}), 2);
  assert_int_equal(best_of({{1, 10}, {0, 10}}), 1);
  assert_int_equal(best_of({}), 0);
}

TEST(the_first_ranks_take_the_ports_in_order) {
  for (size_t ports = 1; ports <= 16; ++ports) {
    for (uint32_t rank = 0; rank < ports; ++rank)
      assert_int_equal(weft::info::turn_of(rank, ports), rank);
    assert_true(weft::info::turn_of(UINT32_MAX, ports) < ports);
  }
}

TEST(consecutive_ranks_load_the_ports_evenly) {
  for (size_t ports = 1; ports <= 16; ++ports) {
    for (size_t ranks = 1; ranks <= 256; ++ranks) {
      const auto [least, most] = std::ranges::minmax(loads(ports, 0, 1, ranks));
      assert_true(most - least <= 1);
    }
  }
}

TEST(ranks_that_are_dealt_to_sockets_in_turn_leave_no_port_of_a_socket_idle) {
  for (const uint32_t sockets : {2, 4, 8}) {
    for (uint32_t socket = 0; socket < sockets; ++socket) {
      for (const size_t ports : {2, 3, 4, 5, 8}) {
        for (size_t each = 1; each <= 8; ++each)
          assert_true(loads(ports, socket, sockets, each * ports) == std::vector(ports, each));
      }
    }
  }
}
