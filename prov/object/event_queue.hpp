// The EQ. It has a lock of its own, taken last, since the event thread writes to it.
#pragma once

#include <rdma/fi_eq.h>

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "base/error.hpp"
#include "object/driver.hpp"
#include "object/error_data.hpp"
#include "object/fabric.hpp"
#include "object/owned_info.hpp"

namespace weft {

/// It grows as needed, and keeps errors in order with the other events.
class EventQueue : public fid_eq, public Object {
 public:
  using Fid = fid_eq;

  static Result<std::unique_ptr<EventQueue>> open(Fabric& fabric, const fi_eq_attr& attributes,
                                                  void* context);

  Fabric& fabric() const { return *fabric_; }
  const WaitObject& wait_object() const { return wait_; }

  // None of these throws: an event that finds no memory shows as FI_EOVERRUN.

  /// FI_CONNREQ (with its `info`), FI_CONNECTED or FI_SHUTDOWN.
  void post_connection(uint32_t event, ::fid& source, std::span<const std::byte> data = {},
                       OwnedInfo info = nullptr) noexcept;
  /// An fi_eq_entry, such as FI_JOIN_COMPLETE.
  void post(uint32_t event, ::fid& source, void* context, uint64_t data = 0) noexcept;
  /// The entry's context is the source's. With FI_WEFT_E_REJECTED, `rejection` is the err_data.
  void post_error(::fid& source, Error error, uint64_t data = 0,
                  std::span<const std::byte> rejection = {}) noexcept;
  /// The failure of a call that had a context of its own.
  void post_call_error(::fid& source, void* context, Error error, uint64_t data) noexcept;

  /// Drops the unread events of an object that is closing.
  void withdraw(const ::fid& source) noexcept;

  // The application's side.
  Result<ssize_t> read(uint32_t* event, std::span<std::byte> buffer, uint64_t flags);
  Result<ssize_t> read_blocking(uint32_t* event, std::span<std::byte> buffer, int timeout,
                                uint64_t flags);
  Result<ssize_t> read_error(fi_eq_err_entry& entry, uint64_t flags);
  Result<ssize_t> write(uint32_t event, std::span<const std::byte> entry, uint64_t flags);
  Result<> try_wait();

 private:
  /// More than any connection manager's private data.
  static constexpr size_t kErrorDataLimit = 256;

  struct Event {
    uint32_t type = 0;
    ::fid* source = nullptr;  // Null if the application wrote it.
    /// The entry as the application gets it, or an error's fi_eq_entry and then its rejection.
    std::vector<std::byte> bytes;
    size_t essential = 0;  // A shorter buffer is refused. Connection data is cut to fit.
    OwnedInfo info;
    Error error;
  };

  template <typename Entry>
  void append(Event event, const Entry& entry, std::span<const std::byte> data) noexcept;
  Result<ssize_t> take(uint32_t* event, std::span<std::byte> buffer, uint64_t flags);
  void pop();
  bool has_news() const { return !events_.empty() || overrun_; }

  Ref<Fabric> fabric_;
  bool writable_ = false;
  std::mutex mutex_;
  std::list<Event> events_;
  bool overrun_ = false;
  ErrorData<kErrorDataLimit> lent_data_;
  WaitObject wait_;
  DriverSet drivers_{wait_};
};

}  // namespace weft
