#include "direct/connection.hpp"

#include "base/log.hpp"
#include "verbs/faults.hpp"
#include "verbs/rebind.hpp"

namespace weft::direct {

using enum Connection::State;

bool is_device_lost(Error cause) {
  switch (cause.code()) {
    case FI_WEFT_E_DEVICE_REMOVED:
    case FI_WEFT_E_DEVICE_FATAL:
    case FI_WEFT_E_CQ_OVERRUN:
    case FI_WEFT_E_POLL_CQ:
    case FI_WEFT_E_ARM_CQ:
      return true;
    default:
      return false;
  }
}

Connection::Connection(Domain& domain, ::fid& source, RejectionReader read_rejection)
    : domain_(domain),
      thread_(domain.fabric().events()),
      source_(source),
      read_rejection_(read_rejection),
      connection_(domain, *this),
      watch_(thread_, *this) {}

Connection::~Connection() {
  const auto lock = thread_.lock();
  id().reset();
  connection_.end();  // The watch lasts a little longer.
  loss_reported_ = true;
}

void Connection::adopt(verbs::CmId adopted, const rdma_conn_param* request) {
  const auto lock = thread_.lock();
  local_ = adopted.local_address();
  if (request != nullptr) peer_ = adopted.peer_address();
  connection_.adopt(std::move(adopted), request);
}

Result<> Connection::bind(const Address& address) {
  const auto lock = thread_.lock();
  if (state() != kIdle || mailbox_ != nullptr)
    return refuse(FI_EOPBADSTATE, "an endpoint that is enabled or has a peer keeps its address");
  verbs::CmId bound_id = std::move(id());
  const Result<> bound = verbs::rebind(bound_id, thread_, address);
  local_ = bound_id ? bound_id.local_address() : Address();
  if (bound_id) connection_.adopt(std::move(bound_id));
  return bound;
}

Address Connection::local_address() const {
  const auto lock = thread_.lock();
  return local_;
}

Address Connection::peer_address() const {
  const auto lock = thread_.lock();
  return peer_;
}

Result<ibv_qp*> Connection::enable(ibv_qp_init_attr attributes, EventQueue& events,
                                   verbs::PathEvents& mailbox) {
  const auto lock = thread_.lock();
  if (state() == kEnded) return fail(cause_);
  if (!watching_) WEFT_TRY(watch_.start(domain_.port().context));
  watching_ = true;
  WEFT_TRY(id().create_queue_pair(domain_.protection(), attributes));
  events_ = &events;
  mailbox_ = &mailbox;
  return id().queue_pair();
}

Result<> Connection::connect(const Address& peer, Bytes data, uint32_t traffic_class) {
  const auto lock = thread_.lock();
  if (state() == kEstablished) return refuse(FI_EISCONN, "the endpoint is connected already");
  if (state() != kIdle)
    return refuse(FI_EOPBADSTATE, "an endpoint makes one connection in its life");
  if (peer.family() != local_.family()) {
    return invalid("%s can't reach %s, which is of another family", local_.text().c_str(),
                   peer.text().c_str());
  }
  WEFT_TRY(connection_.dial({}, peer.in_zone_of(local_), traffic_class));
  greeting_ = PrivateData(data);
  peer_ = peer;
  return {};
}

Result<> Connection::accept(Bytes data) {
  const auto lock = thread_.lock();
  if (state() == kEnded) return refuse(FI_ECONNABORTED, "%s", cause_.sentence().c_str());
  if (state() != kRequested)
    return refuse(FI_EOPBADSTATE, "the endpoint has no connection request to accept");
  return connection_.accept(PrivateData(data).bytes());
}

Result<> Connection::on_route(rc::Connection& connection) {
  return connection.request(greeting_.bytes());
}

Result<> Connection::on_accepted(Bytes private_data) {
  WEFT_TRY(parse_private_data(private_data));
  return {};
}

void Connection::on_established(Bytes private_data) {
  was_connected_ = true;
  events_->post_connection(FI_CONNECTED, source_,
                           parse_private_data(private_data).value_or(Bytes()));
}

void Connection::on_failure(rc::Connection& /*connection*/, Error error, Bytes private_data) {
  if (state() == kEnded) return report_loss(error);
  if (error.code() != FI_WEFT_E_REJECTED) return end(error);
  const Result<Bytes> data = parse_private_data(private_data);
  if (data) return end(error, *data);
  end(read_rejection_(private_data));
}

void Connection::on_device_event(const verbs::DeviceEvent& event) {
  if (state() == kEnded) return report_loss(verbs::device_error(event.type));
  if (mailbox_ == nullptr) return;
  const bool is_ours =
      event.element == id().queue_pair() || event.element == mailbox_->queue().get();
  switch (event.type) {
    case IBV_EVENT_COMM_EST:
      if (is_ours) connection_.note_traffic();
      return;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_CQ_ERR:
      if (is_ours) end(verbs::device_error(event.type));
      return;
    case IBV_EVENT_DEVICE_FATAL:
      return end(verbs::device_error(event.type));
    default:
      return;
  }
}

void Connection::end(Error cause) { end(cause, {}); }

void Connection::end(Error cause, Bytes rejection) {
  const auto lock = thread_.lock();
  if (state() == kEnded) return;
  const fi_weft_error code = cause.code();
  const bool is_orderly = code == FI_WEFT_E_DISCONNECTED || code == FI_WEFT_E_PEER_CLOSED ||
                          code == FI_WEFT_E_REJECTED || code == FI_WEFT_E_FLUSHED;
  WEFT_LOG(is_orderly ? FI_LOG_INFO : FI_LOG_WARN, "the connection with %s ends: %s",
           peer_.text().c_str(), cause.sentence().c_str());
  cause_ = cause;
  connection_.end();
  if (mailbox_ == nullptr) return;
  // The mail goes first, so that whoever has read the event finds the operations ended.
  mailbox_->send_mail();
  if (!was_connected_) return events_->post_error(source_, cause, 0, rejection);
  report_loss(cause);
  events_->post_connection(FI_SHUTDOWN, source_);
}

// The connection may have ended already, from the flush that the loss caused.
void Connection::report_loss(Error cause) {
  if (!was_connected_ || !is_device_lost(cause) || cause.code() == FI_WEFT_E_CQ_OVERRUN) return;
  if (!std::exchange(loss_reported_, true)) events_->post_error(source_, cause);
}

void Connection::release() {
  const auto lock = thread_.lock();
  mailbox_ = nullptr;
  // The id of a connection stays, so that the kernel goes on telling the peer of its end.
  if (!was_connected_) return id().reset();
  if (id().queue_pair() != nullptr) rdma_destroy_qp(id().get());
}

}  // namespace weft::direct
