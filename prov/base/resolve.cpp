#include "base/resolve.hpp"

#include <netdb.h>

#include <algorithm>
#include <charconv>
#include <memory>
#include <string>
#include <string_view>

#include "base/log.hpp"

namespace weft {
namespace {

using std::string_view;

constexpr size_t kNowhere = string_view::npos;

struct Name {
  string_view host;
  string_view service;
  int family = AF_UNSPEC;
};

// These return null, or else what is wrong.

const char* strip_scheme(Name& name) {
  const size_t end = name.host.find("://");
  if (end == kNowhere) return nullptr;
  const string_view scheme = name.host.substr(0, end);
  name.host.remove_prefix(end + 3);
  if (scheme == "fi_sockaddr" || scheme == "fi_sockaddr_ip") return nullptr;
  if (scheme != "fi_sockaddr_in" && scheme != "fi_sockaddr_in6") {
    return "the format is neither fi_sockaddr_in nor fi_sockaddr_in6";
  }
  const int family = scheme == "fi_sockaddr_in" ? AF_INET : AF_INET6;
  if (name.family != AF_UNSPEC && name.family != family) return "it is of the other IP version";
  name.family = family;
  return nullptr;
}

const char* strip_port(Name& name) {
  string_view rest;
  if (name.host.starts_with('[')) {
    const size_t end = name.host.find(']');
    if (end == kNowhere) return "the bracket isn't closed";
    rest = name.host.substr(end + 1);
    name.host = name.host.substr(1, end - 1);
  } else if (std::ranges::count(name.host, ':') == 1) {  // An IPv6 address has at least two.
    rest = name.host.substr(name.host.find(':'));
    name.host.remove_suffix(rest.size());
  }
  if (rest.empty()) return nullptr;
  if (!rest.starts_with(':')) return "only a port may follow the bracket";
  rest.remove_prefix(1);
  if (rest.empty()) return nullptr;
  if (!name.service.empty() && name.service != rest) return "it names two different ports";
  name.service = rest;
  return nullptr;
}

/// getaddrinfo would take port 65537 as port 1.
const char* check_port(string_view service) {
  if (service.empty() || service.find_first_not_of("+- \t0123456789") != kNowhere) return nullptr;
  uint16_t port = 0;
  const auto [end, error] = std::from_chars(service.begin(), service.end(), port);
  return error == std::errc() && end == service.end() ? nullptr : "a port is from 0 to 65535";
}

const char* look_up(const Name& name, int flags, std::vector<Address>& addresses) {
  const std::string host(name.host);
  const std::string service(name.service.empty() ? "0" : name.service);
  const addrinfo wanted = {.ai_flags = flags, .ai_family = name.family, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int status =
      getaddrinfo(host.empty() ? nullptr : host.c_str(), service.c_str(), &wanted, &first);
  if (status != 0) return gai_strerror(status);
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);

  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
      if (entry->ai_family != family) continue;
      addresses.push_back(Address::from(entry->ai_addr, entry->ai_addrlen)->unmapped());
    }
  }
  return addresses.empty() ? "it has no IP address" : nullptr;
}

}  // namespace

Result<std::vector<Address>> resolve_all(const char* node, const char* service, int family,
                                         bool numeric_only, bool passive) {
  if (node == nullptr) node = "";
  if (service == nullptr) service = "";
  Name name = {node, service, family};
  const int flags = (numeric_only ? AI_NUMERICHOST : 0) | (passive ? AI_PASSIVE : 0);
  std::vector<Address> addresses;

  const char* fault = strip_scheme(name);
  if (fault == nullptr) fault = strip_port(name);
  if (fault == nullptr) fault = check_port(name.service);
  if (fault == nullptr) fault = look_up(name, flags, addresses);
  if (fault == nullptr) return addresses;
  WEFT_WARN("can't resolve node \"%.128s\", service \"%.32s\": %s", node, service, fault);
  return fail(FI_WEFT_E_UNKNOWN_NAME);
}

Result<Address> resolve(const char* node, const char* service, int family, bool numeric_only,
                        bool passive) {
  return WEFT_TRY(resolve_all(node, service, family, numeric_only, passive)).front();
}

}  // namespace weft
