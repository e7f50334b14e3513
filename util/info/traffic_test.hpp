// The traffic test: every kind of transfer on RDM endpoints, through libfabric and the plug-in.
#pragma once

#include <optional>

#include "command_line.hpp"
#include "finding.hpp"
#include "value.hpp"

namespace weft::tool {

/// Adds a finding for each step, up to the first that fails. Returns the endpoint's statistics, if
/// it could be opened.
std::optional<Value> test_traffic(const Options& options, Findings& findings);

}  // namespace weft::tool
