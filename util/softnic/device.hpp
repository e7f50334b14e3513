// One process's share of its devices, and the thread that stands in for their firmware: that
// retries stalled sends, runs timers, and acts on what peers report.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>
#include <vector>

#include "fabric.hpp"
#include "path.hpp"

namespace softnic {

class Qp;
struct Cq;
struct Srq;
class ConnectionManager;

class Device {
 public:
  /// Starts it on first use, and again in a forked child. Needs control().
  static Device& get();
  /// Null until then.
  static Device* running();

  // Faults that act at once. They take control().
  static void set_port_down(Nic nic, bool down);
  /// If it goes `abruptly`, its peers hear nothing more from it.
  static void set_removed(Nic nic, bool removed, bool abruptly);
  static void break_links();
  /// Shows peers the settings of each device, and acts on any cut that has ended.
  static void refresh_nics();

  /// True in a forked child, which must leave this device's objects alone.
  bool inherited() const { return inherited_; }

  Heap& heap() { return heap_; }
  Arena& arena() { return heap_.arena(); }
  Fabric& fabric() { return fabric_; }
  ConnectionManager& cm() { return *cm_; }

  /// Runs `action` under control() on the device's thread. Needs control().
  void schedule(Microseconds when, std::function<void()> action);

  /// Has a queue pair's backlog tried again soon.
  void retry_later(uint32_t qp_number);
  /// Lets a thread that polls in vain do the retries, sooner than the device's thread would.
  void help();
  bool any_stalled() const { return any_stalled_; }

  void add_stray(Stray stray);

  /// Passes the events of a CQ that has fired to its channel.
  void announce(Offset cq);

  /// Lands every message that waits in a CQ, and unhooks completions from `queue`. Done before
  /// memory or a work queue goes away. Needs control().
  void settle(Offset queue = 0);

  // Under control(). `cqs` changes under leaf() as well, so either suffices to read it.
  std::map<uint32_t, Qp*> qps;
  std::map<Offset, Cq*> cqs;
  std::map<Offset, Srq*> srqs;
  uint32_t last_qp_slot = 0;
  uint32_t region_slots_used = 0;
  std::vector<uint32_t> retired_keys;
  Fabric::Claim multicast_name;

 private:
  Device();
  ~Device();

  [[gnu::constructor]] static void on_load();
  [[gnu::destructor]] static void on_exit();
  static void after_fork_in_child();

  [[noreturn]] void serve();
  void handle(const PeerRef& peer, const Message& message);
  void handle_death(const PeerRef& peer);
  Microseconds run_timers();
  void retry_stalled();
  void show_nics();
  void deliver_strays();

  Heap heap_;
  Fabric fabric_{heap_};
  std::unique_ptr<ConnectionManager> cm_;
  std::multimap<Microseconds, std::function<void()>> timers_;
  Device* parent_ = nullptr;  // Keeps what a child inherited reachable, for leak checkers.
  bool inherited_ = false;

  // Under leaf().
  std::set<uint32_t> stalled_;
  std::list<Stray> strays_;
  bool ticking_ = false;
  Relaxed<bool> any_stalled_;
};

}  // namespace softnic
