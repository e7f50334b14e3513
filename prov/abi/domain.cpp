// The domain's tables.
#include "abi/atomics.hpp"
#include "abi/objects.hpp"
#include "object/event_queue.hpp"

namespace weft::abi {
namespace {

int close_domain(fid_t handle) {
  return at_boundary([&]() -> Result<> {
    auto& domain = object_of<Domain>(*handle);
    WEFT_TRY(require_unreferenced(domain, "domain"));
    delete &domain;
    return {};
  });
}

int bind_domain(fid_t handle, fid_t other, uint64_t flags) {
  return at_boundary([&]() -> Result<> {
    auto& domain = object_of<Domain>(*handle);
    EventQueue* queue = WEFT_TRY(expect<EventQueue>(other, FI_CLASS_EQ, "an event queue"));
    const ControlCall call(domain);
    return domain.bind(*queue, flags);
  });
}

// A raw key is the key's bytes, lowest first, so mapping one takes no resources.
Result<> map_raw_key(const struct fi_mr_map_raw* map) {
  WEFT_TRY(require("fi_mr_map_raw", map));
  WEFT_TRY(require("fi_mr_map_raw", map->raw_key, map->key));
  if (map->flags != 0) return refuse(FI_EBADFLAGS, "fi_mr_map_raw takes no flags");
  if (map->key_size == 0 || map->key_size > sizeof *map->key)
    return invalid("a raw key of %zu bytes is not weft's", map->key_size);
  *map->key = 0;
  for (size_t i = 0; i < map->key_size; ++i) *map->key |= uint64_t{map->raw_key[i]} << (8 * i);
  return {};
}

int control_domain(fid_t handle, int command, void* argument) {
  return at_boundary([&]() -> Result<> {
    switch (command) {
      case FI_QUEUE_WORK:
      case FI_CANCEL_WORK:
      case FI_FLUSH_WORK:
        return control_deferred_work(object_of<Domain>(*handle), command, argument);
      case FI_MAP_RAW_MR:
        return map_raw_key(static_cast<const struct fi_mr_map_raw*>(argument));
      case FI_UNMAP_KEY:
        return {};
      default:
        return refuse(FI_ENOSYS, "a domain has no fi_control command %d", command);
    }
  });
}

int open_endpoint_with_flags(fid_domain* domain, fi_info* info, fid_ep** opened, uint64_t flags,
                             void* context) {
  if (flags != 0) return code_of(Result<>(refuse(FI_EBADFLAGS, "fi_endpoint2 takes no flags")));
  return open_endpoint(domain, info, opened, context);
}

constinit fi_ops domain_fid_table = fid_table(close_domain, bind_domain, control_domain);

constinit fi_ops_domain domain_table = {
    .size = sizeof(fi_ops_domain),
    .av_open = open_address_vector,
    .cq_open = open_completion_queue,
    .endpoint = open_endpoint,
    .scalable_ep = open_scalable,
    .cntr_open = open_counter,
    .poll_open = kNotImplemented,
    .stx_ctx = open_shared_transmit,
    .srx_ctx = open_shared_receive,
    .query_atomic = query_atomic,
    .query_collective = kNotImplemented,
    .endpoint2 = open_endpoint_with_flags,
};

}  // namespace

int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** opened, void* context) {
  return at_boundary([&]() -> Result<> {
    WEFT_TRY(require("fi_domain", info, opened));
    auto domain = WEFT_TRY(Domain::open(static_cast<Fabric&>(*fabric), *info, context));
    domain->fid.ops = &domain_fid_table;
    domain->ops = &domain_table;
    domain->mr = &registration_table;
    *opened = domain.release();
    return {};
  });
}

}  // namespace weft::abi
