#include "verbs/port.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "base/check.hpp"
#include "base/fork.hpp"
#include "base/log.hpp"
#include "verbs/naming.hpp"
#include "verbs/pipe_signal.hpp"
#include "verbs/resources.hpp"

namespace weft::verbs {
namespace {

constexpr uint32_t kBroadcom = 0x14E4;
constexpr uint32_t kSoftRoce = 0xFFFFFF;
constexpr uint32_t kSiw = 0x626D74;

template <typename T, auto kRelease>
using Releasing = std::unique_ptr<T, std::integral_constant<decltype(kRelease), kRelease>>;

/// librdmacm opens each device once, and for good, and a forked child's librdmacm goes on using
/// that context. The kernel keeps a context's queue pairs and regions for as long as any process
/// has it open. So each process opens the device again, likewise for good, and withholds that from
/// its children.
Result<ibv_context*> own_context(ibv_context* librdmacms, const ForkGuard& guard) {
  struct Opened {
    pid_t process = 0;
    ibv_context* context = nullptr;
  };
  static constinit std::array<Opened, 64> opened;
  static constinit std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (Opened& entry : opened) {
    if (entry.process != getpid()) {
      entry = {getpid(),
               WEFT_TRY(check_pointer(FI_WEFT_E_OPEN_DEVICE, ibv_open_device(librdmacms->device)))};
      guard.withhold(entry.context->cmd_fd);
      guard.withhold(entry.context->async_fd);
    }
    if (entry.context->device == librdmacms->device) return entry.context;
  }
  return call_failed(FI_WEFT_E_OPEN_DEVICE, EMFILE);
}

/// What verbs has no query for.
struct Findings {
  uint32_t max_inline = 0;
  bool resizes_queues = false;
};

/// Nothing if no queue pair can be made at present.
std::optional<Findings> probe(const Port& port) {
  constexpr uint32_t kMost = 256;  // Beyond this, copying into the request stops paying.
  constexpr uint32_t kStep = 16;
  const Owned<ibv_pd> domain(ibv_alloc_pd(port.context));
  const Owned<ibv_cq> queue(ibv_create_cq(port.context, 2, nullptr, nullptr, 0));
  if (!domain || !queue) return {};
  const bool resizes = ibv_resize_cq(queue.get(), 2 * queue->cqe) == 0;
  // Some devices share a request's room between pieces and bytes.
  const auto pieces = static_cast<uint32_t>(std::min<size_t>(port.device.max_sge, kIovLimit));
  for (uint32_t bytes = kMost; bytes <= kMost; bytes -= kStep) {
    ibv_qp_init_attr wanted = {.send_cq = queue.get(),
                               .recv_cq = queue.get(),
                               .cap = {.max_send_wr = 1,
                                       .max_recv_wr = 1,
                                       .max_send_sge = pieces,
                                       .max_recv_sge = 1,
                                       .max_inline_data = bytes},
                               .qp_type = IBV_QPT_RC};
    // Some drivers refuse what is too much, and others grant less without a word.
    if (Owned<ibv_qp>(ibv_create_qp(domain.get(), &wanted)))
      return Findings{std::min(bytes, wanted.cap.max_inline_data), resizes};
  }
  return {};
}

/// Each device is probed once: a queue pair is a firmware command, and MPI asks many times.
Findings findings_of(const Port& port) {
  struct Probed {
    const ibv_context* context = nullptr;
    Findings findings;
  };
  static constinit std::array<Probed, 64> probed;
  static constinit std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (Probed& entry : probed) {
    if (entry.context == port.context) return entry.findings;
    if (entry.context != nullptr) continue;
    const std::optional<Findings> found = probe(port);
    if (found) entry = {port.context, *found};
    return found.value_or(Findings());
  }
  return probe(port).value_or(Findings());
}

/// A device or port that can't be queried is logged and left out, so that the others still serve.
void add_ports(ibv_context* context, std::vector<Port>& ports) {
  ibv_device_attr device = {};
  if (!check_status(FI_WEFT_E_QUERY_DEVICE, ibv_query_device(context, &device))) return;
  for (int number = 1; number <= device.phys_port_cnt; ++number) {
    Port port = {.name = port_name(context, number),
                 .context = context,
                 .number = static_cast<uint8_t>(number),
                 .device = device};
    if (check_status(FI_WEFT_E_QUERY_PORT,
                     ibv_query_port(context, port.number, &port.attributes))) {
      ports.push_back(std::move(port));
    }
  }
}

bool is_candidate(const ifaddrs& entry) {
  return entry.ifa_addr != nullptr && (entry.ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP &&
         (entry.ifa_addr->sa_family == AF_INET || entry.ifa_addr->sa_family == AF_INET6);
}

PortAddress port_address(const ifaddrs& entry) {
  PortAddress result = {*Address::from(entry.ifa_addr), entry.ifa_name};
  result.address = result.address.with_port(0);
  if (entry.ifa_netmask != nullptr && entry.ifa_netmask->sa_family == result.address.family()) {
    const Address mask = *Address::from(entry.ifa_netmask);
    for (const uint8_t byte : mask.host()) result.prefix_length += std::popcount(byte);
  }
  return result;
}

/// Only rdma_cm knows which port an address leads to, through bonds, VLANs and partitions. It
/// tells by binding.
Result<> add_addresses(std::vector<Port>& ports) {
  const Releasing<rdma_event_channel, rdma_destroy_event_channel> channel(
      WEFT_TRY(check_pointer(FI_WEFT_E_CREATE_EVENT_CHANNEL, rdma_create_event_channel())));
  ifaddrs* first = nullptr;
  WEFT_TRY(check_errno(FI_WEFT_E_SYSTEM, getifaddrs(&first)));
  const Releasing<ifaddrs, freeifaddrs> list(first);

  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (!is_candidate(*entry)) continue;
    const PortAddress candidate = port_address(*entry);
    rdma_cm_id* id = nullptr;
    WEFT_TRY(
        check_errno(FI_WEFT_E_CREATE_ID, rdma_create_id(channel.get(), &id, nullptr, RDMA_PS_TCP)));
    const Releasing<rdma_cm_id, rdma_destroy_id> owner(id);
    if (rdma_bind_addr(id, const_cast<sockaddr*>(candidate.address.get())) != 0) continue;
    for (Port& port : ports) {
      if (id->verbs != nullptr && id->verbs->device == port.context->device &&
          port.number == id->port_num) {
        port.addresses.push_back(candidate);
      }
    }
  }
  for (Port& port : ports) {
    std::ranges::stable_sort(port.addresses, {}, [](const PortAddress& candidate) {
      return std::pair(candidate.address.is_link_local(), candidate.address.family() != AF_INET);
    });
  }
  return {};
}

bool is_usable(const Port& port) {
  const Obstacle obstacle = obstacle_of(port);
  if (obstacle != Obstacle::kNone) {
    WEFT_INFO("%s is not offered: %s", port.name.c_str(), describe(obstacle));
  }
  return obstacle == Obstacle::kNone;
}

}  // namespace

size_t Port::speed() const {
  // Each field has one bit set: ibv_query_port(3).
  constexpr size_t kLanes[] = {1, 4, 8, 12, 2};
  constexpr size_t kMegabits[] = {2'500, 5'000, 10'000, 10'000, 14'000, 25'000, 50'000, 100'000};
  const auto width = static_cast<size_t>(std::countr_zero(attributes.active_width));
  const auto speed = static_cast<size_t>(std::countr_zero(attributes.active_speed));
  if (width >= std::size(kLanes) || speed >= std::size(kMegabits)) return 0;
  return kLanes[width] * kMegabits[speed] * 1'000'000;
}

// On iWARP one link that found the shared queue empty would end. Broadcom's driver reports no
// flushed receive of a shared queue, so each broken link could lose a buffer for good.
uint64_t Port::subnet() const {
  ibv_gid gid = {};
  if (is_iwarp() || ibv_query_gid(context, number, 0, &gid) != 0) return 0;
  return be64toh(gid.global.subnet_prefix);
}

bool Port::shares_receives() const {
  return device.max_srq > 0 && !is_iwarp() && device.vendor_id != kBroadcom;
}

bool Port::blames_unsignalled() const { return device.vendor_id == kBroadcom; }
bool Port::raises_last_wqe() const { return device.vendor_id != kSoftRoce; }
bool Port::overlooks_early_requests() const { return device.vendor_id == kSiw; }

int Port::post_send(ibv_qp* queue_pair, ibv_send_wr* chain, ibv_send_wr** refused) const {
  std::optional<PipeSignalGuard> guard;
  if (device.vendor_id == kSiw) guard.emplace();
  return ibv_post_send(queue_pair, chain, refused);
}

Result<std::vector<Port>> all_ports() {
  const ForkGuard guard;  // For the locks here and in librdmacm, and for the ids that probe.
  int count = 0;
  const Releasing<ibv_context*, rdma_free_devices> contexts(rdma_get_devices(&count));
  if (!contexts || count == 0) {
    WEFT_INFO("this process can open no RDMA device; weft-info says why");
    return fail(FI_WEFT_E_NO_DEVICES);
  }
  std::vector<Port> ports;
  for (ibv_context* context : std::span(contexts.get(), count)) {
    if (const Result<ibv_context*> own = own_context(context, guard)) add_ports(*own, ports);
  }
  WEFT_TRY(add_addresses(ports));
  for (Port& port : ports) {
    if (obstacle_of(port) != Obstacle::kNone) continue;
    const Findings found = findings_of(port);
    port.max_inline = found.max_inline;
    port.resizes_queues = found.resizes_queues;
  }
  return ports;
}

Obstacle obstacle_of(const Port& port) {
  if (port.context->device->transport_type != IBV_TRANSPORT_IB && !port.is_iwarp())
    return Obstacle::kTransport;
  if (port.attributes.state != IBV_PORT_ACTIVE) return Obstacle::kDown;
  return port.addresses.empty() ? Obstacle::kNoAddress : Obstacle::kNone;
}

const char* describe(Obstacle obstacle) {
  switch (obstacle) {
    case Obstacle::kTransport:
      return "it is not InfiniBand, RoCE or iWARP";
    case Obstacle::kDown:
      return "the port is not active";
    case Obstacle::kNoAddress:
      return "no IP address leads to the port";
    case Obstacle::kNone:
      break;
  }
  return "the port is usable";
}

Result<std::vector<Port>> usable_ports() {
  std::vector<Port> ports = WEFT_TRY(all_ports());
  std::erase_if(ports, [](const Port& port) { return !is_usable(port); });
  return ports;
}

std::string port_name(const ibv_context* context, uint8_t number) {
  return number > 1 ? Text::format("%s:%d", context->device->name, number).c_str()
                    : context->device->name;
}

Result<Port> find_port(std::string_view name) { return find_port(name, WEFT_TRY(all_ports())); }

Result<Port> find_port(std::string_view name, std::vector<Port> ports) {
  // Two devices' names may differ only in letter case.
  if (const auto exact = std::ranges::find(ports, name, &Port::name); exact != ports.end())
    std::iter_swap(ports.begin(), exact);
  for (Port& port : ports) {
    if (!has_name(port, name)) continue;
    const Obstacle obstacle = obstacle_of(port);
    if (obstacle == Obstacle::kNone) return std::move(port);
    return refuse(obstacle == Obstacle::kTransport ? FI_EOPNOTSUPP : FI_ENETDOWN,
                  "%s can't be opened: %s", port.name.c_str(), describe(obstacle));
  }
  WEFT_WARN("no RDMA device or port is named \"%.*s\"", static_cast<int>(name.size()), name.data());
  return fail(FI_WEFT_E_DEVICE_NOT_FOUND);
}

}  // namespace weft::verbs
