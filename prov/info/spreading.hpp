// Gives the ranks of one host different first entries, for applications that take the first.
#pragma once

#include <span>

#include "base/settings.hpp"
#include "info/addressing.hpp"

namespace weft::info {

/// Rotates the ports that can take the place of the first, by this process's rank on its host.
/// `routes` is in the order of preference.
void spread(std::span<Route> routes, const Settings& settings);

}  // namespace weft::info
