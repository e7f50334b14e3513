// An IPv4 or IPv6 socket address, as a value.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/error.hpp"

namespace weft {

class Address {
 public:
  /// An IP address of either family. One of IPv4 is followed by zeros.
  using Host = std::array<uint8_t, sizeof(in6_addr)>;

  struct Hash {
    size_t operator()(const Address& address) const;
  };

  /// No address.
  Address() = default;

  /// Copies a sockaddr_in or sockaddr_in6, which need not be aligned. Refuses another family, and a
  /// `length` too short for the family.
  static Result<Address> from(const void* socket_address, size_t length = sizeof(sockaddr_in6));

  explicit operator bool() const { return family() != AF_UNSPEC; }
  sa_family_t family() const { return storage_.any.sa_family; }
  const sockaddr* get() const { return &storage_.any; }
  size_t size() const { return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6); }

  /// The 4 or 16 bytes of the IP address.
  std::span<const uint8_t> host() const;
  Host padded_host() const;
  /// Of the same family.
  Address with_host(const Host& host) const;
  /// The interface index of a link-local address, or zero.
  uint32_t zone() const { return family() == AF_INET6 ? storage_.v6.sin6_scope_id : 0; }
  Address with_zone(uint32_t zone) const;

  /// In host byte order.
  uint16_t port() const;
  Address with_port(uint16_t port) const;
  /// If this is link-local, the same with the zone of `local`, which names the link on this host.
  Address in_zone_of(const Address& local) const;
  /// The IPv4 address, if this is one in IPv6 notation. RoCE writes a GID as ::ffff:192.0.2.1, and
  /// people copy it from there.
  Address unmapped() const;
  bool is_wildcard() const;
  bool is_link_local() const;

  /// As fi_getname and fi_av_lookup want it: copies what fits, and sets `*length` to the whole
  /// size. False if that wasn't all.
  bool copy_to(void* buffer, size_t* length) const;

  /// "192.0.2.1:7" or "[2001:db8::1]:7".
  Text text() const;

  /// Compares family, host and port. A link-local zone is only a local name for a link, and so
  /// differs between the two ends' views of one address.
  bool operator==(const Address& other) const;
  std::strong_ordering operator<=>(const Address& other) const;

 private:
  union {
    sockaddr_in6 v6;
    sockaddr_in v4;
    sockaddr any;
  } storage_ = {};
};

}  // namespace weft
