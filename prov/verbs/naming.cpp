#include "verbs/naming.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <cctype>
#include <tuple>

namespace weft::verbs {
namespace {

using Host = Address::Host;

Host network_of(const Address& address, unsigned prefix_length) {
  Host network = address.padded_host();
  for (uint8_t& byte : network) {
    const unsigned kept = std::min(prefix_length, 8U);
    byte &= static_cast<uint8_t>(0xff00 >> kept);
    prefix_length -= kept;
  }
  return network;
}

bool is_same_name(std::string_view one, std::string_view other) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::equal(one, other, {}, lower, lower);
}

}  // namespace

bool has_name(const Port& port, std::string_view name) {
  if (port.number == 1 && name.ends_with(":1")) name.remove_suffix(2);
  return is_same_name(name, port.name);
}

bool is_named(std::string_view name, const Port& port, const PortAddress& address) {
  // An IPv4 address may have a label of its own, such as eth0:1.
  const std::string_view label = address.interface;
  return has_name(port, name) || is_same_name(name, port.context->device->name) ||
         is_same_name(name, label) || is_same_name(name, label.substr(0, label.find(':')));
}

bool is_admitted(const Settings& settings, const Port& port, const PortAddress& address) {
  return settings.interfaces.empty() ||
         std::ranges::any_of(settings.interfaces, [&](const std::string& name) {
           return is_named(name, port, address);
         });
}

std::string subnet_of(const PortAddress& address) {
  const Host network = network_of(address.address, address.prefix_length);
  char text[INET6_ADDRSTRLEN] = "";
  inet_ntop(address.address.family(), network.data(), text, sizeof text);
  return Text::format("%s/%u", text, address.prefix_length).c_str();
}

bool is_on_subnet(const Address& address, const PortAddress& own) {
  return network_of(address, own.prefix_length) == network_of(own.address, own.prefix_length);
}

bool means_this_host(const Address& address) {
  if (address.is_wildcard()) return true;
  const std::span<const uint8_t> host = address.host();
  if (address.family() == AF_INET) return host[0] == IN_LOOPBACKNET && host[1] == 0;
  return std::ranges::equal(host, in6addr_loopback.s6_addr);
}

bool may_share_link(const Address& wanted, const Address& own) {
  return wanted.family() == own.family() && (wanted.zone() == 0 || wanted.zone() == own.zone());
}

bool names(const Address& wanted, const Address& own) {
  return may_share_link(wanted, own) && (means_this_host(wanted) || wanted.with_port(0) == own);
}

Result<Address> Naming::own(int family) const {
  Address source;
  if (info.src_addr != nullptr)
    source = Address::from(info.src_addr, info.src_addrlen).value_or(Address()).unmapped();
  const char* subnet = info.fabric_attr != nullptr ? info.fabric_attr->name : nullptr;
  const auto merit = [&](const PortAddress& address) {
    return std::tuple(
        address.address == source.with_port(0) && may_share_link(source, address.address),
        is_admitted(settings, port, address), subnet != nullptr && subnet_of(address) == subnet);
  };
  const PortAddress* best = nullptr;
  for (const PortAddress& address : port.addresses) {
    if (family != AF_UNSPEC && family != address.address.family()) continue;
    if (best == nullptr || merit(address) > merit(*best)) best = &address;
  }
  if (best != nullptr) return best->address;
  return refuse(FI_EADDRNOTAVAIL, "%s has no %s address", port.name.c_str(),
                family == AF_INET6 ? "IPv6" : "IPv4");
}

Result<Address> Naming::meaning_of(const Address& given) const {
  const Address address = given.unmapped();
  if (means_this_host(address)) return WEFT_TRY(own(address.family())).with_port(address.port());
  if (!address.is_link_local() || address.zone() != 0) return address;

  // A port may be on several links. An address of its own says which, and so may the source.
  for (const PortAddress& candidate : port.addresses) {
    if (names(address, candidate.address)) return address.in_zone_of(candidate.address);
  }
  const auto is_local = [](const PortAddress& each) { return each.address.is_link_local(); };
  const auto first = std::ranges::find_if(port.addresses, is_local);
  if (first == port.addresses.end()) return address;
  return address.in_zone_of(first->address).in_zone_of(WEFT_TRY(own(AF_INET6)));
}

}  // namespace weft::verbs
