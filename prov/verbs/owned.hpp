// The owner of a libibverbs object, for headers that must not include libibverbs's own.
#pragma once

#include <memory>

struct ibv_ah;
struct ibv_comp_channel;
struct ibv_cq;
struct ibv_mr;
struct ibv_pd;
struct ibv_qp;
struct ibv_srq;

namespace weft::verbs {

struct Destroy {
  void operator()(ibv_pd* domain) const;
  void operator()(ibv_mr* region) const;
  void operator()(ibv_srq* queue) const;
  void operator()(ibv_cq* queue) const;
  void operator()(ibv_qp* queue_pair) const;
  void operator()(ibv_ah* handle) const;
  void operator()(ibv_comp_channel* channel) const;
};

template <typename T>
using Owned = std::unique_ptr<T, Destroy>;

}  // namespace weft::verbs
