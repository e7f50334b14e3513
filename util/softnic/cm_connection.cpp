// The handshake and the disconnection, with the events, reasons and limits of InfiniBand's CM.
#include <algorithm>
#include <cstring>

#include "cm.hpp"
#include "qp.hpp"

namespace softnic {
namespace {

using Kind = Message::Kind;

// Bytes of private data in each message.
constexpr size_t kRequestRoom = 56;
constexpr size_t kReplyRoom = 196;
constexpr size_t kRejectRoom = 148;
constexpr size_t kDatagramRequestRoom = 180;
constexpr size_t kDatagramReplyRoom = 136;

// The status of RDMA_CM_EVENT_UNREACHABLE in the UDP port space.
constexpr int kServiceUnsupported = 1;
constexpr int kServiceRejected = 2;

constexpr uint8_t kMaxRetries = 7;
constexpr Microseconds kTimeWait = 1000 * kMillisecond;

void set_private_data(Offer& offer, const void* data, size_t size, size_t room) {
  require(size <= room || is_iwarp());
  offer.private_data = {};
  if (data != nullptr) std::memcpy(offer.private_data.data(), data, size);
  const size_t given = data != nullptr ? size : 0;
  offer.private_data_size = is_iwarp() ? given : room;  // InfiniBand pads it.
}

/// 0xff asks for as many as there can be.
uint8_t read_depth(uint8_t wanted, uint8_t most) {
  if (wanted == RDMA_MAX_RESP_RES) return std::min<int64_t>(most, settings.max_qp_rd_atom);
  require(wanted <= settings.max_qp_rd_atom);
  return wanted;
}

}  // namespace

/// States in which the peer owes an answer have a time limit.
void Id::enter(State state) {
  if (connecting()) counters.connecting.set(counters.connecting.current - 1);
  state_ = state;
  if (connecting()) counters.connecting.set(counters.connecting.current + 1);
  if (state != State::kConnecting && state != State::kAccepted && state != State::kDisconnecting) {
    return;
  }
  device.cm().later(*this, settings.cm_timeout, [state](Id& id) {
    if (id.state_ == state) id.time_out();
  });
}

void Id::time_out() {
  if (state_ == State::kDisconnecting) return disconnected(State::kClosed, -ETIMEDOUT);
  local = {};
  send(Kind::kReject, kRejectTimeout);
  enter(State::kClosed);
  report(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
}

void Id::send(Kind kind, int status) {
  device.cm().send(peer_, {kind, remote_handle, handle, status, ps, source(), destination(), local,
                           nic_, remote_nic_});
}

Offer Id::make_offer(const rdma_conn_param* parameters, size_t room) const {
  require(parameters != nullptr || qp != nullptr || datagram());
  const rdma_conn_param given = parameters != nullptr
                                    ? *parameters
                                    : rdma_conn_param{.responder_resources = RDMA_MAX_RESP_RES,
                                                      .initiator_depth = RDMA_MAX_INIT_DEPTH,
                                                      .retry_count = kMaxRetries,
                                                      .rnr_retry_count = kMaxRetries};
  Offer offer{.qp_number = qp != nullptr ? qp->qp_num : given.qp_num};
  // A queue pair of another device would never see this connection's packets.
  const auto offered = device.qps.find(offer.qp_number);
  require(offered == device.qps.end() || offered->second->nic() == nic_);
  offer.traffic_class = path_.traffic_class;
  offer.service_level = path_.sl;
  set_private_data(offer, given.private_data, given.private_data_len, room);
  if (datagram()) return offer;
  const bool replies = state_ == State::kRequested;
  offer.responder_resources =
      read_depth(given.responder_resources, replies ? remote_.initiator_depth : UINT8_MAX);
  offer.initiator_depth =
      read_depth(given.initiator_depth, replies ? remote_.responder_resources : UINT8_MAX);
  offer.flow_control = given.flow_control != 0 ? 1 : 0;
  offer.retry_count = replies ? 0 : std::min(given.retry_count, kMaxRetries);
  offer.rnr_retry_count = std::min(given.rnr_retry_count, kMaxRetries);
  offer.srq = (qp != nullptr ? qp->srq != nullptr : given.srq != 0) ? 1 : 0;
  return offer;
}

int Id::qp_attributes(ibv_qp_attr& attributes) const {
  require(verbs != nullptr);
  const ibv_qp_state to = attributes.qp_state;
  attributes = {.qp_state = to};
  if (to == IBV_QPS_INIT) {
    attributes.port_num = kPort;
    attributes.qkey = RDMA_UDP_QKEY;
    if (remote_.qp_number != 0) attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (remote_.initiator_depth != 0) {
      attributes.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    }
    if (is_iwarp()) attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
           (datagram() ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  }
  require(to == IBV_QPS_RTR || to == IBV_QPS_RTS);
  if (datagram()) return IBV_QP_STATE | (to == IBV_QPS_RTS ? IBV_QP_SQ_PSN : 0);
  require(state_ >= State::kReplied && state_ <= State::kConnected);
  if (to == IBV_QPS_RTR) {
    attributes.ah_attr = route_to_port(remote_nic_);
    attributes.ah_attr.sl = path_.sl;
    attributes.ah_attr.grh.dgid = port_gid(remote_nic_);
    attributes.ah_attr.grh.traffic_class = path_.traffic_class;
    if (path_.traffic_class != 0) attributes.ah_attr.is_global = 1;
    attributes.path_mtu = IBV_MTU_4096;
    attributes.dest_qp_num = remote_.qp_number;
    attributes.max_dest_rd_atomic = read_depth(RDMA_MAX_RESP_RES, remote_.initiator_depth);
    return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  }
  attributes.timeout = ack_timeout;
  attributes.retry_cnt = std::max(local.retry_count, remote_.retry_count);  // The request's.
  if (is_iwarp()) {  // TCP has its own patience.
    attributes.timeout = kDefaultAckTimeout;
    attributes.retry_cnt = kMaxRetries;
  }
  attributes.rnr_retry = remote_.rnr_retry_count;  // Each side chooses for the other.
  attributes.max_rd_atomic = read_depth(RDMA_MAX_INIT_DEPTH, remote_.responder_resources);
  return IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
         IBV_QP_MAX_QP_RD_ATOMIC;
}

void Id::prepare_qp(ibv_qp* target, ibv_qp_state goal) const {
  for (const ibv_qp_state step : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    if (target == nullptr || step > goal) return;
    // On iWARP the kernel takes over from wherever the program has got to.
    if (is_iwarp() && step <= static_cast<Qp*>(target)->current_state()) continue;
    ibv_qp_attr attributes{.qp_state = step};
    const int mask = qp_attributes(attributes);
    if (state_ == State::kRequested) {
      attributes.max_dest_rd_atomic = local.responder_resources;
      attributes.max_rd_atomic = local.initiator_depth;
    }
    static_cast<Qp*>(target)->modify(attributes, mask);
  }
}

void Id::fail_qp() {
  if (qp != nullptr) static_cast<Qp*>(qp)->fail();
}

/// All processes have the same addresses, so only the port tells which is meant. If nobody has it
/// on the device that is called, its holder on another is asked, which is silent if it lacks the
/// first.
PeerRef Id::find_listener() {
  const auto holder_on = [&](Nic nic) {
    return device.fabric().find(
        port_name(ps, destination().any.sa_family, nic, port_of(destination())));
  };
  PeerRef holder = holder_on(remote_nic_);
  const int64_t known = std::max<int64_t>(settings.devices, remote_nic_ + 1);
  for (Nic nic = 0; nic < known && holder->dead; ++nic) {
    if (nic != remote_nic_) holder = holder_on(nic);
  }
  return holder;
}

void Id::connect(const rdma_conn_param* parameters) {
  require(state_ == State::kRouteResolved && path_reaches_port());
  require(!datagram() || !is_iwarp(), EOPNOTSUPP);
  local = make_offer(parameters, datagram() ? kDatagramRequestRoom : kRequestRoom);
  require(!is_iwarp() || offered_qp() != nullptr);
  peer_ = find_listener();
  enter(State::kConnecting);
  send(Kind::kRequest);
  if (peer_->dead) learn_of_death();
}

void Id::take_request(const PeerRef& peer, const Message& request) {
  auto* child = new Id(channel, context, ps);
  child->channel = nullptr;
  child->muted_ = true;
  child->ack_timeout = ack_timeout;
  child->type_of_service = request.offer.traffic_class;  // The caller chooses the path.
  child->source() = request.to;
  child->destination() = request.from;
  child->peer_ = peer;
  child->remote_handle = request.source;
  child->remote_ = request.offer;
  child->remote_nic_ = request.from_nic;
  child->attach_device(request.to_nic);
  child->set_path();
  child->path_.sl = request.offer.service_level;
  child->enter(State::kRequested);
  auto news = child->new_event(RDMA_CM_EVENT_CONNECT_REQUEST, 0, request.offer);
  news->listen_id = this;
  news->owner = this;
  report(std::move(news));
}

void Id::accept(const rdma_conn_param* parameters) {
  require(!is_iwarp() || !muted_ || state_ == State::kRequested, ECONNRESET);
  require(state_ == State::kRequested);
  local = make_offer(parameters, datagram() ? kDatagramReplyRoom : kReplyRoom);
  if (is_iwarp()) {
    open_stream();
  } else if (!datagram()) {
    prepare_qp(qp, IBV_QPS_RTS);
  }
  muted_ = false;
  send(Kind::kReply);
  if (is_iwarp()) return report(RDMA_CM_EVENT_ESTABLISHED);
  enter(datagram() ? State::kClosed : State::kAccepted);
}

void Id::reject(const void* data, uint8_t size) {
  require(state_ == State::kRequested || state_ == State::kReplied || state_ == State::kAccepted);
  Offer refusal{};
  set_private_data(refusal, data, size, datagram() ? kDatagramReplyRoom : kRejectRoom);
  local = refusal;
  send(Kind::kReject, kRejectByConsumer);
  enter(State::kClosed);
}

void Id::establish() {
  require(state_ == State::kReplied);
  prepare_qp(qp, IBV_QPS_RTS);
  send(Kind::kReady);
  enter(State::kConnected);
}

void Id::notify() {
  require(peer_ != nullptr);
  if (is_iwarp()) return;
  require(state_ != State::kConnected, EISCONN);
  require(state_ == State::kAccepted);
  receive({Kind::kReady});
}

bool Id::disconnect() {
  fail_qp();
  require(peer_ != nullptr && !datagram());
  if (is_iwarp()) return close_stream(true);
  if (state_ == State::kConnected) {
    send(Kind::kDisconnect);
    enter(State::kDisconnecting);
  } else if (state_ == State::kDisconnectReceived) {
    send(Kind::kDisconnectReply);
    wait_out();
  }
  return state_ == State::kDisconnecting;
}

void Id::wait_out() {
  enter(State::kClosed);
  device.cm().later(*this, kTimeWait, [](Id& id) { id.report(RDMA_CM_EVENT_TIMEWAIT_EXIT); });
}

void Id::disconnected(State next, int status) {
  report(RDMA_CM_EVENT_DISCONNECTED, status);
  next == State::kClosed ? wait_out() : enter(next);
}

void Id::refused(int reason, Offer offer) {
  enter(State::kClosed);
  offer.private_data_size = datagram() ? kDatagramReplyRoom : kRejectRoom;
  if (!datagram()) return report(RDMA_CM_EVENT_REJECTED, reason, offer);

  const int status = reason == kRejectNoListener ? kServiceUnsupported : kServiceRejected;
  report(RDMA_CM_EVENT_UNREACHABLE, status, offer);
}

void Id::receive(const Message& message) {
  if (is_iwarp()) return receive_on_stream(message);
  if (message.kind == Kind::kReply && state_ == State::kConnecting) {
    remote_handle = message.source;
    remote_ = message.offer;
    enter(datagram() ? State::kClosed : State::kReplied);
    report(datagram() ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE, 0, remote_);
  } else if (message.kind == Kind::kReady && state_ == State::kAccepted) {
    enter(State::kConnected);
    report(RDMA_CM_EVENT_ESTABLISHED);
  } else if (message.kind == Kind::kReject && state_ >= State::kConnecting &&
             state_ <= State::kConnected) {
    refused(message.status, message.offer);
  } else if (message.kind == Kind::kDisconnect &&
             (state_ == State::kConnected || state_ == State::kAccepted)) {
    disconnected(State::kDisconnectReceived);
  } else if (message.kind == Kind::kDisconnect) {
    send(Kind::kDisconnectReply);
    if (state_ == State::kDisconnecting) disconnected(State::kClosed);
  } else if (message.kind == Kind::kDisconnectReply && state_ == State::kDisconnecting) {
    disconnected(State::kClosed);
  }
}

/// Acts out what the dead process's kernel would have sent.
void Id::handle_death() {
  // A peer with no process is a port that nobody listened on.
  if (is_iwarp()) return receive({peer_->pid == 0 ? Kind::kReject : Kind::kDisconnect});
  if (state_ == State::kConnecting) return refused(kRejectNoListener);
  if (state_ >= State::kReplied && state_ <= State::kAccepted) return refused(kRejectByConsumer);
  receive({Kind::kDisconnect});
}

void Id::on_read(CmEvent& read) {
  try {
    if (read.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
      reveal(*static_cast<Id*>(read.listen_id));
    } else if (read.event == RDMA_CM_EVENT_CONNECT_RESPONSE && qp != nullptr) {
      establish();
      read.event = RDMA_CM_EVENT_ESTABLISHED;
    } else if (read.event == RDMA_CM_EVENT_REJECTED) {
      fail_qp();
    } else if (read.event == RDMA_CM_EVENT_MULTICAST_JOIN) {
      attach_to_group(read.param.ud.ah_attr.grh.dgid);
    }
  } catch (const Failure& failure) {
    const bool joins = read.event == RDMA_CM_EVENT_MULTICAST_JOIN;
    read.event = joins ? RDMA_CM_EVENT_MULTICAST_ERROR : RDMA_CM_EVENT_CONNECT_ERROR;
    read.status = -failure.error;
    if (joins) return;
    fail_qp();
    // One failure is enough: drop the rejection that may have caused it.
    events().events.withdraw([&](const auto& each) { return each->owner == this; });
  }
}

}  // namespace softnic
