// The outcome of one check.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace weft::tool {

enum class Severity : uint8_t {
  kOk,
  kWarning,  ///< weft runs, but slower, or not on every port.
  kError,    ///< weft can't run, or a test failed.
};

struct Finding {
  const char* check;  ///< A name for scripts, which weft-info(1) lists.
  Severity severity;
  std::string text;
  std::string mend;  ///< Empty with kOk.
};

using Findings = std::vector<Finding>;

}  // namespace weft::tool
