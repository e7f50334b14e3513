#include "endpoint/direct_endpoint.hpp"

#include "direct/path.hpp"
#include "endpoint/connection_request.hpp"
#include "transport/rc/handshake.hpp"

namespace weft {
namespace {

Error read_rejection(std::span<const std::byte> private_data) {
  const Result<rc::Rejection> rejection = rc::parse_rejection(private_data);
  return rejection ? rejection->error() : Error(FI_WEFT_E_PROTOCOL_MISMATCH);
}

class DirectEndpoint final : public Endpoint {
 public:
  DirectEndpoint(Domain& domain, const fi_info& info, void* context)
      : Endpoint(domain, info, FI_CLASS_EP, context), connection_(domain, fid, read_rejection) {}

  Result<> take_handle(const fi_info& info) {
    // No event may come while the id has no handler.
    const auto lock = domain().fabric().events().lock();
    Inheritance heritage = WEFT_TRY(inherit(domain().fabric(), info));
    if (heritage.id)
      connection_.adopt(std::move(heritage.id),
                        heritage.is_request ? &heritage.parameters : nullptr);
    return {};
  }

  void finish(Domain::Guard& guard) override {
    if (path_ == nullptr) return;
    path_->silence();
    path_->shut_down(guard);
  }

  Result<> get_option(int name, void* value, size_t* length) const override {
    if (name == FI_OPT_CM_DATA_SIZE) return give_size(direct::kConnectionDataLimit, value, length);
    return Endpoint::get_option(name, value, length);
  }

  Result<Address> name() override {
    if (!connection_.local_address()) WEFT_TRY(bind_to_device());
    return connection_.local_address();
  }

  Result<> set_name(const Address& address) override {
    const Address own = WEFT_TRY(name_for(address));
    return connection_.bind(own);
  }

  Result<Address> peer() const override {
    const Address address = connection_.peer_address();
    if (!address) return refuse(FI_ENOTCONN, "the endpoint has no peer");
    return address;
  }

  Result<> connect(const Address& address, std::span<const std::byte> data) override {
    return connection_.connect(address, data, traffic_class());
  }

  Result<> accept(std::span<const std::byte> data) override { return connection_.accept(data); }

  Result<> shutdown(Domain::Guard& guard) override {
    if (path_ == nullptr || connection_.state() == direct::Connection::State::kIdle)
      return refuse(FI_ENOTCONN, "the endpoint has no connection to shut down");
    path_->shut_down(guard);
    return {};
  }

 private:
  /// Receives are posted before there is a peer, so the address must lead to the device already.
  Result<> bind_to_device() {
    const Address held = connection_.local_address();
    if (held && !held.is_wildcard()) return {};
    const Address own = WEFT_TRY(source_address());
    return connection_.bind(held ? own.with_port(held.port()) : own);
  }

  Result<Started> start() override {
    if (!bindings_.events) return refuse(FI_ENOEQ, "a MSG endpoint needs an EQ");
    WEFT_TRY(bind_to_device());
    path_ = WEFT_TRY(direct::Path::open(domain(), info(), bindings_, connection_));
    return Started{path_.get(), PathKind::kDirect};
  }

  direct::Connection connection_;
  std::unique_ptr<direct::Path> path_;
};

}  // namespace

Result<std::unique_ptr<Endpoint>> open_direct_endpoint(Domain& domain, const fi_info& info,
                                                       void* context) {
  if ((info.caps & (FI_TAGGED | FI_ATOMIC | FI_MULTI_RECV | FI_RMA_EVENT | FI_MULTICAST)) != 0)
    return invalid("a plain MSG endpoint has only what a queue pair does; ask fi_getinfo for more");
  auto endpoint = std::make_unique<DirectEndpoint>(domain, info, context);
  WEFT_TRY(endpoint->take_handle(info));
  return endpoint;
}

}  // namespace weft
