#include "verbs/cm_id.hpp"

#include <algorithm>
#include <cstring>

#include "base/check.hpp"
#include "base/fork.hpp"
#include "base/log.hpp"
#include "verbs/event_thread.hpp"
#include "verbs/faults.hpp"
#include "verbs/port.hpp"

namespace weft::verbs {
namespace {

constexpr int kResolveTimeout = 2000;  // In milliseconds.
constexpr uint8_t kRetries = 6;        // Soft-RoCE takes 7 as unlimited, and so hides a dead peer.
constexpr uint8_t kNotReadyRetries = 7;  // Unlimited: a receiver may sleep as long as it likes.
constexpr uint8_t kAckTimeout = 16;      // 4.096 us << 16 is 268 ms: a dead link fails in 2 s.
constexpr uint8_t kNotReadyDelay = 12;   // 0.64 ms.
constexpr int kMostReads = 16;           // Outstanding RDMA reads; each costs responder memory.

rdma_conn_param connection_parameters(const Port& port, std::span<const std::byte> private_data) {
  return {
      .private_data = private_data.data(),
      .private_data_len = static_cast<uint8_t>(private_data.size()),
      .responder_resources = static_cast<uint8_t>(std::min(port.device.max_qp_rd_atom, kMostReads)),
      .initiator_depth =
          static_cast<uint8_t>(std::min(port.device.max_qp_init_rd_atom, kMostReads)),
      .flow_control = 1,
      .retry_count = kRetries,
      .rnr_retry_count = kNotReadyRetries,
  };
}

/// Kernels before 5.1 lack the option. They take the timeout from the path, which also works.
void set_ack_timeout(rdma_cm_id* id) {
  uint8_t timeout = kAckTimeout;
  rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, sizeof timeout);
}

/// The code points are RFC 4594's for the nearest service class.
uint8_t dscp_of(uint32_t traffic_class) {
  switch (traffic_class) {
    case FI_TC_LOW_LATENCY:
      return 18;
    case FI_TC_DEDICATED_ACCESS:
      return 46;
    case FI_TC_BULK_DATA:
      return 10;
    case FI_TC_SCAVENGER:
      return 8;
    case FI_TC_NETWORK_CTRL:
      return 48;
    default:
      return fi_tc_dscp_get(traffic_class);
  }
}

Address address_of(const sockaddr* address) {
  if (address->sa_family != AF_INET && address->sa_family != AF_INET6) return {};
  return *Address::from(address);
}

sockaddr* raw(const Address& address) {
  return address ? const_cast<sockaddr*>(address.get()) : nullptr;
}

}  // namespace

Error CmEvent::error() const { return cm_error(type, status); }

void CmHandler::on_request(CmId request, const CmEvent& /*event*/) { (void)request.reject({}); }

CmId& CmId::operator=(CmId&& other) noexcept {
  if (this != &other) {
    reset();
    thread_ = other.thread_;
    id_ = std::exchange(other.id_, nullptr);
  }
  return *this;
}

Result<CmId> CmId::create(EventThread& thread, CmHandler* handler, rdma_port_space space) {
  const auto lock = thread.lock();
  const ForkGuard guard;
  rdma_cm_id* id = nullptr;
  WEFT_TRY(check_errno(FI_WEFT_E_CREATE_ID, rdma_create_id(thread.channel(), &id, handler, space)));
  return CmId(thread, id);
}

void CmId::reset() {
  if (id_ == nullptr) return;
  const auto lock = thread_->lock();
  if (id_->qp != nullptr) rdma_destroy_qp(id_);
  const ForkGuard guard;
  rdma_destroy_id(std::exchange(id_, nullptr));
}

void CmId::dispatch(EventThread& thread, rdma_cm_event* raised) {
  std::byte bytes[UINT8_MAX];
  CmEvent event = {.type = raised->event, .status = raised->status, .parameters = raised->param};
  // `conn` and `ud` begin alike.
  if (const rdma_conn_param& sent = raised->param.conn;
      sent.private_data_len != 0 && sent.private_data != nullptr) {
    std::memcpy(bytes, sent.private_data, sent.private_data_len);
    event.private_data = {bytes, sent.private_data_len};
  }
  const bool is_request = event.type == RDMA_CM_EVENT_CONNECT_REQUEST;
  rdma_cm_id* id = raised->id;
  auto* handler = static_cast<CmHandler*>((is_request ? raised->listen_id : id)->context);
  rdma_ack_cm_event(raised);

  // Only a hint, as when a bond fails over. A queue pair that it breaks fails by itself.
  if (event.type == RDMA_CM_EVENT_ADDR_CHANGE) return;
  if (is_request) {
    id->context = nullptr;
    CmId request(thread, id);
    if (handler != nullptr) handler->on_request(std::move(request), event);
  } else if (handler != nullptr) {
    handler->on_cm_event(event);
  }
}

void CmId::set_handler(CmHandler* handler) {
  const auto lock = thread_->lock();
  id_->context = handler;
}

Address CmId::local_address() const { return address_of(rdma_get_local_addr(id_)); }
Address CmId::peer_address() const { return address_of(rdma_get_peer_addr(id_)); }

Result<> CmId::bind(const Address& address) {
  const ForkGuard guard;
  if (rdma_bind_addr(id_, raw(address)) == 0) return {};
  const Error error(FI_WEFT_E_BIND_ADDRESS, errno);
  WEFT_WARN("%s: %s", address.text().c_str(), error.sentence().c_str());
  return fail(error);
}

Result<> CmId::listen(int backlog) {
  const ForkGuard guard;
  return check_errno(FI_WEFT_E_LISTEN, rdma_listen(id_, backlog));
}

Result<> CmId::resolve_address(const Address& source, const Address& destination) {
  return check_errno(FI_WEFT_E_RESOLVE_ADDRESS,
                     rdma_resolve_addr(id_, raw(source), raw(destination), kResolveTimeout));
}

Result<> CmId::resolve_route() {
  return check_errno(FI_WEFT_E_RESOLVE_ROUTE, rdma_resolve_route(id_, kResolveTimeout));
}

Result<> CmId::set_traffic_class(uint32_t traffic_class) {
  if (traffic_class == FI_TC_UNSPEC) return {};
  auto service = static_cast<uint8_t>(dscp_of(traffic_class) << 2);
  return check_errno(FI_WEFT_E_SET_OPTION, rdma_set_option(id_, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS,
                                                           &service, sizeof service));
}

Result<> CmId::create_queue_pair(ibv_pd* domain, ibv_qp_init_attr& attributes) {
  if (id_->verbs == nullptr || id_->verbs->device != domain->context->device) {
    return refuse(FI_ENETUNREACH, "the address %s is not on the domain's device, %s",
                  local_address().text().c_str(), domain->context->device->name);
  }
  // librdmacm creates it in the id's context, which is not the domain's.
  ibv_context* librdmacms = std::exchange(id_->verbs, domain->context);
  const int result = rdma_create_qp(id_, domain, &attributes);
  id_->verbs = librdmacms;
  return check_errno(FI_WEFT_E_CREATE_QP, result);
}

Result<> CmId::connect(const Port& port, std::span<const std::byte> private_data) {
  set_ack_timeout(id_);
  rdma_conn_param parameters = connection_parameters(port, private_data);
  return check_errno(FI_WEFT_E_CONNECT, rdma_connect(id_, &parameters));
}

Result<> CmId::accept(const Port& port, const rdma_conn_param& request,
                      std::span<const std::byte> private_data) {
  set_ack_timeout(id_);
  rdma_conn_param parameters = connection_parameters(port, private_data);
  // The event has turned the caller's two numbers into ours.
  parameters.responder_resources =
      std::min(parameters.responder_resources, request.responder_resources);
  parameters.initiator_depth = std::min(parameters.initiator_depth, request.initiator_depth);
  return check_errno(FI_WEFT_E_ACCEPT, rdma_accept(id_, &parameters));
}

void CmId::shorten_not_ready_delay() {
  // This fails on a queue pair that has failed already, and its owner hears of that anyway.
  ibv_qp_attr attributes = {.min_rnr_timer = kNotReadyDelay};
  ibv_modify_qp(id_->qp, &attributes, IBV_QP_MIN_RNR_TIMER);
}

Result<> CmId::reject(std::span<const std::byte> private_data) {
  return check_errno(FI_WEFT_E_REJECT, rdma_reject(id_, private_data.data(),
                                                   static_cast<uint8_t>(private_data.size())));
}

void CmId::disconnect() {
  // rdma_disconnect fails where there is no connection, and may then have done nothing.
  if (rdma_disconnect(id_) == 0 || id_->qp == nullptr) return;
  ibv_qp_attr attributes = {.qp_state = IBV_QPS_ERR};
  (void)check_status(FI_WEFT_E_MODIFY_QP, ibv_modify_qp(id_->qp, &attributes, IBV_QP_STATE));
}

}  // namespace weft::verbs
