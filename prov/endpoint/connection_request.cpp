#include "endpoint/connection_request.hpp"

#include "base/log.hpp"
#include "direct/private_data.hpp"
#include "transport/limits.hpp"
#include "transport/rc/handshake.hpp"

namespace weft {
namespace {

using rc::Bytes;

/// A request is answered by fi_endpoint or fi_reject, and takes no call of its own.
constinit fi_ops no_calls = {
    .size = sizeof no_calls,
    .close = [](::fid*) { return -FI_ENOSYS; },
    .bind = [](::fid*, ::fid*, uint64_t) { return -FI_ENOSYS; },
    .control = [](::fid*, int, void*) { return -FI_ENOSYS; },
    .ops_open = [](::fid*, const char*, uint64_t, void**, void*) { return -FI_ENOSYS; },
};

Result<Bytes> parse_introduction(Bytes private_data) {
  const rc::Hello hello = WEFT_TRY(rc::parse_hello(private_data));
  if (hello.role != rc::Role::kIntroduction) return fail(FI_WEFT_E_PROTOCOL_MISMATCH);
  return hello.application_data;
}

}  // namespace

Result<Protocol> protocol_of(const fi_info& info) {
  if (info.ep_attr == nullptr || info.ep_attr->type != FI_EP_MSG)
    return invalid("only endpoints of type FI_EP_MSG have connections");
  switch (info.ep_attr->protocol) {
    case FI_PROTO_RDMA_CM_IB_RC:
      return Protocol::kDirect;
    case FI_WEFT_PROTO_ENGINE:
      return Protocol::kEngine;
    default:
      return invalid("ep_attr->protocol %#x is none of weft's", info.ep_attr->protocol);
  }
}

ConnectionRequest::ConnectionRequest(verbs::CmId id, Protocol protocol, const verbs::CmEvent& event)
    : handle_{.fclass = FI_CLASS_CONNREQ, .ops = &no_calls},
      protocol_(protocol),
      heritage_{.id = std::move(id),
                .is_request = true,
                .parameters = event.parameters.conn,
                .private_data = {event.private_data.begin(), event.private_data.end()}} {
  heritage_.parameters.private_data = nullptr;  // It died with the event.
  heritage_.parameters.private_data_len = 0;
  heritage_.id.set_handler(this);
}

Result<Bytes> ConnectionRequest::screen() {
  const Result<Bytes> data = protocol_ == Protocol::kEngine
                                 ? parse_introduction(heritage_.private_data)
                                 : direct::parse_private_data(heritage_.private_data);
  if (!data) {
    WEFT_WARN("refused a connection from %s: %s", id().peer_address().text().c_str(),
              data.error().sentence().c_str());
    (void)answer(rc::PrivateData(rc::Rejection{rc::refusal_for(data.error())}).bytes());
  }
  return data;
}

void ConnectionRequest::turn_away(const char* reason) {
  WEFT_WARN("refused a connection from %s: %s", id().peer_address().text().c_str(), reason);
  // The direct protocol has no way to say why.
  (void)(protocol_ == Protocol::kDirect
             ? reject({})
             : answer(rc::PrivateData(rc::Rejection{rc::Refusal::kNotNow}).bytes()));
}

Result<> ConnectionRequest::reject(Bytes data) {
  if (protocol_ == Protocol::kDirect) return answer(direct::PrivateData(data).bytes());
  data = data.first(std::min(data.size(), transport::kConnectionDataLimit));
  return answer(rc::PrivateData(rc::Rejection{rc::Refusal::kApplication, data}).bytes());
}

Result<> ConnectionRequest::answer(Bytes private_data) {
  verbs::CmId id = std::move(heritage_.id);
  if (abandoned_) return {};
  return id.reject(private_data);
}

Result<Inheritance> ConnectionRequest::hand_over() {
  if (abandoned_)
    return refuse(FI_ECONNABORTED, "the request is void: %s", abandoned_.sentence().c_str());
  heritage_.id.set_handler(nullptr);
  return std::move(heritage_);
}

void ConnectionRequest::on_cm_event(const verbs::CmEvent& event) {
  abandoned_ = event.error();
  heritage_.id.reset();
}

}  // namespace weft
