#include "host.hpp"

#include <rdma/fabric.h>
#include <rdma/fi_ext.h>

#include <cstring>

#include "base/log.hpp"
#include "base/resolve.hpp"
#include "plan.hpp"

namespace weft::perf {
namespace {

auto parse_host(const std::string& host, const char* service) {
  return resolve_all(host.c_str(), service, AF_UNSPEC, false, false);
}

/// The parser tells only the log what is wrong, so this repeats the call and listens there.
std::string complaint_about(const std::string& host) {
  static std::string complaint;
  complaint = "can't resolve '" + host + "'";
  static fi_ops_log listener = {
      .size = sizeof listener,
      .enabled = [](const fi_provider* source, fi_log_level, fi_log_subsys, uint64_t) -> int {
        return source == &weft::provider;
      },
      .log = [](const fi_provider*, fi_log_level, fi_log_subsys, const char*, int,
                const char* line) { complaint.assign(line, std::strcspn(line, "\n")); }};
  static fid_logging logging = {.ops = &listener};
  if (fi_import_log(FI_VERSION(1, 17), 0, &logging) == 0) {
    (void)parse_host(host, nullptr);
    fi_close(&logging.fid);
  }
  return complaint;
}

}  // namespace

std::vector<Address> addresses_of(const std::string& host, uint16_t port) {
  const auto as_written = parse_host(host, nullptr);
  if (!as_written) throw Failure(complaint_about(host));
  if (port == 0 || as_written->front().port() != 0) return *as_written;
  // The parser refuses a second port, so a host that ends in ":0" keeps that.
  return parse_host(host, std::to_string(port).c_str()).value_or(*as_written);
}

}  // namespace weft::perf
