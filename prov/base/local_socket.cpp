#include "base/local_socket.hpp"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>

#include "base/fork.hpp"

namespace weft {
namespace {

/// Each brings up to three mappings with it, and Linux allows a process 65,530.
constexpr rlim_t kMostLocalSockets = 8192;

constinit std::atomic<rlim_t> local_sockets = 0;

/// Half of the usual 1,024 is enough for 256 ranks on a host, even while their calls cross. A new
/// descriptor has the lowest free number, so that number also shows how many others are open.
bool is_beyond_ration(int descriptor) {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t quarter = limit.rlim_cur / 4;
  return local_sockets > std::min(2 * quarter, kMostLocalSockets) ||
         std::cmp_greater_equal(descriptor, 3 * quarter);
}

Failure socket_failed(int error_number = errno) { return fail(FI_WEFT_E_SYSTEM, error_number); }

int call_with_name(auto call, int descriptor, const char* name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t length = strnlen(name, sizeof address.sun_path - 1);
  std::copy_n(name, length, address.sun_path + 1);
  return call(descriptor, reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length));
}

struct alignas(cmsghdr) FileList {
  std::byte bytes[CMSG_SPACE(LocalSocket::kMostFiles * sizeof(int))];
};

}  // namespace

LocalSocket::~LocalSocket() {
  if (descriptor_) --local_sockets;
}

Result<LocalSocket> LocalSocket::open(int listener) {
  constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;
  const ForkGuard guard;  // A child that kept it would hide our death.
  const int number = listener < 0 ? socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0)
                                  : accept4(listener, nullptr, nullptr, kFlags);
  if (number < 0) return fail(FI_WEFT_E_DESCRIPTOR, errno);
  LocalSocket opened;
  opened.descriptor_ = WEFT_TRY(Descriptor::adopt(number));
  ++local_sockets;
  if (is_beyond_ration(number)) return socket_failed(EMFILE);
  return opened;
}

Result<LocalSocket> LocalSocket::listen(const char* name) {
  LocalSocket opened = WEFT_TRY(open(-1));
  if (call_with_name(bind, opened.descriptor(), name) != 0 ||
      ::listen(opened.descriptor(), SOMAXCONN) != 0)
    return socket_failed();
  return opened;
}

Result<LocalSocket> LocalSocket::connect(const char* name) {
  LocalSocket opened = WEFT_TRY(open(-1));
  if (call_with_name(::connect, opened.descriptor(), name) != 0) return socket_failed();
  WEFT_TRY(opened.identify_peer());
  return opened;
}

Result<LocalSocket> LocalSocket::accept() const {
  LocalSocket opened = WEFT_TRY(open(descriptor()));
  WEFT_TRY(opened.identify_peer());
  return opened;
}

Result<> LocalSocket::identify_peer() {
  ucred peer = {};
  socklen_t size = sizeof peer;
  if (getsockopt(descriptor(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return socket_failed();
  if (peer.uid != geteuid()) return socket_failed(EACCES);
  peer_ = peer.pid;
  return {};
}

Result<> LocalSocket::send(std::span<const std::byte> record, std::span<const int> files) const {
  iovec piece = {const_cast<std::byte*>(record.data()), record.size()};
  msghdr message = {.msg_iov = &piece, .msg_iovlen = 1};
  FileList list = {};
  if (!files.empty()) {
    message.msg_control = &list;
    message.msg_controllen = CMSG_SPACE(files.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(files.size_bytes());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), files.data(), files.size_bytes());
  }
  if (sendmsg(descriptor(), &message, MSG_NOSIGNAL) < 0) return socket_failed();
  return {};
}

Result<> LocalSocket::receive(std::span<std::byte> record, std::span<Descriptor> files) const {
  iovec piece = {record.data(), record.size()};
  FileList list = {};
  msghdr message = {
      .msg_iov = &piece, .msg_iovlen = 1, .msg_control = &list, .msg_controllen = sizeof list};
  const ssize_t length = recvmsg(descriptor(), &message, MSG_CMSG_CLOEXEC);
  if (length <= 0) return socket_failed(length == 0 || errno == ECONNRESET ? EPIPE : errno);

  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  const size_t count = header != nullptr && header->cmsg_type == SCM_RIGHTS
                           ? (header->cmsg_len - CMSG_LEN(0)) / sizeof(int)
                           : 0;
  for (size_t index = 0; index < count; ++index) {
    int number = 0;
    std::memcpy(&number, CMSG_DATA(header) + index * sizeof number, sizeof number);
    Descriptor file = WEFT_TRY(Descriptor::adopt(number));
    if (index < files.size()) files[index] = std::move(file);
  }
  // The kernel drops the files that we have no numbers for.
  if ((message.msg_flags & MSG_CTRUNC) != 0 && count < files.size()) return socket_failed(EMFILE);
  if (message.msg_flags & (MSG_TRUNC | MSG_CTRUNC) || std::cmp_not_equal(length, record.size()) ||
      count != files.size())
    return socket_failed(EPROTO);
  return {};
}

void LocalSocket::hang_up() const { shutdown(descriptor(), SHUT_WR); }

bool LocalSocket::has_hung_up() const {
  pollfd watched = {.fd = descriptor(), .events = POLLRDHUP};
  return poll(&watched, 1, 0) > 0;
}

}  // namespace weft
