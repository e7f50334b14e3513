// An engine: one receive context's hardware CQ, shared receive queue, buffers and matcher, and the
// loop that drives the sessions of every endpoint that shares them.
#pragma once

#include <array>
#include <memory>

#include "engine/inbox.hpp"
#include "engine/mailbox.hpp"
#include "engine/receive_ring.hpp"
#include "engine/transmitter.hpp"
#include "object/driver.hpp"

namespace weft {
class Domain;
}

namespace weft::engine {

/// As a DataPath it is a shared receive context.
class Engine final : public Driver, public DataPath, verbs::DeviceHandler, Pinned {
 public:
  struct Shape {
    bool directed;     ///< Receives may name their source.
    bool single_peer;  ///< It needs fewer buffers.
  };

  static Result<std::shared_ptr<Engine>> open(Domain& domain, Shape shape);
  Engine(Domain& domain, Shape shape, uint32_t receive_depth);

  void progress() noexcept override;
  bool arm() noexcept override;
  std::array<int, 2> descriptors() const override;

  Result<> receive(const Transfer& transfer) override;
  bool cancel(void* context) override { return inbox_.cancel(context); }
  size_t* multi_receive_minimum() override { return &inbox_.multi_receive_minimum(); }

  Domain& domain() const { return domain_; }
  memory::RegistrationCache& cache() { return cache_; }
  Inbox& inbox() { return inbox_; }
  Transmitter& transmitter() { return transmitter_; }
  Operations& operations() { return operations_; }
  Mailbox& mailbox() { return mailbox_; }

  /// Requests on one link, and of how many one is signalled.
  uint32_t link_depth() const { return link_depth_; }
  uint32_t signal_period() const { return signal_period_; }
  ibv_qp_init_attr link_attributes() const;
  /// No error unless the device, or one of the engine's queues, has failed for good.
  Error failure() const { return failure_; }

  void add(Station& station);
  void remove(Station& station);
  // Where a receive that no message has matched reports. Either may be null.
  CompletionQueue* receive_queue() const;
  Counter* receive_counter() const;

  /// Has the session pumped before the present, or else the next, progress() returns.
  void schedule(Session& session) {
    unlist<Scheduled>(session);
    ready_.push_back(session);
    has_chores_ = true;
  }
  /// The same, once others have given back slots or buffers.
  void starve(Session& session);
  void pump_scheduled() {
    if (!ready_.empty()) pump_ready();
  }
  /// Pumps the sessions that FI_MORE has held back.
  void flush() override;
  /// Brings slots back from quiet links, once for each time that they run short.
  void reclaim_slots();
  void want_tick() {
    if (!ticking_) [[unlikely]]
      start_ticking();
  }
  /// Has the session acknowledge once the completions at hand have been handed over.
  void ack_after_batch(Session& session);
  void add(Link& link);
  void bury(Link& link);
  void read_mail();

 private:
  static constexpr int kBatch = 16;

  Result<> pin_buffers();
  Result<> start();
  const Station* receiving_station() const;

  // progress.cpp
  bool progress_with_chores() noexcept;
  void take(const ibv_wc* next, const ibv_wc* end) noexcept;
  bool try_take(const ibv_wc& completion);
  bool take_slowly(const ibv_wc& completion) noexcept;
  void finish_batch() noexcept;
  void repost();
  void pump_ready();
  void feed_starved() {
    has_chores_ |= !starved_.empty();
    ready_.splice(ready_.end(), starved_);
  }

  void read_timers();
  void start_ticking();
  void on_timer();
  void tick();
  void start_keepalive();
  void on_keepalive_timer();
  void probe_idle_links();
  void on_device_event(const verbs::DeviceEvent& event) override;
  void fail(Error error);

  // The links must go before the queues, and the queues before the buffers.
  bool has_chores_ = false;
  Session* to_ack_ = nullptr;
  Mailbox mailbox_;
  Transmitter transmitter_;
  ReceiveRing ring_;
  verbs::CompletionQueue queue_;
  LinkTable links_;
  Inbox inbox_;
  std::array<ibv_wc, kBatch> completions_ = {};
  std::span<const ibv_wc> untaken_;  // Completions that found no memory.

  Domain& domain_;
  uint32_t receive_depth_;
  uint32_t link_depth_;
  uint32_t signal_period_;
  memory::RegistrationCache cache_;
  Operations operations_;
  std::vector<Station*> stations_;
  List<Session, Scheduled> ready_;
  List<Session, Scheduled> starved_;
  bool reclaiming_ = false;
  bool ticking_ = false;
  // A tick judges the peers' silence, so it waits until what they have sent has been taken. This
  // is how many more batches it waits at most, or zero if none is due.
  int tick_due_in_ = 0;
  bool keeps_alive_ = false;
  Error failure_;

  verbs::Timer timer_;
  verbs::Timer keepalive_timer_;
  verbs::DeviceWatch watch_;
};

}  // namespace weft::engine
