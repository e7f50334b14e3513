#include "object/wait_object.hpp"

#include <algorithm>
#include <cerrno>
#include <climits>

namespace weft {

WaitObject::Sleeper::~Sleeper() {
  if (!entered_) return;
  const std::lock_guard lock(owner_.mutex_);
  std::erase(owner_.sleepers_, this);
  owner_.spare_signals_.push_back(std::move(signal_));  // enter() made room.
}

Result<> WaitObject::Sleeper::enter() {
  const std::lock_guard lock(owner_.mutex_);
  auto& spares = owner_.spare_signals_;
  if (spares.empty()) {
    spares.reserve(owner_.sleepers_.size() + 1);
    spares.push_back(WEFT_TRY(Signal::open()));
  }
  owner_.sleepers_.push_back(this);
  entered_ = true;
  signal_ = std::move(spares.back());
  spares.pop_back();
  interrupted_ = std::exchange(owner_.interrupt_pending_, false);
  return {};
}

void WaitObject::Sleeper::prepare() {
  owner_.armed_ = true;
  watched_.clear();
  watch(signal_.descriptor());
}

void WaitObject::Sleeper::watch(int descriptor) {
  if (descriptor >= 0) watched_.push_back({.fd = descriptor, .events = POLLIN});
}

bool WaitObject::Sleeper::sleep(Milliseconds timeout) {
  const int bound = static_cast<int>(std::clamp<Milliseconds>(timeout, 0, INT_MAX));
  if (poll(watched_.data(), watched_.size(), bound) < 0) return errno != EINTR;
  if (watched_.front().revents != 0) signal_.clear();
  return true;
}

Result<> WaitObject::open(fi_wait_obj kind) {
  if (kind == FI_WAIT_NONE || kind == FI_WAIT_YIELD) {
    kind_ = kind;
    return {};
  }
  if (kind != FI_WAIT_FD && kind != FI_WAIT_UNSPEC) {
    return refuse(FI_ENOSYS, "wait_obj %d is none of FI_WAIT_NONE, _UNSPEC, _FD and _YIELD", kind);
  }
  poller_ = WEFT_TRY(Poller::open());
  signal_ = WEFT_TRY(Signal::open());
  WEFT_TRY(poller_.add(signal_.descriptor()));
  kind_ = FI_WAIT_FD;
  armed_ = true;
  return {};
}

Result<> WaitObject::control(int command, void* argument) const {
  if (command != FI_GETWAIT && command != FI_GETWAITOBJ)
    return refuse(FI_ENOSYS, "this object has no fi_control command %d", command);
  if (argument == nullptr) return invalid("fi_control's argument is null");
  if (command == FI_GETWAITOBJ) {
    *static_cast<fi_wait_obj*>(argument) = kind_;
    return {};
  }
  if (!has_descriptor()) return refuse(FI_ENODATA, "the object was opened without FI_WAIT_FD");
  *static_cast<int*>(argument) = poller_.descriptor();
  return {};
}

Result<> WaitObject::watch(int descriptor) const {
  if (!has_descriptor() || descriptor < 0) return {};
  return poller_.add(descriptor);
}

void WaitObject::unwatch(int descriptor) const {
  if (has_descriptor() && descriptor >= 0) poller_.remove(descriptor);
}

Result<> WaitObject::arm() {
  if (!has_descriptor()) return invalid("fi_trywait needs an object opened with FI_WAIT_FD");
  const std::lock_guard lock(mutex_);
  signal_.clear();
  armed_ = true;
  if (std::exchange(interrupt_pending_, false)) return would_block();
  return {};
}

void WaitObject::interrupt() noexcept {
  const std::lock_guard lock(mutex_);
  interrupt_pending_ = sleepers_.empty();
  for (Sleeper* sleeper : sleepers_) sleeper->interrupted_.store(true, std::memory_order_release);
  raise_all();
}

void WaitObject::ring() noexcept {
  __atomic_store_n(&armed_, false, __ATOMIC_RELAXED);
  const std::lock_guard lock(mutex_);
  raise_all();
}

void WaitObject::raise_all() const {
  for (const Sleeper* sleeper : sleepers_) sleeper->signal_.raise();
  if (has_descriptor()) signal_.raise();
}

}  // namespace weft
