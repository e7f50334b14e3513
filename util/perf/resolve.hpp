// Host names and IP addresses, as people write them.
#pragma once

#include <netdb.h>

#include <charconv>
#include <memory>
#include <string>

#include "plan.hpp"

namespace weft::perf {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

/// `host` may have brackets around it, and may end in a port, which outranks `port`.
inline AddressList resolve(const std::string& host, uint16_t port) {
  std::string name = host;
  std::string service = std::to_string(port);
  const size_t colon = name.rfind(':');
  if (colon != std::string::npos && (name.find(':') == colon || name[colon - 1] == ']')) {
    service = name.substr(colon + 1);
    name.resize(colon);
    uint16_t number = 0;
    const char* end = service.data() + service.size();
    if (std::from_chars(service.data(), end, number) != std::from_chars_result{end, {}})
      throw Failure("the port in '" + host + "' is no number from 0 to 65535");
  }
  if (name.starts_with('[') && name.ends_with(']')) name = name.substr(1, name.size() - 2);

  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(name.c_str(), service.c_str(), &hints, &found);
  if (error != 0) throw Failure("can't resolve '" + host + "': " + gai_strerror(error));
  return {found, freeaddrinfo};
}

inline uint16_t port_of(const addrinfo& address) {
  // The port is at the same place in both families.
  return ntohs(reinterpret_cast<const sockaddr_in*>(address.ai_addr)->sin_port);
}

}  // namespace weft::perf
