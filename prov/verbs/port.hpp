// The RDMA ports of this machine, and what each can do.
#pragma once

#include <infiniband/verbs.h>

#include <string>
#include <string_view>
#include <vector>

#include "base/address.hpp"
#include "base/error.hpp"
#include "verbs/limits.hpp"

namespace weft::verbs {

/// An IP address that leads to a port.
struct PortAddress {
  Address address;
  std::string interface;
  unsigned prefix_length = 0;  ///< Of its subnet.
};

struct Port {
  bool is_iwarp() const { return context->device->transport_type == IBV_TRANSPORT_IWARP; }
  /// In bits a second. Zero if it reports a width or speed that we don't know.
  size_t speed() const;
  /// The prefix of its first GID, which all ports of one network have. iWARP has none, and gives
  /// zero.
  uint64_t subnet() const;
  /// Whether its queue pairs can take their receives from one queue.
  bool shares_receives() const;
  /// Its driver may report a request's failure on an earlier one that is unsignalled.
  bool blames_unsignalled() const;
  bool raises_last_wqe() const;
  /// What comes right behind its acceptance of a connection may lie unread until more arrives.
  bool overlooks_early_requests() const;
  /// ibv_post_send, for a queue pair that may be on iWARP.
  int post_send(ibv_qp* queue_pair, ibv_send_wr* chain, ibv_send_wr** refused) const;

  /// The libfabric domain's name: the device's, with ":N" for a port other than the first.
  std::string name;
  /// Open for good. It is not librdmacm's: compare devices, not contexts.
  ibv_context* context = nullptr;
  uint8_t number = 1;
  ibv_device_attr device = {};
  ibv_port_attr attributes = {};
  /// The most inline bytes that a queue pair was granted, up to 256. Verbs has no query for it.
  uint32_t max_inline = 0;
  /// Whether ibv_resize_cq works.
  bool resizes_queues = false;
  /// Preferred first.
  std::vector<PortAddress> addresses;
};

/// Every port of every device that this process can open, whatever its state.
Result<std::vector<Port>> all_ports();

/// What keeps weft off a port.
enum class Obstacle : uint8_t { kNone, kTransport, kDown, kNoAddress };
Obstacle obstacle_of(const Port& port);
const char* describe(Obstacle obstacle);

/// Every active InfiniBand, RoCE or iWARP port that has an IP address.
Result<std::vector<Port>> usable_ports();

std::string port_name(const ibv_context* context, uint8_t number);

/// The usable port of that name.
Result<Port> find_port(std::string_view name);
Result<Port> find_port(std::string_view name, std::vector<Port> ports);

}  // namespace weft::verbs
