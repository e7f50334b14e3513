// Completion queues and their channels.
#pragma once

#include "context.hpp"
#include "device.hpp"

namespace softnic {

struct Cq;

struct Channel : ibv_comp_channel {
  EventQueue<Cq*> events;  // Under leaf().
  int users = 0;
};

struct Cq : ibv_cq {
  Cq(ibv_context* opened, int entries, void* user_context, ibv_comp_channel* events);

  void resize(int entries);
  /// Passes the events that have fired to the channel. Needs leaf().
  void announce();
  /// See Device::settle.
  void settle(Offset queue);
  void report_overrun();
  /// Makes up for what a requester left undone when it ended.
  void recover(bool killed);

  Device& device;
  Arena& arena;
  Use<Context> owner;
  Use<Channel> listener;
  Heap::Block header;
  SharedCq& shared;
  std::unique_ptr<Heap::Block> ring;
  int users = 0;
  bool overrun_reported = false;
  int64_t unacknowledged = 0;  // Under leaf().
};

int poll_cq(ibv_cq* cq, int capacity, ibv_wc* completions);
int request_notification(ibv_cq* cq, int solicited_only);

/// How many polls in a row this thread has made in vain, with no send between them.
[[gnu::tls_model("initial-exec")]] inline constinit thread_local unsigned idle_polls = 0;

}  // namespace softnic
