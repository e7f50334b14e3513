// What processes tell each other over their sockets. No application data travels this way.
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_cma.h>

#include <array>
#include <cstdint>

#include "base.hpp"
#include "layout.hpp"

namespace softnic {

union Address {
  sockaddr_in6 v6;  // First, as the largest, so that {} zeroes all of it.
  sockaddr_in v4;
  sockaddr any;
};

/// One side's half of an rdma_cm handshake.
struct Offer {
  uint32_t qp_number;
  uint8_t responder_resources;
  uint8_t initiator_depth;
  uint8_t flow_control;
  uint8_t retry_count;
  uint8_t rnr_retry_count;
  uint8_t srq;
  uint8_t traffic_class;
  uint8_t service_level;
  uint8_t private_data_size;  // After padding.
  std::array<uint8_t, UINT8_MAX> private_data;
};

struct Message {
  enum class Kind : uint32_t {
    kHello,  // Carries the sender's arena.

    // A requester has changed something of the receiver's. `target` says what.
    kCqFired,
    kCqOverrun,
    kSrqLimit,
    kQpFailed,  // `status` is the asynchronous event to raise.

    kStreamClosed,  // To itself: the iWARP queue pair of the id `target` has failed or gone.

    // rdma_cm. `target` and `source` are handles of ids.
    kRequest,
    kReply,
    kReady,
    kReject,  // `status` is the reason.
    kDisconnect,
    kDisconnectReply,
  };

  Kind kind;
  uint32_t target;
  uint32_t source;
  int32_t status;
  rdma_port_space port_space;
  Address from;
  Address to;
  Offer offer;
  Nic from_nic;
  Nic to_nic;
  bool returned;          // A cut has lost it, so it is back with its sender to be sent again.
  Microseconds deadline;  // When its sender gives up.
};

}  // namespace softnic
