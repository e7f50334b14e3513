#include "host.hpp"

#include <link.h>
#include <rdma/fabric.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string_view>

#include "base/pages.hpp"

namespace weft::tool {
namespace {

Value distribution() {
  constexpr std::string_view kKey = "PRETTY_NAME=";
  std::ifstream file("/etc/os-release");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(kKey)) continue;
    std::erase(line, '"');
    return line.substr(kKey.size());
  }
  return {};
}

/// rdma-core has no call that gives its version, but the names of its files end in it.
Value rdma_libraries() {
  std::vector<Value> names;
  const auto add = [](dl_phdr_info* library, size_t /*size*/, void* list) {
    std::error_code ignored;
    const std::string name = std::filesystem::canonical(library->dlpi_name, ignored).filename();
    if (name.starts_with("libibverbs") || name.starts_with("librdmacm") ||
        name.starts_with("libweft-softnic"))
      static_cast<std::vector<Value>*>(list)->emplace_back(name);
    return 0;
  };
  dl_iterate_phdr(add, &names);
  return Value::list(std::move(names));
}

/// Only those that bear on weft, since the report is meant to be published.
Value variables() {
  constexpr std::string_view kPrefixes[] = {"FI_WEFT_", "FI_PROVIDER=", "RDMAV_", "WEFT_SOFTNIC_"};
  std::vector<std::string> found;
  for (char** next = environ; *next != nullptr; ++next) {
    const std::string_view variable = *next;
    if (std::ranges::any_of(kPrefixes, [&](auto prefix) { return variable.starts_with(prefix); }))
      found.emplace_back(variable);
  }
  std::ranges::sort(found);
  return Value::list({found.begin(), found.end()});
}

}  // namespace

Value describe_host() {
  utsname system = {};
  uname(&system);
  const uint32_t version = fi_version();
  const std::optional<size_t> limit = lock_limit();
  return Value::record({
      {"package", "weft " PACKAGE_VERSION},
      {"libfabric", Text::format("%u.%u", FI_MAJOR(version), FI_MINOR(version)).c_str()},
      {"libraries", rdma_libraries()},
      {"distribution", distribution()},
      {"kernel", std::string(system.release)},
      {"machine", std::string(system.machine)},
      {"page_size", getpagesize()},
      {"lock_limit", limit ? Value(*limit) : Value("unlimited")},
      {"settings", variables()},
  });
}

}  // namespace weft::tool
