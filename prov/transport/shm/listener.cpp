#include "transport/shm/listener.hpp"

#include <cerrno>
#include <cinttypes>

#include "base/log.hpp"
#include "transport/shm/interface.hpp"
#include "verbs/port.hpp"

namespace weft::shm {

namespace {

using State = Connector::State;

/// After the process has run out of descriptors.
constexpr Milliseconds kListeningPause = 1000;

}  // namespace

LaneFactory::LaneFactory(Interface& interface, transport::LaneFactory& device,
                         transport::LaneOwner& owner, const Options& options)
    : interface_(interface),
      device_(device),
      owner_(owner),
      options_(options),
      watch_(verbs::DescriptorWatch::calling<&LaneFactory::on_caller>(interface.events(), *this)),
      timer_(verbs::Timer::calling<&LaneFactory::listen>(interface.events(), *this)) {}

LaneFactory::~LaneFactory() { stop(); }

void LaneFactory::stop() {
  const auto lock = interface_.events().lock();
  is_enabled_ = false;
  timer_.stop();
  watch_.stop();
  socket_ = {};
  callers_.clear_and_dispose(std::default_delete<Caller>());
}

/// Within one network namespace, an address belongs to one endpoint on each subnet. Endpoints on
/// different subnets couldn't do RMA either.
Text LaneFactory::name_of(const PeerKey& key) const {
  const Address address = key.address.in_zone_of(this->address());
  return Text::format("weft/%" PRIx64 "/%" PRIu32 "/%s/%u", subnet_, address.zone(),
                      address.with_zone(0).text().c_str(), key.context);
}

void LaneFactory::listen() {
  if (!interface_.is_open()) return;
  const auto lock = interface_.events().lock();
  subnet_ = interface_.domain().port().subnet();
  const Result<> started = [this]() -> Result<> {
    LocalSocket socket = WEFT_TRY(LocalSocket::listen(name_of(own_key()).c_str()));
    WEFT_TRY(watch_.start(socket.descriptor()));
    socket_ = std::move(socket);
    return {};
  }();
  if (started) {
    is_enabled_ = true;
  } else if (is_enabled_) {
    timer_.start(kListeningPause);
  } else {
    WEFT_INFO("%s shares no memory: %s", address().text().c_str(),
              started.error().sentence().c_str());
  }
}

void LaneFactory::set_accepting(bool accepting) {
  const auto lock = interface_.events().lock();
  is_accepting_ = accepting;
  device_.set_accepting(accepting);
}

Connector* LaneFactory::connector_for(const PeerKey& key) {
  const auto found = connectors_.find(key);
  return found != connectors_.end() ? &*found : nullptr;
}

Connector& LaneFactory::open(const PeerKey& key, bool is_echo) {
  auto lane = std::make_unique<Lane>(*this, key, is_echo);
  Connector& connector = lane->connector();
  owner_.adopt(std::move(lane));
  if (!is_echo) connectors_.insert(connector);
  return connector;
}

// ---- Calling

// A pair may have a lane of each kind, if one end found the other only through the device. Each end
// then keeps to the one that it first sent on, so that nothing overtakes.
transport::Lane* LaneFactory::find(const Address& address, uint8_t context) {
  const auto lock = interface_.events().lock();
  transport::Lane* over_device = device_.find(address, context);  // It reads our mail too.
  const Connector* connector = connector_for({address, context});
  if (connector == nullptr || (over_device != nullptr && !connector->lane().is_chosen()))
    return over_device;
  connector->lane().choose(Patience::kOneAttempt);
  return &connector->lane();
}

transport::Lane& LaneFactory::connect(const Address& address, uint8_t context, Patience patience) {
  const auto lock = interface_.events().lock();
  if (transport::Lane* known = find(address, context)) return *known;
  if (!is_enabled_) return device_.connect(address, context, patience);
  const PeerKey key = {address, context};
  Result<LocalSocket> socket = LocalSocket::connect(name_of(key).c_str());
  if (!socket) {
    if (socket.error().detail() != ECONNREFUSED) {
      WEFT_INFO("no memory is shared with %s: %s", address.text().c_str(),
                socket.error().sentence().c_str());
    }
    return device_.connect(address, context, patience);
  }
  Connector& connector = open(key, false);
  connector.lane().open();
  connector.lane().choose(patience);
  connector.call(std::move(*socket));
  return connector.lane();
}

// ---- Being called. A caller that is hung up on turns to the device.

LaneFactory::Caller::Caller(LaneFactory& its_factory, LocalSocket its_socket)
    : factory(its_factory),
      socket(std::move(its_socket)),
      watch(verbs::DescriptorWatch::calling<&Caller::on_readable>(factory.interface_.events(),
                                                                  *this)) {}

void LaneFactory::on_caller() {
  Result<LocalSocket> accepted = socket_.accept();
  if (accepted) {
    auto caller = std::make_unique<Caller>(*this, std::move(*accepted));
    if (caller->watch.start(caller->socket.descriptor())) callers_.push_back(*caller.release());
    return;
  }
  const Error error = accepted.error();
  if (error.detail() == EAGAIN || error.detail() == ECONNABORTED) return;
  WEFT_INFO("%s shares no memory with a caller: %s", address().text().c_str(),
            error.sentence().c_str());
  if (error.code() != FI_WEFT_E_DESCRIPTOR) return;
  // The caller is still in the backlog, and closing is the only way to send it off.
  watch_.stop();
  socket_ = {};
  timer_.start(kListeningPause);
}

void LaneFactory::Caller::on_readable() {
  const std::unique_ptr<Caller> last_use(this);
  watch.stop();
  Result<Call> call = Call::receive(socket);
  if (call) return factory.on_call(std::move(*call));
  if (call.error().detail() == EPIPE) return;
  WEFT_INFO("%s shares no memory with a caller: %s", factory.address().text().c_str(),
            call.error().sentence().c_str());
}

void LaneFactory::on_call(Call call) {
  if (call.socket.has_hung_up()) return;
  const PeerKey key = call.caller;
  const bool is_echo = key == own_key();
  Connector* connector = is_echo ? nullptr : connector_for(key);
  // Both ends compare the same two keys, so exactly one of two crossed calls survives.
  if (connector != nullptr && connector->state() == State::kCalling)
    return own_key() < key ? connector->hold(std::move(call)) : connector->answer(std::move(call));
  if (!is_accepting_) return;
  // The peer has begun anew, so it has hung up on the old lane, or is about to.
  if (connector != nullptr) connector->SetHook::unlink();
  open(key, is_echo).answer(std::move(call));
}

}  // namespace weft::shm
