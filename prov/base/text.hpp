// A short string that is built without allocating, for log lines and error sentences.
#pragma once

#include <cstdarg>
#include <cstdio>

namespace weft {

class Text {
 public:
  /// Formats as printf does, and cuts what doesn't fit.
  [[gnu::format(printf, 1, 2)]] static Text format(const char* pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    const Text text = format_list(pattern, arguments);
    va_end(arguments);
    return text;
  }

  [[gnu::format(printf, 1, 0)]] static Text format_list(const char* pattern, va_list arguments) {
    Text text;
    vsnprintf(text.characters_, sizeof text.characters_, pattern, arguments);
    return text;
  }

  const char* c_str() const { return characters_; }

 private:
  char characters_[320] = "";
};

}  // namespace weft
