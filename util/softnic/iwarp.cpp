// A queue pair on iWARP. It lives and dies with its connection, and nothing is acknowledged.
#include <algorithm>
#include <utility>

#include "qp.hpp"
#include "visit.hpp"

namespace softnic {

void Qp::join_stream(uint32_t id, bool accepted) {
  const std::lock_guard lock(shared_.send_queue.lock);
  stream_ = id;
  must_speak_first_ = !accepted;
  shared_.awaits_first_request = accepted;
}

bool Qp::uses_stream(uint32_t id) {
  const std::lock_guard lock(shared_.send_queue.lock);
  return stream_ == id;
}

/// By a message, as the caller may not hold control().
void Qp::close_stream() {
  if (stream_ == 0) return;
  Fabric& fabric = device_.fabric();
  fabric.send(fabric.self(), {Message::Kind::kStreamClosed, std::exchange(stream_, 0)});
}

/// Calls `action` as the responder's NIC, if the responder is still there.
template <class Action>
void Qp::with_responder(const Action& action) {
  Visit visit(device_, *peer_, *peer_->arena);
  SharedQp& responder = visit.arena().qp(attributes_.dest_qp_num);
  if (responder.number == attributes_.dest_qp_num && responder.remote_number == qp_num) {
    action(visit, responder);
  }
}

ibv_wc_status Qp::attempt_on_stream(const ibv_send_wr& wr, uint64_t length) {
  // A read's response is a write to the requester's buffer.
  const auto refuses_response = [&](const ibv_sge& sge) {
    return sge.length != 0 && arena_.translate(sge.lkey, pd->handle, IBV_ACCESS_REMOTE_WRITE,
                                               sge.addr, sge.length) == nullptr;
  };
  if (fetches(wr.opcode) && std::ranges::any_of(sges_of(wr), refuses_response)) {
    return IBV_WC_LOC_PROT_ERR;
  }
  const ibv_wc_status status = attempt(wr, length);
  if (status == kNotReady) {
    with_responder([](Visit& visit, SharedQp& qp) { visit.fail(qp, IBV_EVENT_QP_FATAL); });
  } else if (status == IBV_WC_SUCCESS && std::exchange(must_speak_first_, false)) {
    with_responder([](Visit&, SharedQp& qp) { qp.awaits_first_request = false; });
  }
  return status;
}

}  // namespace softnic
