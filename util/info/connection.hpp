// The connection test, which goes through libfabric and the plug-in as an application would.
#pragma once

#include "command_line.hpp"
#include "finding.hpp"

namespace weft::tool {

/// Plays the side that the options name: one sends a message of many packets, the other sends it
/// back, and both check its bytes.
Finding test_connection(const Options& options);

}  // namespace weft::tool
