// All that is worth knowing of a port.
#pragma once

#include <span>

#include "value.hpp"
#include "verbs/port.hpp"

namespace weft::tool {

/// "active", "down" and so on.
const char* state_of(const verbs::Port& port);

Value inventory_of(const verbs::Port& port, std::span<const verbs::Port> all);

}  // namespace weft::tool
