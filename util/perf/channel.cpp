// A frame is its kind, a 16-bit length in network order, and that many bytes.
#include "channel.hpp"

#include <netinet/tcp.h>
#include <poll.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "host.hpp"

namespace weft::perf {
namespace {

constexpr std::string_view kGreeting = "weft-perf 1";
constexpr int kLookEveryMs = 50;  // The most by which a blocked read overruns its timeout.

void enable(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

/// Returns a socket for the first of the host's addresses with which `use` succeeds.
template <typename Use>
int open_socket(const char* purpose, const std::string& host, uint16_t port, Use use) {
  int error = 0;
  const std::vector<Address> addresses = addresses_of(host, port);
  for (const Address& address : addresses) {
    const int candidate = socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (candidate >= 0 && use(candidate, address)) return candidate;
    error = errno;
    close(candidate);
  }
  throw system_failure(std::string("can't ") + purpose + " " + host + " port " +
                           std::to_string(addresses.front().port()),
                       error);
}

}  // namespace

std::pair<Channel, Channel> Channel::pair() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    throw system_failure("socketpair");
  }
  return {Channel(ends[0]), Channel(ends[1])};
}

Channel Channel::accept(const std::string& address, uint16_t port) {
  const Channel listener(open_socket("listen at", address, port, [](int socket, const auto& own) {
    enable(socket, SOL_SOCKET, SO_REUSEADDR);
    return bind(socket, own.get(), own.size()) == 0 && listen(socket, 1) == 0;
  }));
  sockaddr_in6 bound{};  // IPv4's port is at the same offset.
  socklen_t length = sizeof bound;
  getsockname(listener.socket_, reinterpret_cast<sockaddr*>(&bound), &length);
  std::fprintf(stderr, "weft-perf: listening at %s port %u\n", address.c_str(),
               ntohs(bound.sin6_port));

  Channel channel(accept4(listener.socket_, nullptr, nullptr, SOCK_CLOEXEC));
  if (channel.socket_ < 0) throw system_failure("accept");
  enable(channel.socket_, IPPROTO_TCP, TCP_NODELAY);
  enable(channel.socket_, SOL_SOCKET, SO_KEEPALIVE);
  return channel;
}

Channel Channel::connect(const std::string& host, uint16_t port) {
  return Channel(open_socket("connect to", host, port, [](int socket, const auto& peer) {
    enable(socket, IPPROTO_TCP, TCP_NODELAY);
    return ::connect(socket, peer.get(), peer.size()) == 0;
  }));
}

void Channel::close() {
  if (socket_ >= 0) ::close(std::exchange(socket_, -1));
}

void Channel::greet() {
  send(kGreeting);
  if (receive() != kGreeting) throw Failure("the peer is another version of weft-perf");
}

bool Channel::send_frame(Kind kind, std::string_view bytes) const noexcept {
  const size_t size = std::min<size_t>(bytes.size(), UINT16_MAX);
  std::array header{char(kind), char(size >> 8), char(size)};
  std::array parts{iovec{header.data(), header.size()},
                   iovec{const_cast<char*>(bytes.data()), size}};
  const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  return sendmsg(socket_, &message, MSG_NOSIGNAL) == ssize_t(header.size() + size);
}

void Channel::send(std::string_view bytes) {
  if (bytes.size() > UINT16_MAX) throw Failure("a name is too long to send to the peer");
  if (send_frame(Kind::kData, bytes)) return;
  const int error = errno;
  check_peer();
  throw system_failure("sending to the peer", error);
}

void Channel::send_failure(std::string_view reason) noexcept { send_frame(Kind::kFailure, reason); }

void Channel::check_deadline(Clock::time_point start) const {
  if (is_overdue(start)) throw Failure("waiting for the peer timed out");
}

void Channel::read_exactly(void* buffer, size_t size) const {
  const Clock::time_point start = Clock::now();
  for (size_t done = 0; done < size;) {
    while (!has_event(POLLIN, timeout_ ? kLookEveryMs : -1)) check_deadline(start);
    const ssize_t count = recv(socket_, static_cast<char*>(buffer) + done, size - done, 0);
    if (count <= 0) throw Failure("the peer has gone");
    done += count;
  }
}

std::string Channel::receive() {
  std::array<uint8_t, 3> header{};
  read_exactly(header.data(), header.size());
  const auto kind = Kind(header[0]);
  if (kind != Kind::kData && kind != Kind::kFailure) throw Failure("the peer is not weft-perf");
  std::string bytes(header[1] << 8 | header[2], '\0');
  read_exactly(bytes.data(), bytes.size());
  if (kind == Kind::kFailure) throw Failure("the peer failed: " + bytes);
  return bytes;
}

bool Channel::has_event(short event, int wait_ms) const {
  pollfd wanted{.fd = socket_, .events = event};
  return poll(&wanted, 1, wait_ms) > 0;
}

bool Channel::readable() const { return has_event(POLLIN); }

void Channel::check_peer() {
  if (!has_event(POLLRDHUP)) return;
  for (;;) receive();  // Throws at the peer's last words, or at the end of the stream.
}

}  // namespace weft::perf
