// UCX uses a device only if /dev/infiniband has a character device of its name. To the three calls
// that it asks with, /dev/null stands in.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "base.hpp"
#include "softnic.h"

// Other libraries' constructors make these calls, perhaps before a sanitizer has started.
#define UNSANITIZED __attribute__((no_sanitize("address", "thread", "undefined")))

namespace {

UNSANITIZED const char* redirect(const char* given) {
  const char* volatile path = given;  // Or the compiler trusts the headers that it is never null.
  const char* stem = "/dev/infiniband/softnic";
  const size_t size = std::strlen(stem);
  const bool ours = path != nullptr && std::strncmp(path, stem, size) == 0 && path[size] >= '0' &&
                    path[size] < '0' + SOFTNIC_MAX_DEVICES && path[size + 1] == '\0';
  return ours ? "/dev/null" : path;
}

}  // namespace

SOFTNIC_EXPORT UNSANITIZED int stat(const char* path, struct stat* status) noexcept {
  return fstatat(AT_FDCWD, redirect(path), status, 0);
}

/// What stat() is in programs built with glibc before 2.33.
SOFTNIC_EXPORT UNSANITIZED int __xstat(int, const char* path, struct stat* status) noexcept {
  return fstatat(AT_FDCWD, redirect(path), status, 0);
}

SOFTNIC_EXPORT UNSANITIZED int access(const char* path, int mode) noexcept {
  return faccessat(AT_FDCWD, redirect(path), mode, 0);
}
