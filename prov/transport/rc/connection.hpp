// One rdma_cm connection, from dialing or answering to its end. The links of a lane and plain MSG
// endpoints both use it.
#pragma once

#include <atomic>

#include "object/domain.hpp"
#include "verbs/cm_id.hpp"
#include "verbs/port.hpp"

namespace weft::rc {

/// Used under the control mutex, except for state().
class Connection final : verbs::CmHandler, Immovable {
 public:
  using Bytes = std::span<const std::byte>;

  enum class State : uint8_t {
    kIdle,
    kRequested,   ///< A peer waits for accept().
    kResolving,   ///< Finding the peer's address, and then the route.
    kRequesting,  ///< The request is out.
    kAccepting,
    kEstablished,
    kEnded,  ///< The queue pair, if there is one, is in the error state.
  };

  class Owner {
   public:
    /// The peer's address is known, and the owner is to find the route.
    virtual Result<> on_address(Connection& connection) { return connection.id().resolve_route(); }
    /// The route is known, and the owner is to call request().
    virtual Result<> on_route(Connection& connection) = 0;
    /// The peer has accepted our request. A failure comes back through on_failure().
    virtual Result<> on_accepted(Bytes private_data) = 0;
    /// `private_data` is empty at the end that accepted.
    virtual void on_established(Bytes private_data) = 0;
    /// The owner is to end or destroy the connection. After end(), this tells of any later event.
    virtual void on_failure(Connection& connection, Error error, Bytes private_data) = 0;

   protected:
    ~Owner() = default;
  };

  Connection(Domain& domain, Owner& owner, uint8_t rail = 0)
      : domain_(domain), owner_(&owner), rail_(rail) {}

  State state() const { return state_.load(std::memory_order_acquire); }
  verbs::CmId& id() { return id_; }
  const verbs::CmId& id() const { return id_; }

  /// Takes over an id that is bound, or with `request` one that a caller waits on.
  void adopt(verbs::CmId id, const rdma_conn_param* request = nullptr);
  /// `source` is empty if the id is bound already.
  Result<> dial(const Address& source, const Address& peer, uint32_t traffic_class);
  /// With `holds_reply`, the peer can't send before on_accepted() has returned.
  Result<> request(Bytes private_data, bool holds_reply = false);
  Result<> accept(Bytes private_data);
  /// Data has come. If it has overtaken the handshake's last message, that may have been lost.
  void note_traffic();
  /// Fails the queue pair, which flushes it, and tells the peer.
  void end();
  /// With null, nobody hears any more of it.
  void set_owner(Owner* owner) { owner_ = owner; }
  /// Destroying it now would block until the peer answers our request.
  bool would_block_destruction() const { return awaits_answer_ && domain_.port(rail_).is_iwarp(); }

 private:
  void on_cm_event(const verbs::CmEvent& event) override;
  Result<> advance(const verbs::CmEvent& event);
  void enter(State state) { state_.store(state, std::memory_order_release); }

  Domain& domain_;
  Owner* owner_;
  std::atomic<State> state_ = State::kIdle;
  uint8_t rail_;
  bool awaits_answer_ = false;
  // What the caller asked for.
  uint8_t responder_resources_ = 0;
  uint8_t initiator_depth_ = 0;
  verbs::CmId id_;
};

}  // namespace weft::rc
