#include "device.hpp"

#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <utility>

#include "cm.hpp"
#include "context.hpp"
#include "cq.hpp"
#include "faults.hpp"
#include "qp.hpp"
#include "receive.hpp"
#include "visit.hpp"

namespace softnic {
namespace {

constexpr Microseconds kRetryInterval = 500;  // About a NIC's usual receiver-not-ready delay.

std::atomic<Device*> latest = nullptr;

}  // namespace

Device* Device::running() {
  Device* device = latest;
  return device != nullptr && !device->inherited() ? device : nullptr;
}

Device::Device() : cm_(std::make_unique<ConnectionManager>(*this)), parent_(latest) {
  // Yama lets only ancestors use process_vm_writev, unless the target says otherwise.
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  show_nics();

  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t thread{};
  const auto start = [](void* device) -> void* { static_cast<Device*>(device)->serve(); };
  const int error = pthread_create(&thread, nullptr, start, this);
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  require(error == 0, error);
  pthread_setname_np(thread, "softnic");
  pthread_detach(thread);
}

Device::~Device() = default;

Device& Device::get() {
  if (running() == nullptr) latest = new Device;
  return *latest;
}

void Device::on_load() {
  this_process = getpid();
  const auto prepare = [] {
    control().lock();
    leaf().lock();
  };
  const auto resume = [] {
    leaf().unlock();
    control().unlock();
  };
  pthread_atfork(prepare, resume, after_fork_in_child);
}

void Device::after_fork_in_child() {
  this_process = getpid();
  if (Device* device = running()) {
    device->inherited_ = true;
    device->any_stalled_ = false;
    device->fabric_.abandon();
  }
  for (Gauge* gauge : {&counters.queue_pairs, &counters.connecting}) std::construct_at(gauge);
  counters.registered_bytes = 0;
  Context::unshare_all();
  for (Monitor* monitor : {&leaf(), &control()}) {
    std::construct_at(&monitor->acknowledged);  // Its waiters were the parent's threads.
    monitor->unlock();
  }
}

void Device::on_exit() {
  if (Device* device = running()) device->arena().exited = true;
}

void Device::set_port_down(Nic nic, bool down) {
  const std::lock_guard lock(control());
  NicSettings& own = settings.nics[nic];
  if (own.port_down == down || own.removed) return;
  own.port_down = down;
  Device* device = running();
  if (device != nullptr) device->show_nics();
  Context::raise_everywhere(nic, down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
  if (device != nullptr && !down) device->cm().resume();
}

void Device::set_removed(Nic nic, bool removed, bool abruptly) {
  const std::lock_guard lock(control());
  NicSettings& own = settings.nics[nic];
  if (own.removed == removed) return;
  own.removed = removed;
  own.unplugged = removed && abruptly;
  if (!removed) return;
  Context::raise_everywhere(nic, IBV_EVENT_DEVICE_FATAL);
  if (Device* device = running()) {
    device->show_nics();
    for (const auto& [number, qp] : device->qps) {
      if (qp->nic() == nic) qp->fail();
    }
    device->cm().handle_removal(nic);
  }
}

void Device::refresh_nics() {
  const std::lock_guard lock(control());
  Device* device = running();
  if (device == nullptr) return;
  device->show_nics();
  device->deliver_strays();
  std::erase_if(device->cm().silent_ports,
                [](const auto& entry) { return !settings.nics[entry.second.nic].silent(); });
}

void Device::show_nics() {
  for (const Nic nic : kAllNics) {
    const NicSettings& own = settings.nics[nic];
    SharedNic& shared = arena().nics[nic];
    shared.port_down = static_cast<bool>(own.port_down);
    shared.cut = own.silent();
    shared.rate = static_cast<int64_t>(own.rate);
  }
  arena().impaired = is_impaired();
}

void Device::add_stray(Stray stray) {
  const std::lock_guard lock(leaf());
  strays_.push_back(std::move(stray));
  counters.strays_left.add(1);
  if (!std::exchange(ticking_, true)) fabric_.interrupt();
}

void Device::deliver_strays() {
  std::list<Stray> strays;
  std::unique_lock<std::mutex> lock(leaf());
  strays.swap(strays_);
  lock.unlock();
  strays.remove_if([&](Stray& each) { return each.arrive(*this); });
  lock.lock();
  strays_.splice(strays_.begin(), strays);
}

void Device::break_links() {
  const std::lock_guard lock(control());
  Device* device = running();
  if (device == nullptr) return;
  for (const auto& [number, qp] : device->qps) {
    const ibv_qp_state state = qp->current_state();
    if (qp->qp_type != IBV_QPT_RC || (state != IBV_QPS_RTR && state != IBV_QPS_RTS)) continue;
    counters.faults.add(1);
    qp->fail(IBV_EVENT_QP_FATAL);
  }
}

void Device::schedule(Microseconds when, std::function<void()> action) {
  const auto timer = timers_.emplace(when, std::move(action));
  if (timer == timers_.begin()) fabric_.interrupt();
}

Microseconds Device::run_timers() {
  while (!timers_.empty() && timers_.begin()->first <= now()) {
    timers_.extract(timers_.begin()).mapped()();
  }
  return timers_.empty() ? kNever : timers_.begin()->first;
}

void Device::retry_later(uint32_t qp_number) {
  const std::lock_guard lock(leaf());
  stalled_.insert(qp_number);
  any_stalled_ = true;
  if (!std::exchange(ticking_, true)) fabric_.interrupt();
}

void Device::retry_stalled() {
  std::set<uint32_t> numbers;
  {
    const std::lock_guard lock(leaf());
    numbers.swap(stalled_);
    any_stalled_ = false;
  }
  for (const uint32_t number : numbers) {
    if (const auto found = qps.find(number); found != qps.end()) found->second->retry();
  }
}

void Device::help() {
  if (!any_stalled_) return;
  const std::unique_lock lock(control(), std::try_to_lock);
  if (lock) retry_stalled();
}

void Device::announce(Offset cq) {
  const std::lock_guard lock(leaf());
  if (const auto found = cqs.find(cq); found != cqs.end()) found->second->announce();
}

void Device::settle(Offset queue) {
  for (const auto& [offset, cq] : cqs) cq->settle(queue);
}

void Device::serve() {
  for (Microseconds deadline = kNever;;) {
    const std::vector<Fabric::Arrival> arrivals = fabric_.wait(deadline);
    const std::lock_guard lock(control());
    for (const auto& [peer, message] : arrivals) {
      message ? handle(peer, *message) : handle_death(peer);
    }
    retry_stalled();
    deliver_strays();
    deadline = run_timers();
    const std::lock_guard stalled_lock(leaf());
    ticking_ = !stalled_.empty() || !strays_.empty();
    if (ticking_) deadline = std::min(deadline, now() + kRetryInterval);
  }
}

void Device::handle(const PeerRef& peer, const Message& message) {
  const auto with = [&](auto& objects, auto action) {
    if (const auto found = objects.find(message.target); found != objects.end()) {
      action(*found->second);
    }
  };
  switch (message.kind) {
    case Message::Kind::kCqFired:
      return announce(message.target);
    case Message::Kind::kCqOverrun:
      return with(cqs, [](Cq& cq) { cq.report_overrun(); });
    case Message::Kind::kSrqLimit:
      return with(srqs, [](Srq& srq) { srq.report_limit(); });
    case Message::Kind::kQpFailed:
      return with(qps,
                  [&](Qp& qp) { qp.report_failure(static_cast<ibv_event_type>(message.status)); });
    case Message::Kind::kStreamClosed:
      return with(cm_->ids, [](Id& id) { id.close_stream(true); });
    default:
      return cm_->receive(peer, message);
  }
}

void Device::handle_death(const PeerRef& peer) {
  {
    const Visit visit(*this);
    for (Transfer& each : arena().transfers) {
      if (each.requester == peer->pid) each = {};
    }
  }
  const Arena* theirs = peer->arena;
  if (theirs != nullptr) {
    // Even exit() discards the messages that found the socket full.
    const bool killed = !theirs->exited;
    for (const auto& [offset, cq] : cqs) cq->recover(killed);
    for (const auto& [number, qp] : qps) qp->handle_death(*peer, killed);
  }
  cm_->handle_death(peer);
}

}  // namespace softnic
