// Binding, listening, resolving, and multicast groups.
#include <algorithm>
#include <cstring>

#include "cm.hpp"
#include "qp.hpp"

namespace softnic {
namespace {

constexpr uint32_t kFirstEphemeralPort = 32768;
constexpr uint32_t kEphemeralPorts = 28232;  // As Linux has by default.

/// Any address names a group, as it does on InfiniBand; the wildcard asks for a new one.
ibv_gid group_gid(const Address& address, uint64_t unique) {
  ibv_gid gid{};
  if (place_of(address) == Place::kWildcard) {
    gid.global.interface_id = unique;
    gid.raw[2] = 0xa0;
  } else if (address.any.sa_family == AF_INET6) {
    std::memcpy(gid.raw, &address.v6.sin6_addr, sizeof gid.raw);
  } else {
    std::memcpy(gid.raw + sizeof gid.raw - sizeof(in_addr), &address.v4.sin_addr, sizeof(in_addr));
  }
  gid.raw[0] = 0xff;
  return gid;
}

}  // namespace

std::string port_name(rdma_port_space space, sa_family_t family, Nic nic, in_port_t port) {
  return std::string(space == RDMA_PS_UDP ? "udp" : "tcp") + (family == AF_INET ? "4/" : "6/") +
         std::to_string(nic) + "/" + std::to_string(ntohs(port));
}

ibv_pd* shared_pd(Nic nic) {
  static std::array<ibv_pd*, kMaxNics> shared{};
  if (shared[nic] == nullptr) shared[nic] = new_pd(&(new Context(nic))->context);
  return shared[nic];
}

void Id::attach_device(Nic nic) {
  require_device(nic, ENODEV);
  pd = shared_pd(nic);
  verbs = pd->context;
  nic_ = nic;
  port_num = kPort;
  route.addr.addr.ibaddr = {port_gid(nic), port_gid(remote_nic_), kPartitionKey};
}

void Id::set_path() {
  path_ = {.dgid = port_gid(remote_nic_),
           .sgid = port_gid(nic_),
           .dlid = htons(port_lid(remote_nic_)),
           .slid = htons(port_lid(nic_)),
           .hop_limit = route_to_port(remote_nic_).grh.hop_limit,
           .traffic_class = type_of_service,
           .reversible = 1,
           .numb_path = 1,
           .pkey = kPartitionKey,
           .mtu = IBV_MTU_4096,
           .rate = IBV_RATE_100_GBPS,
           .packet_life_time = kDefaultAckTimeout - 1};
  show_path();
}

void Id::show_path() {
  if (is_iwarp()) return;  // TCP finds its own way.
  constexpr uint8_t kExactly = 2;
  path_.mtu_selector = path_.rate_selector = path_.packet_life_time_selector = kExactly;
  route.path_rec = &path_;
  route.num_paths = 1;
}

void Id::adopt_path(const ibv_path_record& record) {
  require(state_ == State::kAddressResolved);
  constexpr uint8_t kValue = 0x3f;  // The bits above it are a selector.
  const uint32_t flow_and_hops = ntohl(record.flowlabel_hoplimit);
  path_ = {.dgid = record.dgid,
           .sgid = record.sgid,
           .dlid = record.dlid,
           .slid = record.slid,
           .flow_label = htonl(flow_and_hops >> 8 & 0xfffff),
           .hop_limit = static_cast<uint8_t>(flow_and_hops),
           .traffic_class = record.tclass,
           .reversible = record.reversible_numpath >> 7,
           .numb_path = 1,
           .pkey = record.pkey,
           .sl = static_cast<uint8_t>(ntohs(record.qosclass_sl) & 0xf),
           .mtu = static_cast<uint8_t>(record.mtu & kValue),
           .rate = static_cast<uint8_t>(record.rate & kValue),
           .packet_life_time = static_cast<uint8_t>(record.packetlifetime & kValue)};
  show_path();
  state_ = State::kRouteResolved;
  report(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

bool Id::path_reaches_port() const {
  return is_iwarp() ||
         (same_gid(path_.dgid, port_gid(remote_nic_)) && same_gid(path_.sgid, port_gid(nic_)) &&
          ntohs(path_.dlid) == port_lid(remote_nic_) && path_.pkey == kPartitionKey &&
          path_.mtu >= IBV_MTU_256 && path_.mtu <= IBV_MTU_4096);
}

bool Id::take_port(const Address& address, bool exclusive) {
  std::vector<sa_family_t> families;
  if (exclusive) families.push_back(address.any.sa_family);
  if (exclusive && serves_both_families(address)) families.push_back(AF_INET);
  // An address that belongs to no device takes the port on all of them.
  const std::optional<Nic> only = nic_at(address);
  std::map<std::string, PortName> names;
  for (const Nic nic : kAllNics) {
    if (only ? nic != *only : !is_fitted(nic)) continue;
    for (const sa_family_t family : families) {
      const std::string name = port_name(ps, family, nic, port_of(address));
      device.cm().silent_ports.erase(name);
      Fabric::Claim claim = device.fabric().claim(name);
      if (!claim) return false;
      names.try_emplace(name, nic, std::move(claim));
    }
  }
  port_names_ = std::move(names);
  counted_port_ = port_of(address);
  device.cm().ports.insert(counted_port_);
  return true;
}

void Id::release_ports() {
  std::erase_if(port_names_,
                [](const auto& entry) { return !settings.nics[entry.second.nic].silent(); });
  device.cm().silent_ports.merge(port_names_);
  port_names_.clear();
}

bool Id::serves_both_families(const Address& address) const {
  return address.any.sa_family == AF_INET6 && place_of(address) == Place::kWildcard && !ipv6_only;
}

void Id::bind(Address address, bool may_listen) {
  require(state_ == State::kIdle);
  const Place place = place_of(address);
  if (place == Place::kElsewhere) throw Failure{is_local(address) ? ENODEV : EADDRNOTAVAIL};
  const std::optional<Nic> nic = nic_at(address);
  if (nic) require(is_fitted(*nic), EADDRNOTAVAIL);
  if (nic) require_device(*nic, ENODEV);

  any_port_ = port_of(address) == 0;
  bool taken = !any_port_ && take_port(address, true);
  ConnectionManager& cm = device.cm();
  for (uint32_t i = 0; any_port_ && !taken && i < kEphemeralPorts; ++i) {
    // Spread by node, so that one job is unlikely to reuse a port that another has just given up.
    const uint32_t start = device.fabric().node() * (kEphemeralPorts / kNodes);
    port_of(address) = htons(kFirstEphemeralPort + (start + ++cm.last_port) % kEphemeralPorts);
    taken = !cm.ports.contains(port_of(address)) && take_port(address, may_listen);
  }
  require(taken, any_port_ ? EADDRNOTAVAIL : EADDRINUSE);
  source() = address;
  if (nic) attach_device(remote_nic_ = *nic);
  state_ = State::kBound;
}

void Id::listen() {
  if (state_ == State::kIdle) bind({.v4 = {.sin_family = AF_INET}}, true);
  require(state_ == State::kBound || state_ == State::kListening);
  device.cm().listeners.insert(this);
  state_ = State::kListening;
}

bool Id::listens_for(const Message& request) const {
  if (request.port_space != ps || port_of(request.to) != port_of(source())) return false;
  if (request.to.any.sa_family != source().any.sa_family) return serves_both_families(source());
  return place_of(source()) == Place::kWildcard || same_host(source(), request.to);
}

/// The device that it is bound to; else that of the destination's number; else the first.
Nic Id::choose_nic(const Address& to) const {
  if (verbs != nullptr) return nic_;
  if (const std::optional<Nic> same = nic_at(to); same && is_present(*same)) return *same;
  const auto first = std::ranges::find_if(kAllNics, is_present);
  return first != kAllNics.end() && to.any.sa_family == AF_INET ? *first : 0;
}

void Id::resolve_address(const sockaddr* from, const Address& to) {
  if (state_ == State::kIdle) {
    const bool given = from != nullptr && from->sa_family != AF_UNSPEC;
    const Address wanted = given ? to_address(from) : Address{.v6 = {to.any.sa_family}};
    require(wanted.any.sa_family == to.any.sa_family);
    bind(wanted, false);
  }
  require(state_ == State::kBound && source().any.sa_family == to.any.sa_family);
  // A name costs a descriptor, and nobody will look for this one.
  if (any_port_) port_names_.clear();

  const bool reachable = place_of(to) != Place::kElsewhere || (datagram() && is_multicast(to));
  const Nic nic = choose_nic(to);
  const Nic remote = nic_at(to).value_or(nic);
  require(has_route(nic, remote), ENETUNREACH);
  if (!is_present(nic)) return report(RDMA_CM_EVENT_ADDR_ERROR, -ENODEV);
  if (!reachable || settings.nics[nic].port_down) {
    return report(RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH);
  }
  const auto on_device = [nic](const Address& address) {
    if (place_of(address) != Place::kWildcard) return address;
    Address own = device_address(address.any.sa_family, nic);
    port_of(own) = port_of(address);
    return own;
  };
  source() = on_device(source());
  destination() = on_device(to);
  remote_nic_ = remote;
  attach_device(nic);
  state_ = State::kAddressResolved;
  report(RDMA_CM_EVENT_ADDR_RESOLVED);
}

void Id::resolve_route() {
  counters.route_lookups.add(1);
  require(state_ == State::kAddressResolved);
  if (settings.nics[nic_].port_down) return report(RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT);
  set_path();
  state_ = State::kRouteResolved;
  report(RDMA_CM_EVENT_ROUTE_RESOLVED);
}

void Id::join(const Address& address, bool receives, void* user_context) {
  require(datagram() && verbs != nullptr);
  require(!is_iwarp(), EOPNOTSUPP);
  require(state_ == State::kBound || state_ == State::kAddressResolved);
  const uint64_t unique = static_cast<uint64_t>(this_process) << 32 | ++device.cm().last_handle;
  const Group& group = groups_.emplace_back(address, group_gid(address, unique), receives);
  auto joined = new_event(RDMA_CM_EVENT_MULTICAST_JOIN, 0, {.qp_number = kMulticastQp});
  joined->param.ud.private_data = user_context;
  joined->param.ud.ah_attr = {.grh = {.dgid = group.gid, .hop_limit = 1},
                              .dlid = kMulticastLid,
                              .is_global = 1,
                              .port_num = kPort};
  report(std::move(joined));
}

void Id::leave(const Address& address) {
  const auto group =
      std::ranges::find_if(groups_, [&](Group& each) { return same_host(each.address, address); });
  require(group != groups_.end(), EADDRNOTAVAIL);
  if (qp != nullptr && group->receives) static_cast<Qp*>(qp)->detach(group->gid);
  const auto announces_it = [&](const auto& each) {
    return each->id == this && each->event == RDMA_CM_EVENT_MULTICAST_JOIN &&
           same_gid(each->param.ud.ah_attr.grh.dgid, group->gid);
  };
  events().events.withdraw(announces_it);
  delayed_.remove_if(announces_it);
  groups_.erase(group);
}

void Id::attach_to_group(const ibv_gid& gid) {
  for (const Group& group : groups_) {
    if (qp != nullptr && group.receives && same_gid(group.gid, gid))
      static_cast<Qp*>(qp)->attach(gid);
  }
}

}  // namespace softnic
