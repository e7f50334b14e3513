// Handing a lane's frames to its user, and reading long messages out of the peer's own memory.
#include <sys/uio.h>

#include <cerrno>
#include <new>

#include "base/log.hpp"
#include "transport/shm/short_path.hpp"

namespace weft::shm {
namespace {

/// Linux moves just under 2 GiB in one call.
constexpr uint64_t kLongestCopy = uint64_t{1} << 30;

}  // namespace

// ---- Frames

/// Empty if the peer's buffers can't be mapped at present.
std::optional<wire::Bytes> Lane::payload_of(const Reader::Frame& frame) {
  if (!frame.buffer) return wire::Bytes(reader_.next().payload(), frame.length);
  SharedPages& commons = connector_.peer_commons();
  if (commons.size() != sizeof(Commons) && !commons.extend_for_reading(sizeof(Commons))) {
    if (!std::exchange(has_warned_of_mapping_, true)) {
      WEFT_WARN("messages from %s wait until its buffers can be mapped: %s",
                address().text().c_str(), strerror(errno));
    }
    return std::nullopt;
  }
  return wire::Bytes(commons.as<Commons>().buffers[*frame.buffer], frame.length);
}

bool Lane::hand_up(const wire::Header& header, wire::Bytes rest) noexcept try {
  const wire::Type type = wire::type_of(header.control);
  if (type == kMarker) return pass_marker();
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

// ---- Loans. A key is the number of recalls before the loan.

void Lane::lend(Iov& local) {
  for (Iov::Entry& entry : local.all()) entry.key = recalls_;
  local.has_keys = true;
}

void Lane::recall_loans() {
  // An exchange, so that no later write to the buffers is seen before it.
  if (state_ == State::kReady) own_->recalls.exchange(++recalls_);
}

bool Lane::copy_loan(const Iov& local, const Iov& remote) {
  const auto is_lent = [&] {
    // As a read-modify-write it stays behind the kernel's reads.
    const uint64_t recalls = peer_->recalls.fetch_add(0);
    return std::ranges::all_of(remote.all(), [&](const auto& each) { return each.key == recalls; });
  };
  if (!may_copy_loans_ || !is_lent()) return false;

  const Hello& hello = connector_.peer_hello();
  for (uint64_t offset = 0; remote.from(offset).length != 0;) {
    const Iov::Entry there = remote.from(offset);
    const Iov::Entry here = local.from(offset);
    const size_t length = std::min({there.length, here.length, kLongestCopy});
    if (length == 0) return false;
    uint64_t token = ~hello.token;
    const iovec to[] = {{&token, sizeof token}, {here.bytes(), length}};
    const iovec from[] = {{reinterpret_cast<void*>(hello.token_address), sizeof token},
                          {there.bytes(), length}};
    const ssize_t copied = process_vm_readv(connector_.socket().peer(), to, 2, from, 2, 0);
    if (token != hello.token && !has_peer_left()) {
      WEFT_INFO("long messages from %s take two copies, as its memory can't be read: %s",
                address().text().c_str(), strerror(copied < 0 ? errno : ESRCH));
      may_copy_loans_ = false;
    }
    if (token != hello.token || std::cmp_not_equal(copied, sizeof token + length)) return false;
    offset += length;
  }
  return is_lent();
}

}  // namespace weft::shm
