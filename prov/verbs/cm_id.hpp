// An rdma_cm id with its queue pair, and the interface through which its events arrive.
#pragma once

#include <rdma/rdma_cma.h>

#include <cstddef>
#include <optional>
#include <span>

#include "base/address.hpp"
#include "base/error.hpp"
#include "base/settings.hpp"

namespace weft::verbs {

class CmId;
class EventThread;
struct Port;

// What the InfiniBand CM's messages leave for private data in the TCP port space.
inline constexpr size_t kConnectDataLimit = 56;
inline constexpr size_t kRejectDataLimit = 148;

/// A copy of an event that has been acknowledged, so a handler may destroy the id.
struct CmEvent {
  rdma_cm_event_type type;
  int status;
  /// Zero-padded to the limit by the transport. Valid during the call.
  std::span<const std::byte> private_data;
  /// `conn` in the TCP port space, `ud` in the UDP one. In a multicast event, `ud.private_data`
  /// is the context of the join.
  decltype(rdma_cm_event::param) parameters;

  Error error() const;
};

/// Its methods run on the event thread, with the control mutex held.
class CmHandler {
 public:
  virtual void on_cm_event(const CmEvent& event) = 0;
  /// Only listeners hear this. The request's own events are dropped until it has a handler.
  virtual void on_request(CmId request, const CmEvent& event);

 protected:
  ~CmHandler() = default;
};

/// Declare it after everything that its handler uses, so that events stop first.
class CmId {
 public:
  CmId() = default;
  CmId(CmId&& other) noexcept { *this = std::move(other); }
  CmId& operator=(CmId&& other) noexcept;
  ~CmId() { reset(); }

  static Result<CmId> create(EventThread& thread, CmHandler* handler,
                             rdma_port_space space = RDMA_PS_TCP);
  /// Destroys the queue pair and the id, which disconnects or rejects the peer.
  void reset();

  explicit operator bool() const { return id_ != nullptr; }
  rdma_cm_id* get() const { return id_; }
  ibv_qp* queue_pair() const { return held_ != nullptr ? held_ : id_->qp; }
  void set_handler(CmHandler* handler);
  Address local_address() const;
  Address peer_address() const;

  Result<> bind(const Address& address);
  /// The same, but it logs nothing.
  bool try_bind(const Address& address);
  Result<> listen(int backlog);
  /// `source` may be empty.
  Result<> resolve_address(const Address& source, const Address& destination);
  Result<> resolve_route();
  /// In place of resolve_route(), on InfiniBand.
  Result<> use_path(ibv_path_data path);
  /// The route that has been resolved, in the form that use_path() takes.
  std::optional<ibv_path_data> path() const;
  /// Takes an FI_TC_* value, which FI_WEFT_TRAFFIC_CLASS outranks. Call it before resolve_route()
  /// or listen().
  Result<> set_traffic_class(const Settings& settings, uint32_t traffic_class);
  /// Refuses a domain of another device than the one that the address led to, and a queue pair that
  /// is smaller than `attributes` ask for.
  Result<> create_queue_pair(ibv_pd* domain, ibv_qp_init_attr attributes);

  // A reliable connection, with the retry rules that docs/architecture.md explains.
  /// With `holds_reply`, the peer's acceptance comes as CONNECT_RESPONSE, and the peer can't send
  /// until establish(). That is not for iWARP.
  Result<> connect(const Port& port, const Settings& settings,
                   std::span<const std::byte> private_data, bool holds_reply);
  Result<> establish();
  /// `request` is the CONNECT_REQUEST's `parameters.conn`.
  Result<> accept(const Port& port, const Settings& settings, const rdma_conn_param& request,
                  std::span<const std::byte> private_data);
  /// Call it once the queue pair is connected: rdma_cm has a sender wait 655 ms after each
  /// receiver-not-ready.
  void shorten_not_ready_delay();
  Result<> reject(std::span<const std::byte> private_data);
  /// Moves the queue pair to the error state, which flushes it, and tells the peer if there is one.
  void disconnect();

 private:
  friend class EventThread;

  CmId(EventThread& thread, rdma_cm_id* id) : thread_(&thread), id_(id) {}
  static void dispatch(EventThread& thread, rdma_cm_event* raised);
  void return_queue_pair();

  EventThread* thread_ = nullptr;
  rdma_cm_id* id_ = nullptr;
  ibv_qp* held_ = nullptr;  // Taken from the id, so that librdmacm leaves the reply to us.
};

}  // namespace weft::verbs
