// weft's only way to say anything: libfabric's log. Whoever detects a fault logs it, once.
#pragma once

#include <rdma/fabric.h>
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

namespace weft {

/// Our identity in libfabric's log and settings. abi/ fills in the entry points.
extern fi_provider provider;

[[gnu::cold, gnu::format(printf, 4, 5)]] void log_line(fi_log_level level, const char* function,
                                                       int line, const char* pattern, ...);

}  // namespace weft

// Macros, so that the arguments cost nothing while the level is off.
#define WEFT_LOG(level, ...)                                                  \
  (fi_log_enabled(&::weft::provider, level, FI_LOG_CORE)                      \
       ? ::weft::log_line(level, __builtin_FUNCTION(), __LINE__, __VA_ARGS__) \
       : void())
#define WEFT_WARN(...) WEFT_LOG(FI_LOG_WARN, __VA_ARGS__)
#define WEFT_INFO(...) WEFT_LOG(FI_LOG_INFO, __VA_ARGS__)
