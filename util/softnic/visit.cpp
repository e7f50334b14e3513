#include "visit.hpp"

namespace softnic {

void Visit::finish_journal(Arena& arena) {
  Journal& journal = arena.journal;
  if (journal.queue == 0) return;
  arena.at<ReceiveQueue>(journal.queue).consumed = journal.consumed;
  arena.at<SharedCq>(journal.cq).tail.store(journal.tail, std::memory_order_release);
  journal.queue = 0;
}

bool Visit::make_room(Device& device, Peer& host, Arena& arena, SharedCq& cq) {
  if (cq.overrun) return false;
  cq.known_head = cq.head.load(std::memory_order_acquire);
  if (cq.tail.load().entries - cq.known_head.entries < cq.capacity) return true;
  cq.overrun = true;
  device.fabric().send(host, {Message::Kind::kCqOverrun, arena.offset_of(&cq)});
  return false;
}

void Visit::announce(Device& device, Peer& host, Offset cq) {
  if (&host == &device.fabric().self()) return device.announce(cq);
  device.fabric().send(host, {Message::Kind::kCqFired, cq});
}

void Visit::check_limit(Device& device, Peer& host, Arena& arena, ReceiveQueue& queue) {
  if (queue.posted.load(std::memory_order_acquire) - queue.consumed >= queue.limit) return;
  queue.limit = 0;
  device.fabric().send(host, {Message::Kind::kSrqLimit, arena.offset_of(&queue)});
}

void Visit::complete_receive(const SharedQp& qp, ibv_wc wc, bool solicited) {
  auto& queue = arena_.at<ReceiveQueue>(qp.receive_queue);
  auto& cq = arena_.at<SharedCq>(qp.receive_cq);
  Completion* record = reserve(cq);
  if (record == nullptr) {
    ++queue.consumed;
    queue.retired.fetch_add(1, std::memory_order_release);  // No completion will free it.
    return;
  }
  wc.wr_id = queue.next()->wr_id;
  wc.qp_num = qp.number;
  if (wc.status != IBV_WC_SUCCESS) wc.opcode = kUndefinedOpcode;
  *record = {.wc = wc};
  publish_receive(cq, *record, queue, solicited);
}

void Visit::await_transfers(uint32_t Transfer::* field, uint32_t value) {
  for (Transfer& each : arena_.transfers) {
    while (each.requester != 0 && each.*field == value && !is_dead(each.requester)) {
      arena_.lock.unlock();
      nap();
      enter();
    }
  }
}

void Visit::fail(SharedQp& qp, ibv_event_type event) {
  qp.state = IBV_QPS_ERR;
  device_.fabric().send(host_,
                        {.kind = Message::Kind::kQpFailed, .target = qp.number, .status = event});
}

void land(pid_t owner, Completion& record, iovec* targets) {
  if (record.target_count == 0) return;
  // By the kernel even within one process: the program may have unmapped the buffer already.
  const iovec message{targets + record.target_count, record.wc.byte_len};
  const ssize_t moved = process_vm_writev(owner, &message, 1, targets, record.target_count, 0);
  if (moved >= 0 || errno == EFAULT) record.target_count = 0;
}

}  // namespace softnic
