// The domain: one port's protection domain, its memory keys, and the lock over its data paths.
#pragma once

#include <rdma/fi_domain.h>

#include <memory>
#include <mutex>

#include "memory/registration_cache.hpp"
#include "object/driver.hpp"
#include "object/fabric.hpp"
#include "object/region_table.hpp"
#include "verbs/port.hpp"
#include "verbs/resources.hpp"

namespace weft {

class EventQueue;

class Domain : public fid_domain, public Object {
 public:
  /// Holds the domain's lock, which covers every endpoint, CQ, counter, AV and region in it.
  /// One lock, because a completion, a trigger or an atomic may touch any of them. Under
  /// FI_THREAD_DOMAIN with manual progress the application serialises, and this does nothing.
  class Guard : Pinned {
   public:
    explicit Guard(Domain& domain) : mutex_(domain.needs_lock_ ? &domain.mutex_ : nullptr) {
      lock();
    }
    ~Guard() { unlock(); }

    // For sleeping.
    void lock() {
      if (mutex_ != nullptr) mutex_->lock();
    }
    void unlock() {
      if (mutex_ != nullptr) mutex_->unlock();
    }

   private:
    std::mutex* mutex_;
  };

  static Result<std::unique_ptr<Domain>> open(Fabric& fabric, const fi_info& info, void* context);

  Fabric& fabric() const { return *fabric_; }
  const Settings& settings() const { return fabric_->settings(); }
  const verbs::Port& port() const { return port_; }
  ibv_pd* protection() const { return protection_.get(); }
  bool needs_lock() const { return needs_lock_; }
  /// For the process's exit, which must not wait for a thread that holds it.
  std::mutex& mutex() { return mutex_; }
  uint32_t traffic_class() const;
  /// The EQ of fi_domain_bind, or null.
  EventQueue* event_queue() const;

  RegionTable& regions();
  memory::RegistrationCache& cache();

  /// Every enabled data path. With FI_PROGRESS_AUTO a thread of the domain's drives them.
  DriverSet& drivers();

 private:
  bool needs_lock_ = true;
  std::mutex mutex_;
  Ref<Fabric> fabric_;
  verbs::Port port_;
  verbs::Owned<ibv_pd> protection_;
};

}  // namespace weft
