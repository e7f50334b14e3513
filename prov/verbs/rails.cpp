#include "verbs/rails.hpp"

#include <algorithm>
#include <tuple>

#include "base/log.hpp"
#include "base/topology.hpp"
#include "verbs/naming.hpp"

namespace weft::verbs {
namespace {

bool is_allowed(const Settings& settings, const Port& port, const PortAddress& address) {
  if (settings.rail_names.empty()) return is_admitted(settings, port, address);
  return std::ranges::any_of(
      settings.rail_names, [&](const std::string& name) { return is_named(name, port, address); });
}

/// A port that is listed, and can't be used, is worth a warning.
void check_names(const Settings& settings, const Port& home, std::span<const Port> ports) {
  for (const std::string& name : settings.rail_names) {
    const auto port = std::ranges::find_if(ports, [&](const Port& each) {
      const auto fits = [&](const PortAddress& address) { return is_named(name, each, address); };
      return fits({}) || std::ranges::any_of(each.addresses, fits);
    });
    const char* objection = port == ports.end()       ? "no port has that name"
                            : port->name == home.name ? nullptr
                                                      : objection_to_rail(settings, home, *port);
    if (objection != nullptr)
      WEFT_WARN("%.64s in FI_WEFT_RAILS is ignored: %s", name.c_str(), objection);
  }
}

}  // namespace

const char* objection_to_rail(const Settings& settings, const Port& home, const Port& spare) {
  if (settings.rails == 1) return "FI_WEFT_RAILS is 1";
  if (const Obstacle obstacle = obstacle_of(spare); obstacle != Obstacle::kNone)
    return describe(obstacle);
  if (std::ranges::none_of(spare.addresses, [&](const PortAddress& address) {
        return is_allowed(settings, spare, address);
      })) {
    return settings.rail_names.empty() ? "FI_WEFT_IFACE doesn't name it"
                                       : "FI_WEFT_RAILS doesn't name it";
  }
  if (spare.device.vendor_id != home.device.vendor_id || spare.is_iwarp() != home.is_iwarp() ||
      spare.shares_receives() != home.shares_receives() ||
      spare.resizes_queues != home.resizes_queues)
    return "it is another kind of device than the domain's";
  if (spare.max_inline < home.max_inline ||
      spare.attributes.max_msg_sz < home.attributes.max_msg_sz)
    return "it takes shorter requests than the domain's device";
  if (spare.device.max_cqe < home.device.max_cqe ||
      spare.device.max_qp_wr <
          std::min(home.device.max_qp_wr, static_cast<int>(settings.send_queue) + 2))
    return "it has shorter queues than the domain's device";
  return nullptr;
}

std::vector<Port> spare_ports(const Settings& settings, const Port& home,
                              std::span<const Port> ports) {
  check_names(settings, home, ports);
  // Among equals the next one after the domain's comes first, so ranks that differ in the one
  // differ in the other too.
  const size_t first = std::ranges::find(ports, home.name, &Port::name) - ports.begin();
  std::vector<Port> spares;
  for (size_t step = 1; step < ports.size(); ++step) {
    const Port& port = ports[(first + step) % ports.size()];
    if (const char* objection = objection_to_rail(settings, home, port)) {
      WEFT_INFO("%s is not a rail of %s: %s", port.name.c_str(), home.name.c_str(), objection);
      continue;
    }
    std::erase_if(spares.emplace_back(port).addresses,
                  [&](const PortAddress& address) { return !is_allowed(settings, port, address); });
  }
  const cpu_set_t cpus = allowed_cpus();
  std::ranges::stable_sort(spares, {}, [&](const Port& port) {
    return std::tuple(port.speed() <= home.speed() / 2,
                      numa_distance(numa_node_of(port.context->device->ibdev_path), cpus),
                      SIZE_MAX - port.speed());
  });
  spares.resize(std::min<size_t>(spares.size(), FI_WEFT_MAX_RAILS - 1));
  return spares;
}

}  // namespace weft::verbs
