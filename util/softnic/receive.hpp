// Receive queues, shared or a queue pair's own.
#pragma once

#include "context.hpp"
#include "device.hpp"

namespace softnic {

/// Owns a ReceiveQueue in the arena.
struct ReceiveRing {
  ReceiveRing(Device& device, const ibv_pd& pd, uint32_t depth, uint32_t max_sge);

  Heap::Block block;
  ReceiveQueue& queue;
};

struct Srq : ibv_srq {
  Srq(ibv_pd* protection, const ibv_srq_init_attr& init);

  void report_limit();

  Device& device;
  Use<Pd> domain;
  ReceiveRing ring;
  int users = 0;
};

int post_receive(ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** bad);
int post_shared_receive(ibv_srq* srq, ibv_recv_wr* request, ibv_recv_wr** bad);

}  // namespace softnic
