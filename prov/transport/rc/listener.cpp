#include "transport/rc/listener.hpp"

#include "base/log.hpp"
#include "transport/rc/interface.hpp"

namespace weft::rc {
namespace {

/// A whole job may call at once. The kernel makes those beyond it try again.
constexpr int kBacklog = 4096;

Role opposite(Role role) {
  if (role == Role::kOneWayCallee) return Role::kOneWayCaller;
  return role == Role::kOneWayCaller ? Role::kOneWayCallee : role;
}

}  // namespace

void refuse_request(verbs::CmId request, Refusal refusal) {
  // If this fails, destroying the id rejects the caller without the reason.
  (void)request.reject(PrivateData(Rejection{refusal}).bytes());
}

// ---- LaneFactory

LaneFactory::LaneFactory(Interface& interface, Listener& listener, transport::LaneOwner& owner,
                         fi_weft_statistics& statistics, const Options& options)
    : interface_(interface),
      listener_(listener),
      owner_(owner),
      statistics_(statistics),
      options_(options) {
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

// ---- Listener

Listener::Listener(Domain& domain, size_t contexts, uint32_t traffic_class)
    : domain_(domain), traffic_class_(traffic_class), factories_(contexts) {}

Result<> Listener::bind(const Address& address) {
  if (is_listening_) return refuse(FI_EOPBADSTATE, "the address can't change once it is in use");
  id_.reset();
  address_ = {};
  verbs::CmId id = WEFT_TRY(verbs::CmId::create(domain_.fabric().events(), nullptr));
  WEFT_TRY(id.bind(address));
  const ibv_context* bound = id.get()->verbs;
  if (bound == nullptr || bound->device != domain_.port().context->device) {
    return refuse(FI_EADDRNOTAVAIL, "%s is not an address of %s", address.text().c_str(),
                  domain_.port().name.c_str());
  }
  id_ = std::move(id);
  address_ = id_.local_address();
  id_.set_handler(this);
  return {};
}

Result<> Listener::listen() {
  if (is_listening_) return {};
  WEFT_TRY(id_.set_traffic_class(domain_.settings(), traffic_class_));
  WEFT_TRY(id_.listen(kBacklog));
  is_listening_ = true;
  return {};
}

Connector* Listener::find(const PeerKey& key) {
  const auto found = connectors_.find(key);
  return found != connectors_.end() ? &*found : nullptr;
}

void Listener::on_request(verbs::CmId request, const verbs::CmEvent& event) {
  Result<Hello> hello = parse_hello(event.private_data);
  if (hello && hello->role == Role::kIntroduction) hello = fail(FI_WEFT_E_PROTOCOL_MISMATCH);
  if (!hello) {
    WEFT_WARN("refused a connection from %s: %s", request.peer_address().text().c_str(),
              hello.error().sentence().c_str());
    return refuse_request(std::move(request), refusal_for(hello.error()));
  }
  const auto connector = connector_for(request.peer_address().with_port(hello->port), *hello);
  if (!connector) return refuse_request(std::move(request), connector.error());
  (*connector)->answer(std::move(request), event.parameters.conn, *hello);
}

std::expected<Connector*, Refusal> Listener::connector_for(const Address& caller,
                                                           const Hello& hello) {
  if (hello.target_context >= factories_.size()) {
    WEFT_WARN("refused a connection from %s to receive context %u, of %zu", caller.text().c_str(),
              hello.target_context, factories_.size());
    return std::unexpected(Refusal::kNoSuchContext);
  }
  const PeerKey key = {caller, hello.source_context, hello.target_context, opposite(hello.role)};
  Connector* connector = find(key);
  if (connector != nullptr && connector->is_resumed_by(hello)) return connector;
  if (hello.peer_incarnation != 0) return std::unexpected(Refusal::kNoSuchSession);

  LaneFactory* factory = factories_[hello.target_context];
  if (factory != nullptr && factory->options().observer != nullptr)
    return std::unexpected(Refusal::kMismatch);
  if (connector != nullptr) connector->end(Error(FI_WEFT_E_PEER_RESTARTED));
  if (factory == nullptr || !factory->is_accepting()) return std::unexpected(Refusal::kNotNow);
  if (!factory->interface().budget().admits_caller())
    return std::unexpected(refusal_when_full(hello));
  return &factory->open(key);
}

void Listener::on_cm_event(const verbs::CmEvent& event) {
  if (event.type != RDMA_CM_EVENT_DEVICE_REMOVAL) return;
  for (const LaneFactory* factory : factories_) {
    if (factory != nullptr) factory->interface().post_failure(event.error());
  }
}

}  // namespace weft::rc
