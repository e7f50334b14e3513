// What a name or an address that the application gives means on a port. Every call asks here, so
// that all of them agree.
#pragma once

#include <rdma/fabric.h>

#include <string>
#include <string_view>

#include "base/address.hpp"
#include "base/settings.hpp"
#include "verbs/port.hpp"

namespace weft::verbs {

/// True for the port's own name, and for "device:1" as a name of the first port, in any letter
/// case.
bool has_name(const Port& port, std::string_view name);

/// True for the name of the port, its device, the interface or the label.
bool is_named(std::string_view name, const Port& port, const PortAddress& address);
/// True if FI_WEFT_IFACE is unset, or has such a name.
bool is_admitted(const Settings& settings, const Port& port, const PortAddress& address);

/// "192.0.2.0/24", which is the fabric's name.
std::string subnet_of(const PortAddress& address);
bool is_on_subnet(const Address& address, const PortAddress& own);

/// The wildcard, and what "localhost" and Debian's own host name resolve to. rdma_cm ties none of
/// them to a device, so each stands for a port's own address.
bool means_this_host(const Address& address);
/// True if they are of one family, and `wanted` names no other link.
bool may_share_link(const Address& wanted, const Address& own);
/// True if `wanted`, whatever its service, is a way of writing the port's address `own`.
bool names(const Address& wanted, const Address& own);

/// A port as an object that was opened from `info` sees it.
struct Naming {
  const Port& port;
  const Settings& settings;
  const fi_info& info;

  /// The port's address that stands for this host: the source in `info`, or else the one that
  /// fi_getinfo would choose. `family` may be AF_UNSPEC.
  Result<Address> own(int family) const;

  /// `given` as rdma_cm needs it, whether it is to be bound or called: IPv4 as such, this host as
  /// own(), and a link-local address with a zone.
  Result<Address> meaning_of(const Address& given) const;
};

}  // namespace weft::verbs
