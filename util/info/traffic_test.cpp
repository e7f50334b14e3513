#include "traffic_test.hpp"

#include <sys/mman.h>

#include <cinttypes>
#include <cstdlib>
#include <thread>

#include "base/settings.hpp"
#include "dialogue.hpp"

namespace weft::tool {
namespace {

using std::string;

/// Past the inline limit of any device.
constexpr size_t kShortLimit = 300;
constexpr size_t kLongestMessage = (size_t{4} << 20) + 5;
constexpr size_t kLongestRegistered = Station::kRegisteredSize - 1000;
constexpr size_t kRmaLengths[] = {1, 8, 33, 200, 4097, 65'537, kLongestRegistered};

/// Each step returns what it has shown.
class Steps {
 public:
  explicit Steps(Station& station) : station_(station), leader_(station) {}

  string short_messages() {
    for (size_t length = 0; length <= kShortLimit; ++length)
      leader_.exchange({.length = length, .is_injected = length % 2 == 0});
    return Text::format("messages of every size up to %zu bytes", kShortLimit).c_str();
  }

  string buffered_messages() {
    const size_t buffer = settings_.buffer_size;
    for (const size_t length : {station_.inject_size(), buffer - 1, buffer, buffer + 1,
                                3 * buffer + 7, settings_.eager_limit})
      leader_.exchange({.length = length, .is_injected = true});
    return Text::format("buffered messages of up to %zu bytes", settings_.eager_limit).c_str();
  }

  string rendezvous() {
    const size_t longest = std::max(kLongestMessage, settings_.eager_limit + 1);
    for (const size_t length : {settings_.eager_limit + 1, longest})
      leader_.exchange({.length = length});
    leader_.exchange({.length = kLongestRegistered, .is_registered = true});
    return Text::format("rendezvous of up to %zu bytes, and from a region", longest).c_str();
  }

  /// A stale registration would move the bytes of the old pages.
  string changed_pages() {
    const Station::Buffers buffers = station_.buffers(false);
    for (int round = 0; round < 4; ++round) {
      for (const auto& buffer : {buffers.incoming, buffers.outgoing}) {
        if (round % 2 == 0) madvise(buffer.data(), buffer.size(), MADV_DONTNEED);
      }
      leader_.exchange({.length = settings_.eager_limit + 1});
    }
    return "buffers whose pages were replaced between messages";
  }

  string burst() {
    constexpr size_t kCount = 1000;
    leader_.exchange({.length = 16'000, .count = kCount, .is_injected = true});
    return Text::format("%zu messages at once, in order", kCount).c_str();
  }

  string writes() { return rma(&Leader::write, "writes"); }
  string reads() { return rma(&Leader::read, "reads"); }

  string atomics() {
    leader_.count_atomically(20);
    return "atomic sums, fetches and swaps";
  }

  string repair() {
    constexpr uint64_t kBreaks = 3;
    const uint64_t replays = station_.statistics().replays;
    for (uint64_t round = 0; round < kBreaks; ++round) {
      const uint64_t reconnects = station_.statistics().reconnects;
      leader_.exchange({.length = 200'000, .count = 48, .breaks_link = true});
      if (station_.statistics().reconnects == reconnects)
        throw Trouble{"a refused read didn't break the link, so no repair was tested"};
    }
    return Text::format("%" PRIu64 " repairs of a link that a refused read broke, with %" PRIu64
                        " requests replayed",
                        kBreaks, station_.statistics().replays - replays)
        .c_str();
  }

  void leave() { leader_.leave(); }

 private:
  string rma(void (Leader::*transfer)(size_t, bool), const char* name) {
    for (const size_t length : kRmaLengths) {
      for (const bool is_registered : {false, true}) (leader_.*transfer)(length, is_registered);
    }
    return Text::format("RDMA %s of up to %zu bytes, with and without a descriptor", name,
                        kLongestRegistered)
        .c_str();
  }

  Settings settings_ = Settings::load();
  Station& station_;
  Leader leader_;
};

struct Step {
  const char* check;
  string (Steps::*run)();
};

constexpr Step kSteps[] = {
    {"short", &Steps::short_messages},
    {"buffered", &Steps::buffered_messages},
    {"rendezvous", &Steps::rendezvous},
    {"changed_pages", &Steps::changed_pages},
    {"burst", &Steps::burst},
    {"write", &Steps::writes},
    {"read", &Steps::reads},
    {"atomic", &Steps::atomics},
    {"repair", &Steps::repair},
};

Value describe(const fi_weft_statistics& counts, const char* port) {
  std::vector<Value> rails;
  for (const fi_weft_rail& rail : std::span(counts.rails, counts.rail_count))
    rails.push_back(Value::record({{"name", rail.name}, {"bytes", rail.bytes}}));
  return Value::record({{"traffic", string("traffic over ") + port},
                        {"sent_inline", counts.sent_inline.messages},
                        {"sent_buffered", counts.sent_buffered.messages},
                        {"sent_rendezvous", counts.sent_rendezvous.messages},
                        {"written", counts.written.messages},
                        {"read", counts.read.messages},
                        {"atomic", counts.atomic.messages},
                        {"cache_hits", counts.cache_hits},
                        {"cache_misses", counts.cache_misses},
                        {"reconnects", counts.reconnects},
                        {"replays", counts.replays},
                        {"shm_sent", counts.shm_sent.messages},
                        {"failovers", counts.failovers},
                        {"rails", Value::list(std::move(rails))}});
}

class Test {
 public:
  Test(const Options& options, Findings& findings) : options_(options), findings_(findings) {}

  std::optional<Value> run() {
    try {
      begin("endpoint");
      info_ = find_endpoint(options_, *Station::hints());
      station_ = std::make_unique<Station>(*info_, options_.timeout);
      pass(string("an RDM endpoint on ") + info_->domain_attr->name);
      options_.listen ? listen() : options_.connect ? call() : run_alone();
    } catch (const Trouble& trouble) {
      fail(trouble);
    }
    if (!station_) return std::nullopt;
    return describe(station_->statistics(), info_->domain_attr->name);
  }

 private:
  // Each host leads once, the caller first.
  void listen() {
    announce(station_->endpoint()->fid);
    serve(kForever);
    lead();
  }

  void call() {
    station_->set_peer(*Address::from(info_->dest_addr));
    lead();
    serve(options_.timeout);
  }

  void run_alone() {
    begin("endpoint");
    auto other = std::make_unique<Station>(*info_, options_.timeout);
    station_->set_peer(address_of(other->endpoint()->fid));
    std::optional<Trouble> others_trouble;
    std::jthread follower([&](const std::stop_token& stop) {
      const std::unique_ptr<Station> station = std::move(other);
      try {
        station->obey(stop);
        follow(*station, kForever);
      } catch (const Trouble& trouble) {
        if (!stop.stop_requested()) others_trouble = trouble;
      }
    });
    try {
      lead();
    } catch (const Trouble& trouble) {
      fail(trouble);
    }
    follower = {};
    begin("peer");
    if (others_trouble) fail(*others_trouble);
  }

  void lead() {
    begin("connection",
          string("Run `weft-info --test --listen` at that address. ") + kCheckNetwork);
    Steps steps(*station_);
    pass(string("to ") + station_->peer().text().c_str());
    for (const Step& step : kSteps) {
      begin(step.check, step.run == &Steps::buffered_messages ? kCheckMtu : kReportIt);
      pass((steps.*step.run)());
    }
    steps.leave();
  }

  void serve(Milliseconds patience) {
    begin("peer", "See the other host's report.");
    follow(*station_, patience);
    findings_.push_back({check_, Severity::kOk, "peer: its own steps passed at this end"});
  }

  /// `mend` is for trouble that has none of its own.
  void begin(const char* check, string mend = kReportIt) {
    check_ = check;
    mend_ = std::move(mend);
    start_ = now();
  }

  void pass(const string& text) {
    findings_.push_back({check_, Severity::kOk,
                         check_ + (": " + text) + " (" + std::to_string(now() - start_) + " ms)"});
  }

  void fail(const Trouble& trouble) {
    findings_.push_back({check_, Severity::kError, check_ + (": " + trouble.text),
                         trouble.mend.empty() ? mend_ : trouble.mend});
  }

  const Options& options_;
  Findings& findings_;
  const char* check_ = nullptr;
  string mend_;
  Milliseconds start_ = 0;
  OwnedInfo info_;
  std::unique_ptr<Station> station_;
};

}  // namespace

std::optional<Value> test_traffic(const Options& options, Findings& findings) {
  // Or closing would wait for ever for a peer that has stalled.
  setenv("FI_WEFT_LINGER", (std::to_string(options.timeout) + "ms").c_str(), 0);
  setenv("FI_WEFT_SHM", "0", 1);  // The test is of the device, even if both ends are on this host.
  return Test(options, findings).run();
}

}  // namespace weft::tool
