#include "object/address_range.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <string_view>

#include "base/resolve.hpp"
#include "object/address_table.hpp"

namespace weft {
namespace {

/// True for an IP address, also in fi_getinfo's form "fi_sockaddr_in://192.0.2.1:7".
bool is_numeric(const char* node) {
  in_addr ignored = {};
  return std::strchr(node, ':') != nullptr || inet_pton(AF_INET, node, &ignored) == 1;
}

Result<Address> resolve_host(const char* host, const char* service, int family, int preferred) {
  const std::vector<Address> all = WEFT_TRY(resolve_all(host, service, family, false, false));
  const auto found = std::ranges::find(all, preferred, &Address::family);
  return found != all.end() ? *found : all.front();
}

Result<Address> host_after(const Address& first, size_t step) {
  std::array<uint8_t, sizeof(sockaddr_in6)> bytes = {};
  std::memcpy(bytes.data(), first.get(), first.size());
  const bool narrow = first.family() == AF_INET;
  const size_t start = narrow ? offsetof(sockaddr_in, sin_addr) : offsetof(sockaddr_in6, sin6_addr);
  size_t carry = step;
  for (size_t i = start + (narrow ? sizeof(in_addr) : sizeof(in6_addr)); i-- > start; carry >>= 8) {
    carry += bytes[i];
    bytes[i] = static_cast<uint8_t>(carry);
  }
  if (carry != 0) return invalid("the hosts after %s run out", first.text().c_str());
  return Address::from(bytes.data());
}

/// "node09" and 1 give "node10".
Result<Text> name_after(std::string_view first, size_t step) {
  const size_t stem = first.find_last_not_of("0123456789") + 1;
  uint32_t number = 0;
  if (std::from_chars(first.begin() + stem, first.end(), number).ec != std::errc())
    return invalid("the first of several hosts needs a name that ends in a number");
  return Text::format("%.*s%0*zu", static_cast<int>(stem), first.data(),
                      static_cast<int>(first.size() - stem), number + step);
}

}  // namespace

Result<AddressRange> AddressRange::resolve(const char* node, size_t node_count, const char* service,
                                           size_t service_count, int family, int preferred_family) {
  if (service_count > UINT16_MAX) return invalid("a host has no %zu ports", service_count);
  if (node_count > AddressTable::kLargestCapacity / std::max<size_t>(service_count, 1))
    return refuse(FI_ENOSPC, "an AV holds at most %zu addresses", AddressTable::kLargestCapacity);
  AddressRange range;
  range.node_count_ = node_count;
  range.service_count_ = service_count;
  if (range.size() == 0) return range;

  const auto add = [&](const char* host) {
    range.hosts_.push_back(resolve_host(host, service, family, preferred_family));
  };
  if (node_count == 1 || is_numeric(node)) {
    add(node);
    if (node_count > 1 && range.hosts_[0] && !resolve_all(node, service, family, true, false))
      return invalid("the first of several named hosts takes its port from the service");
    return range;
  }
  for (size_t i = 0; i < node_count; ++i) add(WEFT_TRY(name_after(node, i)).c_str());
  return range;
}

Result<Address> AddressRange::operator[](size_t position) const {
  const size_t node = position / service_count_;
  const bool is_listed = node < hosts_.size();
  Address host = WEFT_TRY(hosts_[is_listed ? node : 0]);
  if (!is_listed) host = WEFT_TRY(host_after(host, node));
  const size_t port = host.port() + position % service_count_;
  if (port > UINT16_MAX) return invalid("the ports after %s run out", host.text().c_str());
  return host.with_port(static_cast<uint16_t>(port));
}

}  // namespace weft
