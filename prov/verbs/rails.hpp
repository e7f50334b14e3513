// Which other ports can carry the traffic of a domain's own.
#pragma once

#include <span>
#include <vector>

#include "base/settings.hpp"
#include "verbs/port.hpp"

namespace weft::verbs {

/// Null if `spare` can stand in for `home`, and otherwise why not. What a lane has queued for one
/// is posted on the other as it is, so the two must have the same habits.
const char* objection_to_rail(const Settings& settings, const Port& home, const Port& spare);

/// The ports that can, best first, each with only the addresses that the settings admit.
std::vector<Port> spare_ports(const Settings& settings, const Port& home,
                              std::span<const Port> ports);

}  // namespace weft::verbs
