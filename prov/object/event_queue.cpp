#include "object/event_queue.hpp"

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "base/log.hpp"

namespace weft {
namespace {

/// fi_eq_cm_entry without its flexible array.
struct ConnectionEntry {
  fid_t source;
  fi_info* info;
};
static_assert(sizeof(ConnectionEntry) == offsetof(fi_eq_cm_entry, data));

Result<> check_read_flags(uint64_t flags) {
  if ((flags & ~FI_PEEK) != 0) return refuse(FI_EBADFLAGS, "an EQ read takes no flag but FI_PEEK");
  return {};
}

}  // namespace

Result<std::unique_ptr<EventQueue>> EventQueue::open(Fabric& fabric, const fi_eq_attr& attributes,
                                                     void* context) {
  if (const uint64_t unknown = attributes.flags & ~(FI_WRITE | FI_AFFINITY))
    return refuse(FI_EBADFLAGS, "an EQ has no flags %#" PRIx64, unknown);
  auto queue = std::make_unique<EventQueue>();
  queue->fid = {.fclass = FI_CLASS_EQ, .context = context};
  queue->fabric_ = Ref(fabric);
  queue->writable_ = (attributes.flags & FI_WRITE) != 0;
  WEFT_TRY(queue->wait_.open(attributes.wait_obj));
  return queue;
}

template <typename Entry>
void EventQueue::append(Event event, const Entry& entry, std::span<const std::byte> data) noexcept {
  const std::lock_guard lock(mutex_);
  if (overrun_) return;
  try {
    event.essential = sizeof entry;
    event.bytes.resize(sizeof entry + data.size());
    std::memcpy(event.bytes.data(), &entry, sizeof entry);
    std::ranges::copy(data, event.bytes.begin() + sizeof entry);
    events_.push_back(std::move(event));
  } catch (const std::bad_alloc&) {
    WEFT_WARN("no memory for an event: the EQ has overrun");
    overrun_ = true;
  }
  wait_.wake();
}

void EventQueue::post_connection(uint32_t event, ::fid& source, std::span<const std::byte> data,
                                 OwnedInfo info) noexcept {
  const ConnectionEntry entry = {&source, info.get()};
  append({.type = event, .source = &source, .info = std::move(info)}, entry, data);
}

void EventQueue::post(uint32_t event, ::fid& source, void* context, uint64_t data) noexcept {
  append({.type = event, .source = &source}, fi_eq_entry{&source, context, data}, {});
}

void EventQueue::post_error(::fid& source, Error error, uint64_t data,
                            std::span<const std::byte> rejection) noexcept {
  append({.source = &source, .error = error}, fi_eq_entry{&source, source.context, data},
         rejection);
}

void EventQueue::post_call_error(::fid& source, void* context, Error error,
                                 uint64_t data) noexcept {
  append({.source = &source, .error = error}, fi_eq_entry{&source, context, data}, {});
}

void EventQueue::withdraw(const ::fid& source) noexcept {
  const std::lock_guard lock(mutex_);
  events_.remove_if([&](const Event& event) { return event.source == &source; });
}

Result<ssize_t> EventQueue::read(uint32_t* event, std::span<std::byte> buffer, uint64_t flags) {
  WEFT_TRY(check_read_flags(flags));
  const std::lock_guard lock(mutex_);
  return take(event, buffer, flags);
}

Result<ssize_t> EventQueue::read_blocking(uint32_t* event, std::span<std::byte> buffer, int timeout,
                                          uint64_t flags) {
  WEFT_TRY(check_read_flags(flags));
  if (!wait_.allows_blocking()) return invalid("fi_eq_sread needs an EQ with a wait object");
  std::unique_lock lock(mutex_);
  (void)WEFT_TRY(drivers_.wait_until(lock, timeout, [this] { return has_news(); }));
  return take(event, buffer, flags);
}

Result<ssize_t> EventQueue::take(uint32_t* event, std::span<std::byte> buffer, uint64_t flags) {
  if (!has_news()) return would_block();
  if (events_.empty() || events_.front().error) return fail(Error::refusal(FI_EAVAIL));

  Event& first = events_.front();
  if (buffer.size() < first.essential) {
    return refuse(FI_ETOOSMALL, "the event needs %zu bytes, and the buffer has %zu",
                  first.essential, buffer.size());
  }
  if (event != nullptr) *event = first.type;
  const size_t length = std::min(buffer.size(), first.bytes.size());
  std::copy_n(first.bytes.begin(), length, buffer.begin());
  if ((flags & FI_PEEK) == 0) {
    std::ignore = first.info.release();  // It is the application's now.
    pop();
  }
  return static_cast<ssize_t>(length);
}

Result<ssize_t> EventQueue::read_error(fi_eq_err_entry& entry, uint64_t flags) {
  WEFT_TRY(check_read_flags(flags));
  const std::lock_guard lock(mutex_);
  fi_eq_entry head = {.fid = &fid, .context = fid.context};
  Error error(FI_WEFT_E_CQ_OVERRUN);
  if (events_.empty()) {
    if (!overrun_) return would_block();
    lent_data_ = {error, {}};
  } else {
    const Event& first = events_.front();
    if (!first.error) return would_block();
    error = first.error;
    std::memcpy(&head, first.bytes.data(), sizeof head);
    lent_data_ = {error, std::span(first.bytes).subspan(sizeof head)};
    if ((flags & FI_PEEK) == 0) pop();
  }
  entry.fid = head.fid;
  entry.context = head.context;
  entry.data = head.data;
  entry.err = error.fi_errno();
  entry.prov_errno = error.code();
  lent_data_.deliver(entry, fabric_->version());
  return sizeof entry;
}

void EventQueue::pop() {
  events_.pop_front();
  // So the descriptor is readable just while there are events, even without fi_trywait.
  if (!has_news() && wait_.has_descriptor()) std::ignore = wait_.arm();
}

Result<ssize_t> EventQueue::write(uint32_t event, std::span<const std::byte> entry,
                                  uint64_t flags) {
  if (!writable_) return invalid("fi_eq_write needs an EQ opened with FI_WRITE");
  if (flags != 0) return refuse(FI_EBADFLAGS, "fi_eq_write takes no flags");
  Event written = {.type = event, .bytes = {entry.begin(), entry.end()}, .essential = entry.size()};
  const std::lock_guard lock(mutex_);
  if (overrun_) return refuse(FI_EOVERRUN, "the EQ has overrun");
  events_.push_back(std::move(written));
  wait_.wake();
  return static_cast<ssize_t>(entry.size());
}

Result<> EventQueue::try_wait() {
  const std::lock_guard lock(mutex_);
  if (wait_.has_descriptor() && has_news()) return would_block();
  return wait_.arm();
}

}  // namespace weft
