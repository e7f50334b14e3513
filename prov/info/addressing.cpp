#include "info/addressing.hpp"

#include <rdma/fi_cm.h>

#include <algorithm>

#include "base/descriptor.hpp"
#include "base/log.hpp"
#include "base/resolve.hpp"
#include "base/versions.hpp"
#include "verbs/naming.hpp"

namespace weft::info {
namespace {

using verbs::may_share_link;
using verbs::means_this_host;
using verbs::names;
using verbs::PortAddress;

/// The source that the routing table gives for a destination. Connecting UDP sends nothing.
Address kernel_source_for(const Address& destination) {
  const Result<Descriptor> probe =
      Descriptor::adopt(socket(destination.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_in6 source = {};
  socklen_t length = sizeof source;
  if (!probe || connect(probe->get(), destination.get(), destination.size()) != 0 ||
      getsockname(probe->get(), reinterpret_cast<sockaddr*>(&source), &length) != 0) {
    return {};
  }
  return Address::from(&source, length).value_or(Address()).with_port(0);
}

Result<int> family_of(uint32_t format) {
  switch (format) {
    case FI_SOCKADDR_IN:
      return AF_INET;
    case FI_SOCKADDR_IN6:
      return AF_INET6;
    case FI_FORMAT_UNSPEC:
    case FI_SOCKADDR:
    case kSockaddrIp:
      return AF_UNSPEC;
    default:
      char name[64] = "";
      WEFT_INFO("declined addr_format: asked %s; offered FI_SOCKADDR_IN and FI_SOCKADDR_IN6",
                fi_tostr_r(name, sizeof name, &format, FI_TYPE_ADDR_FORMAT));
      return fail(Error::refusal(FI_ENODATA));
  }
}

std::string listed(std::span<const Address> addresses) {
  std::string text;
  for (const Address& address : addresses) {
    text += (text.empty() ? "" : " or ") + std::string(address.text().c_str());
  }
  return text.empty() ? "any" : text;
}

}  // namespace

Result<> Addressing::take_hints(const fi_info& hints, bool with_source, bool with_destination) {
  family_ = WEFT_TRY(family_of(hints.addr_format));
  if (hints.fabric_attr != nullptr) subnet_ = hints.fabric_attr->name;
  if (with_source && hints.src_addr != nullptr) {
    sources_ = {WEFT_TRY(Address::from(hints.src_addr, hints.src_addrlen)).unmapped()};
  }
  if (with_destination && hints.dest_addr != nullptr) {
    destinations_ = {WEFT_TRY(Address::from(hints.dest_addr, hints.dest_addrlen)).unmapped()};
  }
  // An endpoint that is opened from a passive one takes over its address.
  sockaddr_in6 name = {};
  size_t length = sizeof name;
  if (hints.handle != nullptr && hints.handle->fclass == FI_CLASS_PEP &&
      fi_getname(hints.handle, &name, &length) == 0) {
    sources_ = {WEFT_TRY(Address::from(&name, length))};
  }
  return {};
}

Result<Addressing> Addressing::from(const char* node, const char* service, uint64_t flags,
                                    const fi_info* hints) {
  // Node and service replace the hinted address of the side that they name.
  const bool is_named = node != nullptr || service != nullptr;
  const bool is_source = (flags & FI_SOURCE) != 0;
  Addressing result;
  if (hints != nullptr) {
    WEFT_TRY(result.take_hints(*hints, !is_named || !is_source, !is_named || is_source));
  }
  if (is_named) {
    (is_source ? result.sources_ : result.destinations_) = WEFT_TRY(
        resolve_all(node, service, result.family_, (flags & FI_NUMERICHOST) != 0, is_source));
  }
  return result;
}

const char* Addressing::objection(const Settings& settings, const verbs::Port& port,
                                  const PortAddress& address) const {
  if (!is_admitted(settings, port, address)) return "FI_WEFT_IFACE doesn't name it";
  if (family_ != AF_UNSPEC && family_ != address.address.family()) {
    return "addr_format asks for the other IP version";
  }
  if (subnet_ != nullptr && subnet_of(address) != subnet_) {
    return "fabric_attr->name asks for another subnet";
  }
  return source_on(address) ? nullptr : "it is not the source address";
}

std::optional<Address> Addressing::source_on(const PortAddress& address) const {
  if (sources_.empty()) return address.address;
  for (const Address& source : sources_) {
    if (names(source, address.address)) return address.address.with_port(source.port());
  }
  return {};
}

bool Addressing::find_destination(const PortAddress& address, Route& route) const {
  const Address& own = address.address;
  for (const Address& wanted : destinations_) {
    if (!may_share_link(wanted, own)) continue;
    if (means_this_host(wanted)) {
      route.destination = own.with_port(wanted.port());
      return true;
    }
    if (wanted.is_link_local() != own.is_link_local()) continue;
    route.destination = wanted.with_zone(own.zone());
    if (names(wanted, own) || kernel_source_for(route.destination) == own) {
      route.rank = 0;
      return true;
    }
    // With a source of its own choice, the application may rely on routing rules that we can't see.
    const bool is_chosen = std::ranges::any_of(
        sources_, [&](const Address& source) { return source.with_port(0) == own; });
    if (is_chosen || is_on_subnet(wanted, address)) return true;
  }
  return destinations_.empty();
}

std::optional<Route> Addressing::route(const verbs::Port& port, const Settings& settings) const {
  std::optional<Route> best;
  std::vector<std::pair<const PortAddress*, const char*>> objections;
  for (const PortAddress& address : port.addresses) {
    if (const char* reason = objection(settings, port, address)) {
      objections.emplace_back(&address, reason);
      continue;
    }
    Route route = {.port = &port,
                   .source = *source_on(address),
                   .subnet = subnet_of(address),
                   .rank = address.address.is_link_local() ? 2 : 1};
    if (!find_destination(address, route)) {
      objections.emplace_back(&address, "it has no route to the destination");
    } else if (!best || route.rank < best->rank) {
      best = std::move(route);
    }
  }
  if (best) return best;
  for (const auto& [address, reason] : objections) {
    WEFT_INFO(
        "%s: declined %s on %s, subnet %s: %s (asked source %s, destination %s, fabric %.64s)",
        port.name.c_str(), address->address.text().c_str(), address->interface.c_str(),
        subnet_of(*address).c_str(), reason, listed(sources_).c_str(),
        listed(destinations_).c_str(), subnet_ != nullptr ? subnet_ : "any");
  }
  return {};
}

}  // namespace weft::info
