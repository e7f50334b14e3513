// The sizes of an interface's queues and pools, from the settings and from what the device offers.
#pragma once

#include "object/domain.hpp"

namespace weft::rc {

struct Geometry {
  static constexpr uint32_t kFewestReceives = 2;

  /// Buffers, and CQ slots, for each lane.
  static constexpr uint32_t kGuaranteed = 4;

  /// The receive buffers to try first. An endpoint with a single peer needs fewer.
  static uint32_t wanted_depth(const Domain& domain, bool single_peer);
  /// The bytes that an interface pins at first for this many receive buffers, and its send buffers.
  static size_t pinned_for(const Settings& settings, size_t receive_depth);

  Geometry(const Domain& domain, uint32_t depth, bool single_peer);

  size_t frame_size;
  uint32_t receive_depth;     ///< The receive buffers at first, and
  uint32_t receive_capacity;  ///< the most that there may be.
  uint32_t send_buffers;
  uint32_t links;          ///< The budget.
  uint32_t link_depth;     ///< The requests of a lane on its link, and
  uint32_t link_capacity;  ///< with the link's own.
  int send_slots;          ///< Of the hardware CQ, for the lanes to share, and
  int spare_slots = 0;     ///< for their guarantees, if it can't be resized later.
};

}  // namespace weft::rc
