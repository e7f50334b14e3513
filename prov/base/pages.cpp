#include "base/pages.hpp"

#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace weft {
namespace {

/// The kernel honours CAP_IPC_LOCK only outside user namespaces.
bool may_pin_without_limit() {
  constexpr ino_t kInitialUserNamespace = 0xeffffffd;
  __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {};
  if (syscall(SYS_capget, &header, sets) != 0) return false;
  if ((sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK)) == 0) return false;
  struct stat users = {};
  return stat("/proc/self/ns/user", &users) != 0 || users.st_ino == kInitialUserNamespace;
}

}  // namespace

Range Range::pages() const {
  const auto offset_mask = static_cast<uintptr_t>(getpagesize()) - 1;
  return {begin & ~offset_mask, (end + offset_mask) & ~offset_mask};
}

Pages::~Pages() {
  if (range_.size() != 0) munmap(bytes(), range_.size());
}

Result<Pages> Pages::map(size_t length) {
  void* address = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) return fail(FI_WEFT_E_NO_MEMORY);
  Pages pages;
  pages.range_ = Range::of(address, length).pages();
  // With MADV_DONTFORK a child would have a hole here, fill it, and lose that to our destructor.
  if (madvise(address, length, MADV_WIPEONFORK) != 0) madvise(address, length, MADV_DONTFORK);
  return pages;
}

bool Pages::move_onto(Pages& other) {
  if (mremap(bytes(), range_.size(), other.range_.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
             other.bytes()) == MAP_FAILED)
    return false;
  range_ = {};
  return true;
}

std::optional<size_t> lock_limit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return {};
  if (may_pin_without_limit()) return {};
  return limit.rlim_cur;
}

}  // namespace weft
