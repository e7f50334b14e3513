// How one user's processes find each other. A name (a node number, a port) is owned by binding an
// abstract Unix socket, which the kernel frees however its owner ends. Each pair of processes has
// a link, whose hang-up reports a death.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "arena.hpp"
#include "message.hpp"

namespace softnic {

/// How long datagrams wait for a new peer's hello. Only a stopped process takes this long.
inline constexpr Microseconds kMeetingTime = 2000 * kMillisecond;

/// A process, perhaps this one.
struct Peer {
  pid_t pid = 0;
  Microseconds found_at = now();
  std::atomic<Arena*> arena = nullptr;  // Null until its hello arrives.
  Relaxed<bool> dead;

  // Under leaf().
  Mapping mapping;
  std::vector<Descriptor> sockets;  // Two, if both sides connected at once. We send on the first.
  std::deque<Message> unsent;
};
using PeerRef = std::shared_ptr<Peer>;

/// Thread-safe: it takes leaf().
class Fabric {
 public:
  struct Arrival {
    PeerRef peer;
    std::optional<Message> message;  // Nothing, if the peer has died.
  };

  /// Owns a name until it is destroyed.
  struct Release {
    int socket;
    void operator()(Fabric* fabric) const;
  };
  using Claim = std::unique_ptr<Fabric, Release>;

  explicit Fabric(Heap& heap);

  uint32_t node() const { return node_; }
  Peer& self() const { return *self_; }

  /// Null if the name is taken.
  Claim claim(const std::string& name);
  /// The owner of a name. If there is none, a peer that is already dead.
  PeerRef find(const std::string& name);
  PeerRef find_node(uint32_t node);
  std::vector<PeerRef> peers();

  /// Never blocks, and keeps the order of messages to one peer.
  void send(Peer& peer, const Message& message);

  /// Waits for messages and deaths, until `deadline` or interrupt(). For one thread only.
  std::vector<Arrival> wait(Microseconds deadline);
  void interrupt() { ring(interrupt_); }

  /// In a forked child: lets go of all that is the parent's, or its death would go unnoticed.
  void abandon();

 private:
  Descriptor connect_to(const std::string& name) const;
  void watch(int operation, int fd, uint32_t events);
  void unwatch(int fd);
  PeerRef link(pid_t pid, Descriptor socket);
  void accept_from(int listener);
  void flush(Peer& peer);
  bool drain(const PeerRef& peer, int socket, std::vector<Arrival>& arrivals);
  void bury(const PeerRef& peer, std::vector<Arrival>& arrivals);

  Heap& heap_;
  std::string prefix_;
  Descriptor epoll_;
  Descriptor interrupt_;
  std::map<int, Descriptor> listeners_;
  std::map<int, PeerRef> by_socket_;
  std::map<pid_t, PeerRef> by_pid_;
  std::map<uint32_t, PeerRef> by_node_;
  Claim process_name_;  // Links are made to this name. All others only tell who owns them.
  Claim node_name_;
  uint32_t node_ = 0;
  PeerRef self_;
};

}  // namespace softnic
