// The promises at the top of transport/lane.hpp. Every case runs over each kind of lane, so a new
// transport needs only a Rig, and a line in LANE_TEST.
#include <array>

#include "lane_probe.hpp"
#include "memory_lane.hpp"
#include "transport/rc/factory.hpp"
#include "transport/rc/interface.hpp"
#include "transport/shm/listener.hpp"
#include "transport/shm/short_path.hpp"

extern "C" {
#include "../api/support/device.h"
#include "../api/support/faults.h"
}

namespace {

using namespace weft;
using test::Buffer;
using test::make;
using test::must;
using test::patterned;
using test::Probe;
using test::Ticket;
using transport::Iov;
using transport::Level;

enum Side : uint8_t { kNear, kFar };

/// Two lanes that lead to each other.
class Rig {
 public:
  virtual ~Rig() = default;

  virtual void progress(Side side) = 0;
  /// Lets the near lane put into, and get from, the buffer.
  virtual Iov expose(Buffer& buffer) = 0;
  /// From now on, whatever the lane can repair goes wrong often.
  virtual void disturb() = 0;
  /// The end goes without a word, as it does when its process is killed.
  virtual void kill(Side side) = 0;

  void progress_until(const auto& done, std::initializer_list<Side> sides = {kNear, kFar}) {
    for (deadline limit = DEADLINE("the lanes"); !done(); keep_waiting(&limit)) {
      for (const Side side : sides) progress(side);
    }
  }

  Probe& near() { return probes_[kNear]; }
  Probe& far() { return probes_[kFar]; }

 protected:
  std::array<Probe, 2> probes_;
};

class MemoryRig final : public Rig {
 public:
  MemoryRig() {
    auto one = interfaces_[kNear].make_lane();
    auto other = interfaces_[kFar].make_lane();
    test::MemoryLane* lanes[] = {one.get(), other.get()};
    near().take(std::move(one));
    far().take(std::move(other));
    test::MemoryLane::join(*lanes[0], *lanes[1]);
  }

  void progress(Side side) override { interfaces_[side].progress(); }
  Iov expose(Buffer& buffer) override {
    Iov iov;
    iov.assign(buffer.data(), buffer.size());
    return iov;
  }
  void disturb() override {}
  void kill(Side side) override { probes_[side].lane.reset(); }

 private:
  std::array<test::MemoryInterface, 2> interfaces_;
};

/// Lanes over the device or, if `kIsLocal`, over shared memory with the device for puts and gets.
template <bool kIsLocal>
class DeviceRig final : public Rig {
 public:
  DeviceRig() {
    const fi_info& info = *open_resources({})->info;
    fabric_ = must(Fabric::open(*info.fabric_attr, nullptr));
    domain_ = must(Domain::open(*fabric_, info, nullptr));
    const Address own = must(Address::from(info.src_addr, info.src_addrlen));
    for (const Side side : {kNear, kFar})
      ends_[side] = std::make_unique<End>(*domain_, own.with_port(0), probes_[side]);
    ends_[kNear]->factory().connect(ends_[kFar]->listener.address(), 0,
                                    transport::LaneFactory::Patience::kUntilTimeout);
    const auto is_connected = [](const Probe& probe) {
      return probe.is_open && probe.lane->has(transport::Lane::Pending::kConnection);
    };
    progress_until([&] { return is_connected(near()) && is_connected(far()); });
    assert_int_equal(near().lane->is_local(), kIsLocal);
  }
  ~DeviceRig() override {
    for (const Side side : {kNear, kFar}) kill(side);
  }

  void progress(Side side) override {
    if (ends_[side] == nullptr) return;
    if (kIsLocal) ends_[side]->local.template poll<Probe>();
    ends_[side]->interface.template progress<Probe>();
  }
  Iov expose(Buffer& buffer) override {
    constexpr int kAccess =
        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    regions_.emplace_back(ibv_reg_mr(domain_->protection(), buffer.data(), buffer.size(), kAccess));
    assert_non_null(regions_.back().get());
    Iov iov;
    iov.add({reinterpret_cast<uintptr_t>(buffer.data()), buffer.size(), regions_.back()->rkey});
    return iov;
  }
  void disturb() override { set_fault("break_rate", "40"); }
  void kill(Side side) override {
    if (ends_[side] == nullptr) return;
    ends_[side]->factory().set_accepting(false);
    for (Probe* probe : {&probes_[side], &ends_[side]->echo}) {
      if (probe->lane != nullptr) probe->lane->abandon(Error(FI_WEFT_E_CANCELED));
      probe->lane.reset();
    }
    ends_[side].reset();
  }

 private:
  struct End final : transport::InterfaceUser, transport::LaneOwner {
    /// On iWARP, what the far end hasn't polled for must fit its window.
    static uint32_t receive_depth(const Domain& domain) {
      return domain.port().is_iwarp() ? 64 : 8;
    }

    End(Domain& domain, const Address& address, Probe& its_probe)
        : probe(its_probe),
          interface(domain, *this, rc::Geometry(domain, receive_depth(domain), false)),
          listener(domain, 1, 0),
          rc_factory(interface, listener, *this, statistics, {}),
          local(domain, interface),
          local_factory(local, rc_factory, *this, {}) {
      assert_false(must(interface.pin_buffers()).has_value());
      must(interface.start<Probe>());
      must(listener.bind(address));
      factory().set_accepting(true);
      if (kIsLocal) {
        local.open();
        local_factory.listen();
      }
      must(listener.listen());
    }
    void on_failure(Error error) override { FAIL("%s", error.sentence().c_str()); }
    void adopt(std::unique_ptr<transport::Lane> lane) override {
      Probe& user = lane->is_echo() ? echo : probe;
      user.take(std::move(lane));
    }
    transport::LaneFactory& factory() {
      if (kIsLocal) return local_factory;
      return rc_factory;
    }

    Probe& probe;
    Probe echo;  // Of the lane on which a local peer's puts and gets come.
    fi_weft_statistics statistics = {};
    rc::Interface interface;
    rc::Listener listener;
    rc::LaneFactory rc_factory;
    shm::Interface local;
    shm::LaneFactory local_factory;
  };

  std::unique_ptr<Fabric> fabric_;
  std::unique_ptr<Domain> domain_;
  std::vector<verbs::Owned<ibv_mr>> regions_;
  std::array<std::unique_ptr<End>, 2> ends_;
};

using RcRig = DeviceRig<false>;
using SharedMemoryRig = DeviceRig<true>;

wire::Header numbered(uint64_t number) { return {wire::control(wire::Type::kMessage), 0, number}; }

uint64_t number_in(const Buffer& frame) {
  wire::Bytes bytes = frame;
  return must(wire::take<wire::Header>(bytes)).tag;
}

Iov iov_of(const Buffer& buffer) {
  Iov iov;
  iov.assign(buffer.data(), buffer.size());
  return iov;
}

}  // namespace

#define LANE_TEST(name)                                              \
  static void name(Rig& rig);                                        \
  TEST(name##_in_memory) { name(make<MemoryRig>()); }                \
  TEST(name##_over_rc) { name(make<RcRig>()); }                      \
  TEST(name##_over_shared_memory) { name(make<SharedMemoryRig>()); } \
  static void name(Rig& rig)

LANE_TEST(frames_arrive_once_and_in_order) {
  constexpr size_t kFrames = 400;
  const size_t longest = rig.near().lane->terms().largest_frame - sizeof(wire::Header);
  const auto body_of = [&](size_t number) {
    return patterned(number % 3 == 0 ? longest - number % 7 : number % 100, number);
  };
  rig.disturb();
  for (size_t number = 0; number < kFrames; ++number) {
    rig.near().send(numbered(number), body_of(number));
    rig.far().send(numbered(number), body_of(number));
  }
  rig.progress_until(
      [&] { return rig.near().frames.size() >= kFrames && rig.far().frames.size() >= kFrames; });
  for (const Probe* probe : {&rig.near(), &rig.far()}) {
    assert_int_equal(probe->frames.size(), kFrames);
    for (size_t number = 0; number < kFrames; ++number) {
      const Buffer& frame = probe->frames[number];
      assert_int_equal(number_in(frame), number);
      assert_true(Buffer(frame.begin() + sizeof(wire::Header), frame.end()) == body_of(number));
    }
  }
}

LANE_TEST(a_put_lands_before_any_later_frame) {
  constexpr size_t kPuts = 60;
  constexpr size_t kLength = 20'000;
  auto& source = make<Buffer>(patterned(kPuts * kLength, 1));
  auto& target = make<Buffer>(source.size());
  const Iov whole = rig.expose(target);
  rig.far().after_frame = [&] {
    const size_t start = number_in(rig.far().frames.back()) * kLength;
    assert_memory_equal(&target[start], &source[start], kLength);
  };
  rig.disturb();
  for (size_t number = 0; number < kPuts; ++number) {
    Iov remote = whole;
    const uint64_t end = remote.truncate((number + 1) * kLength);
    rig.near().post([&, remote, end, offset = uint64_t{number * kLength}]() mutable {
      while (offset < end) {
        if (!rig.near().lane->put(iov_of(source), remote, offset, {})) return false;
      }
      return true;
    });
    rig.near().send(numbered(number));
  }
  rig.progress_until([&] { return rig.far().frames.size() == kPuts; });
}

LANE_TEST(a_get_has_its_bytes_when_it_completes) {
  auto& source = make<Buffer>(patterned(1'000'000, 2));
  auto& target = make<Buffer>(source.size());
  const Iov remote = rig.expose(source);
  const Iov local = iov_of(target);
  Ticket ticket;
  uint64_t offset = 0;
  rig.disturb();
  rig.near().post([&] {
    while (offset < source.size()) {
      if (!rig.near().lane->get(local, remote, offset, ticket.at(Level::kArrived))) return false;
    }
    return true;
  });
  rig.progress_until([&] { return offset == source.size() && ticket.holds == 0; });
  assert_false(static_cast<bool>(ticket.result));
  assert_true(target == source);
}

// The memory lane declines them all.
TEST(what_goes_out_at_once_keeps_its_order_and_what_is_declined_leaves_no_trace) {
  if (on_iwarp()) skip_because("iWARP has no short path");
  auto& rig = make<RcRig>();
  transport::Lane& lane = *rig.near().lane;
  const size_t part = lane.terms().largest_frame - sizeof(wire::Header);
  const Buffer body = patterned(2 * part + 1, 3);
  auto& target = make<Buffer>(sizeof(uint64_t));
  const Iov::Entry remote = rig.expose(target).from(0);
  const auto until = [&](const auto& is_taken) {
    bool is_done = false;
    rig.progress_until([&] { return is_done = is_done || is_taken(); });
  };
  rig.disturb();
  for (uint64_t number = 1; number <= 100; ++number) {
    Ticket put;
    Ticket get;
    uint64_t fetched = 0;
    put.holds = get.holds = 1;
    until([&] { return lane.try_put(&number, remote, put.report(), false); });
    until([&] { return lane.try_get(&fetched, remote, get.report(), false); });
    wire::Bytes rest = body;
    until([&] {
      rest = rest.subspan(lane.try_send_parts(numbered(number), rest, false));
      return rest.size() == 1;
    });
    until([&] { return lane.try_send({numbered(number), rest}, {}); });
    rig.progress_until([&] { return put.ends + get.ends == 2 && rig.far().frames.size() >= 3; });

    assert_false(put.result || get.result);
    assert_int_equal(fetched, number);
    Buffer arrived;
    for (const Buffer& frame : std::exchange(rig.far().frames, {})) {
      assert_int_equal(number_in(frame), number);
      arrived.insert(arrived.end(), frame.begin() + sizeof(wire::Header), frame.end());
    }
    assert_true(arrived == body);
  }
}

LANE_TEST(a_frame_that_has_arrived_outlives_its_sender) {
  Ticket ticket;
  bool is_sent = false;
  rig.near().post(
      [&] { return is_sent = rig.near().lane->send({numbered(7)}, ticket.at(Level::kArrived)); });
  // A frame that is complete at once never holds its tracker.
  const auto has_arrived = [&] { return is_sent && ticket.holds == 0; };
  // The far end takes its turn only if the frame can't arrive without it.
  for (int turn = 0; turn < 1000 && !has_arrived(); ++turn) rig.progress(kNear);
  rig.progress_until(has_arrived);
  assert_int_equal(ticket.ends, rig.near().lane->is_local() ? 0 : 1);
  assert_false(static_cast<bool>(ticket.result));
  rig.kill(kNear);
  rig.progress_until([&] { return rig.far().has_ended; });
  assert_int_equal(rig.far().frames.size(), 1);
  assert_int_equal(number_in(rig.far().frames[0]), 7);
}

LANE_TEST(a_peer_that_makes_no_progress_counts_nothing_and_is_not_dead) {
  Ticket ticket;
  rig.near().send(numbered(0), {}, ticket.at(Level::kCounted));
  rig.near().waits = true;
  rig.near().lane->want_tick();
  rig.progress_until([&] { return rig.near().ticks == 3; }, {kNear});
  assert_int_equal(ticket.ends, 0);
  assert_false(static_cast<bool>(rig.near().lane->ending()));

  rig.progress_until([&] { return ticket.ends == 1; });
  assert_false(static_cast<bool>(ticket.result));
  assert_int_equal(rig.far().frames.size(), 1);
}

LANE_TEST(the_death_of_the_peer_ends_each_request_once_and_then_the_lane) {
  std::array<Ticket, 6> tickets;
  for (Ticket& ticket : tickets) rig.near().send(numbered(0), {}, ticket.at(Level::kCounted));
  rig.progress_until([&] { return tickets.back().holds == 1; }, {kNear});
  // A local lane that ends would still take them, as a killed process can't.
  rig.far().after_frame = [] { throw std::bad_alloc(); };
  rig.kill(kFar);
  rig.progress_until([&] { return rig.near().has_ended; });
  for (const Ticket& ticket : tickets) {
    assert_int_equal(ticket.ends, 1);
    assert_int_equal(ticket.result.code(), rig.near().lane->ending().code());
  }
}

LANE_TEST(a_flush_completes_after_all_that_is_before_it) {
  auto& source = make<Buffer>(patterned(200, 3));
  auto& target = make<Buffer>(source.size());
  const Iov remote = rig.expose(target);
  Ticket ticket;
  uint64_t offset = 0;
  rig.near().post([&] { return rig.near().lane->put(iov_of(source), remote, offset, {}); });
  rig.near().post([&] { return rig.near().lane->flush(ticket); });
  rig.progress_until([&] { return ticket.ends == 1; });
  assert_true(target == source);
}

LANE_TEST(a_goodbye_ends_the_far_lane_after_the_last_frame) {
  constexpr size_t kFrames = 50;
  for (size_t number = 0; number < kFrames; ++number) rig.near().send(numbered(number));
  bool is_said = false;
  rig.near().post([&] { return is_said = rig.near().lane->say_goodbye(); });
  rig.progress_until([&] { return is_said; });
  // In shared memory it takes no frame, and the peer sees it when the lane ends.
  if (rig.near().lane->is_local()) rig.near().lane->end(Error(FI_WEFT_E_CANCELED));
  rig.progress_until([&] { return rig.far().has_ended; });
  assert_int_equal(rig.far().frames.size(), kFrames);
  assert_int_equal(rig.far().lane->ending().code(), FI_WEFT_E_PEER_CLOSED);
}
