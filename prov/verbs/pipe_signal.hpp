// siw writes to its TCP socket in the thread that calls it, without MSG_NOSIGNAL. So a peer that
// has just gone raises SIGPIPE there, which by default kills the process.
#pragma once

#include <pthread.h>

#include <cerrno>
#include <csignal>

#include "base/immovable.hpp"

namespace weft::verbs {

/// Discards a SIGPIPE that this thread raises while the guard lives. It takes three system calls.
class PipeSignalGuard : Immovable {
 public:
  PipeSignalGuard() {
    sigset_t before;
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &before);
    was_blocked_ = sigismember(&before, SIGPIPE) == 1;
  }

  ~PipeSignalGuard() {
    if (was_blocked_) return;  // One that is pending may be the application's.
    const int error = errno;
    const timespec no_wait = {};
    sigtimedwait(&pipe_, nullptr, &no_wait);
    pthread_sigmask(SIG_UNBLOCK, &pipe_, nullptr);
    errno = error;
  }

 private:
  sigset_t pipe_ = {};
  bool was_blocked_;
};

}  // namespace weft::verbs
