#include "transport/rc/connection.hpp"

namespace weft::rc {

void Connection::adopt(verbs::CmId id, const rdma_conn_param* request) {
  id_ = std::move(id);
  id_.set_handler(this);
  if (request == nullptr) return;
  responder_resources_ = request->responder_resources;
  initiator_depth_ = request->initiator_depth;
  enter(State::kRequested);
}

Result<> Connection::dial(const Address& source, const Address& peer, uint32_t traffic_class) {
  if (!id_) id_ = WEFT_TRY(verbs::CmId::create(domain_.fabric().events(), this));
  WEFT_TRY(id_.set_traffic_class(domain_.settings(), traffic_class));
  WEFT_TRY(id_.resolve_address(source, peer));
  enter(State::kResolving);
  return {};
}

Result<> Connection::request(Bytes private_data, bool holds_reply) {
  enter(State::kRequesting);
  WEFT_TRY(id_.connect(domain_.port(rail_), domain_.settings(), private_data, holds_reply));
  awaits_answer_ = true;
  return {};
}

Result<> Connection::accept(Bytes private_data) {
  WEFT_TRY(
      id_.accept(domain_.port(rail_), domain_.settings(),
                 {.responder_resources = responder_resources_, .initiator_depth = initiator_depth_},
                 private_data));
  id_.shorten_not_ready_delay();
  enter(State::kAccepting);
  return {};
}

void Connection::note_traffic() {
  // It fails, harmlessly, if that message has come meanwhile.
  if (state() == State::kAccepting) rdma_notify(id_.get(), IBV_EVENT_COMM_EST);
}

void Connection::end() {
  enter(State::kEnded);
  if (id_ && id_.queue_pair() != nullptr) id_.disconnect();
}

void Connection::on_cm_event(const verbs::CmEvent& event) {
  awaits_answer_ = false;
  if (owner_ == nullptr) return;
  const Result<> advanced = advance(event);
  if (advanced) return;
  const bool is_rejection = event.type == RDMA_CM_EVENT_REJECTED;
  owner_->on_failure(*this, advanced.error(), is_rejection ? event.private_data : Bytes());
}

Result<> Connection::advance(const verbs::CmEvent& event) {
  const State before = state();
  if (before == State::kEnded) return fail(event.error());
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      return owner_->on_address(*this);
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      return owner_->on_route(*this);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
      WEFT_TRY(owner_->on_accepted(event.private_data));
      WEFT_TRY(id_.establish());
      enter(State::kEstablished);
      owner_->on_established(event.private_data);
      return {};
    case RDMA_CM_EVENT_ESTABLISHED:
      if (before == State::kEstablished) return {};
      if (before == State::kRequesting) {
        WEFT_TRY(owner_->on_accepted(event.private_data));
        id_.shorten_not_ready_delay();
      }
      enter(State::kEstablished);
      owner_->on_established(before == State::kRequesting ? event.private_data : Bytes());
      return {};
    default:
      return fail(event.error());
  }
}

}  // namespace weft::rc
