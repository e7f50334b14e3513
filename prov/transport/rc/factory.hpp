// The factory that makes the lanes of one of an endpoint's contexts.
#pragma once

#include <vector>

#include "transport/lane.hpp"
#include "transport/rc/listener.hpp"

namespace weft::rc {

class Interface;

/// A MSG endpoint, as its connector sees it. These run under the control mutex.
class ConnectionObserver {
 public:
  virtual void on_connected(Bytes application_data) = 0;
  virtual void on_refused(Error error, Bytes application_data) = 0;
  virtual void on_shutdown() = 0;

 protected:
  ~ConnectionObserver() = default;
};

/// Its lanes must be destroyed before it is.
class LaneFactory final : public transport::LaneFactory, Immovable {
 public:
  struct Options {
    uint8_t context;
    bool rma_by_message;           ///< RMA toward this context must travel as frames.
    bool ordered_writes;           ///< The application asked for write-after-write order.
    ConnectionObserver* observer;  ///< Null on an RDM endpoint.
  };

  LaneFactory(Interface& interface, Listener& listener, transport::LaneOwner& owner,
              fi_weft_statistics& statistics, const Options& options);
  ~LaneFactory();

  const Address& address() const override;
  transport::Lane* find(const Address& address, uint8_t context) override;
  transport::Lane& connect(const Address& address, uint8_t context, Patience patience) override;
  void connect_one_way(const Address& address, uint8_t context,
                       transport::LaneOwner& owner) override;
  void set_accepting(bool accepting) override;

  // A MSG endpoint's one lane: fi_connect and fi_accept. These may throw std::bad_alloc.
  void introduce(const Address& passive, Bytes data);
  Result<> accept(verbs::CmId id, const rdma_conn_param& request, const Hello& hello, Bytes data);

  Interface& interface() const { return interface_; }
  Listener& listener() const { return listener_; }
  const Options& options() const { return options_; }
  fi_weft_statistics& statistics() const { return statistics_; }

  // Under the control mutex.
  bool is_accepting() const { return is_accepting_; }
  /// What the application gave to fi_connect.
  Bytes introduction() const { return introduction_; }
  /// Makes a lane, and gives it to the owner. May throw std::bad_alloc.
  Connector& open(const PeerKey& key) { return open(key, owner_); }
  // The same for a session's bulk lanes. Each ends an earlier one of its kind.
  Connector& open_bulk(const Connector& session, Route route) {
    return open_bulk(session, route, false, owner_);
  }
  void connect_bulk(const Connector& session, Route route, transport::LaneOwner& owner);
  void connect_scout(const Connector& session) { connect_bulk(session, {}, owner_); }

 private:
  Connector& open(const PeerKey& key, transport::LaneOwner& owner);
  Connector& open_bulk(const Connector& session, Route route, bool is_caller,
                       transport::LaneOwner& owner);
  PeerKey key_for(const Address& address, uint8_t context) const;

  Interface& interface_;
  Listener& listener_;
  transport::LaneOwner& owner_;
  fi_weft_statistics& statistics_;
  Options options_;
  bool is_accepting_ = false;
  std::vector<std::byte> introduction_;
};

}  // namespace weft::rc
