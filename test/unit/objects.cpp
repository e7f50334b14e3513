// What no data path does on demand: a CQ without memory, and drivers that push and block at will.
#include <vector>

#include "object/memory_region.hpp"
#include "object/trigger_source.hpp"

extern "C" {
#include "../api/support.h"
}

namespace {

using weft::CompletionQueue;
using weft::Counter;
using weft::Domain;
using weft::Error;
using weft::Result;

thread_local bool memory_is_exhausted = false;

template <typename T>
T& keep(Result<std::unique_ptr<T>> opened) {
  if (!opened) FAIL("%s", opened.error().sentence().c_str());
  T* object = opened->release();
  defer([](void* kept) { delete static_cast<T*>(kept); }, object);
  return *object;
}

Domain& open_domain() {
  const fi_info& info = *open_resources({})->info;
  return keep(Domain::open(keep(weft::Fabric::open(*info.fabric_attr, nullptr)), info, nullptr));
}

CompletionQueue& open_queue(Domain& domain) {
  fi_cq_attr attributes = {.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
  return keep(CompletionQueue::open(domain, attributes, nullptr));
}

Counter& open_counter(Domain& domain) {
  Counter* counter = Counter::open(domain, {}, nullptr).value();
  defer([](void* kept) { static_cast<Counter*>(kept)->close(); }, counter);
  return *counter;
}

/// Pushes the numbers that it is given at its next progress. Multiples of 7 fail.
struct Pusher final : weft::Driver {
  void progress() noexcept override {
    ++calls;
    for (; next < end; ++next) {
      const weft::Completion completion = {.context = context_of(next)};
      next % 7 == 0 ? queue->push_error(completion, Error(FI_WEFT_E_CANCELED))
                    : queue->push(completion);
    }
  }
  bool arm() noexcept override { return idle; }
  weft::Descriptors descriptors() const override { return watched; }

  CompletionQueue* queue = nullptr;
  size_t next = 0;
  size_t end = 0;
  size_t calls = 0;
  bool idle = true;
  weft::Descriptors watched = weft::kNoDescriptors;
};

/// Takes as many sends as it has room for.
struct NarrowPath final : weft::DataPath {
  Result<> send(const weft::Transfer& transfer) override {
    if (tags.size() == room) return weft::would_block();
    tags.push_back(transfer.tag);
    return {};
  }

  size_t room = 0;
  std::vector<uint64_t> tags;
};

}  // namespace

extern "C" void* __real_malloc(size_t size);
extern "C" void* __wrap_malloc(size_t size) {
  return memory_is_exhausted ? nullptr : __real_malloc(size);
}

TEST(reads_that_always_find_one_entry_still_drive_once_in_16) {
  CompletionQueue& queue = open_queue(open_domain());
  Pusher idle;
  idle.queue = &queue;
  assert_true(queue.drivers().add(idle).has_value());
  for (size_t number = 0; number < 160; ++number) {
    queue.store() = {.context = context_of(number)};
    fi_cq_msg_entry entries[2] = {};
    assert_int_equal(queue.read(entries, 2), 1);
    assert_ptr_equal(entries[0].op_context, context_of(number));
  }
  assert_int_equal(idle.calls, 10);
  queue.drivers().remove(idle);
}

TEST(entries_keep_their_order_wherever_they_are_pushed) {
  CompletionQueue& queue = open_queue(open_domain());
  Pusher pusher;
  pusher.queue = &queue;
  assert_true(queue.drivers().add(pusher).has_value());
  uint64_t seed = 1;
  size_t expected = 0;
  size_t undriven = 0;
  for (size_t step = 0; step < 20000 || expected < pusher.end; ++step) {
    // Bursts build a backlog, and the quiet between them drains it.
    if (step < 20000) pusher.end += next_random(&seed) % (step % 1000 < 100 ? 9 : 2);
    if (next_random(&seed) % 4 == 0) pusher.progress();
    fi_cq_msg_entry entries[9] = {};
    const size_t room = next_random(&seed) % 9;
    const size_t calls = pusher.calls;
    const ssize_t count = queue.read(entries, room);
    // Only a read that hands over the one stored entry may leave the drivers out, and not for long.
    undriven = pusher.calls == calls ? undriven + 1 : 0;
    if (undriven == 0) assert_int_equal(pusher.calls, calls + 1);
    if (undriven != 0) assert_int_equal(count, 1);
    assert_in_range(undriven, 0, 15);
    assert_null(entries[room].op_context);
    assert_int_equal(count == -FI_EAGAIN, expected == pusher.end);
    assert_int_equal(count == -FI_EAVAIL, expected < pusher.end && expected % 7 == 0);
    for (ssize_t i = 0; i < count; ++i) {
      assert_int_not_equal(expected % 7, 0);
      assert_ptr_equal(entries[i].op_context, context_of(expected++));
    }
    if (count != -FI_EAVAIL) continue;
    fi_cq_err_entry error = {};
    assert_int_equal(queue.read_error(error, 0).value(), 1);
    assert_ptr_equal(error.op_context, context_of(expected++));
  }
}

static size_t successes_in(CompletionQueue& queue) {
  size_t count = 0;
  for (fi_cq_msg_entry entry; queue.read(&entry, 1) == 1; ++count)
    assert_ptr_equal(entry.op_context, context_of(count));
  return count;
}

TEST(a_passing_lack_of_memory_loses_no_entry) {
  CompletionQueue& queue = open_queue(open_domain());
  for (size_t i = 0; i < 1000; ++i) {
    memory_is_exhausted = i % 20 != 0;
    queue.push({.context = context_of(i)});
  }
  memory_is_exhausted = false;
  assert_int_equal(successes_in(queue), 1000);
}

TEST(a_lasting_lack_of_memory_shows_as_an_overrun_behind_the_entries) {
  CompletionQueue& queue = open_queue(open_domain());
  memory_is_exhausted = true;
  for (size_t i = 0; i < 1000; ++i) queue.push({.context = context_of(i)});
  queue.push_error({}, Error(FI_WEFT_E_CANCELED));
  memory_is_exhausted = false;
  assert_in_range(successes_in(queue), 32, 999);
  fi_cq_err_entry error = {};
  assert_int_equal(queue.read_error(error, 0).value(), 1);
  assert_int_equal(error.err, FI_EOVERRUN);
  assert_returns(queue.read(nullptr, 0), -FI_EAGAIN);
}

TEST(a_domain_without_a_device_has_queues_counters_addresses_and_regions) {
  fi_domain_attr attributes = {};
  const fi_info info = {.domain_attr = &attributes};
  auto& fabric = keep<weft::Fabric>(std::make_unique<weft::Fabric>(weft::Settings(), 0));
  auto& domain = keep<Domain>(std::make_unique<Domain>(fabric, info));
  assert_returns(open_queue(domain).read(nullptr, 0), -FI_EAGAIN);
  assert_int_equal(open_counter(domain).read(), 0);
  fi_av_attr table = {};
  keep(weft::AddressVector::open(domain, table, nullptr));
  std::byte bytes[8];
  keep(weft::MemoryRegion::open(domain, {bytes, sizeof bytes, FI_REMOTE_WRITE, 7}));
  assert_ptr_equal(domain.regions().resolve(7, 2, 6, FI_REMOTE_WRITE).value().bytes, bytes + 2);
}

TEST(a_driver_added_twice_is_driven_once_until_removed_twice) {
  Domain& domain = open_domain();
  Counter& counter = open_counter(domain);
  Pusher pusher;
  assert_true(counter.drivers().add(pusher) && counter.drivers().follow_root());
  assert_true(domain.drivers().add(pusher).has_value());
  counter.read();
  counter.drivers().remove(pusher);
  counter.read();
  domain.drivers().remove(pusher);
  counter.read();
  assert_int_equal(pusher.calls, 2);
}

TEST(a_driver_that_cannot_be_watched_joins_no_set) {
  Domain& domain = open_domain();
  Counter& counter = open_counter(domain);
  CompletionQueue& queue = open_queue(domain);
  assert_true(domain.drivers().lead_all().has_value());
  Pusher pusher;
  pusher.watched = {-1, 1 << 20, -1};
  assert_false(domain.drivers().add(pusher).has_value());
  counter.read();
  queue.read(nullptr, 0);
  domain.drivers().drive();
  assert_int_equal(pusher.calls, 0);
}

TEST(work_that_remains_after_arming_wakes_the_other_sleepers) {
  Domain& domain = open_domain();
  CompletionQueue& first = open_queue(domain);
  CompletionQueue& second = open_queue(domain);
  Pusher pusher;
  assert_true(first.drivers().add(pusher) && second.drivers().add(pusher));
  int descriptor = -1;
  assert_true(first.wait_object().control(FI_GETWAIT, &descriptor) && first.try_wait());
  assert_false(is_readable(descriptor));
  pusher.idle = false;
  assert_int_equal(second.try_wait().error().fi_errno(), FI_EAGAIN);
  assert_true(is_readable(descriptor));
}

TEST(a_blocked_trigger_holds_up_only_its_own_endpoint_and_is_tried_again) {
  Domain& domain = open_domain();
  Counter& gate = open_counter(domain);
  CompletionQueue& queue = open_queue(domain);
  const weft::Bindings bindings;
  NarrowPath narrow;
  NarrowPath wide;
  wide.room = 3;
  weft::DataPath* const paths[] = {&narrow, &wide};
  weft::TriggerSource sources[] = {{domain, bindings, paths[0]}, {domain, bindings, paths[1]}};
  for (uint64_t tag = 0; tag < 6; ++tag) {
    const weft::Transfer transfer = {.flags = FI_SEND, .tag = tag};
    assert_true(sources[tag % 2].defer_work({&gate, 1}, nullptr, transfer, nullptr).has_value());
  }
  gate.count();
  assert_true(wide.tags.empty());  // That call comes from inside a data path.
  queue.read(nullptr, 0);
  assert_true(wide.tags == std::vector<uint64_t>({1, 3, 5}));

  int descriptor = -1;
  assert_true(queue.wait_object().control(FI_GETWAIT, &descriptor) && queue.try_wait());
  narrow.room = 3;
  AWAIT(is_readable(descriptor));
  queue.read(nullptr, 0);
  assert_true(narrow.tags == std::vector<uint64_t>({0, 2, 4}));
  assert_true(queue.try_wait().has_value());
  assert_false(is_readable(descriptor));
}
