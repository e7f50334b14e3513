#include "settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <string_view>
#include <vector>

#include "device.hpp"
#include "faults.hpp"

namespace softnic {
namespace {

using std::string_view;

constexpr string_view kPrefix = "WEFT_SOFTNIC_";
constexpr size_t kMaxFabricName = 32;  // Leaves room for the rest of a socket's name.
constexpr int64_t kHour = int64_t{3600} * 1000 * kMillisecond;

struct BadSetting {
  std::string reason;
};

struct NumberSetting {
  string_view name;
  Number& value;
  int64_t initial;
  int64_t maximum = initial;  // A limit can only shrink.
};

constexpr auto kNumbers = std::to_array<NumberSetting>({
    {"yield", settings.yield, 1},
    {"count", settings.count, 0, 1},
    {"hold", settings.hold, 0, 1},
    {"send_delay", settings.send_delay, 0, kHour},
    {"completion_delay", settings.completion_delay, 0, kHour},
    {"break_rate", settings.break_rate, 0, INT32_MAX},
    {"cm_delay", settings.cm_delay, 0, kHour},
    {"cm_timeout", settings.cm_timeout, kHour / 60, kHour},
    {"memlock", settings.memlock, INT64_MAX},
    {"max_qp", settings.max_qp, kQpSlots},
    {"max_qp_wr", settings.max_qp_wr, 32768},
    {"max_sge", settings.max_sge, kMaxSge},
    {"max_inline_data", settings.max_inline_data, 512},
    {"max_qp_rd_atom", settings.max_qp_rd_atom, 16},
    {"max_cq", settings.max_cq, 4096},
    {"max_cqe", settings.max_cqe, (1 << 22) - 1},
    {"max_mr", settings.max_mr, kRegionSlots},
    {"max_mr_size", settings.max_mr_size, INT64_MAX},
    {"max_pd", settings.max_pd, 1 << 20},
    {"max_ah", settings.max_ah, 1 << 20},
    {"max_srq", settings.max_srq, 4096},
    {"max_srq_wr", settings.max_srq_wr, 32768},
    {"max_srq_sge", settings.max_srq_sge, kMaxSge},
    {"max_msg_sz", settings.max_msg_sz, 1 << 30},
    {"max_mcast_qp_attach", settings.max_mcast_qp_attach, kMaxAttachments},
});

constexpr auto kCmEvents = std::to_array<string_view>(
    {"ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR", "CONNECT_REQUEST",
     "CONNECT_RESPONSE", "CONNECT_ERROR", "UNREACHABLE", "REJECTED", "ESTABLISHED", "DISCONNECTED",
     "DEVICE_REMOVAL", "MULTICAST_JOIN", "MULTICAST_ERROR", "ADDR_CHANGE", "TIMEWAIT_EXIT"});

void expect(bool condition, const std::string& what) {
  if (!condition) throw BadSetting{"expected " + what};
}

/// Removes and returns the text before the first separator.
string_view take(string_view& text, char separator = ':') {
  const string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), field.size() + 1));
  return field;
}

int64_t parse_number(string_view text, int64_t minimum = 0, int64_t maximum = INT64_MAX) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  expect(error == std::errc() && end == text.end() && number >= minimum && number <= maximum,
         "a number from " + std::to_string(minimum) + " to " + std::to_string(maximum));
  return number;
}

int parse_errno(string_view text) {
  for (int error = 1; error <= EHWPOISON; ++error) {
    const char* name = strerrorname_np(error);
    if (name != nullptr && text == name) return error;
  }
  throw BadSetting{"expected the name of an errno, such as ENOMEM"};
}

/// N, or N-M, or N- for all from the Nth on.
Countdown parse_countdown(string_view text) {
  const bool range = text.contains('-');
  const int64_t first = parse_number(take(text, '-'), 1);
  if (!range) return {first, first};
  return {first, text.empty() ? INT64_MAX : parse_number(text, first)};
}

bool can_fail(const std::string& verb) {
  // The last two count as ibv_reg_mr, whose macro chooses among the three.
  constexpr auto kInfallible = std::to_array<string_view>(
      {"ibv_ack_async_event", "ibv_ack_cq_events", "ibv_free_device_list", "ibv_get_device_guid",
       "ibv_get_device_index", "ibv_get_device_name", "ibv_is_fork_initialized",
       "ibv_query_qp_data_in_order", "rdma_destroy_ep", "rdma_destroy_event_channel",
       "rdma_destroy_qp", "rdma_destroy_srq", "rdma_free_devices", "rdma_freeaddrinfo",
       "rdma_get_dst_port", "rdma_get_src_port", "ibv_reg_mr_iova", "ibv_reg_mr_iova2"});
  constexpr auto kInline = std::to_array<string_view>(
      {"ibv_post_send", "ibv_post_recv", "ibv_post_srq_recv", "ibv_poll_cq", "ibv_req_notify_cq",
       "ibv_query_gid_ex", "ibv_query_gid_table"});
  if (std::ranges::count(kInline, verb) != 0) return true;
  if (!verb.starts_with("ibv_") && !verb.starts_with("rdma_")) return false;
  if (std::ranges::count(kInfallible, verb) != 0) return false;
  Dl_info theirs{};
  Dl_info ours{};
  return dladdr(dlsym(RTLD_DEFAULT, verb.c_str()), &theirs) != 0 && dladdr(&settings, &ours) != 0 &&
         theirs.dli_fbase == ours.dli_fbase;
}

void set_failures(string_view list) {
  std::vector<CallFault> faults;
  while (!list.empty()) {
    string_view entry = take(list, ',');
    const std::string verb(take(entry));
    expect(can_fail(verb), "VERB:N[:ERRNO], where VERB is a call such as ibv_reg_mr");
    const Countdown when = parse_countdown(take(entry));
    faults.push_back({verb, when, entry.empty() ? ENOMEM : parse_errno(entry)});
  }
  arm_call_faults(std::move(faults));
}

void set_break(string_view text) {
  if (text == "now") return Device::break_links();
  if (text.empty()) return arm_break({}, Break::kNo);
  const Countdown when = parse_countdown(take(text));
  expect(text == "before" || text == "after", "N:before, N:after or now");
  arm_break(when, text == "before" ? Break::kBefore : Break::kAfter);
}

void set_cm_drop(string_view text) {
  if (text.empty()) return arm_event_drop({}, {});
  const auto* event = std::ranges::find(kCmEvents, take(text));
  expect(event != kCmEvents.end(), "EVENT:N, where EVENT is a name such as ESTABLISHED");
  arm_event_drop(parse_countdown(text), static_cast<rdma_cm_event_type>(event - kCmEvents.begin()));
}

void apply(string_view name, string_view value) {
  const auto* number = std::ranges::find(kNumbers, name, &NumberSetting::name);
  if (number != kNumbers.end()) {
    const std::lock_guard lock(control());  // Orders what the caller did before any retry.
    number->value = parse_number(value, 0, number->maximum);
  } else if (name == "seed") {
    seed_faults(parse_number(value));
  } else if (name == "fail") {
    set_failures(value);
  } else if (name == "break") {
    set_break(value);
  } else if (name == "cm_drop") {
    set_cm_drop(value);
  } else if (name == "port") {
    expect(value == "up" || value == "down", "up or down");
    Device::set_port_down(value == "down");
  } else if (name == "removed") {
    Device::set_removed(parse_number(value, 0, 1) != 0);
  } else {
    throw BadSetting{"no such setting; see weft-softnic(7)"};
  }
  refresh_instrumentation();
}

/// Returns false after saying what is wrong.
bool try_apply(string_view label, string_view name, string_view value) {
  try {
    apply(name, value);
    return true;
  } catch (const BadSetting& bad) {
    say(std::string(label) + "=" + std::string(value) + ": " + bad.reason);
    return false;
  }
}

bool apply_defaults_and_environment() {
  for (const NumberSetting& number : kNumbers) number.value = number.initial;
  for (const char* name : {"fail", "break", "cm_drop"}) apply(name, "");
  apply("seed", "1");
  apply("removed", "0");
  apply("port", "up");

  bool good = fabric_name().size() <= kMaxFabricName;
  if (!good)
    say("WEFT_SOFTNIC_FABRIC: expected at most " + std::to_string(kMaxFabricName) + " bytes");
  for (char** entry = environ; *entry != nullptr; ++entry) {
    string_view value = *entry;
    if (!value.starts_with(kPrefix)) continue;
    const string_view variable = take(value, '=');
    std::string name(variable.substr(kPrefix.size()));
    for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
    if (name != "fabric" && !value.empty()) good &= try_apply(variable, name, value);
  }
  return good;
}

bool settings_are_good() {
  static const bool good = apply_defaults_and_environment();
  return good;
}

int set(const char* name, const char* value) {
  if (name == nullptr || value == nullptr) return EINVAL;
  return settings_are_good() && try_apply(name, name, value) ? 0 : EINVAL;
}

void reset() {
  if (settings_are_good()) apply_defaults_and_environment();
  reset_counters();
}

}  // namespace

void load_settings() { require(settings_are_good()); }

std::string fabric_name() {
  const char* name = std::getenv("WEFT_SOFTNIC_FABRIC");
  return name != nullptr ? name : "";
}

SOFTNIC_EXPORT const softnic_controls weft_softnic_controls{set, reset, read_counters};

}  // namespace softnic
