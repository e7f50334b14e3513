#include "address.hpp"

#include <dlfcn.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <memory>

#include "entry.hpp"

namespace softnic {
namespace {

constexpr uint32_t kDeviceAddress = 0x7f4d0001;
constexpr uint32_t kNetmask = 0xffff0000;

Address ipv4(uint32_t address) {
  Address result{};
  result.v4 = {.sin_family = AF_INET, .sin_addr = {htonl(address)}};
  return result;
}

/// The entries that getifaddrs gains for some set of devices.
class Interfaces {
 public:
  /// Lists are never changed or freed, as programs may still be reading them.
  static ifaddrs* current() {
    static auto* all = new std::map<std::pair<unsigned, bool>, Interfaces>;
    unsigned present = 0;
    for (const Nic nic : kAllNics) present |= is_present(nic) ? 1U << nic : 0;
    const std::lock_guard lock(leaf());
    auto& entries =
        all->try_emplace({present, has_separate_subnets()}, present).first->second.entries_;
    return entries.empty() ? nullptr : &entries.front().listed;
  }

  explicit Interfaces(unsigned present) {
    Address mask6 = device_address(AF_INET6, 0);
    std::memset(&mask6.v6.sin6_addr, 0xff, sizeof(in6_addr));
    for (const Nic nic : kAllNics) {
      if ((present & 1U << nic) == 0) continue;
      add(nic, device_address(AF_INET, nic), ipv4(kNetmask));
      if (nic == 0) add(nic, device_address(AF_INET6, nic), mask6);
    }
  }

 private:
  struct Entry {
    std::string name;
    Address address;
    Address mask;
    ifaddrs listed{};
  };

  void add(Nic nic, const Address& address, const Address& mask) {
    constexpr unsigned kFlags = IFF_UP | IFF_RUNNING | IFF_MULTICAST;
    Entry* last = entries_.empty() ? nullptr : &entries_.back();
    Entry& entry = entries_.emplace_back("softnic" + std::to_string(nic), address, mask);
    entry.listed = {nullptr, entry.name.data(), kFlags, &entry.address.any, &entry.mask.any};
    if (last != nullptr) last->listed.ifa_next = &entry.listed;
  }

  std::list<Entry> entries_;
};

bool in_subnet_of(Nic nic, const Address& address) {
  const in_addr_t own = device_address(AF_INET, nic).v4.sin_addr.s_addr;
  return address.any.sa_family == AF_INET &&
         (ntohl(address.v4.sin_addr.s_addr ^ own) & kNetmask) == 0;
}

/// From malloc, since programs build these lists themselves and pass them to rdma_freeaddrinfo.
template <class T>
T* allocate(size_t size = sizeof(T)) {
  auto* memory = static_cast<T*>(std::calloc(1, size));
  require(memory != nullptr, ENOMEM);
  return memory;
}

void set_address(sockaddr*& field, socklen_t& field_size, const sockaddr* address, socklen_t size) {
  if (field != nullptr || address == nullptr || size == 0) return;
  field = allocate<sockaddr>(std::max<size_t>(size, sizeof(sockaddr_storage)));
  std::memcpy(field, address, size);
  field_size = size;
}

/// Returns an error of getaddrinfo's, or 0.
int look_up(const char* node, const char* service, const rdma_addrinfo& hints, rdma_addrinfo& out) {
  const bool passive = (hints.ai_flags & RAI_PASSIVE) != 0;
  const addrinfo wanted{
      .ai_flags = (passive ? AI_PASSIVE : 0) |
                  ((hints.ai_flags & RAI_NUMERICHOST) != 0 ? AI_NUMERICHOST : 0),
      .ai_family = (hints.ai_flags & RAI_FAMILY) != 0 ? hints.ai_family : AF_UNSPEC,
      .ai_socktype = out.ai_qp_type == IBV_QPT_UD ? SOCK_DGRAM : SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(node, service, &wanted, &list)) return error;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> found(list, freeaddrinfo);
  out.ai_family = found->ai_family;
  set_address(passive ? out.ai_src_addr : out.ai_dst_addr,
              passive ? out.ai_src_len : out.ai_dst_len, found->ai_addr, found->ai_addrlen);
  return 0;
}

}  // namespace

Address to_address(const sockaddr* address) {
  require(address != nullptr);
  require(address->sa_family == AF_INET || address->sa_family == AF_INET6, EAFNOSUPPORT);
  Address result{};
  result.any.sa_family = address->sa_family;
  std::memcpy(&result, address, size_of(result));
  return result;
}

socklen_t size_of(const Address& address) {
  return address.any.sa_family == AF_INET ? sizeof address.v4 : sizeof address.v6;
}

Address device_address(sa_family_t family, Nic nic) {
  if (family == AF_INET) return ipv4(kDeviceAddress + (nic << (has_separate_subnets() ? 16 : 8)));
  return {.v6 = {.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback}};
}

bool is_multicast(const Address& address) {
  if (address.any.sa_family == AF_INET) return IN_MULTICAST(ntohl(address.v4.sin_addr.s_addr));
  return IN6_IS_ADDR_MULTICAST(&address.v6.sin6_addr);
}

bool same_host(const Address& a, const Address& b) {
  if (a.any.sa_family != b.any.sa_family) return false;
  if (a.any.sa_family == AF_INET) return a.v4.sin_addr.s_addr == b.v4.sin_addr.s_addr;
  return IN6_ARE_ADDR_EQUAL(&a.v6.sin6_addr, &b.v6.sin6_addr);
}

std::optional<Nic> nic_at(const Address& address) {
  for (const Nic nic : kAllNics) {
    if (same_host(address, device_address(address.any.sa_family, nic))) return nic;
  }
  return std::nullopt;
}

Place place_of(const Address& address) {
  if (nic_at(address)) return Place::kDevice;
  if (address.any.sa_family == AF_INET6) {
    return IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr) ? Place::kWildcard : Place::kElsewhere;
  }
  const uint32_t host = ntohl(address.v4.sin_addr.s_addr);
  if (host == INADDR_ANY) return Place::kWildcard;
  const bool neighbour =
      std::ranges::any_of(kAllNics, [&](Nic nic) { return in_subnet_of(nic, address); });
  return host >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET && !neighbour ? Place::kLoopback
                                                                  : Place::kElsewhere;
}

bool is_local(const Address& address) {
  ifaddrs* list = nullptr;
  checked(::getifaddrs(&list));
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  for (const ifaddrs* each = list; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == address.any.sa_family &&
        same_host(to_address(each->ifa_addr), address)) {
      return true;
    }
  }
  return false;
}

/// Adds the devices' interfaces at the end. The C library frees its list as one block, so it never
/// looks at our entries.
SOFTNIC_EXPORT int getifaddrs(ifaddrs** list) noexcept {
  static const auto real = reinterpret_cast<int (*)(ifaddrs**)>(dlsym(RTLD_NEXT, "getifaddrs"));
  ifaddrs* ours = nullptr;
  try {
    try_to_load_settings();
    ours = Interfaces::current();
  } catch (...) {
    errno = ENOMEM;
    return -1;
  }
  if (real(list) != 0) return -1;
  if (*list == nullptr) return 0;
  ifaddrs* last = *list;
  while (last->ifa_next != nullptr) last = last->ifa_next;
  last->ifa_next = ours;
  return 0;
}

SOFTNIC_EXPORT void rdma_freeaddrinfo(rdma_addrinfo* list) {
  while (list != nullptr) {
    rdma_addrinfo* entry = list;
    list = entry->ai_next;
    for (void* part : std::initializer_list<void*>{entry->ai_src_addr, entry->ai_dst_addr,
                                                   entry->ai_src_canonname, entry->ai_dst_canonname,
                                                   entry->ai_route, entry->ai_connect, entry}) {
      std::free(part);
    }
  }
}

SOFTNIC_EXPORT int rdma_getaddrinfo(const char* node, const char* service,
                                    const rdma_addrinfo* given, rdma_addrinfo** result) {
  int lookup_error = 0;
  const int status = status_call(__func__, [&] {
    require(node != nullptr || service != nullptr || given != nullptr);
    const rdma_addrinfo hints = given != nullptr ? *given : rdma_addrinfo{};
    std::unique_ptr<rdma_addrinfo, decltype(&rdma_freeaddrinfo)> out(allocate<rdma_addrinfo>(),
                                                                     rdma_freeaddrinfo);
    const bool datagram = hints.ai_qp_type == IBV_QPT_UD || hints.ai_port_space == RDMA_PS_UDP;
    *out = {hints.ai_flags, hints.ai_family, hints.ai_qp_type, hints.ai_port_space};
    if (out->ai_qp_type == 0) out->ai_qp_type = datagram ? IBV_QPT_UD : IBV_QPT_RC;
    if (out->ai_port_space == 0) out->ai_port_space = datagram ? RDMA_PS_UDP : RDMA_PS_TCP;
    if (node != nullptr || service != nullptr) lookup_error = look_up(node, service, hints, *out);
    if (lookup_error != 0) return;
    set_address(out->ai_src_addr, out->ai_src_len, hints.ai_src_addr, hints.ai_src_len);
    set_address(out->ai_dst_addr, out->ai_dst_len, hints.ai_dst_addr, hints.ai_dst_len);
    *result = out.release();
  });
  return status != 0 ? status : lookup_error;
}

}  // namespace softnic
