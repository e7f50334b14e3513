// Whether weft can run on this machine, for this user, in this environment.
#pragma once

#include <vector>

#include "finding.hpp"
#include "verbs/port.hpp"

namespace weft::tool {

Findings check_setup(const Result<std::vector<verbs::Port>>& ports);

}  // namespace weft::tool
