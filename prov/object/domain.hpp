// The domain: one port's protection domain, its memory keys, and the lock over its data paths.
#pragma once

#include <rdma/fi_domain.h>
#include <unistd.h>

#include <memory>
#include <mutex>

#include "base/list.hpp"
#include "base/thread.hpp"
#include "memory/registration_cache.hpp"
#include "object/driver.hpp"
#include "object/fabric.hpp"
#include "object/owned_info.hpp"
#include "object/region_table.hpp"
#include "verbs/port.hpp"
#include "verbs/resources.hpp"

namespace weft {

class EventQueue;
class ExitHook;
class TriggerQueue;

struct AtExit;

class Domain : public fid_domain, public Object, public Hook<AtExit> {
 public:
  using Fid = fid_domain;

  /// Holds the domain's lock, which covers every endpoint, CQ, counter, AV and region in it.
  /// One lock, because a completion, a trigger or an atomic may touch any of them. Under
  /// FI_THREAD_DOMAIN with manual progress the application serialises, and this does nothing.
  class Guard : Pinned {
   public:
    explicit Guard(Domain& domain) : Guard(domain.needs_lock_ ? &domain.mutex_ : nullptr) {}
    /// For control calls, which exclude each other at every threading level.
    static Guard control(Domain& domain) { return Guard(&domain.mutex_); }
    ~Guard() { unlock(); }

    // For sleeping.
    void lock() {
      if (mutex_ != nullptr) mutex_->lock();
    }
    void unlock() {
      if (mutex_ != nullptr) mutex_->unlock();
    }

   private:
    explicit Guard(std::mutex* mutex) : mutex_(mutex) { lock(); }

    std::mutex* mutex_;
  };

  static Result<std::unique_ptr<Domain>> open(Fabric& fabric, const fi_info& info, void* context);
  ~Domain();

  /// fi_domain_bind.
  Result<> bind(EventQueue& queue, uint64_t flags);

  /// A private copy of what it was opened with, with every attribute structure present.
  const fi_info& info() const { return *info_; }
  Fabric& fabric() const { return *fabric_; }
  const Settings& settings() const { return fabric_->settings(); }
  const verbs::Port& port() const { return port_; }
  ibv_pd* protection() const { return protection_.get(); }
  bool needs_lock() const { return needs_lock_; }
  /// For the process's exit, which must not wait for a thread that holds it.
  std::mutex& mutex() { return mutex_; }
  uint32_t traffic_class() const { return info_->domain_attr->tclass; }
  /// The EQ of fi_domain_bind, or null.
  EventQueue* event_queue() const { return events_.get(); }
  /// True if that EQ hears of each registration.
  bool reports_registrations() const { return reports_registrations_; }

  RegionTable& regions() { return regions_; }
  memory::RegistrationCache& cache() { return cache_; }
  TriggerQueue& triggers() { return *triggers_; }

  /// Every enabled data path. With FI_PROGRESS_AUTO a thread of the domain's drives them.
  DriverSet& drivers() { return drivers_; }
  List<ExitHook, AtExit>& exit_hooks() { return exit_hooks_; }
  /// The process that opened it.
  pid_t process() const { return process_; }

 private:
  Domain(Fabric& fabric, const fi_info& info, verbs::Port port, verbs::Owned<ibv_pd> protection);
  void run_progress();

  bool needs_lock_ = true;
  std::mutex mutex_;
  Ref<Fabric> fabric_;
  verbs::Port port_;
  verbs::Owned<ibv_pd> protection_;
  OwnedInfo info_;
  Ref<EventQueue> events_;
  bool reports_registrations_ = false;
  RegionTable regions_;
  memory::RegistrationCache cache_;
  WaitObject wait_;
  DriverSet drivers_{wait_};
  std::unique_ptr<TriggerQueue> triggers_;
  List<ExitHook, AtExit> exit_hooks_;
  pid_t process_ = getpid();
  bool closing_ = false;
  Thread progress_thread_;
};

}  // namespace weft
