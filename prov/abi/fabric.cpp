// The fabric's tables, with fi_trywait.
#include "abi/fabric.hpp"

#include "abi/objects.hpp"
#include "abi/passive_endpoint.hpp"
#include "object/completion_queue.hpp"
#include "object/counter.hpp"
#include "object/event_queue.hpp"

namespace weft::abi {
namespace {

int close_fabric(fid_t handle) {
  return at_boundary([&]() -> Result<> {
    auto& fabric = object_of<Fabric>(*handle);
    WEFT_TRY(require_unreferenced(fabric, "fabric"));
    delete &fabric;
    return {};
  });
}

template <typename T>
Result<> try_wait_in_domain(::fid& handle) {
  T& object = object_of<T>(handle);
  const GroupGuard guard(object.lock());
  return object.try_wait();
}

Result<> try_wait_on(fid_t handle) {
  switch (is_ours(handle) ? handle->fclass : size_t{FI_CLASS_UNSPEC}) {
    case FI_CLASS_CQ:
      return try_wait_in_domain<CompletionQueue>(*handle);
    case FI_CLASS_CNTR:
      return try_wait_in_domain<Counter>(*handle);
    case FI_CLASS_EQ:
      return object_of<EventQueue>(*handle).try_wait();
    default:
      return invalid("fi_trywait takes weft's CQs, counters and EQs");
  }
}

int try_wait(fid_fabric* /*fabric*/, fid_t* handles, int count) {
  return at_boundary([&]() -> Result<> {
    if (count < 0 || (count > 0 && handles == nullptr))
      return invalid("fi_trywait's array is null, or its count negative");
    for (int i = 0; i < count; ++i) WEFT_TRY(try_wait_on(handles[i]));
    return {};
  });
}

int open_domain_with_flags(fid_fabric* fabric, fi_info* info, fid_domain** opened, uint64_t flags,
                           void* context) {
  if (flags != 0) return code_of(Result<>(refuse(FI_EBADFLAGS, "fi_domain2 takes no flags")));
  return open_domain(fabric, info, opened, context);
}

constinit fi_ops fabric_fid_table = fid_table(close_fabric);

constinit fi_ops_fabric fabric_table = {
    .size = sizeof(fi_ops_fabric),
    .domain = open_domain,
    .passive_ep = open_passive_endpoint,
    .eq_open = open_event_queue,
    .wait_open = kNotImplemented,
    .trywait = try_wait,
    .domain2 = open_domain_with_flags,
};

}  // namespace

int open_fabric(fi_fabric_attr* attributes, fid_fabric** opened, void* context) {
  return at_boundary([&]() -> Result<> {
    WEFT_TRY(require("fi_fabric", attributes, opened));
    auto fabric = WEFT_TRY(Fabric::open(*attributes, context));
    fabric->fid.ops = &fabric_fid_table;
    fabric->ops = &fabric_table;
    *opened = fabric.release();
    return {};
  });
}

}  // namespace weft::abi
