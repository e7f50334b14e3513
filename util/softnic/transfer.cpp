// One attempt at one request: the work of both NICs, done by the requester's thread.
#include <endian.h>

#include <algorithm>
#include <cstring>

#include "qp.hpp"
#include "visit.hpp"

namespace softnic {
namespace {

using Buffers = std::span<const iovec>;

constexpr uint32_t kOwnQkey = 1U << 31;  // In a request, stands for the queue pair's own.

constexpr uint64_t kLongTransfer = 16 * 1024;  // A couple of microseconds.

bool is_solicited(const ibv_send_wr& wr) { return (wr.send_flags & IBV_SEND_SOLICITED) != 0; }

const ibv_ah_attr& route_of(const ibv_send_wr& wr) { return static_cast<Ah*>(wr.wr.ud.ah)->route; }

/// Writes what the responder's completion says of a request.
[[gnu::always_inline]] inline void describe(ibv_wc& wc, const ibv_send_wr& wr, uint32_t length,
                                            const Qp& sender) {
  wc = {};
  wc.opcode = is_send(wr.opcode) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM;
  wc.byte_len = length;
  wc.src_qp = sender.qp_num;
  wc.slid = kLid;
  if (wr.opcode != IBV_WR_SEND) {
    wc.imm_data = wr.imm_data;
    wc.wc_flags = IBV_WC_WITH_IMM;
  }
  if (sender.qp_type != IBV_QPT_UD) return;
  wc.slid = sender.lid();
  if (route_of(wr).is_global != 0) wc.wc_flags |= IBV_WC_GRH;
}

/// Copies to or from another process. An error is the one that the requester should see.
ibv_wc_status copy(decltype(process_vm_writev) move, pid_t pid, Buffers local, Buffers remote,
                   uint64_t length) {
  const ssize_t moved = move(pid, local.data(), local.size(), remote.data(), remote.size(), 0);
  if (moved == static_cast<ssize_t>(length)) return IBV_WC_SUCCESS;
  if (moved < 0 && errno == ESRCH) return kGone;
  static std::atomic_flag said;
  if (moved < 0 && errno != EFAULT && !said.test_and_set()) {
    say(std::string("cannot reach another process's memory (") + std::strerror(errno) +
        "); see SECURITY in weft-softnic(7)");
  }
  return IBV_WC_REM_OP_ERR;
}

/// Fails the next receive and its queue pair.
[[gnu::cold]] ibv_wc_status reject(Visit& visit, SharedQp& responder, ibv_wc_status status) {
  visit.complete_receive(responder, {.status = status});
  visit.fail(responder, kNoEvent);
  return status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

/// Puts a message in the responder's next receive.
[[gnu::always_inline]] inline ibv_wc_status deliver(Visit& visit, SharedQp& responder,
                                                    Buffers message, uint32_t length,
                                                    const ibv_send_wr& wr, const Qp& sender,
                                                    Staged& staged) {
  Arena& arena = visit.arena();
  auto& queue = arena.at<ReceiveQueue>(responder.receive_queue);
  auto& cq = arena.at<SharedCq>(responder.receive_cq);
  Receive* receive = queue.next();
  if (receive == nullptr) [[unlikely]] {
    return kNotReady;
  }
  Completion* record = visit.reserve(cq);
  if (record == nullptr) [[unlikely]] {
    return kGone;
  }

  // The targets are listed in place; the stage always has room for that much.
  iovec* targets = cq.targets(cq.tail.load(std::memory_order_relaxed));
  uint32_t used = 0;
  for (uint32_t left = length, i = 0; left != 0; ++i) {
    if (i == receive->sge_count) return reject(visit, responder, IBV_WC_LOC_LEN_ERR);
    const ibv_sge& sge = receive->sges()[i];
    const uint32_t part = std::min(left, sge.length);
    if (part == 0) [[unlikely]] {
      continue;
    }
    void* address = arena.translate(sge.lkey, queue.pd, IBV_ACCESS_LOCAL_WRITE, sge.addr, part);
    if (address == nullptr) return reject(visit, responder, IBV_WC_LOC_PROT_ERR);
    targets[used++] = {address, part};
    const auto start = reinterpret_cast<uintptr_t>(address);
    if (start < staged.start) staged.start = start;
    if (start + part > staged.end) staged.end = start + part;
    left -= part;
  }

  describe(record->wc, wr, length, sender);
  record->wc.wr_id = receive->wr_id;
  record->wc.qp_num = responder.number;
  const uint32_t size = (used * sizeof(iovec) + length + 15) & ~15U;
  if (length <= kMaxStaged && Visit::can_stage(cq, size)) [[likely]] {
    record->staged_size = size;
    record->target_count = used;
    auto* next = reinterpret_cast<std::byte*>(targets + used);
    for (const iovec& part : message) {
      std::memcpy(next, part.iov_base, part.iov_len);
      next += part.iov_len;
    }
  } else {
    const auto status = copy(process_vm_writev, visit.pid(), message, {targets, used}, length);
    if (status == kGone) return kGone;
    if (status != IBV_WC_SUCCESS) return reject(visit, responder, IBV_WC_LOC_PROT_ERR);
    record->staged_size = 0;
    record->target_count = 0;
  }
  visit.publish_receive(cq, *record, queue, is_solicited(wr));
  return IBV_WC_SUCCESS;
}

/// Keeps a one-sided operation on `range` behind the earlier sends to the same memory.
void land_overlapping(Visit& visit, const SharedQp& responder, const iovec& range, Staged& staged) {
  const auto overlaps = [&](uintptr_t start, uintptr_t end) {
    const auto first = reinterpret_cast<uintptr_t>(range.iov_base);
    return first < end && start < first + range.iov_len;
  };
  if (!overlaps(staged.start, staged.end)) return;
  Arena& arena = visit.arena();
  for_each_record(arena, arena.at<SharedCq>(responder.receive_cq),
                  [&](Completion& record, iovec* targets) {
                    if (record.wc.qp_num == responder.number) land(visit.pid(), record, targets);
                  });
  staged = {};
}

/// Atomic with respect to other requesters, which need the same arena's lock.
ibv_wc_status apply_atomic(pid_t pid, const ibv_send_wr& wr, const iovec& target, Buffers result) {
  uint64_t before = 0;
  const iovec old_value{&before, sizeof before};
  ibv_wc_status status = copy(process_vm_readv, pid, {&old_value, 1}, {&target, 1}, sizeof before);
  if (status != IBV_WC_SUCCESS) return status;
  const bool adds = wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
  if (adds || before == wr.wr.atomic.compare_add) {
    uint64_t after = adds ? before + wr.wr.atomic.compare_add : wr.wr.atomic.swap;
    const iovec new_value{&after, sizeof after};
    status = copy(process_vm_writev, pid, {&new_value, 1}, {&target, 1}, sizeof after);
    if (status != IBV_WC_SUCCESS) return status;
  }
  status = copy(process_vm_writev, this_process, {&old_value, 1}, result, sizeof before);
  return status == IBV_WC_SUCCESS ? status : IBV_WC_LOC_PROT_ERR;
}

ibv_grh route_header(const Qp& sender, const ibv_ah_attr& route, uint64_t length) {
  constexpr uint32_t kVersion = 6U << 28;
  constexpr uint8_t kInfinibandTransport = 0x1b;
  if (route.is_global == 0) return {};
  return {.version_tclass_flow =
              htobe32(kVersion | route.grh.traffic_class << 20 | route.grh.flow_label),
          .paylen = htobe16(length),
          .next_hdr = kInfinibandTransport,
          .hop_limit = route.grh.hop_limit,
          .sgid = port_gid(sender.nic()),
          .dgid = route.grh.dgid};
}

}  // namespace

ibv_wc_status Qp::attempt(const ibv_send_wr& wr, uint64_t length) {
  if (length > static_cast<uint64_t>(settings.max_msg_sz)) return IBV_WC_LOC_LEN_ERR;
  std::array<iovec, 1 + kMaxSge> packet;  // The first is for a datagram's route header.
  size_t used = 1;
  for (const ibv_sge& sge : sges_of(wr)) {
    if (sge.length == 0) continue;
    void* address = pointer(sge.addr);
    if (!is_inline(wr)) {
      const uint32_t access = fetches(wr.opcode) ? IBV_ACCESS_LOCAL_WRITE : 0;
      address = arena_.translate(sge.lkey, pd->handle, access, sge.addr, sge.length);
      if (address == nullptr) return IBV_WC_LOC_PROT_ERR;
    }
    packet[used++] = {address, sge.length};
  }
  if (qp_type == IBV_QPT_UD) return attempt_datagram(wr, {packet.data(), used}, length);

  Arena* remote = peer_->arena.load(std::memory_order_acquire);
  if (peer_->dead) return kGone;
  if (remote == nullptr) return kLinking;
  if (arena_.impaired || remote->impaired) [[unlikely]] {
    if (crossing_ != IBV_WC_SUCCESS) return crossing_;
  }
  Visit visit(device_, *peer_, *remote);
  SharedQp& responder = remote->qp(attributes_.dest_qp_num);
  // With no hint, the compiler takes all that follows for cold, and inlines none of it.
  const bool is_ours = responder.number == attributes_.dest_qp_num;
  if (!is_ours || !can_receive(responder) || responder.remote_number != qp_num) [[unlikely]] {
    return is_ours && responder.state < IBV_QPS_RTR ? kSilent : kGone;
  }

  const Buffers buffers(packet.data() + 1, used - 1);
  if (!is_send(wr.opcode)) return attempt_one_sided(visit, responder, wr, buffers, length);
  return deliver(visit, responder, buffers, length, wr, *this, staged_);
}

ibv_wc_status Qp::attempt_one_sided(Visit& visit, SharedQp& responder, const ibv_send_wr& wr,
                                    Buffers buffers, uint64_t length) {
  const bool atomic = is_atomic(wr.opcode);
  const bool reads = wr.opcode == IBV_WR_RDMA_READ;
  const bool immediate = wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  const uint64_t iova = atomic ? wr.wr.atomic.remote_addr : wr.wr.rdma.remote_addr;
  const uint32_t key = atomic ? wr.wr.atomic.rkey : wr.wr.rdma.rkey;
  const uint32_t access = atomic  ? IBV_ACCESS_REMOTE_ATOMIC
                          : reads ? IBV_ACCESS_REMOTE_READ
                                  : IBV_ACCESS_REMOTE_WRITE;
  if ((responder.access & access) == 0 || (atomic && iova % sizeof(uint64_t) != 0)) {
    visit.fail(responder, IBV_EVENT_QP_REQ_ERR);
    return IBV_WC_REM_INV_REQ_ERR;
  }
  Arena& remote = visit.arena();
  const auto lacks_receive = [&] {
    return !remote.at<ReceiveQueue>(responder.receive_queue).next();
  };
  if (immediate && lacks_receive()) return kNotReady;

  if (length != 0) {  // An empty request names no memory, so its key is not checked.
    const iovec target{remote.translate(key, responder.pd, access, iova, length), length};
    if (target.iov_base == nullptr) {
      visit.fail(responder, IBV_EVENT_QP_ACCESS_ERR);
      return IBV_WC_REM_ACCESS_ERR;
    }
    land_overlapping(visit, responder, target, staged_);
    if (wr.opcode == IBV_WR_RDMA_WRITE && (settings.write_delay != 0 || !late_writes_.empty())) {
      late_writes_.hold(wr, buffers, responder.pd);
      device_.retry_later(qp_num);
      return IBV_WC_SUCCESS;
    }
    const auto move_data = [&] {
      if (atomic) return apply_atomic(visit.pid(), wr, target, buffers);
      return copy(reads ? process_vm_readv : process_vm_writev, visit.pid(), buffers, {&target, 1},
                  length);
    };
    const ibv_wc_status status =
        length < kLongTransfer ? move_data() : visit.transfer(key, responder.number, move_data);
    if (!can_receive(responder) || responder.number == 0) return kGone;
    if (status == IBV_WC_REM_OP_ERR) visit.fail(responder, IBV_EVENT_QP_FATAL);
    if (status != IBV_WC_SUCCESS) return status;
  }
  if (!immediate) return IBV_WC_SUCCESS;
  if (lacks_receive()) return kNotReady;  // Another queue pair took it during a long transfer.
  ibv_wc wc;
  describe(wc, wr, length, *this);
  visit.complete_receive(responder, wc, is_solicited(wr));
  return IBV_WC_SUCCESS;
}

/// A datagram that nobody can take is lost, and its sender never knows.
ibv_wc_status Qp::attempt_datagram(const ibv_send_wr& wr, std::span<iovec> packet,
                                   uint64_t length) {
  if (length > kMtu) return IBV_WC_LOC_LEN_ERR;
  ibv_grh header = route_header(*this, route_of(wr), length);
  packet.front() = {&header, sizeof header};

  const uint32_t qkey =
      (wr.wr.ud.remote_qkey & kOwnQkey) != 0 ? attributes_.qkey : wr.wr.ud.remote_qkey;

  const auto offer = [&](Visit& visit, uint32_t number) {
    SharedQp& responder = visit.arena().qp(number);
    if (responder.number == number && responder.type == IBV_QPT_UD && can_receive(responder) &&
        responder.qkey == qkey &&
        (!visit.arena().impaired || Path(arena_, nic_, visit.arena(), responder.nic).is_open())) {
      deliver(visit, responder, packet, sizeof header + length, wr, *this, staged_);
    }
  };

  const uint32_t destination = wr.wr.ud.remote_qpn & kMulticastQp;
  if (destination == kMulticastQp) {
    for (const PeerRef& peer : device_.fabric().peers()) {
      Arena* remote = peer->arena;
      if (remote == nullptr) continue;
      Visit visit(device_, *peer, *remote);
      for (const Attachment& each : remote->attached()) {
        if (same_gid(each.group, header.dgid)) offer(visit, each.qp_number);
      }
    }
    return IBV_WC_SUCCESS;
  }

  if (!peer_ || peer_->dead || peer_node_ != destination >> kSlotBits) {
    try {
      peer_ = device_.fabric().find_node(destination >> kSlotBits);
    } catch (const Failure&) {
      return IBV_WC_GENERAL_ERR;  // Out of descriptors.
    }
    peer_node_ = destination >> kSlotBits;
  }
  Arena* remote = peer_->arena;
  if (peer_->dead) return IBV_WC_SUCCESS;
  // The rest of the queue waits behind this one, whatever their destinations.
  if (remote == nullptr) return now() - peer_->found_at < kMeetingTime ? kLinking : IBV_WC_SUCCESS;
  Visit visit(device_, *peer_, *remote);
  offer(visit, destination);
  return IBV_WC_SUCCESS;
}

}  // namespace softnic
