// Asks the listener at a socket address for its queue pair, on the event thread.
#pragma once

#include <atomic>

#include "datagram/destination.hpp"
#include "datagram/site.hpp"
#include "verbs/cm_id.hpp"

namespace weft::datagram {

class Lookup final : verbs::CmHandler, Immovable {
 public:
  enum class State : uint8_t {
    kAsking,
    kAnswered,  ///< Or failed. The site has mail.
    /// The answer is FI_WEFT_PEER_TIMEOUT old. Nothing else would show that a new endpoint has
    /// taken the address.
    kStale,
  };

  explicit Lookup(Site& site);
  ~Lookup();

  Result<> start(const Address& peer);
  State state() const { return state_.load(std::memory_order_acquire); }
  /// Once it has been answered.
  Result<Destination::Shared> destination() const;

 private:
  void on_cm_event(const verbs::CmEvent& event) override;
  void finish(Error error);
  void expire() { state_.store(State::kStale, std::memory_order_release); }

  Site& site_;
  std::atomic<State> state_ = State::kAsking;
  Error error_;
  rdma_ud_param answer_ = {};
  verbs::Timer timer_;
  verbs::CmId id_;
};

}  // namespace weft::datagram
