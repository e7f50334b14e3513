// The devices' IP addresses, in 127.0.0.0/8 and ::1, which no packet can leave the machine for.
#pragma once

#include <optional>

#include "message.hpp"

namespace softnic {

enum class Place {
  kWildcard,
  kLoopback,  // The machine's own, which belongs to no device but can be reached through any.
  kDevice,    // That of a device, although this process may lack it.
  kElsewhere,
};

/// Throws unless it is IPv4 or IPv6.
Address to_address(const sockaddr* address);
socklen_t size_of(const Address& address);
Place place_of(const Address& address);
/// Only the first device has an IPv6 address.
Address device_address(sa_family_t family, Nic nic);
std::optional<Nic> nic_at(const Address& address);
bool is_multicast(const Address& address);
bool same_host(const Address& a, const Address& b);
/// Whether any of the machine's interfaces has this address.
bool is_local(const Address& address);

/// In network order. Both families keep it in the same place.
inline in_port_t& port_of(Address& address) { return address.v4.sin_port; }
inline in_port_t port_of(const Address& address) { return address.v4.sin_port; }

}  // namespace softnic
