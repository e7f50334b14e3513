// The two ends of a ring in shared memory, against a queue of what has been written.
#include "transport/shm/ring.hpp"

#include "lane_probe.hpp"

namespace {

using namespace weft;
using namespace weft::shm;
using test::Buffer;
using test::make;
using test::must;

/// Each 8 bytes that start a line look like the stamp of a record there, one lap later.
Buffer imitation(uint32_t position, uint32_t length, uint32_t lap) {
  Buffer bytes(length);
  for (uint32_t offset = kLine - sizeof(Record); offset + 8 <= length; offset += kLine) {
    const uint64_t stamp = static_cast<uint32_t>(position + sizeof(Record) + offset + lap + 1);
    std::memcpy(&bytes[offset], &stamp, sizeof stamp);
  }
  return bytes;
}

struct Ring {
  /// False if there is no room. `fill` gets the record's position, and returns its payload.
  bool write(uint32_t length, const auto& fill) {
    const uint32_t size = record_size(length);
    Record* record = size == kLine ? writer.try_reserve() : nullptr;
    if (record == nullptr) record = writer.reserve(size);
    if (record == nullptr) return false;
    const Buffer payload = fill(writer.position());
    std::ranges::copy(payload, reinterpret_cast<std::byte*>(record + 1));
    record->header = {.tag = written++};
    writer.commit(*record, size, extent_of(kInRecord, length));
    unread.push_back(payload);
    return true;
  }
  bool write(uint32_t length) {
    return write(length, [&](uint32_t) { return test::patterned(length, written); });
  }

  std::optional<Reader::Frame> next_frame() {
    while (reader.has_record()) {
      if (const auto frame = must(reader.open(reader.next().stamp >> 32))) return frame;
    }
    return std::nullopt;
  }

  /// It finds a frame exactly if one is unread.
  void read() {
    const std::optional<Reader::Frame> frame = next_frame();
    assert_int_equal(frame.has_value(), !unread.empty());
    assert_false(reader.has_lost_record());
    if (!frame) return;
    assert_int_equal(frame->header.tag, written - unread.size());
    assert_false(frame->buffer.has_value());
    const auto* payload = reinterpret_cast<const std::byte*>(&reader.next() + 1);
    assert_true(Buffer(payload, payload + frame->length) == unread.front());
    unread.pop_front();
    reader.pass(frame->size);
  }

  void drain() {
    while (!unread.empty()) read();
    read();
    reader.publish();
  }

  bool has_grown() const {
    return std::ranges::any_of(segment.large_rings[0],
                               [](std::byte b) { return b != std::byte{}; });
  }

  /// The ends take turns at random. Most payloads imitate stamps.
  void run(uint64_t seed, size_t steps, uint32_t longest) {
    while (steps-- > 0) {
      const uint64_t choice = next_random(&seed);
      const auto length =
          static_cast<uint32_t>(next_random(&seed) % ((choice & 8 ? 40 : longest) + 1));
      const uint32_t lap = choice & 16 ? kSmallRing : kLargeRing;
      if (choice % 8 < 3) {
        write(length, [&](uint32_t position) { return imitation(position, length, lap); });
      } else if (choice % 8 == 3) {
        write(length);
      } else if (choice % 8 < 7) {
        read();
        if (choice & 32) reader.publish();
      } else if (choice % 64 == 7) {
        drain();
      }
    }
    drain();
  }

  Segment segment = {};
  Writer writer{segment, 0};
  Reader reader{segment, 1};
  std::deque<Buffer> unread;
  uint64_t written = 0;
};

}  // namespace

TEST(records_come_out_as_they_went_in_however_the_ends_take_turns) {
  for (uint64_t seed = 0; seed < scaled(300, 10000); ++seed) {
    const auto ring = std::make_unique<Ring>();
    ring->run(seed, 600, seed % 2 ? kLongestInRecord : 200);
    // The other direction is untouched.
    assert_false(Reader(ring->segment, 0).has_record());
  }
}

TEST(a_quiet_ring_stays_small_and_takes_no_payload_for_a_stamp) {
  uint64_t seed = 1;
  for (int round = 0; round < 200; ++round) {
    auto& ring = make<Ring>();
    while (ring.writer.position() < 8 * kSmallRing) {
      const auto length = static_cast<uint32_t>(next_random(&seed) % 400);
      assert_true(
          ring.write(length, [&](uint32_t at) { return imitation(at, length, kSmallRing); }));
      ring.drain();
    }
    assert_false(ring.has_grown());
  }
}

TEST(a_ring_grows_wherever_it_fills_and_then_holds_a_large_rings_worth) {
  for (uint32_t start = 0; start < 3 * kSmallRing / kLine; ++start) {
    auto& ring = make<Ring>();
    for (uint32_t i = 0; i < start; ++i) {
      ring.write(0);
      ring.drain();
    }
    while (ring.write(8)) assert_in_range(ring.unread.size(), 0, (kSmallRing + kLargeRing) / kLine);
    assert_true(ring.has_grown() && ring.unread.size() >= kLargeRing / kLine);
    ring.drain();
    assert_true(ring.write(kLongestInRecord));
    ring.drain();
  }
}

TEST(positions_go_on_past_their_32_bits) {
  auto& ring = make<Ring>();
  constexpr uint32_t kSize = record_size(kLongestInRecord);
  for (int lap = 0; lap < 2; ++lap) {
    // Without payloads, to get there quickly.
    while (ring.writer.position() < UINT32_MAX - 8 * kLargeRing) {
      ring.writer.commit(*ring.writer.reserve(kSize), kSize, kLongestInRecord);
      assert_true(ring.next_frame().has_value());
      ring.reader.pass(kSize);
      ring.reader.publish();
    }
    ring.run(lap, 5000, kLongestInRecord);
    assert_true(ring.writer.position() < UINT32_MAX / 2);
  }
}

TEST(a_writer_believes_no_reader_that_goes_back_or_ahead) {
  auto& ring = make<Ring>();
  for (int i = 0; i < 3; ++i) ring.write(8);
  ring.drain();
  assert_true(ring.writer.hear());
  ring.write(8);
  for (const uint32_t claim : {2 * kLine, 3 * kLine + 1, 5 * kLine, 0U - kLine}) {
    ring.segment.signals[1].read = claim;
    assert_false(ring.writer.hear());
    assert_int_equal(ring.writer.heard(), 3 * kLine);
  }
}

TEST(a_stamp_that_is_overwritten_is_missed) {
  auto& ring = make<Ring>();
  ring.write(8);
  std::ranges::fill(ring.segment.small_rings[0], std::byte{});
  assert_true(ring.reader.has_lost_record());
}
