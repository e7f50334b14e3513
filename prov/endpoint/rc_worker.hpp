// The one place that joins the protocol to the RC transport, so that the short path of both
// inlines.
#pragma once

#include "protocol/eager.hpp"
#include "transport/rc/interface.hpp"
#include "transport/rc/listener.hpp"

namespace weft {

class RcWorker final : public protocol::Worker {
 public:
  struct Shape {
    bool is_directed;      ///< Receives may name their source.
    bool has_single_peer;  ///< It needs fewer buffers.
  };

  static Result<std::shared_ptr<RcWorker>> open(Domain& domain, Shape shape);
  RcWorker(Domain& domain, bool is_directed, const rc::Geometry& geometry)
      : Worker(domain, interface_, is_directed), interface_(domain, *this, geometry) {}

  void progress() noexcept override;
  bool arm() noexcept override { return interface_.arm(); }
  std::array<int, 2> descriptors() const override { return interface_.descriptors(); }

  rc::Interface& rc_interface() { return interface_; }

 private:
  rc::Interface interface_;
};

class RcContext final : public protocol::EndpointContext {
 public:
  RcContext(const std::shared_ptr<RcWorker>& worker, rc::Listener& listener, const Plan& plan,
            const rc::LaneFactory::Options& options)
      : EndpointContext(worker, lanes_, plan),
        lanes_(worker->rc_interface(), listener, *this, statistics(), options) {}
  ~RcContext() { drop_peers(); }

  static bool is_short(size_t length) { return transport::is_short(length); }
  template <bool kIsShort>
  [[gnu::always_inline]] bool try_send(const void* buffer, size_t length, void* /*descriptor*/,
                                       fi_addr_t peer, uint64_t flags, uint64_t data, uint64_t tag,
                                       void* context) noexcept {
    return try_send_over<rc::Lane, kIsShort>(buffer, length, peer, flags, data, tag, context);
  }

  rc::LaneFactory& lanes() { return lanes_; }

 private:
  rc::LaneFactory lanes_;
};

}  // namespace weft
