// Whatever a peer writes to a pair's memory, and whenever, both ends of our rings stay inside them.
// An input is a list of steps, of 8 bytes each: the peer's stores, and our own turns between them.
#include "transport/shm/ring.hpp"

#include <algorithm>
#include <memory>

#include "target.hpp"

namespace {

using namespace weft::shm;
using weft::wire::Bytes;

enum Action : uint8_t {
  kStore,  ///< Any word of the segment.
  kStamp,  ///< A record where we read next, which random stores would rarely hit.
  kClaim,  ///< How far it has read, from where we write.
  kFill,   ///< A run of words.
  kRead,
  kWrite,
  kActionCount,
};

struct Step {
  uint8_t action;
  uint8_t count;
  boost::endian::little_uint16_t place;
  boost::endian::little_uint32_t value;
};

class Pair {
 public:
  void take(const Step& step) {
    const int count = 1 + step.count;
    switch (step.action % kActionCount) {
      case kStore:
        return store(step.place, step.value);
      case kStamp:
        for (int i = 0; i < count; ++i) {
          reader_.next().stamp = uint64_t{step.value} << 32 | (reader_.position() + 1);
          if (i + 1 < count) read();
        }
        return;
      case kClaim:
        return segment_.signals[1].read.store(writer_.position() - step.value);
      case kFill:
        for (int i = 0; i < count; ++i) store(step.place + i, step.value);
        return;
      case kRead:
        for (int i = 0; i < count; ++i) read();
        return;
      default:
        for (int i = 0; i < count; ++i) write(step.value % (kLongestInRecord + 1));
    }
  }

 private:
  void store(size_t word, uint32_t value) {
    const auto bytes = std::as_writable_bytes(std::span(&segment_, 1));
    std::memcpy(&bytes[word * sizeof value % bytes.size()], &value, sizeof value);
  }

  bool is_in_ring(size_t writer, const Record& record, size_t size) const {
    const Bytes bytes(reinterpret_cast<const std::byte*>(&record), size);
    return reinterpret_cast<uintptr_t>(&record) % kLine == 0 &&
           (lies_within(bytes, segment_.small_rings[writer]) ||
            lies_within(bytes, segment_.large_rings[writer]));
  }

  void read() {
    require(is_in_ring(1, reader_.next(), kLine), "the reader looks at a line of its ring");
    if (!reader_.has_record()) return;
    require(!reader_.has_lost_record(), "a record that is there isn't lost");
    const uint32_t before = reader_.position();
    const auto opened = reader_.open(reader_.next().stamp >> 32);
    if (!opened) {
      require(opened.error().code() == FI_WEFT_E_MALFORMED && reader_.position() == before,
              "a refusal says so, and changes nothing");
      return;
    }
    if (const std::optional<Reader::Frame>& frame = *opened) {
      require(is_in_ring(1, reader_.next(), frame->size), "a record lies in the ring");
      require(frame->buffer ? *frame->buffer < kBufferCount
                            : sizeof(Record) + frame->length <= frame->size,
              "its payload lies in it, or in a buffer");
      require(frame->length <= kBufferSize, "and is no longer than a buffer");
      reader_.pass(frame->size);
    }
    require(reader_.position() - before - 1 < kLargeRing, "the reader moves on, by a lap at most");
    reader_.publish();
  }

  void write(uint32_t length) {
    const uint32_t size = record_size(length);
    Record* record = size == kLine ? writer_.try_reserve() : nullptr;
    if (record == nullptr) record = writer_.reserve(size);
    require(has_reached(writer_.position(), writer_.heard()), "only what was written is read");
    if (record == nullptr) return;
    require(is_in_ring(0, *record, size), "the writer's room lies in its ring");
    writer_.commit(*record, size, length);
  }

  Segment segment_ = {};
  Reader reader_{segment_, 0};
  Writer writer_{segment_, 0};
};

}  // namespace

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto pair = std::make_unique<Pair>();
  Bytes input = std::as_bytes(std::span(data, size));
  while (const weft::Result<Step> step = weft::wire::take<Step>(input)) pair->take(*step);
  return 0;
}
