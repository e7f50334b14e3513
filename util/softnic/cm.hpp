// rdma_cm. cm_address.cpp takes an id as far as a listener or a route, cm_connection.cpp from
// there on, with cm_iwarp.cpp where iWARP differs; cm.cpp routes messages and events, and
// cm_calls.cpp has the exported calls. Everything here needs control().
#pragma once

#include <infiniband/sa.h>
#include <rdma/rdma_cma.h>

#include <list>
#include <map>

#include "address.hpp"
#include "device.hpp"
#include "event_queue.hpp"

namespace softnic {

class Id;

inline constexpr uint8_t kDefaultAckTimeout = 18;  // About a second.

struct CmEvent : rdma_cm_event {
  Id* owner;  // Can't be destroyed until this is acknowledged. For a request, the listener.
  Offer offer;
};

struct CmChannel : rdma_event_channel {
  CmChannel() : rdma_event_channel{} { fd = events.fd(); }

  EventQueue<std::unique_ptr<CmEvent>> events;
};

/// A port on one device, which this process holds.
struct PortName {
  Nic nic;
  Fabric::Claim claim;
};

class Id : public rdma_cm_id {
 public:
  enum class State {
    kIdle,
    kBound,
    kListening,
    kAddressResolved,
    kRouteResolved,
    kConnecting,  // We sent the request.
    kReplied,     // We got the reply, and have yet to confirm it.
    kRequested,   // We got the request.
    kAccepted,    // We sent the reply.
    kConnected,
    kDisconnecting,       // We asked to disconnect.
    kDisconnectReceived,  // The peer did, and awaits our answer.
    kClosed,
  };

  struct Group {
    Address address;
    ibv_gid gid;
    bool receives;
  };

  /// With no channel, the id is synchronous.
  Id(rdma_event_channel* events, void* user_context, rdma_port_space space);
  /// Tells the peer, and withdraws unread events. No more will come.
  void retire();
  void migrate(rdma_event_channel* events);

  void bind(Address address, bool may_listen);
  void listen();
  void resolve_address(const sockaddr* source, const Address& destination);
  void resolve_route();
  /// Takes the place of resolve_route().
  void adopt_path(const ibv_path_record& record);
  void join(const Address& address, bool receives, void* user_context);
  void leave(const Address& address);
  bool listens_for(const Message& request) const;

  void connect(const rdma_conn_param* parameters);
  void accept(const rdma_conn_param* parameters);
  void reject(const void* data, uint8_t size);
  void establish();
  /// Returns true if an event will follow.
  bool disconnect();
  /// Ends an iWARP connection. Returns false if there was none.
  bool close_stream(bool tells_peer);
  /// Data has come, so the peer has had the reply, whatever became of its confirmation.
  void notify();
  bool connecting() const { return state_ == State::kConnecting; }
  /// Returns the mask of the attributes that it has filled in for `attributes.qp_state`.
  int qp_attributes(ibv_qp_attr& attributes) const;
  void prepare_qp(ibv_qp* target, ibv_qp_state goal) const;

  void take_request(const PeerRef& peer, const Message& request);
  void receive(const Message& message);
  /// Has the news of its peer's death arrive, if and when the network would carry it.
  void learn_of_death();
  void handle_removal(Nic nic);
  /// Does what librdmacm does as it hands an event to the program.
  void on_read(CmEvent& read);

  bool talks_to(const Peer& peer) const { return peer_.get() == &peer; }

  bool synchronous() const { return own_channel_ != nullptr; }
  CmChannel& events() const { return *static_cast<CmChannel*>(channel); }

  Device& device;
  const uint32_t handle;
  uint32_t remote_handle = 0;
  Offer local{};
  int unacknowledged = 0;
  bool ipv6_only = false;
  uint8_t type_of_service = 0;
  uint8_t ack_timeout = kDefaultAckTimeout;
  std::optional<ibv_qp_init_attr> qp_for_requests;  // From rdma_create_ep.

 private:
  Address& source() { return reinterpret_cast<Address&>(route.addr.src_storage); }
  const Address& source() const { return reinterpret_cast<const Address&>(route.addr.src_storage); }
  Address& destination() { return reinterpret_cast<Address&>(route.addr.dst_storage); }
  bool datagram() const { return ps == RDMA_PS_UDP; }
  bool serves_both_families(const Address& address) const;
  bool take_port(const Address& address, bool exclusive);
  void attach_to_group(const ibv_gid& gid);
  void attach_device(Nic nic);
  Nic choose_nic(const Address& to) const;
  PeerRef find_listener();
  void release_ports();
  void set_path();
  void show_path();
  bool path_reaches_port() const;

  void enter(State state);
  void send(Message::Kind kind, int status = 0);
  Offer make_offer(const rdma_conn_param* parameters, size_t room) const;
  void fail_qp();
  void hang_up();
  void time_out();
  void handle_death();
  void refused(int reason, Offer offer = {});
  void wait_out();
  void disconnected(State next, int status = 0);

  Qp* offered_qp() const;
  void open_stream();
  void fail_stream_qp();
  void take_stream_reply(const Message& reply);
  void receive_on_stream(const Message& message);

  std::unique_ptr<CmEvent> new_event(rdma_cm_event_type type, int status, const Offer& offer = {});
  void report(rdma_cm_event_type type, int status = 0, const Offer& offer = {});
  void report(std::unique_ptr<CmEvent> news);
  void release_delayed();
  void reveal(const Id& listener);

  State state_ = State::kIdle;
  std::unique_ptr<CmChannel> own_channel_;
  Nic nic_ = 0;  // Once it has `verbs`.
  Nic remote_nic_ = 0;
  std::map<std::string, PortName> port_names_;
  in_port_t counted_port_ = 0;
  bool any_port_ = false;
  ibv_sa_path_rec path_{};
  PeerRef peer_;
  Offer remote_{};
  bool muted_ = false;  // The kernel reports nothing of a request's id until it has been accepted.
  std::list<Group> groups_;
  std::list<std::unique_ptr<CmEvent>> delayed_;
};

class ConnectionManager {
 public:
  explicit ConnectionManager(Device& device) : device_(device) {}

  void send(const PeerRef& peer, Message message);
  void receive(const PeerRef& peer, const Message& message);
  /// Whether a cut is losing messages between these devices.
  static bool is_cut(Nic own, const Peer& peer, Nic remote);
  /// Runs `action` when next a port comes up.
  void hold(std::function<void()> action) { held_.push_back(std::move(action)); }
  /// Passes on what waited while a port was down, as retransmission would.
  void resume();
  void handle_death(const PeerRef& peer);
  /// Closing a channel ends the ids that still use it.
  void retire_users_of(const rdma_event_channel* channel);
  void handle_removal(Nic nic);
  bool manages(uint32_t qp_number) const;

  /// Runs `action` after `delay`, if the id still exists.
  void later(const Id& id, Microseconds delay, std::function<void(Id&)> action);

  std::map<uint32_t, Id*> ids;
  std::set<Id*> listeners;
  std::multiset<in_port_t> ports;  // Those that this process's ids are bound to.
  /// Ports that were closed on a silent device. While their names are held, no caller is rejected.
  std::map<std::string, PortName> silent_ports;
  uint32_t last_handle = 0;
  uint32_t last_port = 0;

 private:
  void transmit(const PeerRef& peer, const Message& message);
  void retransmit(const PeerRef& peer, const Message& message, bool cut = false);
  Id* addressee(const Peer& peer, const Message& message) const;

  Device& device_;
  std::vector<std::function<void()>> held_;
};

// Reasons for RDMA_CM_EVENT_REJECTED, from the InfiniBand specification.
inline constexpr int kRejectTimeout = 4;
inline constexpr int kRejectNoListener = 8;
inline constexpr int kRejectByConsumer = 28;

std::string port_name(rdma_port_space space, sa_family_t family, Nic nic, in_port_t port);
/// The context and protection domain that a device's ids share, as in librdmacm never closed.
ibv_pd* shared_pd(Nic nic);

}  // namespace softnic
