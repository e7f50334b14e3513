// Which ways are open between the processes of this host. Each is tried as the provider uses it.
#pragma once

#include "finding.hpp"

namespace weft::tool {

struct LocalWays {
  bool shared_memory = false;
  bool single_copy = false;
};

/// It adds no error, since a pair that can't share memory uses the device.
LocalWays check_local_ways(Findings& findings);

}  // namespace weft::tool
