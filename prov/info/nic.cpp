#include "info/nic.hpp"

#include <arpa/inet.h>
#include <rdma/fi_errno.h>

#include <bit>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <new>
#include <string>

#include "base/topology.hpp"
#include "datagram/limits.hpp"

namespace weft::info {
namespace {

struct Facts {
  fi_device_attr device = {};
  fi_bus_attr bus = {};
  fi_link_attr link = {};
  char name[IBV_SYSFS_NAME_MAX] = "";
  char device_id[16] = "";
  char device_version[16] = "";
  char vendor_id[16] = "";
  char driver[64] = "";
  char firmware[sizeof(ibv_device_attr::fw_ver)] = "";
  char address[INET6_ADDRSTRLEN] = "";
  char network_type[16] = "";
};

/// One allocation, which holds all that its pointers lead to.
class Nic : public fid_nic {
 public:
  explicit Nic(const Facts& facts);

 private:
  static Nic& of(const struct fid* handle) {
    return *static_cast<Nic*>(reinterpret_cast<fid_nic*>(const_cast<struct fid*>(handle)));
  }

  static int close(struct fid* handle) {
    delete &of(handle);
    return 0;
  }

  static int control(struct fid* handle, int command, void* argument) {
    if (command != FI_DUP) return -FI_ENOSYS;
    fid_nic* copy = new (std::nothrow) Nic(of(handle).facts_);
    *static_cast<fid_nic**>(argument) = copy;
    return copy != nullptr ? 0 : -FI_ENOMEM;
  }

  static int append_text(const struct fid* handle, char* buffer, size_t room);

  static constinit inline fi_ops operations_ = {
      .size = sizeof(fi_ops),
      .close = close,
      .bind = [](auto...) { return -FI_ENOSYS; },
      .control = control,
      .ops_open = [](auto...) { return -FI_ENOSYS; },
      .tostr = append_text,
      .ops_set = [](auto...) { return -FI_ENOSYS; },
  };

  Facts facts_;
};

Nic::Nic(const Facts& facts)
    : fid_nic{.fid = {.fclass = FI_CLASS_NIC, .ops = &operations_}}, facts_(facts) {
  device_attr = &facts_.device;
  bus_attr = &facts_.bus;
  link_attr = &facts_.link;
  facts_.device = {facts_.name,      facts_.device_id, facts_.device_version,
                   facts_.vendor_id, facts_.driver,    facts_.firmware};
  facts_.link.address = facts_.address;
  facts_.link.network_type = facts_.network_type;
}

/// In the layout of the rest of `fi_info -v`.
int Nic::append_text(const struct fid* handle, char* buffer, size_t room) {
  const Facts& facts = of(handle).facts_;
  const fi_pci_attr& pci = facts.bus.attr.pci;
  const Text bus = facts.bus.bus_type != FI_BUS_PCI
                       ? Text::format("FI_BUS_UNKNOWN")
                       : Text::format("FI_BUS_PCI %04x:%02x:%02x.%x", pci.domain_id, pci.bus_id,
                                      pci.device_id, pci.function_id);
  const size_t used = strnlen(buffer, room);
  snprintf(buffer + used, room - used,
           "    nic:\n"
           "        fi_device_attr:\n"
           "            name: %s\n"
           "            device_id: %s\n"
           "            device_version: %s\n"
           "            vendor_id: %s\n"
           "            driver: %s\n"
           "            firmware: %s\n"
           "        fi_bus_attr:\n"
           "            bus_type: %s\n"
           "        fi_link_attr:\n"
           "            address: %s\n"
           "            mtu: %zu\n"
           "            speed: %zu\n"
           "            state: FI_LINK_UP\n"
           "            network_type: %s\n",
           facts.name, facts.device_id, facts.device_version, facts.vendor_id, facts.driver,
           facts.firmware, bus.c_str(), facts.address, facts.link.mtu, facts.link.speed,
           facts.network_type);
  return 0;
}

/// `slot` is the name of a device's directory in sysfs, which on PCI is like "0000:3b:00.1".
fi_bus_attr bus_of(const std::string& slot) {
  fi_bus_attr bus = {.bus_type = FI_BUS_PCI};
  fi_pci_attr& pci = bus.attr.pci;
  const int fields = sscanf(slot.c_str(), "%4hx:%2hhx:%2hhx.%1hhx", &pci.domain_id, &pci.bus_id,
                            &pci.device_id, &pci.function_id);
  return fields == 4 ? bus : fi_bus_attr{.bus_type = FI_BUS_UNKNOWN};
}

template <size_t kRoom>
void store(char (&field)[kRoom], const Text& text) {
  std::string_view(text.c_str()).copy(field, kRoom - 1);
}

}  // namespace

const char* link_layer(const ibv_port_attr& attributes) {
  return attributes.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand";
}

fid_nic* describe_nic(const verbs::Port& port) {
  const std::string directory = port.context->device->ibdev_path;
  Facts facts = {
      .bus = bus_of(link_name(directory + "/device")),
      .link = {.mtu = datagram::message_limit(port), .speed = port.speed(), .state = FI_LINK_UP}};
  store(facts.name, Text::format("%s", port.context->device->name));
  store(facts.device_id, Text::format("0x%04x", port.device.vendor_part_id));
  store(facts.device_version, Text::format("%u", port.device.hw_ver));
  store(facts.vendor_id, Text::format("0x%04x", port.device.vendor_id));
  store(facts.driver, Text::format("%s", link_name(directory + "/device/driver").c_str()));
  store(facts.firmware, Text::format("%.63s", port.device.fw_ver));
  store(facts.network_type, Text::format("%s", link_layer(port.attributes)));
  if (ibv_gid gid; ibv_query_gid(port.context, port.number, 0, &gid) == 0) {
    inet_ntop(AF_INET6, gid.raw, facts.address, sizeof facts.address);
  }
  return new Nic(facts);
}

}  // namespace weft::info
