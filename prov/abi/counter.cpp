// The counter's tables.
#include "object/counter.hpp"

#include "abi/objects.hpp"
#include "object/trigger_queue.hpp"

namespace weft::abi {
namespace {

Counter& counter_of(fid_cntr* handle) { return static_cast<Counter&>(*handle); }

int close_counter(fid_t handle) {
  return at_boundary([&]() -> Result<> {
    auto& counter = object_of<Counter>(*handle);
    const ControlCall call(counter.domain());
    WEFT_TRY(require_unreferenced(counter, "counter"));
    counter.close();
    return {};
  });
}

// A counter has no operation flags, so 0 is all that can be read or set.
Result<> control_flags(int command, uint64_t* flags) {
  WEFT_TRY(require("fi_control", flags));
  if (command == FI_GETOPSFLAG) *flags = 0;
  if (*flags != 0) return refuse(FI_EBADFLAGS, "a counter takes no flags");
  return {};
}

int control_counter(fid_t handle, int command, void* argument) {
  if (command == FI_GETOPSFLAG || command == FI_SETOPSFLAG)
    return code_of(control_flags(command, static_cast<uint64_t*>(argument)));
  return code_of(object_of<Counter>(*handle).wait_object().control(command, argument));
}

uint64_t read(fid_cntr* counter) {
  const GroupGuard guard(counter_of(counter).lock());
  return counter_of(counter).read();
}

uint64_t read_errors(fid_cntr* counter) {
  const GroupGuard guard(counter_of(counter).lock());
  return counter_of(counter).read_errors();
}

/// Changes the counter, and starts what that triggers.
template <void (Counter::*kChange)(uint64_t) noexcept>
int change(fid_cntr* handle, uint64_t value) {
  Counter& counter = counter_of(handle);
  const GroupGuard guard(counter.lock());
  (counter.*kChange)(value);
  counter.domain().triggers().progress();
  return 0;
}

int wait_for(fid_cntr* counter, uint64_t threshold, int timeout) {
  return at_boundary([&] {
    GroupGuard guard(counter_of(counter).lock());
    return counter_of(counter).wait(guard, threshold, timeout);
  });
}

constinit fi_ops counter_fid_table = fid_table(close_counter, kNotImplemented, control_counter);

constinit auto counter_table = with_xpu_slot(fi_ops_cntr{
    .size = sizeof(fi_ops_cntr),
    .read = read,
    .readerr = read_errors,
    .add = change<&Counter::add>,
    .set = change<&Counter::set>,
    .wait = wait_for,
    .adderr = change<&Counter::add_errors>,
    .seterr = change<&Counter::set_errors>,
});

}  // namespace

int open_counter(fid_domain* domain, fi_cntr_attr* attributes, fid_cntr** opened, void* context) {
  return at_boundary([&]() -> Result<> {
    WEFT_TRY(require("fi_cntr_open", attributes, opened));
    auto& parent = static_cast<Domain&>(*domain);
    const ControlCall call(parent);
    Counter* counter = WEFT_TRY(Counter::open(parent, *attributes, context));
    counter->fid.ops = &counter_fid_table;
    counter->ops = &counter_table.ops;
    *opened = counter;
    return {};
  });
}

}  // namespace weft::abi
