// An endpoint's listener, which gives each connection request to the connector that it is for, and
// the factory that makes the lanes of each of the endpoint's contexts.
#pragma once

#include <boost/intrusive/set.hpp>
#include <deque>
#include <map>
#include <vector>

#include "transport/lane.hpp"
#include "transport/rc/connector.hpp"
#include "transport/rc/path_cache.hpp"

namespace weft::rc {

class Interface;
class Listener;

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

class Listener final : Immovable {
 public:
  Listener(Domain& domain, size_t contexts, uint32_t traffic_class);

  uint32_t traffic_class() const { return traffic_class_; }
  /// Empty until it is bound.
  const Address& address() const { return address_; }

  /// Replaces an earlier address.
  Result<> bind(const Address& address);
  /// Does nothing the second time.
  Result<> listen();

  /// False if the endpoint is to behave as if weft knew of only one.
  bool has_rails() const { return rails_.width > 1; }
  /// Where it listens, once it does.
  const RailList& rails() const { return rails_; }

  // Under the control mutex. A connector leaves by unlinking itself.
  void set_factory(uint8_t context, LaneFactory* factory) { factories_[context] = factory; }
  void add(Connector& connector) { connectors_.insert(connector); }
  Connector* find(const PeerKey& key);
  /// Those of the session that lead to one of the peer's `rails`, which has a bit for each.
  void end_bulk_lanes(const PeerKey& session, unsigned rails, Error reason);
  PathCache& paths(uint8_t rail) { return doors_[rail].paths; }
  // These two may throw std::bad_alloc. The endpoints of a host mostly share a table.
  /// Until the peer has announced its rails, it is taken to have those of the last on its host.
  /// Null if neither end is known to have a spare.
  std::shared_ptr<const RouteTable> routes_to(const Address& peer);
  std::shared_ptr<const RouteTable> learn_routes(const Address& peer, RailList rails);

 private:
  struct KeyOf {
    using type = PeerKey;
    const PeerKey& operator()(const Connector& connector) const { return connector.key(); }
  };

  /// Its listener on one rail.
  struct Door final : verbs::CmHandler {
    Door(Listener& its_listener, uint8_t its_rail)
        : listener(its_listener), rail(its_rail), paths(listener.domain_, rail) {}
    void on_request(verbs::CmId request, const verbs::CmEvent& event) override;
    void on_cm_event(const verbs::CmEvent& event) override;

    Listener& listener;
    uint8_t rail;
    PathCache paths;
    verbs::CmId id;
  };

  RailAddress listen_on_spare(Door& door);
  std::optional<Refusal> check_route(uint8_t rail, const Hello& hello) const;
  std::expected<Connector*, Refusal> connector_for(const Address& source, const Hello& hello);

  Domain& domain_;
  uint32_t traffic_class_;
  Address address_;
  bool is_listening_ = false;
  bool has_chosen_port_ = false;  // The application has, rather than the kernel.
  std::vector<LaneFactory*> factories_;
  RailList rails_;
  std::map<Address, std::shared_ptr<const RouteTable>> hosts_;
  boost::intrusive::set<Connector, boost::intrusive::key_of_value<KeyOf>,
                        boost::intrusive::constant_time_size<false>>
      connectors_;
  std::deque<Door> doors_;
};

/// Rejects a request, and destroys its id.
void refuse_request(verbs::CmId request, Refusal refusal);

}  // namespace weft::rc
