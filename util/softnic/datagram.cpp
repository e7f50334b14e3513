#include "datagram.hpp"

#include <algorithm>
#include <cstring>

#include "entry.hpp"
#include "qp.hpp"
#include "visit.hpp"

namespace softnic {
namespace {

constexpr int kMulticastUsers = 256;

int64_t ah_count = 0;  // Under control().

bool is_multicast(const ibv_gid& gid) { return gid.raw[0] == 0xff; }

std::string multicast_name(int slot) { return "multicast/" + std::to_string(slot); }

Attachment* find_attachment(Arena& arena, const ibv_qp& qp, const ibv_gid& group) {
  for (Attachment& each : arena.attached()) {
    if (each.qp_number == qp.qp_num && same_gid(each.group, group)) return &each;
  }
  return nullptr;
}

}  // namespace

void meet_multicast_users() {
  std::vector<PeerRef> users;
  {
    const std::lock_guard lock(control());
    Device& device = Device::get();
    if (device.multicast_name) return;
    // Each takes a name and then looks at all the others, so of any two the later finds the
    // earlier.
    Fabric::Claim name;
    for (int slot = 0; slot < kMulticastUsers && !name; ++slot) {
      name = device.fabric().claim(multicast_name(slot));
    }
    require(name != nullptr, EUSERS);
    for (int slot = 0; slot < kMulticastUsers; ++slot) {
      users.push_back(device.fabric().find(multicast_name(slot)));
    }
    device.multicast_name = std::move(name);
  }
  std::unique_lock<std::mutex> lock(leaf());
  leaf().acknowledged.wait_for(lock, std::chrono::microseconds(kMeetingTime), [&] {
    return std::ranges::all_of(users, [](auto& user) { return user->dead || user->arena; });
  });
}

SOFTNIC_EXPORT ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* route) {
  return pointer_call(__func__, [&]() -> ibv_ah* {
    require_device(pd->context);
    require(!is_iwarp(), EOPNOTSUPP);
    require(route->is_global != 0 || !is_roce());
    require(route->port_num == kPort && (route->is_global == 0 || route->grh.sgid_index == 0));
    if (route->is_global != 0 && is_multicast(route->grh.dgid)) meet_multicast_users();
    const std::lock_guard lock(control());
    require(ah_count < settings.max_ah, ENOMEM);
    auto* ah = new Ah{{pd->context, pd}, *route};
    ++ah_count;
    ++static_cast<Pd*>(pd)->users;
    return ah;
  });
}

SOFTNIC_EXPORT int ibv_destroy_ah(ibv_ah* ah) {
  return errno_call(__func__, [&] {
    const std::lock_guard lock(control());
    --ah_count;
    --static_cast<Pd*>(ah->pd)->users;
    delete static_cast<Ah*>(ah);
  });
}

SOFTNIC_EXPORT int ibv_init_ah_from_wc(ibv_context*, uint8_t port, ibv_wc* wc, ibv_grh* grh,
                                       ibv_ah_attr* route) {
  return status_call(__func__, [&] {
    *route = {.dlid = wc->slid, .sl = wc->sl, .port_num = port};
    if ((wc->wc_flags & IBV_WC_GRH) == 0) return;
    ibv_grh header;  // A receive buffer need not be aligned.
    std::memcpy(&header, static_cast<void*>(grh), sizeof header);
    route->is_global = 1;
    route->grh = {.dgid = header.sgid, .hop_limit = header.hop_limit};
  });
}

SOFTNIC_EXPORT ibv_ah* ibv_create_ah_from_wc(ibv_pd* pd, ibv_wc* wc, ibv_grh* grh, uint8_t port) {
  return pointer_call(__func__, [&] {
    ibv_ah_attr route{};
    checked(softnic::ibv_init_ah_from_wc(pd->context, port, wc, grh, &route));
    return softnic::ibv_create_ah(pd, &route);
  });
}

SOFTNIC_EXPORT int ibv_attach_mcast(ibv_qp* qp, const ibv_gid* group, uint16_t) {
  return errno_call(__func__, [&] {
    require_device(qp->context);
    require(qp->qp_type == IBV_QPT_UD && is_multicast(*group));
    meet_multicast_users();
    static_cast<Qp*>(qp)->attach(*group);
  });
}

SOFTNIC_EXPORT int ibv_detach_mcast(ibv_qp* qp, const ibv_gid* group, uint16_t) {
  return errno_call(__func__, [&] { require(static_cast<Qp*>(qp)->detach(*group)); });
}

void Qp::attach(const ibv_gid& group) {
  const Visit visit(device_);
  if (find_attachment(arena_, *this, group) != nullptr) return;
  require(arena_.attachment_count < settings.max_mcast_qp_attach, ENOMEM);
  arena_.attachments[arena_.attachment_count++] = {group, qp_num};
}

bool Qp::detach(const ibv_gid& group) {
  const Visit visit(device_);
  Attachment* found = find_attachment(arena_, *this, group);
  if (found != nullptr) *found = arena_.attachments[--arena_.attachment_count];
  return found != nullptr;
}

bool Qp::attached() {
  const Visit visit(device_);
  return std::ranges::count(arena_.attached(), qp_num, &Attachment::qp_number) != 0;
}

}  // namespace softnic
