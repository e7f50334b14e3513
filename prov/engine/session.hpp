// A session: the ordered conversation with one incarnation of one peer. Its parts are in
//
//   session.cpp    the life of its operations, and closing
//   canceling.cpp  taking operations back, for fi_cancel and at exit
//   cutting.cpp    from operations to packets
//   outbound.cpp   posting packets, and retiring them
//   inbound.cpp    frames from the peer
//   target.cpp     the peer's RMA and atomics, where our CPU does them
//   recovery.cpp   links coming and going, and the replay
//   fast_path.hpp  a small message, each way
#pragma once

#include <initializer_list>
#include <optional>

#include "engine/line.hpp"
#include "engine/matcher.hpp"
#include "engine/operation.hpp"
#include "engine/packet.hpp"

namespace weft::engine {

class Engine;
class Station;
struct Unmatched;

struct Scheduled;
struct Throttled;
struct Halted;

class Session : public Filed,
                public Hook<Scheduled>,
                public Hook<Throttled>,
                public Hook<Halted>,
                Pinned {
 public:
  /// It is made and destroyed under the control mutex, and made by either thread.
  Session(Station& station, const LineKey& key);

  Station& station() const { return station_; }
  Line& line() { return line_; }
  const Address& address() const { return address_; }
  uint8_t peer_context() const { return peer_context_; }
  /// Whether the application's new operations to this address belong here.
  bool takes_operations() const { return !ending_ && !is_own_callee_; }
  Error ending() const { return ending_; }
  bool has_ended() const { return ended_; }
  /// Nothing refers to it any more.
  bool is_spent() const { return ended_ && unmatched_ == 0; }

  Source source() const { return source_; }
  fi_addr_t reported_source() const { return reported_source_; }
  CompletionQueue* plain_queue() const { return plain_queue_; }
  void set_source(Source source, fi_addr_t reported, CompletionQueue* plain_queue);

  // ---- fast_path.hpp

  bool try_send(const void* buffer, size_t length, uint64_t flags, uint64_t data, uint64_t tag,
                void* context);
  bool try_receive(const std::byte* bytes, size_t length);
  bool try_ack();

  // ---- session.cpp

  /// A new operation of this session's. May throw std::bad_alloc unless one has been reserved.
  Operation& begin(Operation::Origin origin, Operation::Step step);
  /// False if it would have to wait, and may not. It is then gone.
  bool submit(Operation& operation);
  /// Whether the last submit() was refused.
  bool has_refused() const { return refused_; }
  /// Whether a new message must be refused for now, because too many wait for a receive.
  bool is_over_limit(size_t length) {
    return (throttle_ == wire::Throttle::kMessages || unsent_bytes_ != 0) && check_limits(length);
  }
  /// The buffers that it holds, if it has given none back since the last tick. Other completions
  /// prove nothing: the device of a peer that doesn't poll still answers probes.
  uint32_t stalled_buffers() const { return has_advanced_ ? 0 : buffers_held_; }
  /// Probes the link if the peer has sent nothing since the last call.
  void keep_alive();
  /// Probes the link if the session waits for the peer. False if it doesn't.
  bool tick();
  /// Gets the CQ slots of unsignalled requests back.
  void reclaim();
  void owe_ack() { owe(kAck); }

  uint64_t unmatched() const { return unmatched_; }
  void keep_unmatched() { ++unmatched_; }
  void drop_unmatched();

  /// Fixes its debts: what the peer asks for from now on is done, but isn't waited for.
  void begin_closing(uint64_t sides);
  /// Whether anything that closing must deliver has yet to arrive.
  bool is_in_debt() const;
  /// Whether an operation of this side (FI_SEND or FI_RECV) has yet to report.
  bool has_work(uint64_t side) const;
  void say_goodbye();
  bool is_parting() const { return parting_; }
  bool is_saying_goodbye() const;
  void reopen();

  // ---- canceling.cpp

  /// May throw std::bad_alloc, which changes nothing.
  bool cancel(void* context);
  /// Gives up every operation that would still touch a buffer of the application's.
  void release_buffers();

  // ---- outbound.cpp

  /// Posts all that can be posted now.
  void pump() noexcept;
  void on_sent(Link& link, const ibv_wc& completion);
  /// Tells the peer whether the session is on the inbox's lists of throttled and halted ones.
  void throttle_peer();

  // ---- inbound.cpp

  /// May throw std::bad_alloc, and can then be called again with the same frame.
  void receive(Link& link, wire::Bytes bytes);
  /// Brings an offer's payload into a receive.
  void fetch(Operation& receive, uint64_t handle, std::span<const wire::Piece> pieces);
  /// Tells the sender of an offer that it will never be matched. May throw std::bad_alloc.
  void decline(uint64_t handle, fi_weft_error reason);
  /// Has the rest of the segmented message in `stored` go into a receive instead.
  void redirect_segments(Operation& receive, wire::Bytes stored);

  // ---- recovery.cpp

  /// Under the control mutex.
  void read_news();
  /// Fails the link, and starts draining it.
  void break_link(Link& link);
  /// Its operations fail once its links have drained.
  void end(Error reason);
  /// Ends it now, without waiting for a device that may never answer.
  void abandon(Error reason);

 private:
  /// Packets that need no operation.
  enum Owed : uint8_t {
    kAck = 1,
    kResume = 2,
    kThrottle = 4,
    kGoodbye = 8,
    kProbe = 16,
    kAckIsDebt = 32
  };

  // fast_path.hpp
  void post_inline(Packet& packet, bool signalled);
  void hear(uint32_t control);

  // session.cpp
  void owe(Owed packet);
  void reply(Operation& operation, Operation::Step step);
  void dequeue(Operation& operation);
  void await(Operation& operation);
  void stop_awaiting(Operation& operation);
  void abort(Operation& operation, Error error);
  void release(Operation& operation);
  void finish(Operation& operation);
  bool any_packet(bool (*test)(const Packet&)) const;
  bool check_limits(size_t length);
  bool has_signalled_request() const;

  // canceling.cpp
  Operation* find_cancelable(void* context);
  Operation* adopt_inline_send(void* context);
  void send_withdrawal(uint64_t handle, wire::Withdrawal withdrawal);
  void expire_cancels();
  void give_up(Operation& send);
  Result<> on_withdraw(const wire::Header& header);
  void on_withdrawn(uint64_t handle);

  // cutting.cpp
  Packet* cut_queued();
  bool needs_receipt(const Operation& fenced) const;
  Packet* cut_receipt_request(Operation& fenced);
  Packet* cut(Operation& operation);
  Packet* cut_message(Operation& operation);
  Packet* cut_offer(Operation& operation);
  Packet* cut_pull(Operation& operation);
  Packet* cut_answer(Operation& operation);
  Packet* cut_rdma(Operation& operation, Packet::Kind kind);
  Packet* cut_write_frame(Operation& operation);
  Packet* cut_last(Operation& operation, Packet::Watch watch, const wire::Header& header);
  Packet* cut_request(Operation& operation, const wire::Header& header,
                      std::initializer_list<wire::Bytes> body);
  Packet* cut_payload(Operation& operation, const wire::Header& header, wire::Bytes body,
                      uint64_t end, size_t room);
  size_t frame_room() const;
  bool goes_by_rendezvous(uint64_t length) const;
  void entrust_payload(Packet& packet, Operation& operation);
  Packet* make_frame(const wire::Header& header, std::initializer_list<wire::Bytes> body = {},
                     size_t payload = 0);
  Packet* make_probe();
  Packet* make_packet(Packet::Kind kind, size_t length, bool needs_buffer);

  // outbound.cpp
  void send_filled(Packet& packet, const void* buffer, uint64_t flags);

  bool post_chain();
  Packet* next_packet();
  Packet* next_frame();
  Packet* make_owed(Owed owed, wire::Type type, uint32_t data);
  void stage(Packet& packet);
  void watch_for_ack(Packet& packet);
  void on_post_failed(int status);
  void retire_until(Packet* end);
  void retire(Packet& packet);
  uint32_t peer_lag() const;
  void acknowledge();
  void settle(Packet& packet, Error error);
  void lose(Packet& packet, Error error);
  void release_buffer(Packet& packet);
  bool has_backlog() const;
  void wait_for_resources();
  uint32_t own_throttle() const;

  // inbound.cpp
  Result<> dispatch(Link& link, const wire::Frame& frame);
  Result<> on_first(const wire::Frame& frame);
  Result<> on_segment(wire::Bytes payload);
  Result<> on_pull(const wire::Frame& frame);
  Result<> on_answer(const wire::Frame& frame);

  // target.cpp
  void on_write(const wire::Frame& frame);
  void on_read(const wire::Frame& frame);
  Result<> on_atomic(const wire::Frame& frame);
  Error resolve(const Pieces& remote, uint64_t capability, uint64_t rights, Pieces& local) const;
  Operation& begin_service(const wire::Frame& request, Operation::Step step);

  // recovery.cpp
  void on_send_failed(Link& link, const ibv_wc& completion);
  void mark_links();
  void on_drained(Link& link);
  void doubt_log();
  void note_failure_at(const Packet& packet);
  void try_to_resume();
  Result<> confirm(uint32_t count);
  void prepare_replay();
  bool needs_peer_count() const;
  void fail_everything();

  // What a small message touches comes first.
  uint32_t posted_ = 0;       // Requests on the link.
  uint32_t clear_limit_ = 0;  // The link's depth, or zero while a new frame can't go straight out.
  uint32_t until_signal_;     // Requests that may yet go unsignalled.
  uint32_t sent_ = 0;         // Frames, as the peer counts them.
  uint32_t received_ = 0;
  uint32_t heard_ = 0;  // The control word of the peer's last frame, with its count.
  Source source_ = kUnknownSource;
  fi_addr_t reported_source_ = FI_ADDR_NOTAVAIL;
  CompletionQueue* plain_queue_ = nullptr;  // Null unless a message needs nothing but an entry.
  uint8_t owed_ = 0;
  ibv_qp* queue_pair_ = nullptr;  // Null while nothing may be posted.
  Engine& engine_;
  Station& station_;
  Fifo<Packet> log_;  // Posted, in order.
  Fifo<Packet, &Packet::next_unacknowledged> unacknowledged_;

  Fifo<Packet> doubted_;  // On a link that failed. The peer's count says which arrived.
  Fifo<Packet> replay_;   // To be posted again.
  // Replies never wait behind the application's operations: a fence there may be waiting for them.
  List<Operation, Queued> replies_;
  List<Operation, Queued> queue_;
  List<Operation, OfSession> operations_;
  uint32_t unstarted_ = 0;  // The application's operations, before and
  uint32_t started_ = 0;    // after their first packet.
  uint32_t awaiting_ = 0;
  uint32_t buffers_held_ = 0;
  uint32_t frame_limit_ = 0;
  uint32_t received_at_keepalive_ = 0;
  size_t unsent_bytes_ = 0;  // The charges of its open offers.
  bool rma_by_message_ = false;
  bool negotiates_ = false;
  wire::Throttle throttle_ = wire::Throttle::kOff;  // What the peer has no room for.
  bool has_advanced_ = false;  // It has given a buffer back since the last tick.
  bool has_cancels_ = false;
  bool refused_ = false;
  bool closing_ = false;
  bool parting_ = false;

  // A segmented message goes into one of these two.
  Operation* assembling_ = nullptr;
  Unmatched* storing_ = nullptr;
  uint64_t segments_length_ = 0;
  uint64_t segments_offset_ = 0;
  uint64_t unmatched_ = 0;
  // Of the peer's write that is arriving as frames.
  uint64_t written_ = 0;
  Error write_error_;

  Link* link_ = nullptr;
  LinkList current_;  // Owns link_.
  LinkList draining_;
  bool had_link_ = false;
  uint32_t fruitless_links_ = 0;  // In a row, each failing at the same place in the log.
  uint64_t fruitless_place_ = 0;  // Zero for the link's own packets, where any success is headway.
  bool is_hopeless_ = false;
  Milliseconds fruitless_since_ = 0;
  std::optional<uint32_t> final_count_;  // From the peer's goodbye.
  Error ending_;
  bool ended_ = false;
  bool violated_ = false;  // The peer broke the protocol, so nothing more from it is believed.

  // The line's own copy is the event thread's to change.
  Address address_;
  uint8_t peer_context_;
  bool is_own_callee_;
  Line line_;
};

}  // namespace weft::engine
