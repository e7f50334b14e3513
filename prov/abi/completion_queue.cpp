// The CQ's tables: one for domains that need locks, and one for those that don't.
#include "object/completion_queue.hpp"

#include "abi/objects.hpp"

namespace weft::abi {
namespace {

CompletionQueue& queue_of(fid_cq* handle) { return static_cast<CompletionQueue&>(*handle); }

int close_queue(fid_t handle) {
  return at_boundary([&]() -> Result<> {
    auto& queue = object_of<CompletionQueue>(*handle);
    const ControlCall call(queue.domain());
    WEFT_TRY(require_unreferenced(queue, "CQ"));
    delete &queue;
    return {};
  });
}

int control(fid_t handle, int command, void* argument) {
  return code_of(object_of<CompletionQueue>(*handle).wait_object().control(command, argument));
}

ssize_t read_unlocked(fid_cq* queue, void* entries, size_t count) {
  return queue_of(queue).read(entries, count);
}

ssize_t read_locked(fid_cq* queue, void* entries, size_t count) {
  const BasicGroupGuard<true> guard(queue_of(queue).lock());
  return queue_of(queue).read(entries, count);
}

ssize_t read_from(fid_cq* queue, void* entries, size_t count, fi_addr_t* sources) {
  const GroupGuard guard(queue_of(queue).lock());
  return queue_of(queue).read_from(entries, count, sources);
}

ssize_t read_error(fid_cq* queue, fi_cq_err_entry* entry, uint64_t flags) {
  return at_boundary([&]() -> Result<ssize_t> {
    WEFT_TRY(require("fi_cq_readerr", entry));
    const GroupGuard guard(queue_of(queue).lock());
    return queue_of(queue).read_error(*entry, flags);
  });
}

ssize_t read_from_blocking(fid_cq* queue, void* entries, size_t count, fi_addr_t* sources,
                           const void* condition, int timeout) {
  return at_boundary([&] {
    GroupGuard guard(queue_of(queue).lock());
    return queue_of(queue).read_blocking(guard, entries, count, sources, condition, timeout);
  });
}

ssize_t read_blocking(fid_cq* queue, void* entries, size_t count, const void* condition,
                      int timeout) {
  return read_from_blocking(queue, entries, count, nullptr, condition, timeout);
}

int signal_queue(fid_cq* queue) { return code_of(queue_of(queue).signal()); }

const char* explain_error(fid_cq* /*queue*/, int prov_errno, const void* error_data, char* buffer,
                          size_t length) {
  return error_text(prov_errno, error_data, buffer, length);
}

constexpr auto table_with(decltype(fi_ops_cq::read) read) {
  return with_xpu_slot(fi_ops_cq{
      .size = sizeof(fi_ops_cq),
      .read = read,
      .readfrom = read_from,
      .readerr = read_error,
      .sread = read_blocking,
      .sreadfrom = read_from_blocking,
      .signal = signal_queue,
      .strerror = explain_error,
  });
}

constinit fi_ops queue_fid_table = fid_table(close_queue, kNotImplemented, control);
constinit auto unlocked_table = table_with(read_unlocked);
constinit auto locked_table = table_with(read_locked);

}  // namespace

int open_completion_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** opened,
                          void* context) {
  return at_boundary([&]() -> Result<> {
    WEFT_TRY(require("fi_cq_open", attributes, opened));
    auto& parent = static_cast<Domain&>(*domain);
    const ControlCall call(parent);
    auto queue = WEFT_TRY(CompletionQueue::open(parent, *attributes, context));
    queue->fid.ops = &queue_fid_table;
    queue->ops = parent.needs_lock() ? &locked_table.ops : &unlocked_table.ops;
    *opened = queue.release();
    return {};
  });
}

}  // namespace weft::abi
