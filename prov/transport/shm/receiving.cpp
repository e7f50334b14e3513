// Handing a lane's frames to its user.
#include <cerrno>
#include <new>

#include "base/log.hpp"
#include "transport/shm/short_path.hpp"

namespace weft::shm {

/// Null if its buffers can't be mapped at present.
const Commons* Lane::peer_commons() {
  SharedPages& commons = connector_.peer_commons();
  if (commons.size() == sizeof(Commons) || commons.extend_for_reading(sizeof(Commons))) [[likely]]
    return &commons.as<Commons>();
  if (!std::exchange(has_warned_of_mapping_, true)) {
    WEFT_WARN("messages from %s wait until its buffers can be mapped: %s", address().text().c_str(),
              strerror(errno));
  }
  return nullptr;
}

bool Lane::hand_up(const wire::Header& header, wire::Bytes rest) noexcept try {
  const wire::Type type = wire::type_of(header.control);
  if (type == kMarker) return pass_marker();
  if (drops_segments_ && (type == wire::Type::kFirst || type == wire::Type::kSegment)) return true;
  if (wire::is_read_once(type)) {
    if (user_->on_split_frame(header, rest)) return true;
  } else if (type < wire::Type::kGoodbye) {
    std::byte* copy = local_.scratch();
    std::memcpy(copy, &header, sizeof header);
    transport::copy_bytes(copy + sizeof header, rest.data(), rest.size());
    if (user_->on_frame({copy, sizeof header + rest.size()})) return true;
  }
  reject(Text::format("a malformed frame of %zu bytes, of type %u", sizeof header + rest.size(),
                      std::to_underlying(type))
             .c_str());
  return false;
} catch (const std::bad_alloc&) {
  return false;
}

/// False until the frames that the peer sent by the device have been taken.
bool Lane::pass_marker() {
  if (state_ != State::kReady) return true;
  if (!awaited_round_) awaited_round_ = local_.device_rounds() + 1;
  if (has_reached(local_.device_rounds(), *awaited_round_)) {
    awaited_round_.reset();
    return true;
  }
  local_.await_device();
  return false;
}

void Lane::take_all_frames() {
  constexpr int kBatchesInRings = (kSmallRing + kLargeRing) / kLine / kBatch + 1;
  for (int left = kBatchesInRings; left != 0 && !is_rejected_ && reader_.has_record(); --left)
    take_frames<transport::LaneUser>();
}

void Lane::reject(const char* reason) {
  if (std::exchange(is_rejected_, true)) return;
  WEFT_WARN("ending the session with %s: %s", address().text().c_str(), reason);
  verdict_ = Error(FI_WEFT_E_MALFORMED);
  close_short_path();
  local_.look_at(*this);
}

}  // namespace weft::shm
