#include "base/descriptor.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "base/check.hpp"
#include "base/fork.hpp"

namespace weft {
namespace {

int poll_timeout(Milliseconds timeout) {
  return timeout > INT_MAX ? -1 : static_cast<int>(std::max<Milliseconds>(timeout, 0));
}

epoll_event interest_in(Poller::Event event, uint64_t label) {
  return {.events = event == Poller::Event::kHungUp ? EPOLLRDHUP : EPOLLIN, .data = {.u64 = label}};
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  const ForkGuard guard;
  guard.forget(number_);
  close(number_);
}

Result<Descriptor> Descriptor::adopt(int number) {
  WEFT_TRY(check_errno(FI_WEFT_E_DESCRIPTOR, number));
  Descriptor descriptor;
  descriptor.number_ = number;
  ForkGuard().withhold(number);
  return descriptor;
}

Result<> make_nonblocking(int descriptor) {
  const int flags = fcntl(descriptor, F_GETFL);
  WEFT_TRY(check_errno(FI_WEFT_E_SYSTEM, flags));
  return check_errno(FI_WEFT_E_SYSTEM, fcntl(descriptor, F_SETFL, flags | O_NONBLOCK));
}

void wait_until_readable(std::span<const int> descriptors, Milliseconds timeout) {
  pollfd watched[4] = {};
  const size_t count = std::min(descriptors.size(), std::size(watched));
  for (size_t i = 0; i < count; ++i) watched[i] = {.fd = descriptors[i], .events = POLLIN};
  poll(watched, count, poll_timeout(timeout));
}

Result<Signal> Signal::open() {
  Signal signal;
  signal.descriptor_ = WEFT_TRY(Descriptor::adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)));
  return signal;
}

void Signal::raise() const { eventfd_write(descriptor(), 1); }

void Signal::clear() const {
  eventfd_t count = 0;
  eventfd_read(descriptor(), &count);
}

Result<Alarm> Alarm::open() {
  Alarm alarm;
  alarm.descriptor_ =
      WEFT_TRY(Descriptor::adopt(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)));
  return alarm;
}

void Alarm::set(Milliseconds when) const {
  itimerspec time = {};  // Zero disarms it.
  if (when < kForever)
    time.it_value = {.tv_sec = when / 1000, .tv_nsec = when % 1000 * 1'000'000 + 1};
  timerfd_settime(descriptor(), TFD_TIMER_ABSTIME, &time, nullptr);
}

Result<Poller> Poller::open() {
  Poller poller;
  poller.descriptor_ = WEFT_TRY(Descriptor::adopt(epoll_create1(EPOLL_CLOEXEC)));
  return poller;
}

Result<> Poller::add(int descriptor, Event event, uint64_t label) const {
  epoll_event interest = interest_in(event, label);
  return check_errno(FI_WEFT_E_SYSTEM,
                     epoll_ctl(descriptor_.get(), EPOLL_CTL_ADD, descriptor, &interest));
}

void Poller::change(int descriptor, Event event, uint64_t label) const {
  epoll_event interest = interest_in(event, label);
  epoll_ctl(descriptor_.get(), EPOLL_CTL_MOD, descriptor, &interest);
}

std::span<uint64_t> Poller::take(std::span<uint64_t> labels) const {
  epoll_event events[kMostReady];
  const int most = static_cast<int>(std::min(labels.size(), kMostReady));
  const int count = std::max(epoll_wait(descriptor_.get(), events, most, 0), 0);
  for (int i = 0; i < count; ++i) labels[i] = events[i].data.u64;
  return labels.first(count);
}

void Poller::remove(int descriptor) const {
  epoll_ctl(descriptor_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
}

bool Poller::wait(Milliseconds timeout) const {
  epoll_event event = {};
  return epoll_wait(descriptor_.get(), &event, 1, poll_timeout(timeout)) > 0;
}

}  // namespace weft
