#include "base/log.hpp"

#include <cerrno>
#include <cstdarg>
#include <cstdio>

namespace weft {

constinit fi_provider provider = {.version = FI_VERSION(0, 1), .name = "weft"};

void log_line(fi_log_level level, const char* function, int line, const char* pattern, ...) {
  const int saved_errno = errno;
  char text[1024];  // As much as libfabric takes, which is more than a Text holds.
  va_list arguments;
  va_start(arguments, pattern);
  vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  fi_log(&provider, level, FI_LOG_CORE, function, line, "%s\n", text);
  errno = saved_errno;
}

}  // namespace weft
