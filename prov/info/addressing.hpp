// From node, service and the hinted addresses to the source and destination on each port.
#pragma once

#include <rdma/fabric.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "verbs/port.hpp"

namespace weft::info {

/// How a port takes part in an answer.
struct Route {
  const verbs::Port* port;
  Address source;       ///< One of the port's own addresses, with the service asked for.
  Address destination;  ///< May be empty.
  std::string subnet;   ///< The fabric's name.
  /// Lower is better: 0 if the kernel would choose this source too, and 2 if it is link-local.
  int rank = 1;
};

class Addressing {
 public:
  /// Resolves the names. A failure has been logged.
  static Result<Addressing> from(const char* node, const char* service, uint64_t flags,
                                 const fi_info* hints);

  /// The best way to serve the request from `port`. If there is none, logs why.
  std::optional<Route> route(const verbs::Port& port, const Settings& settings) const;

  /// Whether the request has a source or a destination, if only a service.
  bool names_an_address() const { return !sources_.empty() || !destinations_.empty(); }

 private:
  Result<> take_hints(const fi_info& hints, bool with_source, bool with_destination);
  const char* objection(const Settings& settings, const verbs::Port& port,
                        const verbs::PortAddress& address) const;
  std::optional<Address> source_on(const verbs::PortAddress& address) const;
  bool find_destination(const verbs::PortAddress& address, Route& route) const;

  int family_ = AF_UNSPEC;
  const char* subnet_ = nullptr;
  // A name may have several addresses, and any of them will do. Empty if none was given.
  std::vector<Address> sources_;
  std::vector<Address> destinations_;
};

}  // namespace weft::info
