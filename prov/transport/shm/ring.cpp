#include "transport/shm/ring.hpp"

namespace weft::shm {
namespace {

/// A direction that has carried this much takes the large ring, in which the writer has to look at
/// the reader's position less often.
constexpr uint32_t kQuietTraffic = 16 * kSmallRing;

}  // namespace

bool Writer::hear() {
  const uint32_t read = claimed();
  if (read - heard_ > position_ - heard_ || read % kLine != 0) return false;
  heard_ = read;
  if (has_reached(read, freed_)) freed_ = read;
  return true;
}

bool Writer::make_room(uint32_t size) {
  if (!hear()) return false;
  // The small ring always keeps a line for the record that leaves it.
  const auto room = [this] {
    return freed_ + (is_small() ? kSmallRing - kLine : kLargeRing) - position_;
  };
  const uint32_t wasted = size > to_end() ? to_end() : 0;
  if (is_small() && (wasted + size > room() || position_ >= kQuietTraffic)) {
    skip(kGrow);
    freed_ = position_;
  } else if (wasted + size > room()) {
    return false;
  } else if (wasted != 0) {
    skip(kWrap);
  }
  limit_ = position_ + room();
  return true;
}

void Writer::skip(Place place) {
  Record& marker = record();
  const uint32_t start = position_;
  jump(place);
  stamp(marker, start, extent_of(place, 0));
}

/// What the lines after the first begin with could be taken for a stamp on a later lap. The writer
/// could see to that too, but would have to wait for a line that it has no other use for yet.
void Reader::wipe(uint32_t size) const {
  for (uint32_t offset = kLine; offset < size; offset += kLine)
    reinterpret_cast<Record*>(record_ + offset)->stamp.store(0, std::memory_order_relaxed);
}

Result<std::optional<Reader::Frame>> Reader::open(uint32_t extent) {
  if (extent == extent_of(kWrap, 0) || (extent == extent_of(kGrow, 0) && is_small())) {
    if (place_in(extent) == kWrap) wipe(to_end());
    jump(static_cast<Place>(place_in(extent)));
    return std::nullopt;
  }
  Frame frame = {
      .header = wire::copy_of(next().header), .length = length_in(extent), .size = kLine};
  if (place_in(extent) == kInRecord) {
    frame.size = record_size(frame.length);
    if (frame.length > kLongestInRecord || frame.size > to_end()) return fail(FI_WEFT_E_MALFORMED);
  } else if (extent == extent_of(kLent, 0)) {
    frame.is_lent = true;
  } else {
    frame.buffer = place_in(extent) - kInFirstBuffer;
    if (frame.buffer >= kBufferCount || frame.length > kBufferSize)
      return fail(FI_WEFT_E_MALFORMED);
  }
  return frame;
}

}  // namespace weft::shm
