#include "base/thread.hpp"

#include <csignal>

#include "base/check.hpp"

namespace weft {

Result<> Thread::start(const char* name, void* (*body)(void*), void* argument) {
  // A thread inherits its creator's mask, so block here: no signal can slip in as it starts.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int status = pthread_create(&thread_, nullptr, body, argument);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  WEFT_TRY(check_status(FI_WEFT_E_THREAD, status));
  running_ = true;
  pthread_setname_np(thread_, name);
  return {};
}

void Thread::join() {
  if (std::exchange(running_, false)) pthread_join(thread_, nullptr);
}

}  // namespace weft
