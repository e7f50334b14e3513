// What the shared-memory lanes of one worker have in common: a doorbell, buffers and a way to
// sleep. It polls the rings of a few busy lanes. All other peers ring, so an empty poll costs the
// same however many there are.
#pragma once

#include "base/pool.hpp"
#include "object/domain.hpp"
#include "transport/shm/lane.hpp"

namespace weft::shm {

class Interface final : public transport::Guest, Immovable {
 public:
  /// `host` runs its lanes, and brings it mail and ticks.
  Interface(Domain& domain, transport::Interface& host);
  /// Without this, or if it can't be done, it never has a lane.
  void open();
  bool is_open() const { return static_cast<bool>(commons_file_); }

  // ---- For the worker. Every lane's user is a `User`.

  bool has_lanes() const { return lane_count_ != 0; }
  template <typename User>
  [[gnu::always_inline]] void poll() noexcept;
  /// As Driver::arm(). It leaves the lanes that it wakes to the host.
  template <typename User>
  bool arm() noexcept;
  int descriptor() const { return sockets_.descriptor(); }

  void read_mail() override;
  bool tick() override;

  // ---- For the lanes

  Domain& domain() const { return domain_; }
  transport::Interface& host() const { return host_; }
  Buffers& buffers() { return buffers_; }
  std::byte* buffer(uint32_t index) const { return commons_.as<Commons>().buffers[index]; }
  Pool<Receipt>& receipts() { return receipts_; }
  /// Room for the copy of one frame.
  std::byte* scratch() { return scratch_.get(); }

  void add(Lane& lane);
  void remove(Lane& lane);
  /// Has the next poll visit the lane.
  void look_at(const Lane& lane) { due_ |= uint64_t{1} << lane.doorbell_bit(); }
  /// For work that no peer will ring for: another thread may have gone to sleep before it arose.
  void wake_sleepers() {
    if (std::exchange(may_have_sleepers_, false)) host_.post_guest_mail();
  }
  /// Whether this poll is the last before a sleep.
  bool is_arming() const { return is_arming_; }
  /// Has the next poll first take all that the device has brought. device_rounds() then changes.
  void await_device() { awaits_device_ = true; }
  uint32_t device_rounds() const { return device_rounds_; }

  // ---- Under the control mutex

  verbs::EventThread& events() const { return domain_.fabric().events(); }
  int commons_file() const { return commons_file_.get(); }
  uint8_t next_doorbell_bit() { return next_bit_++ % kDoorbellBits; }
  void post_news(Connector& connector);
  /// So that sleep_on() can't fail.
  Result<> make_room_for(const LocalSocket& socket) const;
  /// Has whatever comes on the socket wake the worker.
  void sleep_on(const LocalSocket& socket) const;
  void forget(const LocalSocket& socket) const { sockets_.remove(socket.descriptor()); }

 private:
  static constexpr size_t kMostWatched = 3;
  /// A lane is watched once it has rung this often without the worker going to sleep.
  static constexpr uint32_t kRingsOfBusyLane = 8;

  Doorbell& doorbell() const { return commons_.as<Commons>().doorbell; }
  template <typename User>
  [[gnu::noinline]] void answer_doorbell() noexcept;
  void poll_device();
  void watch(Lane& lane);
  void prepare_to_sleep();
  void on_audit_timer();

  size_t lane_count_ = 0;
  uint64_t due_ = 0;  // Bits of the doorbell that we have rung ourselves.
  SharedPages commons_;
  std::array<Lane*, kMostWatched + 1> watched_ = {};  // It ends with a null.
  size_t next_to_leave_ = 0;
  int turn_ = 0;  // The bit of the doorbell that was last answered.
  uint32_t sleeps_ = 0;
  uint32_t device_rounds_ = 0;
  bool awaits_device_ = false;
  bool is_arming_ = false;
  bool may_have_sleepers_ = false;
  Pool<Receipt> receipts_;

  Domain& domain_;
  transport::Interface& host_;
  std::array<List<Lane, OfDoorbell>, kDoorbellBits> lanes_;
  Buffers buffers_;
  std::unique_ptr<std::byte[]> scratch_;
  Descriptor commons_file_;
  Poller sockets_;

  // Under the control mutex.
  List<Connector, WithNews> news_;
  uint8_t next_bit_ = 0;
  bool is_audit_due_ = false;
  verbs::Timer audit_timer_;
};

}  // namespace weft::shm
