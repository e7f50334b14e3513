// From a host and a service, as people write them, to socket addresses.
#pragma once

#include <vector>

#include "base/address.hpp"
#include "base/error.hpp"

namespace weft {

/// Every address of `node` in `family` (AF_INET, AF_INET6 or AF_UNSPEC), IPv4 first. Never none.
///
/// `node` is a name, 192.0.2.1, 2001:db8::1, [2001:db8::1] or fe80::1%eth0. It may end in a port
/// (host:7, [2001:db8::1]:7), and may start as fi_av_straddr writes it (fi_sockaddr_in://). A null
/// node is the wildcard if `passive`, and else loopback. A null service is port 0. `numeric_only`
/// forbids looking a host's name up.
///
/// Fails with FI_WEFT_E_UNKNOWN_NAME, and logs why.
Result<std::vector<Address>> resolve_all(const char* node, const char* service, int family,
                                         bool numeric_only, bool passive);

/// The first of those.
Result<Address> resolve(const char* node, const char* service, int family, bool numeric_only,
                        bool passive);

}  // namespace weft
