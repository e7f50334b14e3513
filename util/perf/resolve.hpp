// Host names and IP addresses, as people write them.
#pragma once

#include <netdb.h>

#include <memory>
#include <string>

#include "plan.hpp"

namespace weft::perf {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

inline AddressList resolve(const std::string& host, uint16_t port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (error != 0) throw Failure("can't resolve '" + host + "': " + gai_strerror(error));
  return {found, freeaddrinfo};
}

}  // namespace weft::perf
