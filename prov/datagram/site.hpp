// What the parts of one DGRAM endpoint share.
#pragma once

#include "object/bindings.hpp"
#include "object/domain.hpp"
#include "verbs/event_thread.hpp"
#include "verbs/path_events.hpp"
#include "verbs/port.hpp"

namespace weft::datagram {

struct Site {
  verbs::EventThread& thread() const { return domain.fabric().events(); }

  Domain& domain;
  const Bindings& bindings;
  Address address;
  uint32_t traffic_class;
  /// Of each of the queue pair's queues.
  size_t depth;
  size_t inline_size;
  ibv_qp* queue_pair = nullptr;
  verbs::PathEvents events;
};

/// A send's wr_id. A receive's is its buffer's address.
inline constexpr uint64_t kSendId = 0;

}  // namespace weft::datagram
