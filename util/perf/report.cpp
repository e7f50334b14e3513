#include "report.hpp"

#include <cstdio>
#include <utility>

namespace weft::perf {
namespace {

struct Column {
  const char* key;
  const char* heading;
  int width;  // Negative for text, which is aligned left.
};

constexpr std::array kColumns{
    Column{"provider", "provider", -14},
    Column{"endpoint", "ep", -3},
    Column{"operation", "operation", -9},
    Column{"buffers", "buffers", -12},
    Column{"bytes", "bytes", 10},
    Column{"median_us", "median us", 10},
    Column{"p99_us", "99% us", 10},
    Column{"per_second", "per second", 11},
    Column{"megabytes_per_second", "MB/s", 10},
};

using Cells = std::array<std::string, kColumns.size()>;  // Empty where nothing was measured.

std::string fixed(std::optional<double> value, int decimals) {
  if (!value) return "";
  char text[64];
  std::snprintf(text, sizeof text, "%.*f", decimals, *value);
  return text;
}

Cells cells_of(const Row& row) {
  std::optional<double> megabytes;
  if (row.per_second) megabytes = *row.per_second * double(row.size) / 1e6;
  return {row.workload.provider,
          name_of(row.workload.endpoint),
          name_of(row.workload.operation),
          row.workload.registered ? "registered" : "unregistered",
          std::to_string(row.size),
          fixed(row.median_us, 3),
          fixed(row.p99_us, 3),
          fixed(row.per_second, 1),
          fixed(megabytes, 2)};
}

std::string csv_field(const std::string& text) {
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

std::string json_string(const std::string& text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    char escape[8];
    std::snprintf(escape, sizeof escape, "\\u%04x", uint8_t(letter));
    const bool special = uint8_t(letter) < ' ' || letter == '"' || letter == '\\';
    special ? quoted += escape : quoted += letter;
  }
  return quoted + '"';
}

void print(Format format, const Cells& cells) {
  for (size_t i = 0; i < cells.size(); ++i) {
    const Column& column = kColumns.at(i);
    const std::string& cell = cells.at(i);
    if (format == Format::kTable) {
      std::printf("%s%*s", i == 0 ? "" : " ", column.width, cell.empty() ? "-" : cell.c_str());
    } else if (format == Format::kCsv) {
      std::printf("%s%s", i == 0 ? "" : ",", csv_field(cell).c_str());
    } else {
      const std::string value = column.width < 0 ? json_string(cell) : cell.empty() ? "null" : cell;
      std::printf("%s\"%s\": %s", i == 0 ? "  {" : ", ", column.key, value.c_str());
    }
  }
  std::fputs(format == Format::kJson ? "}" : "\n", stdout);
}

}  // namespace

void Report::begin() {
  begun_ = true;
  if (format_ == Format::kJson) {
    std::puts("[");
    return;
  }
  Cells headings;
  for (size_t i = 0; i < headings.size(); ++i) {
    headings.at(i) = format_ == Format::kTable ? kColumns.at(i).heading : kColumns.at(i).key;
  }
  print(format_, headings);
}

void Report::add(const Row& row) {
  clear_progress();
  if (begun_ && format_ == Format::kJson) std::puts(",");
  if (!begun_) begin();
  print(format_, cells_of(row));
  if (std::fflush(stdout) != 0) throw system_failure("writing the results");
}

void Report::finish() {
  clear_progress();
  if (!begun_ && format_ != Format::kTable) begin();
  if (format_ == Format::kJson) std::puts("\n]");
  std::fflush(stdout);
}

void Report::progress(const std::string& text) {
  if (!shows_progress_) return;
  clear_progress();
  std::fputs(text.c_str(), stderr);
  progress_width_ = text.size();
}

void Report::complain(const std::string& text) {
  clear_progress();
  std::fprintf(stderr, "weft-perf: %s\n", text.c_str());
}

// Backspaces, unlike a carriage return, spare a line of JSON that still awaits its comma.
void Report::clear_progress() {
  const size_t width = std::exchange(progress_width_, 0);
  for (const char filler : {'\b', ' ', '\b'})
    std::fputs(std::string(width, filler).c_str(), stderr);
}

}  // namespace weft::perf
