#include "transport/rc/factory.hpp"

#include "transport/rc/interface.hpp"

namespace weft::rc {

LaneFactory::LaneFactory(Interface& interface, Listener& listener, transport::LaneOwner& owner,
                         fi_weft_statistics& statistics, const Options& options)
    : interface_(interface),
      listener_(listener),
      owner_(owner),
      statistics_(statistics),
      options_(options) {
  const Domain& domain = interface_.domain();
  statistics_.rail_count = domain.rail_count();
  for (size_t rail = 0; rail < domain.rail_count(); ++rail) {
    fi_weft_rail& entry = statistics_.rails[rail];
    domain.port(rail).name.copy(entry.name, sizeof entry.name - 1);
    entry.speed = domain.port(rail).speed();
  }
  const auto lock = interface_.lock_control();
  listener_.set_factory(options_.context, this);
}

LaneFactory::~LaneFactory() {
  const auto lock = interface_.lock_control();
  listener_.set_factory(options_.context, nullptr);
}

const Address& LaneFactory::address() const { return listener_.address(); }

void LaneFactory::set_accepting(bool accepting) {
  const auto lock = interface_.lock_control();
  is_accepting_ = accepting;
}

PeerKey LaneFactory::key_for(const Address& address, uint8_t context) const {
  const bool is_self = address == listener_.address() && context == options_.context;
  return {address, context, options_.context, is_self ? Role::kOneWayCallee : Role::kPeer};
}

transport::Lane* LaneFactory::find(const Address& address, uint8_t context) {
  // While we hold the control mutex and have read the mail, the owner knows of every lane.
  const auto lock = interface_.lock_control();
  interface_.read_mail();
  Connector* connector = listener_.find(key_for(address, context));
  return connector != nullptr ? &connector->lane() : nullptr;
}

transport::Lane& LaneFactory::connect(const Address& address, uint8_t context, Patience patience) {
  const auto lock = interface_.lock_control();
  if (transport::Lane* known = find(address, context)) return *known;
  Connector& connector = open(key_for(address, context));
  connector.lane().open();
  connector.dial(patience);
  return connector.lane();
}

void LaneFactory::connect_one_way(const Address& address, uint8_t context,
                                  transport::LaneOwner& owner) {
  const auto lock = interface_.lock_control();
  const PeerKey key = {address, context, options_.context, Role::kOneWayCallee};
  if (Connector* earlier = listener_.find(key)) earlier->end(Error(FI_WEFT_E_PEER_RESTARTED));
  Connector& connector = open(key, owner);
  connector.lane().open();
  connector.dial(Patience::kUntilTimeout);
}

void LaneFactory::introduce(const Address& passive, Bytes data) {
  const auto lock = interface_.lock_control();
  introduction_.assign(data.begin(), data.end());
  Connector& connector = open({.peer = passive});
  connector.lane().open();
  connector.introduce();
}

Result<> LaneFactory::accept(verbs::CmId id, const rdma_conn_param& request, const Hello& hello,
                             Bytes data) {
  const auto lock = interface_.lock_control();
  Connector& connector = open({.peer = id.peer_address().with_port(hello.port)});
  connector.lane().open();
  return connector.accept_introduction(std::move(id), request, hello, data);
}

Connector& LaneFactory::open(const PeerKey& key, transport::LaneOwner& owner) {
  auto lane = std::make_unique<Lane>(*this, key);
  Connector& connector = lane->connector();
  owner.adopt(std::move(lane));
  return connector;
}

Connector& LaneFactory::open_bulk(const Connector& session, Route route, bool is_caller,
                                  transport::LaneOwner& owner) {
  const PeerKey key = session.key().for_bulk(route, is_caller);
  if (Connector* earlier = listener_.find(key)) earlier->end(Error(FI_WEFT_E_DISCONNECTED));
  Connector& connector = open(key, owner);
  connector.serve(session, route);
  return connector;
}

void LaneFactory::connect_bulk(const Connector& session, Route route, transport::LaneOwner& owner) {
  Connector& connector = open_bulk(session, route, true, owner);
  connector.lane().open();
  connector.dial(Patience::kOneAttempt);
}

}  // namespace weft::rc
