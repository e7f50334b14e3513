// The handshake and the disconnection on iWARP, with the events of Linux's iw_cm. There is no third
// message and no answer to a disconnection, and the kernel moves the queue pair.
#include "cm.hpp"
#include "qp.hpp"

namespace softnic {

/// The queue pair that this side's offer names, whether or not rdma_create_qp made it.
Qp* Id::offered_qp() const {
  const auto found = device.qps.find(local.qp_number);
  return found != device.qps.end() ? found->second : nullptr;
}

void Id::open_stream() {
  Qp* target = offered_qp();
  require(target != nullptr && target->current_state() != IBV_QPS_ERR);
  prepare_qp(target, IBV_QPS_RTS);
  target->join_stream(handle, state_ == State::kRequested);
  enter(State::kConnected);
}

void Id::fail_stream_qp() {
  Qp* target = offered_qp();
  if (target != nullptr && target->uses_stream(handle)) target->fail();
}

bool Id::close_stream(bool tells_peer) {
  if (state_ != State::kConnected) return false;
  fail_stream_qp();
  if (tells_peer) send(Message::Kind::kDisconnect);
  enter(State::kClosed);
  report(RDMA_CM_EVENT_DISCONNECTED);
  return true;
}

void Id::take_stream_reply(const Message& reply) {
  remote_handle = reply.source;
  remote_ = reply.offer;
  enter(State::kReplied);
  try {
    open_stream();
    report(RDMA_CM_EVENT_ESTABLISHED, 0, remote_);
  } catch (const Failure& failure) {
    send(Message::Kind::kDisconnect);
    enter(State::kClosed);
    report(RDMA_CM_EVENT_CONNECT_ERROR, -failure.error);
  }
}

void Id::receive_on_stream(const Message& message) {
  const bool rejects = message.kind == Message::Kind::kReject;
  if (message.kind == Message::Kind::kReply && state_ == State::kConnecting) {
    return take_stream_reply(message);
  }
  if (!rejects && message.kind != Message::Kind::kDisconnect) return;
  if (state_ == State::kConnected) {
    close_stream(false);
  } else if (state_ == State::kConnecting) {
    const bool refused =
        rejects && (message.status != kRejectByConsumer || settings.rejects_by_reset == 0);
    enter(State::kClosed);
    report(RDMA_CM_EVENT_REJECTED, refused ? -ECONNREFUSED : -ECONNRESET,
           rejects ? message.offer : Offer{});
  } else {
    enter(State::kClosed);
  }
}

}  // namespace softnic
