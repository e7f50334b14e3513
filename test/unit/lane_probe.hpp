// A lane's user that sends what a test tells it to, and records all that the lane does.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "transport/lane.hpp"

extern "C" {
#include "../api/support/harness.h"
#include "../api/support/node.h"
#include "../api/support/wait.h"
}
// These macros of cmocka hide names of weft.
#undef fail
#undef skip

namespace weft::test {

using Buffer = std::vector<std::byte>;

/// Makes a T that is deleted when the test ends.
template <typename T, typename... Arguments>
T& make(Arguments&&... arguments) {
  T* object = new T(std::forward<Arguments>(arguments)...);
  defer([](void* made) { delete static_cast<T*>(made); }, object);
  return *object;
}

template <typename T>
T must(Result<T> result) {
  if (!result) FAIL("%s", result.error().sentence().c_str());
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

inline Buffer patterned(size_t length, uint64_t seed) {
  Buffer bytes(length);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(next_random(&seed));
  return bytes;
}

/// Follows one request through the lane.
struct Ticket : transport::Tracker {
  Ticket() : Tracker() {}
  transport::Delivery at(transport::Level level) {
    return {.tracker = this, .level = level, .is_awaited = true};
  }
  /// For a request that has no tracker.
  Report report() { return {.context = this, .flags = FI_COMPLETION}; }

  int ends = 0;
  Error result;
};

class Probe final : public transport::LaneUser {
 public:
  void take(std::unique_ptr<transport::Lane> its_lane) {
    lane = std::move(its_lane);
    lane->set_user(*this);
  }

  /// `job` is called whenever the lane may have room, until it returns true.
  void post(std::function<bool()> job) {
    jobs_.push_back(std::move(job));
    lane->wake();
  }
  void send(wire::Header header, const Buffer& body = {}, transport::Delivery delivery = {}) {
    if (delivery.level == transport::Level::kCounted) header.control |= wire::kWantsAck;
    post([=, this] { return lane->send({header, body}, delivery); });
  }

  std::unique_ptr<transport::Lane> lane;
  std::deque<Buffer> frames;
  std::function<void()> after_frame = [] {};
  bool is_open = false;
  bool has_ended = false;
  int ticks = 0;
  bool waits = false;

 private:
  void on_open() override { is_open = true; }
  void on_connected() override { assert_true(is_open); }
  bool on_writable() override {
    while (!jobs_.empty() && jobs_.front()()) jobs_.pop_front();
    return jobs_.empty();
  }
  Result<> on_frame(wire::Bytes frame) override {
    const auto header = must(wire::take<wire::Header>(frame));
    return on_split_frame(header, frame);
  }
  Result<> on_split_frame(const wire::Header& header, wire::Bytes rest) override {
    assert_true(is_open && !has_ended);
    Buffer& frame = frames.emplace_back(sizeof header + rest.size());
    std::ranges::copy(rest, std::ranges::copy(wire::bytes_of(header), frame.begin()).out);
    after_frame();
    return {};
  }
  void on_complete(transport::Tracker& tracker, Error error) override {
    assert_false(has_ended);
    auto& ticket = static_cast<Ticket&>(tracker);
    assert_int_not_equal(ticket.holds--, 0);
    ++ticket.ends;
    if (error) ticket.result = error;
  }
  void on_report(const Report& report, Error error) override {
    if (report.context == nullptr) FAIL("a report that nobody asked for");
    on_complete(*static_cast<Ticket*>(report.context), error);
  }
  void on_order_lost(Error /*error*/) override { FAIL("the order was lost"); }
  bool on_tick() override {
    ++ticks;
    return waits;
  }
  void on_ending() override { assert_true(static_cast<bool>(lane->ending())); }
  void on_ended() override { assert_false(std::exchange(has_ended, true)); }
  void on_replaced(transport::Lane* /*successor*/) override { FAIL("the lane was replaced"); }
  void on_disposable() override { assert_true(has_ended); }

  std::deque<std::function<bool()>> jobs_;
};

}  // namespace weft::test
