#include "fabric.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "settings.hpp"

namespace softnic {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

/// Processes meet only if they can name each other by pid, and agree on the layout.
std::string name_prefix() {
  struct stat pid_namespace{};
  stat("/proc/self/ns/pid", &pid_namespace);
  return "weft-softnic" + std::to_string(kLayoutVersion) + "/" + std::to_string(geteuid()) + "/" +
         std::to_string(pid_namespace.st_ino) + "/" + fabric_name() + "/";
}

std::string process_name(pid_t pid) { return "process/" + std::to_string(pid); }
std::string node_name(uint32_t node) { return "node/" + std::to_string(node); }

/// Makes a socket and binds or connects it to an abstract name. Returns none if that is refused.
Descriptor open_socket(const std::string& name, decltype(bind) attach) {
  Descriptor socket(checked(::socket(AF_UNIX, SOCK_SEQPACKET | kSocketFlags, 0)));
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const socklen_t size = offsetof(sockaddr_un, sun_path) + 1 + length;
  if (attach(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0) return Descriptor();
  return socket;
}

int connect_socket(int socket, const sockaddr* address, socklen_t size) noexcept {
  return connect(socket, address, size);
}

/// The process at the other end, or 0 unless it is this user's.
pid_t trusted_pid(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (!socket || getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return 0;
  return peer.uid == geteuid() ? peer.pid : 0;
}

/// A message with room for one descriptor.
struct Envelope {
  Message message{};
  iovec body{&message, sizeof message};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> rights{};
  msghdr header{.msg_iov = &body,
                .msg_iovlen = 1,
                .msg_control = rights.data(),
                .msg_controllen = rights.size()};

  void enclose(int fd) {
    cmsghdr* entry = CMSG_FIRSTHDR(&header);
    *entry = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(entry), &fd, sizeof fd);
  }

  Descriptor enclosure() {
    int fd = -1;
    if (cmsghdr* entry = CMSG_FIRSTHDR(&header)) std::memcpy(&fd, CMSG_DATA(entry), sizeof fd);
    return Descriptor(fd);
  }
};

}  // namespace

Fabric::Fabric(Heap& heap)
    : heap_(heap),
      prefix_(name_prefix()),
      epoll_(checked(epoll_create1(EPOLL_CLOEXEC))),
      interrupt_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) {
  watch(EPOLL_CTL_ADD, interrupt_.get(), EPOLLIN | EPOLLET);
  process_name_ = claim(process_name(this_process));
  require(process_name_ != nullptr, EADDRINUSE);
  // Starting from the pid keeps a dead process's queue pair numbers out of use for a while.
  for (uint32_t i = 0; i < kNodes && !node_name_; ++i) {
    node_ = 1 + (this_process + i) % kNodes;
    node_name_ = claim(node_name(node_));
  }
  require(node_name_ != nullptr, EUSERS);
  self_ = find_node(node_);
  require(!self_->dead, EIO);
}

void Fabric::watch(int operation, int fd, uint32_t events) {
  epoll_event event{.events = events, .data = {.u64 = static_cast<uint64_t>(fd)}};
  epoll_ctl(epoll_.get(), operation, fd, &event);
}

void Fabric::unwatch(int fd) { watch(EPOLL_CTL_DEL, fd, 0); }

Fabric::Claim Fabric::claim(const std::string& name) {
  const std::lock_guard lock(leaf());
  Descriptor socket = open_socket(prefix_ + name, bind);
  if (!socket) return nullptr;
  const int fd = socket.get();
  checked(listen(fd, SOMAXCONN));
  watch(EPOLL_CTL_ADD, fd, EPOLLIN);
  listeners_.emplace(fd, std::move(socket));
  return Claim(this, {fd});
}

void Fabric::Release::operator()(Fabric* fabric) const {
  const std::lock_guard lock(leaf());
  fabric->unwatch(socket);
  fabric->listeners_.erase(socket);
}

Descriptor Fabric::connect_to(const std::string& name) const {
  return open_socket(prefix_ + name, connect_socket);
}

PeerRef Fabric::find(const std::string& name) {
  const std::lock_guard lock(leaf());
  const pid_t pid = trusted_pid(connect_to(name));
  if (const auto known = by_pid_.find(pid); known != by_pid_.end()) return known->second;
  if (pid != 0) {
    Descriptor socket = connect_to(process_name(pid));
    if (trusted_pid(socket) == pid) return link(pid, std::move(socket));
  }
  auto nobody = std::make_shared<Peer>();
  nobody->dead = true;
  return nobody;
}

PeerRef Fabric::find_node(uint32_t node) {
  {
    const std::lock_guard lock(leaf());
    if (const auto known = by_node_.find(node); known != by_node_.end()) return known->second;
  }
  PeerRef peer = find(node_name(node));
  const std::lock_guard lock(leaf());
  if (!peer->dead) by_node_[node] = peer;
  return peer;
}

std::vector<PeerRef> Fabric::peers() {
  const std::lock_guard lock(leaf());
  std::vector<PeerRef> all;
  all.reserve(by_pid_.size());
  for (const auto& [pid, peer] : by_pid_) all.push_back(peer);
  return all;
}

PeerRef Fabric::link(pid_t pid, Descriptor socket) {
  PeerRef& peer = by_pid_[pid];
  if (!peer) {
    peer = std::make_shared<Peer>();
    peer->pid = pid;
    if (pid == this_process) {
      peer->arena = &heap_.arena();
    } else {
      Envelope hello;
      hello.enclose(heap_.file().get());
      // Without its hello the peer would wait for ever; a hang-up tells it to give up.
      if (sendmsg(socket.get(), &hello.header, MSG_NOSIGNAL) < 0) shutdown(socket.get(), SHUT_RDWR);
    }
  }
  watch(EPOLL_CTL_ADD, socket.get(), EPOLLIN);
  by_socket_[socket.get()] = peer;
  peer->sockets.push_back(std::move(socket));
  return peer;
}

void Fabric::accept_from(int listener) {
  Descriptor socket(accept4(listener, nullptr, nullptr, kSocketFlags));
  if (!socket && errno == EMFILE) usleep(kMillisecond);  // It stays readable: don't spin.
  if (listener != process_name_.get_deleter().socket) return;
  if (const pid_t pid = trusted_pid(socket)) link(pid, std::move(socket));
}

void Fabric::send(Peer& peer, const Message& message) {
  const std::lock_guard lock(leaf());
  if (peer.dead) return;
  peer.unsent.push_back(message);
  if (peer.unsent.size() > 1) return;
  flush(peer);
  if (!peer.unsent.empty()) watch(EPOLL_CTL_MOD, peer.sockets.front().get(), EPOLLIN | EPOLLOUT);
}

void Fabric::flush(Peer& peer) {
  const int socket = peer.sockets.front().get();
  // Not send(): ibv_post_send gets here, and must be no cancellation point.
  while (!peer.unsent.empty() && syscall(SYS_sendto, socket, &peer.unsent.front(), sizeof(Message),
                                         MSG_NOSIGNAL, nullptr, 0) >= 0) {
    peer.unsent.pop_front();
  }
}

/// Returns false once the link is of no more use.
bool Fabric::drain(const PeerRef& peer, int socket, std::vector<Arrival>& arrivals) {
  for (;;) {
    Envelope envelope;
    const ssize_t size = recvmsg(socket, &envelope.header, MSG_CMSG_CLOEXEC);
    // A peer that died with mail unread is reported first, before what it had sent.
    if (size < 0 && errno == ECONNRESET) continue;
    if (size != sizeof(Message)) return size < 0 && errno == EAGAIN;
    if (envelope.message.kind != Message::Kind::kHello) {
      arrivals.push_back({peer, envelope.message});
      continue;
    }
    Mapping mapping = map_arena(envelope.enclosure());
    if (!mapping)
      say("no descriptor or address space left for process " + std::to_string(peer->pid));
    if (!mapping || peer->mapping) return false;
    peer->mapping = std::move(mapping);
    peer->arena = peer->mapping.get();
    leaf().acknowledged.notify_all();
  }
}

void Fabric::bury(const PeerRef& peer, std::vector<Arrival>& arrivals) {
  for (const Descriptor& socket : peer->sockets) {
    drain(peer, socket.get(), arrivals);
    unwatch(socket.get());
    by_socket_.erase(socket.get());
  }
  peer->dead = true;
  peer->sockets.clear();
  peer->unsent.clear();
  by_pid_.erase(peer->pid);
  std::erase_if(by_node_, [&](const auto& entry) { return entry.second == peer; });
  arrivals.push_back({peer, std::nullopt});
  leaf().acknowledged.notify_all();
}

std::vector<Fabric::Arrival> Fabric::wait(Microseconds deadline) {
  const int64_t timeout =
      deadline == kNever ? -1 : std::clamp<int64_t>((deadline - now()) / kMillisecond + 1, 0, 1000);
  std::array<epoll_event, 32> events{};
  const int count =
      epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(timeout));

  std::vector<Arrival> arrivals;
  const std::lock_guard lock(leaf());
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    const int fd = static_cast<int>(event.data.u64);
    if (listeners_.contains(fd)) {
      accept_from(fd);
    } else if (const auto found = by_socket_.find(fd); found != by_socket_.end()) {
      const PeerRef peer = found->second;
      if ((event.events & EPOLLOUT) != 0) {
        flush(*peer);
        if (peer->unsent.empty()) watch(EPOLL_CTL_MOD, fd, EPOLLIN);
      }
      if (!drain(peer, fd, arrivals)) bury(peer, arrivals);
    }
  }
  return arrivals;
}

void Fabric::abandon() {
  for (const auto& [pid, peer] : by_pid_) {
    peer->dead = true;
    peer->sockets.clear();
    if (Arena* arena = peer->arena) blank(arena);
  }
  listeners_.clear();
  epoll_ = Descriptor();
  interrupt_ = Descriptor();
  heap_.file() = Descriptor();
}

}  // namespace softnic
