// The life of a plain MSG endpoint's connection, which the event thread drives and the EQ shows.
#pragma once

#include <atomic>

#include "direct/private_data.hpp"
#include "object/domain.hpp"
#include "object/event_queue.hpp"
#include "verbs/event_thread.hpp"
#include "verbs/path_events.hpp"

namespace weft::direct {

/// Its methods take the control mutex, which covers all of its state.
class Connection final : verbs::CmHandler, verbs::DeviceHandler {
 public:
  enum class State : uint8_t {
    kIdle,
    kRequested,  ///< A peer waits for fi_accept.
    kConnecting,
    kAccepting,
    kConnected,
    kEnded,  ///< The queue pair, if there is one, is in the error state.
  };

  /// Tells from a rejection by something other than a plain MSG endpoint why it was made.
  using RejectionReader = Error (*)(Bytes private_data);

  /// Events name `source`.
  Connection(Domain& domain, ::fid& source, RejectionReader read_rejection);
  ~Connection();

  /// Takes over a passive endpoint's address, or with `request` its request.
  void adopt(verbs::CmId id, const rdma_conn_param* request);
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

  State state() const { return state_.load(std::memory_order_acquire); }
  /// Once it has ended.
  Error cause() const { return cause_; }

 private:
  void on_cm_event(const verbs::CmEvent& event) override;
  void on_device_event(const verbs::DeviceEvent& event) override;
  void on_established(const verbs::CmEvent& event);
  void on_rejected(const verbs::CmEvent& event);
  void end(Error cause, Bytes rejection);
  void report_loss(Error cause);
  void enter(State state) { state_.store(state, std::memory_order_release); }

  Domain& domain_;
  verbs::EventThread& thread_;
  ::fid& source_;
  RejectionReader read_rejection_;
  EventQueue* events_ = nullptr;
  verbs::PathEvents* mailbox_ = nullptr;
  std::atomic<State> state_ = State::kIdle;
  Error cause_;
  bool was_connected_ = false;
  bool watching_ = false;
  bool loss_reported_ = false;
  Address local_;
  Address peer_;
  rdma_conn_param request_ = {};
  PrivateData greeting_;
  verbs::CmId id_;
  verbs::DeviceWatch watch_;
};

/// True if the device is gone, and so flushes nothing.
bool is_device_lost(Error cause);

}  // namespace weft::direct
