// A peer's bulk lanes: one for each route beside its ordered lane's, made when a stripe first wants
// it. They only get, and a stripe that fails has its message asked for again with a CTS.
#pragma once

#include <array>
#include <memory>

#include "protocol/request.hpp"

namespace weft::protocol {

struct Waiting;

/// The part of a message that one bulk lane gets.
struct Stripe : Hook<Waiting> {
  ReceiveRequest* request = nullptr;
  uint64_t length = 0;
  uint64_t offset = 0;
  Iov local;
  Iov remote;
  Pins pins;
};

struct Stripes : std::array<Stripe, transport::kMostRails> {};

/// It stands between a bulk lane and the peer, and outlives the lanes that fail.
class BulkLane final : transport::LaneUser, transport::LaneOwner, Immovable {
 public:
  BulkLane(Peer& peer, transport::Route route) : peer_(peer), route_(route) {}

  transport::Route route() const { return route_; }
  /// Null between two lanes.
  transport::Lane* lane() const { return lane_.get(); }
  bool has_ended() const { return state_ == State::kEnded; }
  /// If it isn't, it starts to connect, unless it has failed too recently.
  bool is_ready() noexcept;
  /// It holds the stripe's request until all of the stripe is complete.
  void get(Stripe& stripe);

 private:
  enum class State : uint8_t { kConnecting, kReady, kEnding, kEnded };

  void adopt(std::unique_ptr<transport::Lane> lane) override;
  void on_open() override {}
  void on_connected() override;
  bool on_writable() override;
  Result<> on_frame(wire::Bytes /*frame*/) override { return fail(FI_WEFT_E_MALFORMED); }
  Result<> on_split_frame(const wire::Header& /*header*/, wire::Bytes rest) override {
    return on_frame(rest);
  }
  void on_complete(transport::Tracker& tracker, Error error) override;
  void on_report(const Report& /*report*/, Error /*error*/) override {}
  void on_order_lost(Error /*error*/) override {}
  bool on_tick() override { return false; }
  void on_ending() override;
  void on_ended() override;
  void on_replaced(transport::Lane* /*successor*/) override {}
  void on_disposable() override { lane_.reset(); }

  Peer& peer_;
  transport::Route route_;
  State state_ = State::kEnded;
  std::unique_ptr<transport::Lane> lane_;
  List<Stripe, Waiting> waiting_;
  Milliseconds connected_at_ = 0;
  Milliseconds retry_at_ = 0;
  Milliseconds pause_ = 0;
};

}  // namespace weft::protocol
