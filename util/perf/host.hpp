// The addresses of a host on the command line, as the provider's own parser reads it.
#pragma once

#include <string>
#include <vector>

#include "base/address.hpp"

namespace weft::perf {

/// Never none: it throws a Failure that names the cause. A port at the end of `host` outranks
/// `port`.
std::vector<Address> addresses_of(const std::string& host, uint16_t port);

}  // namespace weft::perf
