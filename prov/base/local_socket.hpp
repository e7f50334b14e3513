// A Unix socket for records and descriptors, between processes of one user. Its names are abstract,
// so they go with it. No call blocks or logs, and a failure's detail is its errno.
#pragma once

#include <sys/types.h>

#include <span>

#include "base/descriptor.hpp"

namespace weft {

class LocalSocket {
 public:
  static constexpr size_t kMostFiles = 2;

  LocalSocket() = default;
  LocalSocket(LocalSocket&&) = default;
  LocalSocket& operator=(LocalSocket&&) = default;
  ~LocalSocket();

  // The application needs descriptors too, so these three fail with EMFILE well before its limit.
  // The last two fail with EACCES if the other end is another user's.

  static Result<LocalSocket> listen(const char* name);
  static Result<LocalSocket> connect(const char* name);
  Result<LocalSocket> accept() const;
  /// Whether one more may be opened.
  static bool has_ration() { return open(-1).has_value(); }

  Result<> send(std::span<const std::byte> record, std::span<const int> files = {}) const;
  /// Fails with EAGAIN if no record waits, with EPIPE if none ever will, and with EPROTO if the
  /// next has another size or another number of files.
  Result<> receive(std::span<std::byte> record, std::span<Descriptor> files = {}) const;

  /// The other end's has_hung_up() is true from now on.
  void hang_up() const;
  bool has_hung_up() const;

  /// The process at the other end, or zero if it is outside our PID namespace.
  pid_t peer() const { return peer_; }
  int descriptor() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }

 private:
  /// `listener` is the socket to accept from, or -1 for a new one.
  static Result<LocalSocket> open(int listener);
  Result<> identify_peer();

  Descriptor descriptor_;
  pid_t peer_ = 0;
};

}  // namespace weft
