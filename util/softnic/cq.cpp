#include "cq.hpp"

#include <sched.h>

#include <bit>
#include <cstring>
#include <utility>

#include "entry.hpp"
#include "qp.hpp"
#include "visit.hpp"

namespace softnic {
namespace {

constexpr unsigned kPollsBeforeYield = 128;  // Some microseconds: longer than a round trip.

[[gnu::always_inline]] inline void free_slots(Arena& arena, const Completion& record) {
  if (record.queue == 0) return;
  auto& queue = arena.at<WorkQueue>(record.queue);
  // The request was posted before it completed. If the completion came by way of another
  // process, only this load shows that to ThreadSanitizer.
  queue.posted.load(std::memory_order_acquire);
  queue.retired.fetch_add(record.slots, std::memory_order_release);
}

[[gnu::always_inline]] inline void unstage(const Completion& record, const iovec* targets) {
  const auto* bytes = reinterpret_cast<const std::byte*>(targets + record.target_count);
  for (const iovec& target : std::span(targets, record.target_count)) {
    std::memcpy(target.iov_base, bytes, target.iov_len);
    bytes += target.iov_len;
  }
}

[[gnu::noinline]] int take_completions(Cq& cq, int capacity, ibv_wc* completions) {
  SharedCq& shared = cq.shared;
  const std::lock_guard lock(shared.poll_lock);
  Position head = shared.head.load(std::memory_order_relaxed);
  const auto ready =
      static_cast<int>(shared.tail.load(std::memory_order_acquire).entries - head.entries);
  const int taken = std::min(ready, capacity);
  for (int i = 0; i < taken; ++i) {
    Completion& record = cq.arena.record(shared, head);
    iovec* targets = shared.targets(head);
    free_slots(cq.arena, record);
    completions[i] = record.wc;
    unstage(record, targets);
    head = head.after(record);
  }
  shared.head.store(head, std::memory_order_release);
  idle_polls = 0;
  return taken;
}

bool is_empty(const SharedCq& cq) {
  return cq.head.load(std::memory_order_relaxed).entries ==
         cq.tail.load(std::memory_order_relaxed).entries;
}

[[gnu::noinline]] int poll_with_chores(Cq& cq, int capacity, ibv_wc* completions) {
  if (const int error = injected_failure("ibv_poll_cq")) return -error;
  if (is_empty(cq.shared)) {
    cq.device.help();
    if (++idle_polls >= kPollsBeforeYield) {
      idle_polls = 0;
      if (settings.yield != 0) sched_yield();
    }
  }
  // Look again: after a yield, "empty" would be news from a whole time slice ago.
  if (is_empty(cq.shared)) return cq.shared.overrun ? -EOVERFLOW : 0;
  const int taken = take_completions(cq, capacity, completions);
  count(counters.completions, taken);
  return taken;
}

}  // namespace

int poll_cq(ibv_cq* base, int capacity, ibv_wc* completions) {
  Cq& cq = *static_cast<Cq*>(base);
  if (!settings.instrumented) [[likely]] {
    if (!is_empty(cq.shared)) return take_completions(cq, capacity, completions);
    if (!cq.device.any_stalled() && !cq.shared.overrun && ++idle_polls < kPollsBeforeYield)
      return 0;
  }
  return poll_with_chores(cq, capacity, completions);
}

int request_notification(ibv_cq* base, int solicited_only) {
  if (const int error = injected_failure("ibv_req_notify_cq")) return error;
  Cq& cq = *static_cast<Cq*>(base);
  const Visit visit(cq.device);
  cq.shared.armed =
      std::max(cq.shared.armed, solicited_only != 0 ? Armed::kSolicited : Armed::kAny);
  return 0;
}

Cq::Cq(ibv_context* opened, int entries, void* user_context, ibv_comp_channel* events)
    : ibv_cq{.context = opened, .channel = events, .cq_context = user_context},
      device(Device::get()),
      arena(device.arena()),
      owner(&Context::of(opened)),
      listener(events),
      header(device.heap(), sizeof(SharedCq)),
      shared(header.as<SharedCq>()) {
  resize(entries);
}

void Cq::resize(int entries) {
  require_device(context);
  require(entries >= 1 && entries <= settings.max_cqe && !device.inherited());
  const uint32_t size = std::bit_ceil(static_cast<uint32_t>(entries));
  auto fresh = std::make_unique<Heap::Block>(device.heap(), size * sizeof(Completion));

  const Visit visit(device);
  const std::lock_guard lock(shared.poll_lock);
  const Position head = shared.head;
  const Position tail = shared.tail;
  require(tail.entries - head.entries <= static_cast<uint32_t>(entries) && !shared.overrun);
  for (Position each = head; each.entries != tail.entries; ++each.entries) {
    (&fresh->as<Completion>())[each.entries % size] = arena.record(shared, each);
  }
  shared.ring = fresh->offset();
  shared.mask = size - 1;
  shared.capacity = cqe = entries;
  ring.swap(fresh);
}

void Cq::announce() {
  for (uint32_t fired = shared.fired.exchange(0); fired > 0 && channel != nullptr; --fired) {
    listener->events.push(this);
  }
}

void Cq::settle(Offset queue) {
  for_each_record(arena, shared, [&](Completion& record, iovec* targets) {
    land(this_process, record, targets);
    unstage(record, targets);  // What the kernel refused can't wait: the buffer may soon be freed.
    record.target_count = 0;
    if (record.queue == queue) record.queue = 0;
  });
}

void Cq::report_overrun() {
  if (!shared.overrun || std::exchange(overrun_reported, true)) return;
  owner->raise(IBV_EVENT_CQ_ERR, static_cast<ibv_cq*>(this));
  for (const auto& [number, qp] : device.qps) {
    if (qp->send_cq == this || qp->recv_cq == this) qp->fail(IBV_EVENT_QP_FATAL);
  }
}

void Cq::recover(bool killed) {
  if (killed) {
    Visit visit(device);
    if (shared.armed == Armed::kAny && !is_empty(shared)) visit.fire(shared);
  }
  device.announce(header.offset());
  report_overrun();
}

SOFTNIC_EXPORT ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user_context,
                                     ibv_comp_channel* channel, int vector) {
  return pointer_call(__func__, [&]() -> ibv_cq* {
    require(vector >= 0 && vector < context->num_comp_vectors);
    require(channel == nullptr || channel->context->device == context->device);
    const std::lock_guard lock(control());
    require(std::ssize(Device::get().cqs) < settings.max_cq, ENOMEM);
    auto cq = std::make_unique<Cq>(context, entries, user_context, channel);
    const std::lock_guard table_lock(leaf());
    cq->device.cqs[cq->header.offset()] = cq.get();
    return cq.release();
  });
}

SOFTNIC_EXPORT int ibv_resize_cq(ibv_cq* cq, int entries) {
  return errno_call(__func__, [&] {
    require(settings.resize_cq != 0, EOPNOTSUPP);
    const std::lock_guard lock(control());
    static_cast<Cq*>(cq)->resize(entries);
  });
}

SOFTNIC_EXPORT int ibv_destroy_cq(ibv_cq* base) {
  return errno_call(__func__, [&] {
    auto* cq = static_cast<Cq*>(base);
    if (cq->device.inherited()) return;
    {
      std::unique_lock control_lock(control());
      require(cq->users == 0, EBUSY);
      // An SRQ outlives the CQ, and nobody will poll for these slots now.
      for_each_record(cq->arena, cq->shared,
                      [&](const Completion& record, iovec*) { free_slots(cq->arena, record); });
      std::unique_lock<std::mutex> lock(leaf());
      cq->device.cqs.erase(cq->header.offset());
      control_lock.unlock();
      if (cq->channel != nullptr)
        cq->listener->events.withdraw([&](Cq* each) { return each == cq; });
      leaf().acknowledged.wait(lock, [&] { return cq->unacknowledged <= 0; });
    }
    cq->owner->forget(base);
    const std::lock_guard lock(control());
    delete cq;
  });
}

SOFTNIC_EXPORT ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return pointer_call(__func__, [&]() -> ibv_comp_channel* {
    require_device(context);
    auto* channel = new Channel{{.context = context}};
    channel->fd = channel->events.fd();
    return channel;
  });
}

SOFTNIC_EXPORT int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  return errno_call(__func__, [&] {
    const std::lock_guard lock(control());
    require(static_cast<Channel*>(channel)->users == 0, EBUSY);
    delete static_cast<Channel*>(channel);
  });
}

SOFTNIC_EXPORT int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** user_context) {
  if (status_call(__func__, [] {}) != 0) return -1;
  std::unique_lock<std::mutex> lock(leaf());
  const std::optional<Cq*> fired = static_cast<Channel*>(channel)->events.pop(lock);
  if (!fired) return -1;
  ++(*fired)->unacknowledged;
  *cq = *fired;
  *user_context = (*fired)->cq_context;
  return 0;
}

SOFTNIC_EXPORT void ibv_ack_cq_events(ibv_cq* cq, unsigned events) {
  const std::lock_guard lock(leaf());
  static_cast<Cq*>(cq)->unacknowledged -= events;
  leaf().acknowledged.notify_all();
}

}  // namespace softnic
