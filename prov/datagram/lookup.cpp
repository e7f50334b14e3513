#include "datagram/lookup.hpp"

#include "base/log.hpp"

namespace weft::datagram {

Lookup::Lookup(Site& site)
    : site_(site), timer_(verbs::Timer::calling<&Lookup::expire>(site.thread(), *this)) {}

Lookup::~Lookup() {
  const auto lock = site_.thread().lock();
  id_.reset();
}

Result<> Lookup::start(const Address& peer) {
  if (peer.family() != site_.address.family()) {
    return invalid("%s can't reach %s, which is of another family", site_.address.text().c_str(),
                   peer.text().c_str());
  }
  const auto lock = site_.thread().lock();
  id_ = WEFT_TRY(verbs::CmId::create(site_.thread(), this, RDMA_PS_UDP));
  WEFT_TRY(id_.set_traffic_class(site_.domain.settings(), site_.traffic_class));
  return id_.resolve_address(site_.address.with_port(0), peer.in_zone_of(site_.address));
}

Result<Destination::Shared> Lookup::destination() const {
  if (error_) return fail(error_);
  return Destination::create(site_.domain.protection(), answer_);
}

void Lookup::on_cm_event(const verbs::CmEvent& event) {
  Result<> step;
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      step = id_.resolve_route();
      break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED: {
      rdma_conn_param question = {};
      step = check_errno(FI_WEFT_E_CONNECT, rdma_connect(id_.get(), &question));
      break;
    }
    case RDMA_CM_EVENT_ESTABLISHED:
      answer_ = event.parameters.ud;
      return finish({});
    case RDMA_CM_EVENT_UNREACHABLE:
      // A positive status is from a host that did answer.
      return finish(event.status > 0 ? Error(FI_WEFT_E_NO_LISTENER) : event.error());
    default:
      step = fail(event.error());
  }
  if (!step) finish(step.error());
}

void Lookup::finish(Error error) {
  if (error) WEFT_WARN("%s: %s", id_.peer_address().text().c_str(), error.sentence().c_str());
  id_.reset();
  error_ = error;
  timer_.start(site_.domain.settings().peer_timeout);
  state_.store(State::kAnswered, std::memory_order_release);
  site_.events.send_mail();
}

}  // namespace weft::datagram
