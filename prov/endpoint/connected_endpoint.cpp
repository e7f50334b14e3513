// The MSG endpoint on the engine: a context with one peer. The passive endpoint only introduces
// the two ends. Each has a listener of its own, through which a failed link is replaced.
#include <algorithm>
#include <atomic>

#include "base/log.hpp"
#include "endpoint/connection_request.hpp"
#include "endpoint/engine_endpoints.hpp"
#include "endpoint/listening_endpoint.hpp"
#include "transport/limits.hpp"

namespace weft {
namespace {

/// fi_cm(3) has longer data cut.
rc::Bytes what_fits(rc::Bytes data) {
  return data.first(std::min(data.size(), transport::kConnectionDataLimit));
}

class ConnectedEndpoint final : public SingleEndpoint, rc::ConnectionObserver {
 public:
  ConnectedEndpoint(Domain& domain, const fi_info& info, void* context)
      : SingleEndpoint(domain, info, context) {}

  Result<> take_handle(const fi_info& info) {
    const auto lock = domain().fabric().events().lock();
    heritage_ = WEFT_TRY(inherit(domain().fabric(), info));
    if (!heritage_.id) return {};
    if (!heritage_.is_request) {
      const Address address = heritage_.id.local_address();
      heritage_.id.reset();
      return set_name(address);
    }
    accepted_at_ = heritage_.id.local_address();
    peer_ = heritage_.id.peer_address().with_port(
        WEFT_TRY(rc::parse_hello(heritage_.private_data)).port);
    // The kernel gives a request's link-local address no zone, but wants one to bind it.
    const Address own = WEFT_TRY(meaning_of(accepted_at_));
    return listener_.bind(own.with_port(0));
  }

  Result<Address> name() override { return accepted_at_ ? accepted_at_ : SingleEndpoint::name(); }

  Result<> set_name(const Address& address) override {
    if (accepted_at_)
      return refuse(FI_EOPBADSTATE, "an endpoint for a request has the listener's name");
    return SingleEndpoint::set_name(address);
  }

  Result<Address> peer() const override {
    if (!peer_) return refuse(FI_ENOTCONN, "the endpoint has no peer");
    return peer_;
  }

  Result<> connect(const Address& address, rc::Bytes data) override {
    if (accepted_at_)
      return refuse(FI_EOPBADSTATE, "an endpoint for a request accepts, and doesn't connect");
    WEFT_TRY(context_->check_unconnected());
    context_->rc_lanes().introduce(address, what_fits(data));
    peer_ = address;
    return {};
  }

  Result<> accept(rc::Bytes data) override {
    if (!heritage_.id) return refuse(FI_EOPBADSTATE, "the endpoint has no request to accept");
    const rc::Hello hello = WEFT_TRY(rc::parse_hello(heritage_.private_data));
    WEFT_TRY(context_->check_unconnected());
    return context_->rc_lanes().accept(std::move(heritage_.id), heritage_.parameters, hello,
                                       what_fits(data));
  }

  Result<> shutdown(Domain::Guard& guard) override {
    if (context_ == nullptr || !peer_ || heritage_.id)
      return refuse(FI_ENOTCONN, "the endpoint has no connection to shut down");
    leaving_ = true;
    context_->shut_down(guard);
    if (shared_.receive_path() == nullptr)
      context_->worker().receives().remove_receives(Error(FI_WEFT_E_CANCELED));
    announce_end();
    return {};
  }

  void finish(Domain::Guard& guard) override {
    leaving_ = true;
    SingleEndpoint::finish(guard);
  }

  Result<> get_option(int name, void* value, size_t* length) const override {
    if (name == FI_OPT_CM_DATA_SIZE)
      return give_size(transport::kConnectionDataLimit, value, length);
    return SingleEndpoint::get_option(name, value, length);
  }

 private:
  Result<Started> start() override {
    if (!bindings_.events) return refuse(FI_ENOEQ, "a MSG endpoint needs an EQ");
    return start_context(this);
  }

  void on_connected(rc::Bytes data) override {
    connected_ = true;
    bindings_.events->post_connection(FI_CONNECTED, fid, data);
  }

  void on_refused(Error error, rc::Bytes data) override {
    if (leaving_) return;
    WEFT_LOG(error.code() == FI_WEFT_E_REJECTED ? FI_LOG_INFO : FI_LOG_WARN,
             "no connection was made: %s", error.sentence().c_str());
    bindings_.events->post_error(fid, error, 0, data);
  }

  void on_shutdown() override {
    if (!leaving_) announce_end();
  }

  /// The end that calls fi_shutdown hears too, as with verbs: both ends may call it, and then wait.
  void announce_end() {
    if (connected_.exchange(false)) bindings_.events->post_connection(FI_SHUTDOWN, fid);
  }

  Inheritance heritage_;
  Address accepted_at_;
  Address peer_;
  std::atomic<bool> connected_ = false;
  std::atomic<bool> leaving_ = false;
};

}  // namespace

Result<std::unique_ptr<Endpoint>> open_connected_endpoint(Domain& domain, const fi_info& info,
                                                          void* context) {
  auto endpoint = std::make_unique<ConnectedEndpoint>(domain, info, context);
  WEFT_TRY(endpoint->take_handle(info));
  return endpoint;
}

}  // namespace weft
