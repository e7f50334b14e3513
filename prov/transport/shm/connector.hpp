// The event thread's half of a lane. It exchanges hellos and memory with the peer, even while the
// application makes no progress, and then waits for the peer to hang up.
#pragma once

#include "base/address.hpp"
#include "base/list.hpp"
#include "base/local_socket.hpp"
#include "base/memory_file.hpp"
#include "transport/shm/layout.hpp"
#include "verbs/event_thread.hpp"

namespace weft::shm {

class Lane;
class LaneFactory;
struct WithNews;

/// Which of a context's lanes a connection belongs to.
struct PeerKey {
  auto operator<=>(const PeerKey&) const = default;

  Address address;
  uint8_t context = 0;
};

/// A call whose hello has come.
struct Call {
  static Result<Call> receive(LocalSocket& socket);

  LocalSocket socket;
  Hello hello;
  PeerKey caller;
};

/// Used under the control mutex, which the destructor takes itself. Once it is established, the
/// worker may also use the socket, the memory and the peer's hello without it.
class Connector final : public SetHook, public Hook<WithNews>, Immovable {
 public:
  enum class State : uint8_t {
    kIdle,
    kCalling,      ///< Its hello is out.
    kAnswering,    ///< Its hello is out in answer, with its commons and the segment.
    kConfirming,   ///< The caller has both, and has sent its own commons.
    kEstablished,  ///< Either end may write.
    kDeclined,     ///< It was never established, so the device can take its place.
    kHungUp,
  };

  Connector(LaneFactory& factory, Lane& lane, const PeerKey& key);
  ~Connector();

  const PeerKey& key() const { return key_; }
  Lane& lane() const { return lane_; }
  State state() const { return state_; }

  void call(LocalSocket socket);
  /// It gives up a call of its own.
  void answer(Call call);
  /// Our own call takes precedence. The peer's waits unanswered, until the peer has answered ours.
  void hold(Call call) { rival_ = std::move(call.socket); }
  /// For good. It unmaps the memory, and gives the socket away.
  LocalSocket close();

  const LocalSocket& socket() const { return socket_; }
  /// Our index in the segment.
  size_t side() const { return side_; }
  Segment& segment() const { return segment_.as<Segment>(); }
  /// At first only the doorbell is mapped, so that a quiet pair needs no page tables of its own.
  SharedPages& peer_commons() { return peer_commons_; }
  const Hello& peer_hello() const { return peer_hello_; }

 private:
  void enter(State state);
  LocalSocket hang_up();
  void start(State state, LocalSocket socket);
  void speak();
  Result<> send_hello(std::span<const int> files) const;
  void on_readable();
  Result<> take_answer();
  Result<> take_word(std::span<Descriptor> files) const;
  Result<> take_confirmation();
  void establish();
  void decline(Error reason);

  LaneFactory& factory_;
  Lane& lane_;
  PeerKey key_;
  State state_ = State::kIdle;
  uint8_t side_ = 0;
  uint8_t retries_ = 0;
  uint64_t token_;
  Hello peer_hello_;
  Descriptor segment_file_;  // Until the hello has taken it along.
  SharedPages segment_;
  SharedPages peer_commons_;
  LocalSocket socket_;
  LocalSocket rival_;
  verbs::DescriptorWatch watch_;
  verbs::Timer timer_;
};

}  // namespace weft::shm
