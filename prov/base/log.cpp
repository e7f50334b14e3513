#include "base/log.hpp"

#include <cerrno>

#include "base/text.hpp"

namespace weft {

constinit fi_provider provider = {.version = FI_VERSION(0, 1), .name = "weft"};

void log_line(fi_log_level level, const char* function, int line, const char* pattern, ...) {
  const int saved_errno = errno;
  va_list arguments;
  va_start(arguments, pattern);
  fi_log(&provider, level, FI_LOG_CORE, function, line, "%s\n",
         Text::format_list(pattern, arguments).c_str());
  va_end(arguments);
  errno = saved_errno;
}

}  // namespace weft
