// What the control tables of all objects have in common.
#pragma once

#include <rdma/fabric.h>

#include <memory>

#include "abi/boundary.hpp"
#include "base/versions.hpp"
#include "object/domain.hpp"

namespace weft::abi {

/// fi_open_ops. Every table of ours has it, and so it also tells our objects from others'.
int open_no_extension(fid_t handle, const char* name, uint64_t flags, void** ops, void* context);

inline bool is_ours(const ::fid* handle) {
  return handle != nullptr && handle->ops != nullptr && handle->ops->ops_open == open_no_extension;
}

constexpr fi_ops fid_table(decltype(fi_ops::close) close,
                           decltype(fi_ops::bind) bind = kNotImplemented,
                           decltype(fi_ops::control) control = kNotImplemented) {
  // fi_tostr describes an object itself where `tostr` is null.
  return {sizeof(fi_ops), close, bind, control, open_no_extension, nullptr, kNotImplemented};
}

/// For fi_ops_ep, fi_ops_cq and fi_ops_cntr. The object gets the address of the result's `ops`.
template <typename Ops>
constexpr WithXpuSlot<Ops> with_xpu_slot(Ops ops) {
  if constexpr (requires { ops.export_xpu; }) ops.export_xpu = kNotImplemented;
  return {ops, kNotImplemented};
}

/// The object of ours that `handle` is, or a refusal that names `what` it should have been.
template <typename T>
Result<T*> expect(fid_t handle, size_t fid_class, const char* what) {
  if (!is_ours(handle) || handle->fclass != fid_class)
    return invalid("that is not %s of weft's", what);
  return &object_of<T>(*handle);
}

/// Refuses if any of a call's required pointers is null.
template <typename... Pointers>
Result<> require(const char* call, Pointers... pointers) {
  const bool has_null = (... || (pointers == nullptr));
  if (has_null) return invalid("an argument of %s is null", call);
  return {};
}

inline Result<> require_unreferenced(const Object& object, const char* what) {
  if (object.is_referenced()) return refuse(FI_EBUSY, "the %s is still in use", what);
  return {};
}

/// Holds the control lock for a control call, and the domain too: the call may close its last
/// child.
class ControlCall : Immovable {
 public:
  explicit ControlCall(Domain& domain) : domain_(domain), guard_(Domain::Guard::control(domain)) {}

  Domain::Guard& guard() { return guard_; }

 private:
  Ref<Domain> domain_;
  Domain::Guard guard_;
};

/// fi_cq_strerror and fi_eq_strerror. Without a buffer, the text lasts until the thread's next
/// call.
const char* error_text(int prov_errno, const void* error_data, char* buffer, size_t length);

// The slots that open each kind of object, from the file that has its tables.
int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** opened, void* context);
int open_event_queue(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** opened, void* context);
int open_completion_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** opened,
                          void* context);
int open_counter(fid_domain* domain, fi_cntr_attr* attributes, fid_cntr** opened, void* context);
int open_address_vector(fid_domain* domain, fi_av_attr* attributes, fid_av** opened, void* context);
int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** opened, void* context);
int open_scalable(fid_domain* domain, fi_info* info, fid_ep** opened, void* context);
int open_shared_transmit(fid_domain* domain, fi_tx_attr* attributes, fid_stx** opened,
                         void* context);
int open_shared_receive(fid_domain* domain, fi_rx_attr* attributes, fid_ep** opened, void* context);
extern fi_ops_mr registration_table;

/// FI_QUEUE_WORK, FI_CANCEL_WORK and FI_FLUSH_WORK.
Result<> control_deferred_work(Domain& domain, int command, void* argument);

}  // namespace weft::abi
