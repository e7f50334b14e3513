// A line: the event thread's half of a session. It makes and accepts the session's links.
#pragma once

#include <boost/intrusive/set_hook.hpp>
#include <compare>
#include <memory>
#include <vector>

#include "engine/handshake.hpp"
#include "engine/link.hpp"
#include "verbs/event_thread.hpp"

namespace weft::engine {

class Terminal;

/// Which of an endpoint's sessions a line belongs to.
struct LineKey {
  auto operator<=>(const LineKey&) const = default;

  Address peer;  ///< Where the peer listens.
  uint8_t peer_context = 0;
  uint8_t context = 0;
  Role peer_role = Role::kPeer;
};

/// What the peer said of itself in the handshake.
struct Terms {
  uint32_t buffer_size = 0;
  bool rma_by_message = false;
  bool negotiates = false;
};

struct WithNews;
/// A place in an ordered index.
using Filed =
    boost::intrusive::set_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

/// Everything here is used under the control mutex.
class Line : public Filed, public Hook<WithNews>, Pinned {
 public:
  enum class Patience : uint8_t {
    kUntilTimeout,  ///< The peer may still be starting.
    kOneAttempt,    ///< The peer was there once, and has gone.
  };

  Line(Terminal& terminal, Session& session, const LineKey& key);

  const LineKey& key() const { return key_; }
  Session& session() const { return session_; }
  const Terms& terms() const { return terms_; }

  /// Gets a link, unless there is one or one is on its way.
  void dial(Patience patience = Patience::kUntilTimeout);
  /// fi_connect: asks the passive endpoint at key().peer for the first link.
  void introduce(std::vector<std::byte> application_data);
  /// fi_accept.
  Result<> accept_introduction(verbs::CmId id, const rdma_conn_param& request, const Hello& hello,
                               Bytes application_data);

  /// Fails the link's queue pair, and tells the peer.
  void drop(Link& link);
  /// Gives the session up for good.
  void end(Error reason, Bytes rejection = {});

  // The news that the engine collects.
  LinkList& new_links() { return new_links_; }
  /// No error while the session lives.
  Error ending() const { return ending_; }

  // For the switchboard and the links.
  bool is_resumed_by(const Hello& hello) const;
  void answer(verbs::CmId id, const rdma_conn_param& request, const Hello& hello);
  void on_event(Link& link, const verbs::CmEvent& event);

 private:
  enum class State : uint8_t { kIdle, kPausing, kResolving, kRequesting, kLinked, kEnded };

  void attempt();
  Result<> start_attempt();
  Result<> advance_attempt(const verbs::CmEvent& event);
  void on_rejected(const verbs::CmEvent& event);
  void on_attempt_failed(Error error, bool peer_is_there = false);
  bool is_final(Error error) const;
  void on_timer();

  bool outranks(const Hello& hello) const;
  Result<> accept(verbs::CmId& id, const rdma_conn_param& request, const Hello& hello,
                  Bytes application_data);
  Result<> create_queue_pair(verbs::CmId& id, Link& link) const;
  PrivateData own_hello(Bytes application_data) const;
  void learn(const Hello& hello);
  void hand_over(std::unique_ptr<Link> link);
  void on_established(Bytes application_data);
  void on_link_lost(Error error);
  void close(Error reason);

  Terminal& terminal_;
  Session& session_;
  LineKey key_;
  Terms terms_;

  State state_ = State::kIdle;
  Patience patience_ = Patience::kUntilTimeout;
  bool introducing_ = false;  // The application has yet to see FI_CONNECTED.
  /// Names this end of this session, so that a peer which restarts or gives up is told apart.
  uint64_t incarnation_;
  uint64_t peer_incarnation_ = 0;
  /// Grows with every attempt of either end, so that a late request can't displace a newer link.
  uint32_t epoch_ = 0;
  Milliseconds deadline_ = 0;
  Milliseconds pause_ = 0;
  Error last_error_;
  Error ending_;
  std::vector<std::byte> introduction_;

  Link* live_ = nullptr;
  LinkList new_links_;
  std::unique_ptr<Link> attempt_;
  verbs::Timer timer_;
};

}  // namespace weft::engine
