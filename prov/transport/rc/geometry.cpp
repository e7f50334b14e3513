#include "transport/rc/geometry.hpp"

#include <algorithm>

#include "transport/rc/window.hpp"
#include "verbs/port.hpp"

namespace weft::rc {
namespace {

/// Room for the headers, so that a payload of the setting's size fits one buffer.
constexpr size_t kFrameOverhead = 64;
/// Of the hardware CQ, for the lanes to share. On a NIC each costs 64 pinned bytes.
constexpr int kMostSlots = 4096;
/// A shared receive queue grows to this many times its first depth, which by default serves about
/// 800 links in full. With the slots, that keeps the CQ below 8,192 entries.
constexpr size_t kMostGrowth = 15;
/// A shallower queue was asked for, or forced by the lock limit, in order to save memory.
constexpr uint32_t kSmallestToGrow = 32;
/// A peer may repair a MSG endpoint's link this often while that endpoint isn't polling.
constexpr size_t kLinksOfOnePeer = 64;

size_t frame_size_of(const Settings& settings) { return settings.buffer_size + kFrameOverhead; }

uint32_t at_most(size_t wanted, int limit) {
  return static_cast<uint32_t>(std::min<size_t>(wanted, std::max(limit, 1)));
}

uint32_t send_buffers_for(size_t receive_depth) {
  return static_cast<uint32_t>(std::max<size_t>(receive_depth / 2, 2));
}

int receive_limit(const verbs::Port& port) {
  return port.shares_receives() ? std::min(port.device.max_srq_wr, port.device.max_cqe / 2)
                                : port.device.max_cqe / 8;
}

}  // namespace

uint32_t Geometry::wanted_depth(const Domain& domain, bool single_peer) {
  const size_t wanted = domain.settings().receive_queue / (single_peer ? 4 : 1);
  return at_most(std::max<size_t>(wanted, kFewestReceives), receive_limit(domain.port()));
}

size_t Geometry::pinned_for(const Settings& settings, size_t receive_depth) {
  return (receive_depth + send_buffers_for(receive_depth)) * frame_size_of(settings);
}

Geometry::Geometry(const Domain& domain, uint32_t depth, bool single_peer)
    : frame_size(frame_size_of(domain.settings())),
      receive_depth(depth),
      send_buffers(send_buffers_for(depth)) {
  const verbs::Port& port = domain.port();
  links = at_most(single_peer ? kLinksOfOnePeer : domain.settings().max_links, port.device.max_qp);
  if (port.shares_receives()) {
    const bool grows = !single_peer && depth >= kSmallestToGrow;
    receive_capacity = at_most(depth * (grows ? kMostGrowth : 1), receive_limit(port));
  } else {
    // Each link has its least window. On iWARP it has an opening too, to send or to receive.
    const uint32_t least = Windows::least(false) + (port.is_iwarp() ? 1 : 0);
    links = at_most(links, port.device.max_cqe / 4 / static_cast<int>(least));
    receive_capacity = least * links + 2 * depth;
  }
  links = std::max(links, 2U);
  send_slots = std::min(kMostSlots, port.device.max_cqe - static_cast<int>(receive_capacity));
  // On iWARP nothing waits in the device for a peer that doesn't poll.
  if (!port.resizes_queues && !single_peer && !port.is_iwarp()) {
    const int room = port.device.max_cqe - static_cast<int>(receive_capacity) - send_slots;
    spare_slots = static_cast<int>(std::min<size_t>(size_t{kGuaranteed} * links, room));
  }

  // The drain marker, or on iWARP the opening and a flush behind a full queue.
  const int extra = port.is_iwarp() ? 2 : 1;
  link_depth = at_most(domain.settings().send_queue, port.device.max_qp_wr - extra);
  link_capacity = link_depth + extra;
}

}  // namespace weft::rc
