// A transport without a device. A lane queues what it is given, and the lane at the far end takes
// that when its interface makes progress. Remote addresses are pointers, and keys mean nothing.
#pragma once

#include <deque>
#include <vector>

#include "transport/lane.hpp"

namespace weft::test {

struct InMemory;

class MemoryLane final : public transport::Lane, public Hook<InMemory> {
 public:
  using Delivery = transport::Delivery;
  using Iov = transport::Iov;

  static constexpr uint32_t kFrameSize = 256;
  static constexpr size_t kDepth = 8;

  explicit MemoryLane(transport::Interface& interface);
  ~MemoryLane() override;

  /// Opens both lanes, which must have their users.
  static void join(MemoryLane& one, MemoryLane& other);
  /// Those of a 400 Gbit/s port.
  Costs costs() const override { return {0.02, 2500}; }
  Terms& change_terms() { return terms_; }
  /// Takes all that the far end has queued.
  void take_arrivals();

  bool send(const transport::OutgoingFrame& frame, Delivery delivery) override;
  bool put(const Iov& local, const Iov& remote, uint64_t& offset, Delivery delivery) override;
  bool get(const Iov& local, const Iov& remote, uint64_t& offset, Delivery delivery) override;
  bool flush(transport::Tracker& tracker) override;
  bool say_goodbye() override;
  void run() noexcept override;
  bool defer(uint32_t /*waiting*/) override { return false; }
  bool has(Pending what) const override;
  void poll_arrivals() override {}
  void set_closing(bool /*closing*/) override {}
  const Report* track(void* /*context*/, transport::Tracker& /*tracker*/) override {
    return nullptr;
  }
  void end(Error reason) override;
  void abandon(Error reason) override { end(reason); }

 private:
  struct Item {
    enum class Kind : uint8_t { kFrame, kPut, kGet, kGoodbye };

    Kind kind;
    Delivery delivery;
    std::vector<std::byte> bytes;
    std::byte* remote = nullptr;
    // Of a get.
    const Iov* local = nullptr;
    uint64_t offset = 0;
  };

  bool enqueue(Item item);
  void carry_out(Item& item);
  void finish(const Item& item, Error error);

  MemoryLane* far_ = nullptr;
  std::deque<Item> queue_;
};

class MemoryInterface final : public transport::Interface {
 public:
  std::unique_ptr<MemoryLane> make_lane();
  /// Every call is also a tick.
  void progress();

  Result<memory::Registration> pin(const void* /*address*/, size_t /*length*/, memory::Use /*use*/,
                                   memory::Voucher /*voucher*/, uint8_t /*rail*/) override {
    return fail(FI_WEFT_E_NO_MEMORY);
  }
  void read_mail() override {}
  void post_guest_mail() override {}
  void take_arrivals() override {}

 private:
  void run_lanes() override;
  void start_ticking() override { is_ticking_ = true; }

  List<MemoryLane, InMemory> lanes_;
};

}  // namespace weft::test
