#include "base/userfault.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/log.hpp"

namespace weft {
namespace {

uffdio_range to_kernel(Range pages) { return {.start = pages.begin, .len = pages.size()}; }

/// Before Linux 5.15 one flag stood for all unread changes, and the first to be read cleared it.
/// A feature of 5.18 shows the vendor kernels that have newer code under an older number.
bool counts_unread_changes(const uffdio_api& offered) {
  utsname system = {};
  return (offered.features & UFFD_FEATURE_EXACT_ADDRESS) != 0 ||
         (uname(&system) == 0 && strverscmp(system.release, "5.15") >= 0);
}

Failure unavailable(const char* step, int error_number) {
  WEFT_INFO("no registration cache: %s: %s", step, fi_strerror(error_number));
  return fail(FI_WEFT_E_SYSTEM, error_number);
}

}  // namespace

Result<Userfault> Userfault::open() {
  // An ordinary user may have the descriptor only with UFFD_USER_MODE_ONLY.
  const long number = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
  if (number < 0) return unavailable("userfaultfd", errno);
  Userfault opened;
  opened.descriptor_ = WEFT_TRY(Descriptor::adopt(static_cast<int>(number)));

  uffdio_api api = {
      .api = UFFD_API,
      .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_REMOVE};
  if (ioctl(opened.descriptor_.get(), UFFDIO_API, &api) != 0) {
    return unavailable("userfaultfd's events", errno);
  }
  if (!counts_unread_changes(api)) return unavailable("Linux older than 5.15", ENOSYS);

  opened.probe_ = WEFT_TRY(Pages::map(1));
  if (!opened.watch(opened.probe_.range()) || !opened.is_quiet()) {
    return unavailable("userfaultfd's write-protect mode", errno);
  }
  return opened;
}

bool Userfault::watch(Range pages) const {
  uffdio_register request = {.range = to_kernel(pages), .mode = UFFDIO_REGISTER_MODE_WP};
  return ioctl(descriptor_.get(), UFFDIO_REGISTER, &request) == 0;
}

void Userfault::unwatch(Range pages) const {
  uffdio_range range = to_kernel(pages);
  ioctl(descriptor_.get(), UFFDIO_UNREGISTER, &range);
}

bool Userfault::wait() const {
  pollfd watched = {.fd = descriptor_.get(), .events = POLLIN};
  poll(&watched, 1, -1);
  return (watched.revents & POLLNVAL) == 0;
}

std::optional<Userfault::Change> Userfault::read() const {
  uffd_msg message = {};
  if (::read(descriptor_.get(), &message, sizeof message) != sizeof message) return std::nullopt;
  if (message.event == UFFD_EVENT_REMAP) {
    const auto from = static_cast<uintptr_t>(message.arg.remap.from);
    return Change{{from, from + static_cast<size_t>(message.arg.remap.len)}, true};
  }
  const Range range = {static_cast<uintptr_t>(message.arg.remove.start),
                       static_cast<uintptr_t>(message.arg.remove.end)};
  return Change{range, message.event == UFFD_EVENT_UNMAP};
}

// The kernel counts a change from before it frees the address until its event has been read, and
// meanwhile refuses this call for any page. So we ask about an untouched page of our own: asking
// about the application's would split its huge page, and on some kernels make it fault.
bool Userfault::is_quiet() const {
  uffdio_writeprotect request = {.range = to_kernel(probe_.range()),
                                 .mode = UFFDIO_WRITEPROTECT_MODE_DONTWAKE};
  return ioctl(descriptor_.get(), UFFDIO_WRITEPROTECT, &request) == 0;
}

}  // namespace weft
