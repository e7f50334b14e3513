// The order of ports by speed and distance.
#include "info/preference.hpp"

#include <climits>

extern "C" {
#include "../api/support.h"
}

namespace {

bool is_ordered(const std::vector<weft::info::Merit>& ports, const std::vector<size_t>& expected) {
  return weft::info::order_of_preference(ports) == expected;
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
