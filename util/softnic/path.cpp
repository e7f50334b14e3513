#include "path.hpp"

#include <algorithm>
#include <utility>

#include "qp.hpp"
#include "visit.hpp"

namespace softnic {
namespace {

// The threads that do a NIC's work get to it late. A wire makes up for this much of that.
constexpr Microseconds kLongestCatchUp = 20 * kMillisecond;

int64_t extend(std::atomic<int64_t>& until, int64_t start, int64_t duration) {
  int64_t seen = until.load(std::memory_order_relaxed);
  while (!until.compare_exchange_weak(seen, std::max(seen, start) + duration)) continue;
  return std::max(seen, start) + duration;
}

/// A NIC takes its queue pairs in turn by the packet, so one packet needn't wait for a long
/// request.
Microseconds occupy(Wire& wire, int64_t rate, uint64_t length, Microseconds ready) {
  if (rate == 0) return 0;
  const int64_t start = std::max(ready, now() - kLongestCatchUp) * 1000;
  const int64_t duration = static_cast<int64_t>(length) * 1000 / rate;
  const int64_t end = extend(wire.busy_until, start, duration);
  return (length <= kMtu ? extend(wire.packets_until, start, duration) : end) / 1000;
}

/// The data of a write, or nothing if its buffers are gone.
std::vector<std::byte> gather(Arena& arena, uint32_t pd, const ibv_send_wr& wr, uint64_t length) {
  std::vector<iovec> parts;
  for (const ibv_sge& sge : sges_of(wr)) {
    void* start =
        is_inline(wr) ? pointer(sge.addr) : arena.translate(sge.lkey, pd, 0, sge.addr, sge.length);
    parts.push_back({start, sge.length});
  }
  std::vector<std::byte> bytes(length);
  const iovec whole{bytes.data(), length};
  const ssize_t moved = process_vm_readv(this_process, &whole, 1, parts.data(), parts.size(), 0);
  if (std::cmp_not_equal(moved, length)) bytes.clear();
  return bytes;
}

}  // namespace

Path::Path(Arena& near, Nic from, Arena& far, Nic to)
    : near_(near.nics[from]), far_(far.nics[to]), routed_(has_route(from, to)) {}

Microseconds Path::reserve(uint64_t length, bool inbound, Microseconds ready) const {
  return std::max(occupy(inbound ? near_.in : near_.out, near_.rate, length, ready),
                  occupy(inbound ? far_.out : far_.in, far_.rate, length, ready));
}

bool Stray::arrive(Device& device) {
  Arena& remote = *peer->arena;
  if (now() < due && !Path(device.arena(), from, remote, to).is_open()) return false;
  const Visit visit(device, *peer, remote);
  const SharedQp& qp = remote.qp(responder);
  const bool admitted = !peer->dead && qp.number == responder && qp.remote_number == requester &&
                        can_receive(qp) && (qp.access & IBV_ACCESS_REMOTE_WRITE) != 0;
  const iovec source{bytes.data(), bytes.size()};
  const iovec target{remote.translate(key, qp.pd, IBV_ACCESS_REMOTE_WRITE, iova, bytes.size()),
                     bytes.size()};
  const bool landed = admitted && target.iov_base != nullptr &&
                      process_vm_writev(visit.pid(), &source, 1, &target, 1, 0) > 0;
  (landed ? counters.strays_landed : counters.strays_refused).add(1);
  return true;
}

/// Nothing, unless it is connected to a process whose arena has arrived.
std::optional<Path> Qp::path() const {
  Arena* remote = qp_type == IBV_QPT_RC && peer_ ? peer_->arena.load() : nullptr;
  if (remote == nullptr) return std::nullopt;
  return Path(arena_, nic_, *remote, remote->qp(attributes_.dest_qp_num).nic);
}

bool Qp::is_cut() const {
  const std::optional<Path> way = path();
  return way ? way->is_cut() : qp_type == IBV_QPT_RC && arena_.nics[nic_].cut;
}

/// Succeeds if the request can reach its responder now. A datagram is only seen out of this device.
ibv_wc_status Qp::cross_path(Deferred& request) {
  SharedNic& own = arena_.nics[nic_];
  const std::optional<Path> way = path();
  if (way ? !way->is_open() : own.port_down || own.cut) return kSilent;
  if (!way && qp_type == IBV_QPT_RC) return kLinking;
  if (std::exchange(request.paced, true)) return IBV_WC_SUCCESS;
  request.due = way ? way->reserve(request.length, fetches(request.wr.opcode), request.posted)
                    : occupy(own.out, own.rate, request.length, request.posted);
  return request.due == 0 || request.due <= now() ? IBV_WC_SUCCESS : kLinking;
}

/// Leaves in the network the writes that a responder could act on with no other request's help.
void Qp::leave_strays() {
  if (settings.stray_writes == 0 || backlog_.empty() || !path() || !is_cut()) return;
  if (std::exchange(left_strays_, true)) return;
  const uint32_t responder = attributes_.dest_qp_num;
  for (const Deferred& request : backlog_) {
    const ibv_send_wr& wr = request.wr;
    if ((wr.send_flags & IBV_SEND_FENCE) != 0 && &request != &backlog_.front()) return;
    if (wr.opcode != IBV_WR_RDMA_WRITE && wr.opcode != IBV_WR_RDMA_READ) return;
    if (wr.opcode == IBV_WR_RDMA_READ || request.length == 0) continue;
    std::vector<std::byte> bytes = gather(arena_, pd->handle, wr, request.length);
    if (bytes.empty()) return;
    device_.add_stray({peer_, nic_, peer_->arena.load()->qp(responder).nic, qp_num, responder,
                       wr.wr.rdma.rkey, wr.wr.rdma.remote_addr, now() + settings.stray_writes,
                       std::move(bytes)});
  }
}

}  // namespace softnic
