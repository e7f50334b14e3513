// A station: one endpoint's (or one context's) place at an engine. It turns the application's calls
// into operations, finds their sessions, and knows where they report.
#pragma once

#include <boost/intrusive/set.hpp>
#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/engine.hpp"
#include "engine/switchboard.hpp"
#include "object/exit_hook.hpp"

namespace weft::engine {

inline constexpr uint64_t kBothSides = FI_SEND | FI_RECV;

inline void count(fi_weft_traffic& traffic, uint64_t length) {
  ++traffic.messages;
  traffic.bytes += length;
}

class Station final : public DataPath, public Terminal, public ExitHook, AddressObserver, Pinned {
 public:
  struct Plan {
    uint64_t capabilities;
    bool ordered_writes;  ///< The application asked for write-after-write order.
    uint8_t context;
    // An RDM endpoint has the first, and a MSG endpoint the second.
    AddressVector* addresses;
    ConnectionObserver* observer;
    EventQueue* events;  ///< For peers that go down, and devices that fail. May be null.
    ::fid* source;       ///< Of those events.
  };

  /// Peers can reach it from now on. May throw std::bad_alloc.
  static std::unique_ptr<Station> open(std::shared_ptr<Engine> engine, Switchboard& switchboard,
                                       const Plan& plan);
  Station(std::shared_ptr<Engine> engine, Switchboard& board, const Plan& plan);
  /// Drops, without a word, whatever close() hasn't dealt with.
  ~Station();

  Engine& engine() const { return *engine_; }
  const Plan& plan() const { return plan_; }

  /// Has the sides (FI_SEND, FI_RECV or both) report to `bindings`, which drive the engine from now
  /// on.
  Result<> attach(const Bindings& bindings, uint64_t sides);
  void detach(uint64_t sides);
  const Bindings& receive_bindings() const { return *receive_; }

  // ---- fast_path.hpp

  bool try_send(const void* buffer, size_t length, void* descriptor, fi_addr_t peer, uint64_t flags,
                uint64_t data, uint64_t tag, void* context) noexcept;
  bool try_receive(void* buffer, size_t length, void* descriptor, fi_addr_t peer, uint64_t flags,
                   uint64_t tag, uint64_t ignore, void* context) noexcept;
  CompletionQueue* transmit_queue() const { return transmit_queue_; }
  CompletionQueue* receive_queue() const { return receive_queue_; }
  Counter* send_counter() const { return send_counter_; }
  fi_weft_statistics& tally() { return tally_; }

  // ---- calls.cpp

  Result<> send(const Transfer& transfer) override;
  Result<> receive(const Transfer& transfer) override { return engine_->receive(transfer); }
  Result<> write(const Transfer& transfer) override;
  Result<> read(const Transfer& transfer) override;
  Result<> atomic(const Transfer& transfer, const AtomicPart& part) override;
  void flush() override { engine_->flush(); }
  bool cancel(void* context) override;

  // ---- station.cpp

  /// A MSG endpoint's one session.
  Result<> connect(const Address& passive, Bytes data);
  Result<> accept(verbs::CmId id, const rdma_conn_param& request, const Hello& hello, Bytes data);

  Line& open_line(const LineKey& key) override;
  /// Takes charge of a session that open_line() made.
  void admit(Session& session);
  void on_linked(const Session& session);
  void on_ending(const Session& session);
  void on_ended(const Session& session);
  void destroy(Session& session);

  /// `visit` may end the session that it is given.
  void for_each_session(const auto& visit) {
    for (Session& session : sessions_) visit(session);
  }

  /// What the open offers of all its sessions count toward FI_WEFT_UNSENT_LIMIT.
  size_t& unsent_bytes() { return unsent_bytes_; }
  enum class Limit : uint8_t { kOwn, kPeers };
  /// Logs that sends are being refused, once for each limit.
  void warn_of_limit(Limit limit, const Address& peer);
  bool is_exiting() const { return is_exiting_; }

  void report(const Report& report, Error error) const;
  /// An entry for the peer's write or atomic with CQ data.
  void report_remote(const Session& session, uint64_t kind, uint64_t length, uint32_t data) const;
  void report_event(Error error, uint64_t data = FI_ADDR_NOTAVAIL) const;
  /// Whether a receive that hanging up cuts short gets an entry.
  bool reports_receives() const {
    return (silent_sides_ & FI_RECV) == 0 || engine_.use_count() > 1;
  }
  fi_weft_statistics statistics() const;

  // ---- closing.cpp

  // These deliver what is owed first, and may sleep, with `guard` released.

  /// Ends every session. Operations that this cuts short are dropped.
  void close(Domain::Guard& guard) { hang_up(guard, kBothSides, kBothSides); }
  /// The same, but they report FI_ECANCELED.
  void shut_down(Domain::Guard& guard) { hang_up(guard, kBothSides, 0); }
  /// Closes FI_SEND or FI_RECV alone, and ends only the sessions on which it leaves work undone.
  /// Another thread may be closing the other side meanwhile.
  void close_side(Domain::Guard& guard, uint64_t side);
  void stop_accepting();

 private:
  struct AddressOf {
    using type = Address;
    const Address& operator()(const Session& session) const { return session.address(); }
  };

  // calls.cpp
  Result<Operation*> begin(const Transfer& transfer, Operation::Step step);
  Result<> start_rma(const Transfer& transfer, Operation::Step step, fi_weft_traffic& traffic);
  Result<> submit(Operation& operation);

  // station.cpp
  Result<Session*> session_for(fi_addr_t peer, bool refusable);
  Result<Session*> find_or_dial(Source index, uint8_t peer_context, bool refusable);
  Session*& route(size_t peer_context, size_t index);
  Result<Line*> open_connection(const Address& peer);
  void name(Session& session, fi_addr_t index);
  void unroute(const Session& session);
  void rename(const Address& address, fi_addr_t index);
  void on_insert(fi_addr_t index, const Address& address) noexcept override;
  void on_remove(fi_addr_t index, const Address& address) noexcept override;
  void cache_bindings();

  // closing.cpp
  void release_buffers() override;
  void drain(Domain::Guard& guard, Milliseconds limit) override {
    hang_up(guard, kBothSides, kBothSides, limit);
  }
  void hang_up(Domain::Guard& guard, uint64_t sides, uint64_t silent_sides,
               Milliseconds limit = kForever);
  bool wait_while(Domain::Guard& guard, bool (*is_busy)(const Session&), Milliseconds limit);

  fi_addr_t peer_mask_;  // Zero on a MSG endpoint, which ignores addresses.
  std::span<Session* const> first_routes_;
  Counter* send_counter_ = nullptr;
  CompletionQueue* transmit_queue_ = nullptr;
  CompletionQueue* receive_queue_ = nullptr;
  std::shared_ptr<Engine> engine_;
  fi_weft_statistics tally_ = {};

  Plan plan_;
  Bindings unbound_;
  const Bindings* transmit_ = &unbound_;
  const Bindings* receive_ = &unbound_;
  uint64_t silent_sides_ = 0;
  uint64_t closing_sides_ = 0;

  bool is_exiting_ = false;
  bool outage_reported_ = false;
  std::array<bool, 2> warned_of_limit_ = {};
  size_t unsent_bytes_ = 0;

  /// By the peer's receive context, and then by its index in the AV. Filled on first use.
  std::vector<std::vector<Session*>> routes_;
  boost::intrusive::multiset<Session, boost::intrusive::key_of_value<AddressOf>,
                             boost::intrusive::constant_time_size<false>>
      sessions_;
  struct Gone {
    Error refusal;  ///< For the inject that was last told to try again.
    bool reported = false;
  };
  std::unordered_map<Source, Gone> gone_;
  Error disconnection_;  // Of a MSG endpoint.
};

}  // namespace weft::engine
