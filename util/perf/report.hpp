// Prints the figures as they come, as a table, CSV or JSON, and the progress between them.
#pragma once

#include <optional>
#include <string>

#include "plan.hpp"

namespace weft::perf {

struct Row {
  Workload workload;
  size_t size = 0;
  std::optional<double> median_us;
  std::optional<double> p99_us;
  std::optional<double> per_second;
};

class Report {
 public:
  Report(Format format, bool shows_progress) : format_(format), shows_progress_(shows_progress) {}

  void add(const Row& row);
  /// Completes the output, so that it parses even after a failure.
  void finish();

  // These two go to standard error.
  void progress(const std::string& text);
  void complain(const std::string& text);

 private:
  void begin();
  void clear_progress();

  Format format_;
  bool shows_progress_;
  bool begun_ = false;
  size_t progress_width_ = 0;
};

}  // namespace weft::perf
