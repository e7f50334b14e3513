#include "calls.hpp"

#include <rdma/fi_cm.h>

#include <cstdio>
#include <cstring>

#include "base/resolve.hpp"
#include "base/versions.hpp"

namespace weft::tool {

using std::string;

void require(ssize_t status, const char* call) {
  if (status >= 0) return;
  throw Trouble{string(call) + " failed: " + fi_strerror(static_cast<int>(-status)),
                status == -FI_EADDRINUSE ? "Choose another --port."
                                         : "Run again with FI_LOG_LEVEL=info to see why."};
}

OwnedInfo make_hints(fi_ep_type type, uint64_t capabilities) {
  OwnedInfo hints(fi_allocinfo());
  require(hints ? 0 : -FI_ENOMEM, "fi_allocinfo");
  hints->caps = capabilities;
  hints->ep_attr->type = type;
  hints->domain_attr->mr_mode = kMrBasicBits;
  hints->fabric_attr->prov_name = strdup("weft");
  return hints;
}

OwnedInfo find_endpoint(const Options& options, const fi_info& hints) {
  constexpr uint32_t kVersion = FI_VERSION(1, 17);
  fi_info* found = nullptr;
  if (!options.listen && !options.connect) {
    require(fi_getinfo(kVersion, nullptr, nullptr, 0, &hints, &found), "fi_getinfo");
    return OwnedInfo(found);
  }
  const bool passive = options.listen.has_value();
  const string& host = passive ? *options.listen : *options.connect;
  const auto addresses = resolve_all(host.c_str(), nullptr, AF_UNSPEC, false, passive);
  if (!addresses) {
    throw Trouble{'"' + host + "\" can't be resolved",
                  "Give a known name or an IP address. A port after it is at most 65535."};
  }
  // A port at the end of the host outranks --port.
  if (fi_getinfo(kVersion, host.empty() ? nullptr : host.c_str(),
                 addresses->front().port() != 0 ? nullptr : options.port.c_str(),
                 passive ? FI_SOURCE : 0, &hints, &found) != 0) {
    throw Trouble{
        (passive ? "no RDMA port has the address " : "no RDMA port has a route to ") + host,
        "Use an address that weft-info lists on the listening host."};
  }
  return OwnedInfo(found);
}

string name_of(const void* address) { return Address::from(address)->text().c_str(); }

Address address_of(fid& endpoint) {
  sockaddr_in6 name = {};
  size_t length = sizeof name;
  require(fi_getname(&endpoint, &name, &length), "fi_getname");
  return *Address::from(&name);
}

void announce(fid& endpoint) {
  fprintf(stderr, "weft-info: listening at %s\n", address_of(endpoint).text().c_str());
}

}  // namespace weft::tool
