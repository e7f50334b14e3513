#include "inventory.hpp"

#include <arpa/inet.h>
#include <net/if.h>
#include <sys/ioctl.h>

// After net/if.h, with which they would otherwise clash.
#include <linux/if_vlan.h>
#include <linux/sockios.h>

#include <algorithm>
#include <iterator>

#include "base/descriptor.hpp"
#include "base/topology.hpp"
#include "datagram/limits.hpp"
#include "info/nic.hpp"
#include "verbs/naming.hpp"
#include "verbs/rails.hpp"

namespace weft::tool {
namespace {

Value if_known(const std::string& text) { return text.empty() ? Value() : Value(text); }

std::string address_text(int family, const void* bytes) {
  char text[INET6_ADDRSTRLEN] = "";
  inet_ntop(family, bytes, text, sizeof text);
  return text;
}

Value vlan_of(const std::string& interface) {
  const Result<Descriptor> any = Descriptor::adopt(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  vlan_ioctl_args query = {.cmd = GET_VLAN_VID_CMD};
  interface.copy(query.device1, sizeof query.device1 - 1);
  return any && ioctl(any->get(), SIOCGIFVLAN, &query) == 0 ? Value(query.u.VID) : Value();
}

const char* type_of(const verbs::Port& port, const ibv_gid_entry& entry) {
  if (port.context->device->transport_type == IBV_TRANSPORT_IWARP) return "iWARP";
  if (entry.gid_type == IBV_GID_TYPE_IB) return "InfiniBand";
  return entry.gid_type == IBV_GID_TYPE_ROCE_V1 ? "RoCE v1" : "RoCE v2";
}

Value gids_of(const verbs::Port& port) {
  std::vector<Value> gids;
  for (int index = 0; index < port.attributes.gid_tbl_len; ++index) {
    ibv_gid_entry entry = {};
    if (ibv_query_gid_ex(port.context, port.number, index, &entry, 0) != 0) continue;  // Unused.
    if (entry.gid_type == IBV_GID_TYPE_IB && entry.gid.global.interface_id == 0) continue;
    char name[IF_NAMESIZE] = "";
    const bool has_interface = if_indextoname(entry.ndev_ifindex, name) != nullptr;
    const std::string mac =
        has_interface ? first_line(std::string("/sys/class/net/") + name + "/address") : "";
    gids.push_back(Value::record({{"gid", address_text(AF_INET6, entry.gid.raw)},
                                  {"index", index},
                                  {"type", type_of(port, entry)},
                                  {"interface", if_known(name)},
                                  {"mac", if_known(mac)},
                                  {"vlan", has_interface ? vlan_of(name) : Value()}}));
  }
  return Value::list(std::move(gids));
}

Value partition_keys_of(const verbs::Port& port) {
  constexpr unsigned kPartition = 0x7fff;  // The other bit is for full membership.
  std::vector<Value> keys;
  for (int index = 0; index < port.attributes.pkey_tbl_len; ++index) {
    __be16 key = 0;
    if (ibv_query_pkey(port.context, port.number, index, &key) != 0) continue;
    if ((ntohs(key) & kPartition) != 0)
      keys.emplace_back(Text::format("%#06x", ntohs(key)).c_str());
  }
  return Value::list(std::move(keys));
}

Value addresses_of(const verbs::Port& port) {
  std::vector<Value> addresses;
  for (const verbs::PortAddress& own : port.addresses) {
    std::string text = address_text(own.address.family(), own.address.host().data());
    if (own.address.is_link_local()) text += '%' + own.interface;
    addresses.push_back(Value::record(
        {{"address", text}, {"interface", own.interface}, {"subnet", verbs::subnet_of(own)}}));
  }
  return Value::list(std::move(addresses));
}

Value transport_of(const verbs::Port& port) {
  const ibv_transport_type type = port.context->device->transport_type;
  if (type == IBV_TRANSPORT_IWARP) return "iWARP";
  if (type != IBV_TRANSPORT_IB) return {};
  return port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE" : "InfiniBand";
}

Value megabits_of(const verbs::Port& port) {
  const size_t megabits = port.speed() / 1'000'000;
  return megabits != 0 ? Value(megabits) : Value();
}

struct Rails {
  Value used;
  Value per_peer;
  Value left_out;
};

/// What an endpoint whose domain is `home` would use.
Rails rails_of(const verbs::Port& home, std::span<const verbs::Port> all) {
  const Settings settings = Settings::load();
  std::vector<verbs::Port> rails = verbs::spare_ports(settings, home, all);
  rails.insert(rails.begin(), home);
  std::vector<Value> used;
  used.reserve(rails.size());
  for (const verbs::Port& rail : rails)
    used.push_back(Value::record({{"name", rail.name}, {"speed_mbit", megabits_of(rail)}}));
  std::vector<Value> left_out;
  for (const verbs::Port& other : all) {
    if (std::ranges::count(rails, other.name, &verbs::Port::name) != 0) continue;
    const char* objection = verbs::objection_to_rail(settings, home, other);
    left_out.push_back(Value::record(
        {{"name", other.name},
         {"reason", objection != nullptr ? objection : "an endpoint has room for no more rails"}}));
  }
  return {Value::list(std::move(used)), std::min(settings.rails, rails.size()),
          Value::list(std::move(left_out))};
}

}  // namespace

const char* state_of(const verbs::Port& port) {
  constexpr const char* kNames[] = {"unknown", "down", "init", "armed", "active", "deferred"};
  const auto state = static_cast<size_t>(port.attributes.state);
  return kNames[state < std::size(kNames) ? state : 0];
}

Value inventory_of(const verbs::Port& port, std::span<const verbs::Port> all) {
  const ibv_device_attr& device = port.device;
  const std::string directory = port.context->device->ibdev_path;
  const int numa_node = numa_node_of(directory);
  const bool has_lid = port.attributes.link_layer != IBV_LINK_LAYER_ETHERNET;
  const bool is_usable = obstacle_of(port) == verbs::Obstacle::kNone;
  const Rails rails = is_usable ? rails_of(port, all) : Rails();
  return Value::record({
      {"name", port.name},
      {"device", port.context->device->name},
      {"port", port.number},
      {"driver", if_known(link_name(directory + "/device/driver"))},
      {"vendor_id", Text::format("0x%04x", device.vendor_id).c_str()},
      {"device_id", Text::format("0x%04x", device.vendor_part_id).c_str()},
      {"firmware", if_known(device.fw_ver)},
      {"state", state_of(port)},
      {"transport", transport_of(port)},
      {"link_layer", info::link_layer(port.attributes)},
      {"mtu", datagram::message_limit(port)},
      {"speed_mbit", megabits_of(port)},
      {"numa_node", numa_node >= 0 ? Value(numa_node) : Value()},
      {"lid", has_lid ? Value(port.attributes.lid) : Value()},
      {"addresses", addresses_of(port)},
      {"gids", gids_of(port)},
      {"pkeys", partition_keys_of(port)},
      {"rails", rails.used},
      {"rails_per_peer", rails.per_peer},
      {"not_rails", rails.left_out},
      {"max_message_size", port.attributes.max_msg_sz},
      {"max_inline_size", is_usable ? Value(port.max_inline) : Value()},
      {"max_queue_pairs", device.max_qp},
      {"max_queue_depth", device.max_qp_wr},
      {"max_sges", device.max_sge},
      {"max_reads", device.max_qp_rd_atom},
      {"max_cq_depth", device.max_cqe},
      {"max_srq_depth", device.max_srq_wr},
      {"max_regions", device.max_mr},
      {"max_region_size", device.max_mr_size},
  });
}

}  // namespace weft::tool
