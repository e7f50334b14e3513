#include "context.hpp"

#include <endian.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "cq.hpp"
#include "entry.hpp"
#include "qp.hpp"
#include "receive.hpp"

#undef ibv_query_port

namespace softnic {
namespace {

constexpr uint64_t kSubnetPrefix = 0xfe80'0000'0000'0000;

/// Vendors' libraries look past an ibv_device to see whether it is theirs. They find zeros.
struct PaddedDevice {
  ibv_device device{.node_type = IBV_NODE_CA,
                    .transport_type = IBV_TRANSPORT_IB,
                    .name = "softnic0",
                    .dev_name = "softnic0"};
  std::array<std::byte, 256> padding{};
};

constinit std::array<PaddedDevice, kMaxNics> devices = [] {
  constexpr size_t kDigit = sizeof "softnic" - 1;
  std::array<PaddedDevice, kMaxNics> all;
  for (const Nic nic : kAllNics) {
    all[nic].device.name[kDigit] = all[nic].device.dev_name[kDigit] = static_cast<char>('0' + nic);
  }
  return all;
}();

/// kMaxNics if it is none of ours.
Nic number_of(const ibv_device* device) {
  const auto is_it = [&](const PaddedDevice& each) { return &each.device == device; };
  return std::ranges::find_if(devices, is_it) - devices.begin();
}

__be64 guid_of(Nic nic) { return htobe64(kGuid + nic); }

/// Under leaf().
struct Registry {
  std::set<Context*> contexts;
  std::multiset<const void*> unacknowledged;
};

Registry& registry() {
  static auto* all = new Registry;
  return *all;
}

/// Null for events of the port or the device.
const void* object_of(const ibv_async_event& event) {
  const ibv_event_type type = event.event_type;
  const bool general =
      type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_DEVICE_FATAL;
  return general ? nullptr : event.element.qp;
}

ibv_device_attr device_attributes(Nic nic) {
  require_device(nic);
  const auto limit = [](int64_t number) { return static_cast<int>(number); };
  const auto unless_iwarp = [&](int64_t number) { return is_iwarp() ? 0 : limit(number); };
  return {
      .fw_ver = PACKAGE_VERSION,
      .node_guid = guid_of(nic),
      .sys_image_guid = guid_of(nic),
      .max_mr_size = static_cast<uint64_t>(settings.max_mr_size),
      .page_size_cap = ~uint64_t{0xfff},
      .vendor_id = static_cast<uint32_t>(settings.vendor_id),
      .max_qp = limit(settings.max_qp),
      .max_qp_wr = limit(settings.max_qp_wr),
      .device_cap_flags = static_cast<unsigned>(unless_iwarp(IBV_DEVICE_RC_RNR_NAK_GEN)) |
                          IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_PORT_ACTIVE_EVENT |
                          IBV_DEVICE_CURR_QP_STATE_MOD,
      .max_sge = limit(receive_sge_limit()),
      .max_sge_rd = limit(read_sge_limit()),
      .max_cq = limit(settings.max_cq),
      .max_cqe = limit(settings.max_cqe),
      .max_mr = limit(settings.max_mr),
      .max_pd = limit(settings.max_pd),
      .max_qp_rd_atom = limit(settings.max_qp_rd_atom),
      .max_res_rd_atom = limit(settings.max_qp_rd_atom) * limit(settings.max_qp),
      .max_qp_init_rd_atom = limit(settings.max_qp_rd_atom),
      .atomic_cap = has_atomics() ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
      .max_mcast_grp = unless_iwarp(settings.max_mcast_qp_attach),
      .max_mcast_qp_attach = unless_iwarp(settings.max_mcast_qp_attach),
      .max_total_mcast_qp_attach = unless_iwarp(settings.max_mcast_qp_attach),
      .max_ah = unless_iwarp(settings.max_ah),
      .max_srq = limit(settings.max_srq),
      .max_srq_wr = limit(settings.max_srq_wr),
      .max_srq_sge = limit(settings.max_srq_sge),
      .max_pkeys = 1,
      .phys_port_cnt = 1,
  };
}

/// A width or a lane's speed, as ibv_query_port(3) encodes it.
struct Coded {
  uint8_t code;
  int64_t value;
};

/// The width and speed whose product is nearest. Of equals, it takes the commonest width.
std::pair<Coded, Coded> link_of(int64_t gigabits) {
  constexpr auto kLanes = std::to_array<Coded>({{2, 4}, {1, 1}, {16, 2}, {4, 8}, {8, 12}});
  constexpr auto kMegabits = std::to_array<Coded>({{1, 2'500},
                                                   {2, 5'000},
                                                   {4, 10'000},
                                                   {16, 14'000},
                                                   {32, 25'000},
                                                   {64, 50'000},
                                                   {128, 100'000}});
  const auto error = [&](const std::pair<Coded, Coded>& link) {
    return std::abs(link.first.value * link.second.value - gigabits * 1000);
  };
  std::pair best(kLanes[0], kMegabits[0]);
  for (const Coded& width : kLanes) {
    for (const Coded& speed : kMegabits) {
      if (error({width, speed}) < error(best)) best = {width, speed};
    }
  }
  return best;
}

ibv_port_attr port_attributes(Nic nic) {
  const bool down = settings.nics[nic].port_down;
  const auto [width, speed] = link_of(settings.nics[nic].speed);
  constexpr uint8_t kPolling = 2;
  constexpr uint8_t kLinkUp = 5;
  return {
      .state = down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
      .max_mtu = IBV_MTU_4096,
      .active_mtu = IBV_MTU_4096,
      .gid_tbl_len = 1,
      .max_msg_sz = static_cast<uint32_t>(settings.max_msg_sz),
      .pkey_tbl_len = 1,
      .lid = port_lid(nic),
      .sm_lid = port_lid(0),
      .max_vl_num = 1,
      .active_width = width.code,
      .active_speed = speed.code,
      .phys_state = down ? kPolling : kLinkUp,
      .link_layer =
          static_cast<uint8_t>(is_ethernet() ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND),
  };
}

/// Fills a structure that may be older or newer than ours.
template <class T>
void fill(void* out, size_t size, const T& value) {
  std::memset(out, 0, size);
  std::memcpy(out, &value, std::min(size, sizeof value));
}

int query_port_sized(ibv_context* context, uint8_t port, ibv_port_attr* out, size_t size) {
  return errno_call("ibv_query_port", [&] {
    require_device(context);
    require(port == kPort);
    fill(out, size, port_attributes(nic_of(context)));
  });
}

int query_device_sized(ibv_context* context, const ibv_query_device_ex_input*,
                       ibv_device_attr_ex* out, size_t size) {
  return errno_call("ibv_query_device", [&] {
    fill(
        out, size,
        ibv_device_attr_ex{.orig_attr = device_attributes(nic_of(context)), .phys_port_cnt_ex = 1});
  });
}

/// The port has one GID and one partition key.
void require_first_entry(const ibv_context* context, uint32_t port, int64_t index) {
  require_device(context);
  require(port == kPort && index == 0);
}

ibv_gid_entry gid_entry(Nic nic) {
  return {.gid = port_gid(nic),
          .port_num = kPort,
          .gid_type = is_roce() ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB};
}

}  // namespace

Nic nic_of(const ibv_context* context) { return number_of(context->device); }

// Each fabric is a subnet. The low half of a prefix is free for that.
ibv_gid port_gid(Nic nic) {
  static const uint32_t subnet =
      fabric_name().empty() ? 0 : std::hash<std::string>()(fabric_name());
  return {.global = {htobe64(kSubnetPrefix | subnet), guid_of(nic)}};
}

uint16_t port_lid(Nic nic) { return is_ethernet() ? 0 : kLid + nic; }

ibv_ah_attr route_to_port(Nic nic) {
  if (!is_roce()) return {.dlid = port_lid(nic), .port_num = kPort};
  return {.grh = {.dgid = port_gid(nic), .hop_limit = 64}, .is_global = 1, .port_num = kPort};
}

void show_transport() {
  const ibv_transport_type transport = is_iwarp() ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
  for (PaddedDevice& each : devices) {
    if (each.device.transport_type == transport) continue;
    each.device.transport_type = transport;
    each.device.node_type = is_iwarp() ? IBV_NODE_RNIC : IBV_NODE_CA;
  }
}

Context::Context(Nic nic) : verbs_context{} {
  sz = sizeof(verbs_context);
  query_port = query_port_sized;
  query_device_ex = query_device_sized;
  context.device = &devices[nic].device;
  context.ops.poll_cq = poll_cq;
  context.ops.req_notify_cq = request_notification;
  context.ops.post_send = post_send;
  context.ops.post_recv = post_receive;
  context.ops.post_srq_recv = post_shared_receive;
  context.cmd_fd = -1;
  context.async_fd = events_.fd();
  context.num_comp_vectors = 1;
  context.abi_compat = __VERBS_ABI_IS_EXTENDED;
  const std::lock_guard lock(leaf());
  registry().contexts.insert(this);
}

void Context::close() {
  const std::lock_guard lock(control());
  const std::lock_guard events_lock(leaf());
  // Objects that the program left open may still raise events, so they keep the context.
  if (users > 0) return;
  registry().contexts.erase(this);
  delete this;
}

void Context::raise_everywhere(Nic nic, ibv_event_type type) {
  const std::lock_guard lock(leaf());
  for (Context* each : registry().contexts) {
    if (nic_of(&each->context) != nic) continue;
    each->events_.push({.element = {.port_num = kPort}, .event_type = type});
  }
}

void Context::unshare_all() {
  for (Context* each : registry().contexts) each->events_.unshare();
  registry().unacknowledged.clear();
}

void Context::raise(ibv_event_type type, void* object) {
  const std::lock_guard lock(leaf());
  events_.push({.element = {.qp = static_cast<ibv_qp*>(object)}, .event_type = type});
}

bool Context::next_event(ibv_async_event& event) {
  std::unique_lock<std::mutex> lock(leaf());
  const auto next = events_.pop(lock);
  if (!next) return false;
  event = *next;
  if (const void* object = object_of(event)) registry().unacknowledged.insert(object);
  return true;
}

void Context::forget(const void* object) {
  std::unique_lock<std::mutex> lock(leaf());
  const auto concerns = [&](const ibv_async_event& event) { return object_of(event) == object; };
  leaf().acknowledged.wait(lock, [&] {
    events_.withdraw(concerns);
    return !registry().unacknowledged.contains(object);
  });
}

SOFTNIC_EXPORT int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  if (status_call(__func__, [] {}) != 0) return -1;
  return Context::of(context).next_event(*event) ? 0 : -1;
}

SOFTNIC_EXPORT void ibv_ack_async_event(ibv_async_event* event) {
  const std::lock_guard lock(leaf());
  registry().unacknowledged.extract(object_of(*event));
  leaf().acknowledged.notify_all();
}

SOFTNIC_EXPORT ibv_device** ibv_get_device_list(int* count) {
  if (count != nullptr) *count = 0;
  return pointer_call(__func__, [&] {
    auto* list = new ibv_device* [kMaxNics + 1] {};
    int listed = 0;
    for (const Nic nic : kAllNics) {
      if (is_present(nic)) list[listed++] = &devices[nic].device;
    }
    if (count != nullptr) *count = listed;
    return list;
  });
}

SOFTNIC_EXPORT void ibv_free_device_list(ibv_device** list) { delete[] list; }
SOFTNIC_EXPORT const char* ibv_get_device_name(ibv_device* device) { return device->name; }
SOFTNIC_EXPORT __be64 ibv_get_device_guid(ibv_device* device) { return guid_of(number_of(device)); }
SOFTNIC_EXPORT int ibv_get_device_index(ibv_device*) { return -1; }  // The kernel has none for it.

SOFTNIC_EXPORT ibv_context* ibv_open_device(ibv_device* device) {
  return pointer_call(__func__, [&] {
    const Nic nic = number_of(device);
    require(nic < kMaxNics && is_present(nic), ENODEV);
    return &(new Context(nic))->context;
  });
}

SOFTNIC_EXPORT int ibv_close_device(ibv_context* context) {
  return status_call(__func__, [&] { Context::of(context).close(); });
}

SOFTNIC_EXPORT int ibv_query_device(ibv_context* context, ibv_device_attr* out) {
  return errno_call(__func__, [&] { *out = device_attributes(nic_of(context)); });
}

SOFTNIC_EXPORT int ibv_query_port(ibv_context* context, uint8_t port, _compat_ibv_port_attr* out) {
  return query_port_sized(context, port, reinterpret_cast<ibv_port_attr*>(out),
                          offsetof(ibv_port_attr, port_cap_flags2));
}

SOFTNIC_EXPORT int ibv_query_gid(ibv_context* context, uint8_t port, int index, ibv_gid* gid) {
  return status_call(__func__, [&] {
    require_first_entry(context, port, index);
    *gid = port_gid(nic_of(context));
  });
}

SOFTNIC_EXPORT int _ibv_query_gid_ex(ibv_context* context, uint32_t port, uint32_t index,
                                     ibv_gid_entry* entry, uint32_t flags, size_t size) {
  return errno_call("ibv_query_gid_ex", [&] {
    require_first_entry(context, port, index);
    require(flags == 0);
    fill(entry, size, gid_entry(nic_of(context)));
  });
}

SOFTNIC_EXPORT ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries,
                                            size_t capacity, uint32_t flags, size_t size) {
  const int error = errno_call("ibv_query_gid_table", [&] {
    require_device(context);
    require(capacity >= 1 && flags == 0);
    fill(entries, size, gid_entry(nic_of(context)));
  });
  return error != 0 ? -error : 1;
}

/// Private to rdma-core, but its own tools use it.
SOFTNIC_EXPORT int ibv_query_gid_type(ibv_context* context, uint8_t port, unsigned index,
                                      int* type) {
  return status_call(__func__, [&] {
    require_first_entry(context, port, index);
    *type = is_roce() ? 1 : 0;  // RoCE v2, or anything else.
  });
}

SOFTNIC_EXPORT int ibv_query_pkey(ibv_context* context, uint8_t port, int index, __be16* key) {
  return status_call(__func__, [&] {
    require_first_entry(context, port, index);
    *key = kPartitionKey;
  });
}

SOFTNIC_EXPORT int ibv_get_pkey_index(ibv_context* context, uint8_t port, __be16 key) {
  return status_call(__func__, [&] {
    require_first_entry(context, port, 0);
    require(key == kPartitionKey, ENOENT);
  });
}

// No page is pinned, so fork() needs no preparation.
SOFTNIC_EXPORT int ibv_fork_init() {
  return errno_call(__func__, [] {});
}
SOFTNIC_EXPORT ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }

}  // namespace softnic
