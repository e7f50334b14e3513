#include "base/address.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <cstring>
#include <string_view>

namespace weft {

Result<Address> Address::from(const void* socket_address, size_t length) {
  if (socket_address == nullptr || length < sizeof(sockaddr_in)) {
    return invalid("the address is null, or shorter than a sockaddr_in");
  }
  Address address;
  std::memcpy(&address.storage_, socket_address, sizeof(sa_family_t));
  if (address.family() != AF_INET && address.family() != AF_INET6) {
    return invalid("address family %d is neither AF_INET nor AF_INET6", address.family());
  }
  if (length < address.size()) return invalid("%zu bytes are too few for a sockaddr_in6", length);
  // Padding and flow labels stay zero, so that equal addresses have equal bytes.
  const size_t meant =
      address.family() == AF_INET ? offsetof(sockaddr_in, sin_zero) : address.size();
  std::memcpy(&address.storage_, socket_address, meant);
  if (address.family() == AF_INET6) address.storage_.v6.sin6_flowinfo = 0;
  return address;
}

std::span<const uint8_t> Address::host() const {
  if (family() != AF_INET) return storage_.v6.sin6_addr.s6_addr;
  return {reinterpret_cast<const uint8_t*>(&storage_.v4.sin_addr), sizeof(in_addr)};
}

Address::Host Address::padded_host() const {
  Host padded = {};
  std::ranges::copy(host(), padded.begin());
  return padded;
}

Address Address::with_host(const Host& host) const {
  Address address = with_zone(0);
  std::copy_n(host.begin(), address.host().size(), const_cast<uint8_t*>(address.host().data()));
  return address.in_zone_of(*this);
}

Address Address::with_zone(uint32_t zone) const {
  Address address = *this;
  if (is_link_local()) address.storage_.v6.sin6_scope_id = zone;
  return address;
}

// The port has the same place in both families.
uint16_t Address::port() const { return ntohs(storage_.v6.sin6_port); }

Address Address::with_port(uint16_t port) const {
  Address address = *this;
  address.storage_.v6.sin6_port = htons(port);
  return address;
}

Address Address::in_zone_of(const Address& local) const {
  Address address = *this;
  if (is_link_local() && local.is_link_local()) {
    address.storage_.v6.sin6_scope_id = local.storage_.v6.sin6_scope_id;
  }
  return address;
}

Address Address::unmapped() const {
  if (family() != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&storage_.v6.sin6_addr)) return *this;
  Address address;
  address.storage_.v4 = {AF_INET, storage_.v6.sin6_port, {storage_.v6.sin6_addr.s6_addr32[3]}};
  return address;
}

bool Address::is_wildcard() const {
  return family() == AF_INET ? storage_.v4.sin_addr.s_addr == htonl(INADDR_ANY)
                             : IN6_IS_ADDR_UNSPECIFIED(&storage_.v6.sin6_addr);
}

bool Address::is_link_local() const {
  return family() == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&storage_.v6.sin6_addr);
}

bool Address::copy_to(void* buffer, size_t* length) const {
  const size_t room = std::exchange(*length, size());
  if (buffer == nullptr) return false;
  std::memcpy(buffer, &storage_, std::min(room, size()));
  return room >= size();
}

Text Address::text() const {
  char host[INET6_ADDRSTRLEN] = "";
  if (family() == AF_INET) {
    return Text::format("%s:%u", inet_ntop(AF_INET, &storage_.v4.sin_addr, host, sizeof host),
                        port());
  }
  if (family() == AF_INET6) {
    return Text::format("[%s]:%u", inet_ntop(AF_INET6, &storage_.v6.sin6_addr, host, sizeof host),
                        port());
  }
  return Text::format("no address");
}

namespace {

std::string_view identity(const Address& address) {
  return {reinterpret_cast<const char*>(address.get()), offsetof(sockaddr_in6, sin6_scope_id)};
}

}  // namespace

bool Address::operator==(const Address& other) const { return identity(*this) == identity(other); }

std::strong_ordering Address::operator<=>(const Address& other) const {
  return identity(*this) <=> identity(other);
}

size_t Address::Hash::operator()(const Address& address) const {
  return std::hash<std::string_view>()(identity(address));
}

}  // namespace weft
