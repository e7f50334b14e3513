// A plain MSG endpoint's connection: what its calls may do in each state, and what its EQ shows.
#pragma once

#include "direct/private_data.hpp"
#include "object/domain.hpp"
#include "object/event_queue.hpp"
#include "transport/rc/connection.hpp"
#include "verbs/event_thread.hpp"
#include "verbs/path_events.hpp"

namespace weft::direct {

/// Its methods take the control mutex, which covers all of its state.
class Connection final : rc::Connection::Owner, verbs::DeviceHandler {
 public:
  using State = rc::Connection::State;

  /// Tells from a rejection by something other than a plain MSG endpoint why it was made.
  using RejectionReader = Error (*)(Bytes private_data);

  /// Events name `source`.
  Connection(Domain& domain, ::fid& source, RejectionReader read_rejection);
  ~Connection();

  /// Takes over a passive endpoint's address, or with `request` its request.
  void adopt(verbs::CmId adopted, const rdma_conn_param* request);
  Result<> bind(const Address& address);
  /// Empty while unknown.
  Address local_address() const;
  Address peer_address() const;

  /// Creates the queue pair. `mailbox` gets mail when the connection ends.
  Result<ibv_qp*> enable(ibv_qp_init_attr attributes, EventQueue& events,
                         verbs::PathEvents& mailbox);
  Result<> connect(const Address& peer, Bytes data, uint32_t traffic_class);
  Result<> accept(Bytes data);

  /// Disconnects and tells the EQ, the first time.
  void end(Error cause);
  /// Destroys the queue pair and gives up a connection that was never made. No more mail is sent.
  void release();

  State state() const { return connection_.state(); }
  /// Once it has ended.
  Error cause() const { return cause_; }

 private:
  Result<> on_route(rc::Connection& connection) override;
  Result<> on_accepted(Bytes private_data) override;
  void on_established(Bytes private_data) override;
  void on_failure(rc::Connection& connection, Error error, Bytes private_data) override;
  void on_device_event(const verbs::DeviceEvent& event) override;
  void end(Error cause, Bytes rejection);
  void report_loss(Error cause);
  verbs::CmId& id() { return connection_.id(); }

  Domain& domain_;
  verbs::EventThread& thread_;
  ::fid& source_;
  RejectionReader read_rejection_;
  EventQueue* events_ = nullptr;
  verbs::PathEvents* mailbox_ = nullptr;
  Error cause_;
  bool was_connected_ = false;
  bool watching_ = false;
  bool loss_reported_ = false;
  Address local_;
  Address peer_;
  PrivateData greeting_;
  rc::Connection connection_;
  verbs::DeviceWatch watch_;
};

/// True if the device is gone, and so flushes nothing.
bool is_device_lost(Error cause);

}  // namespace weft::direct
