// What an interface has on one port. Its queues and buffers are made when a link first needs them.
#pragma once

#include <array>
#include <atomic>

#include "memory/registration_cache.hpp"
#include "transport/rc/flush_page.hpp"
#include "transport/rc/geometry.hpp"
#include "transport/rc/link.hpp"
#include "transport/rc/receive_ring.hpp"
#include "verbs/event_thread.hpp"
#include "verbs/path_events.hpp"

namespace weft::rc {

class Interface;

class Rail final : verbs::DeviceHandler, Immovable {
 public:
  static constexpr int kBatch = 16;

  Rail(Interface& interface, Domain& domain, uint8_t index, const Geometry& geometry);

  uint8_t index() const { return index_; }
  const verbs::Port& port() const { return port_; }
  memory::Protection protection() const { return protection_; }

  /// Starts hearing of its port and its device.
  Result<> watch() { return watch_.start(port_.context); }
  /// After that, and under the control mutex: it may have gone down since the domain was opened.
  void query_port();
  Result<> pin_buffers(const FlushPage& flush_page);
  /// After that, and under the control mutex for a spare. The CQ gets this many entries.
  Result<> open(int entries);
  bool is_open() const { return is_open_.load(std::memory_order_acquire); }

  /// Whether its port is down, or it has failed, as far as the event thread knows.
  bool is_down() const { return is_port_down() || has_failed_.load(std::memory_order_relaxed); }
  bool is_port_down() const { return is_port_down_.load(std::memory_order_relaxed); }
  // Under the control mutex.
  void post_failure(Error error);
  Error posted_failure() const { return posted_failure_; }

  // ---- For the worker

  /// Whether it has work that no completion will announce.
  bool has_chores() const { return untaken != 0 || links.has_due() || ring.needs_repost(); }
  /// A spare is polled only while one of its links may bring a completion that matters.
  bool needs_polling();

  // The links must go before the queues, and the queues before the buffers.
  ReceiveRing ring;
  verbs::PathEvents events;  ///< Only the home's is a mailbox.
  Windows windows;
  memory::RegistrationCache cache;
  verbs::Owned<ibv_mr> flush_region;
  LinkTable links;
  std::array<ibv_wc, kBatch> completions = {};
  int untaken = 0;  ///< The first of those, which found no memory.
  List<Link, Polled> polled;
  /// Its device, or one of its queues, has failed for good.
  Error failure;
  bool is_exhausted = false;   ///< Its CQ has been found empty since.
  uint32_t lanes_without = 0;  ///< That have found it dead toward their peer.
  bool is_reported_down = false;

 private:
  void on_device_event(const verbs::DeviceEvent& event) override;

  Interface& interface_;
  const verbs::Port& port_;
  memory::Protection protection_;
  uint8_t index_;
  std::atomic<bool> is_open_ = false;
  std::atomic<bool> is_port_down_ = false;
  std::atomic<bool> has_failed_ = false;
  Error posted_failure_;
  verbs::DeviceWatch watch_;
};

}  // namespace weft::rc
