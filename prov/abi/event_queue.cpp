// The EQ's tables.
#include "object/event_queue.hpp"

#include "abi/objects.hpp"

namespace weft::abi {
namespace {

EventQueue& queue_of(fid_eq* handle) { return static_cast<EventQueue&>(*handle); }

std::span<std::byte> bytes_of(void* buffer, size_t length) {
  return {static_cast<std::byte*>(buffer), buffer != nullptr ? length : 0};
}

int close_events(fid_t handle) {
  return at_boundary([&]() -> Result<> {
    auto& queue = object_of<EventQueue>(*handle);
    WEFT_TRY(require_unreferenced(queue, "event queue"));
    delete &queue;
    return {};
  });
}

int control_events(fid_t handle, int command, void* argument) {
  return code_of(object_of<EventQueue>(*handle).wait_object().control(command, argument));
}

ssize_t read(fid_eq* queue, uint32_t* event, void* buffer, size_t length, uint64_t flags) {
  return at_boundary([&] { return queue_of(queue).read(event, bytes_of(buffer, length), flags); });
}

ssize_t read_blocking(fid_eq* queue, uint32_t* event, void* buffer, size_t length, int timeout,
                      uint64_t flags) {
  return at_boundary([&] {
    return queue_of(queue).read_blocking(event, bytes_of(buffer, length), timeout, flags);
  });
}

ssize_t read_error(fid_eq* queue, fi_eq_err_entry* entry, uint64_t flags) {
  return at_boundary([&]() -> Result<ssize_t> {
    WEFT_TRY(require("fi_eq_readerr", entry));
    return queue_of(queue).read_error(*entry, flags);
  });
}

ssize_t write(fid_eq* queue, uint32_t event, const void* entry, size_t length, uint64_t flags) {
  return at_boundary([&]() -> Result<ssize_t> {
    if (length != 0) WEFT_TRY(require("fi_eq_write", entry));
    return queue_of(queue).write(event, {static_cast<const std::byte*>(entry), length}, flags);
  });
}

const char* explain_error(fid_eq* /*queue*/, int prov_errno, const void* error_data, char* buffer,
                          size_t length) {
  return error_text(prov_errno, error_data, buffer, length);
}

constinit fi_ops events_fid_table = fid_table(close_events, kNotImplemented, control_events);

constinit fi_ops_eq queue_table = {
    .size = sizeof(fi_ops_eq),
    .read = read,
    .readerr = read_error,
    .write = write,
    .sread = read_blocking,
    .strerror = explain_error,
};

}  // namespace

int open_event_queue(fid_fabric* fabric, fi_eq_attr* attributes, fid_eq** opened, void* context) {
  return at_boundary([&]() -> Result<> {
    WEFT_TRY(require("fi_eq_open", attributes, opened));
    auto queue = WEFT_TRY(EventQueue::open(static_cast<Fabric&>(*fabric), *attributes, context));
    queue->fid.ops = &events_fid_table;
    queue->ops = &queue_table;
    *opened = queue.release();
    return {};
  });
}

}  // namespace weft::abi
