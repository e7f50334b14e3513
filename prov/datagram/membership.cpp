#include "datagram/membership.hpp"

#include <arpa/inet.h>

#include "base/log.hpp"

namespace weft::datagram {
namespace {

bool is_multicast(const Address& address) {
  if (address.family() == AF_INET)
    return IN_MULTICAST(
        ntohl(reinterpret_cast<const sockaddr_in*>(address.get())->sin_addr.s_addr));
  return IN6_IS_ADDR_MULTICAST(&reinterpret_cast<const sockaddr_in6*>(address.get())->sin6_addr);
}

}  // namespace

Result<> Membership::join() {
  if (!is_multicast(group_)) return invalid("%s is no multicast address", group_.text().c_str());
  const auto lock = site_.thread().lock();
  id_ = WEFT_TRY(verbs::CmId::create(site_.thread(), this, RDMA_PS_UDP));
  WEFT_TRY(id_.bind(site_.address.with_port(0)));
  WEFT_TRY(
      check_errno(FI_WEFT_E_JOIN,
                  rdma_join_multicast(id_.get(), const_cast<sockaddr*>(group_.get()), nullptr)));
  has_asked_ = true;
  return {};
}

Membership::~Membership() {
  const auto lock = site_.thread().lock();
  if (is_attached_)
    ibv_detach_mcast(site_.queue_pair, &answer_.ah_attr.grh.dgid, answer_.ah_attr.dlid);
  if (has_asked_) {
    (void)check_errno(FI_WEFT_E_LEAVE,
                      rdma_leave_multicast(id_.get(), const_cast<sockaddr*>(group_.get())));
  }
  id_.reset();
  events_.withdraw(source_);
}

Result<Destination::Shared> Membership::destination() {
  if (destination_) return destination_;
  if ((directions_ & FI_SEND) == 0)
    return refuse(FI_EOPNOTSUPP, "the endpoint has joined %s only to receive",
                  group_.text().c_str());
  if (!has_joined_.load(std::memory_order_acquire))
    return refuse(FI_EOPBADSTATE, "the join of %s has not completed", group_.text().c_str());
  destination_ = WEFT_TRY(Destination::create(site_.domain.protection(), answer_));
  return destination_;
}

Result<> Membership::attach(const rdma_ud_param& answer) {
  answer_ = answer;
  if ((directions_ & FI_RECV) == 0) return {};
  WEFT_TRY(check_status(FI_WEFT_E_JOIN, ibv_attach_mcast(site_.queue_pair, &answer.ah_attr.grh.dgid,
                                                         answer.ah_attr.dlid)));
  is_attached_ = true;
  return {};
}

void Membership::on_cm_event(const verbs::CmEvent& event) {
  if (event.type != RDMA_CM_EVENT_MULTICAST_JOIN) {
    WEFT_WARN("%s: %s", group_.text().c_str(), event.error().sentence().c_str());
    return events_.post_error(source_, event.error());
  }
  if (has_joined_.load(std::memory_order_relaxed)) return;
  if (const Result<> attached = attach(event.parameters.ud); !attached)
    return events_.post_error(source_, attached.error());
  has_joined_.store(true, std::memory_order_release);
  events_.post(FI_JOIN_COMPLETE, source_, source_.context);
}

}  // namespace weft::datagram
