// The limit on open descriptors, for programs with a thousand endpoints.
#pragma once

#include <sys/resource.h>

/// Sets the soft limit to 65,536, or to the hard limit if that is lower. It goes no higher because
/// valgrind keeps its own descriptors just under the limit. Returns 0, or -1 with errno.
static inline int allow_many_descriptors(void) {
  const rlim_t many = 1 << 16;
  struct rlimit limit;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return -1;
  limit.rlim_cur = limit.rlim_max < many ? limit.rlim_max : many;
  return setrlimit(RLIMIT_NOFILE, &limit);
}
