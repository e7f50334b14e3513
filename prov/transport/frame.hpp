// The header that begins every frame, which a lane and its user share. docs/protocol.md is the
// specification, and protocol/wire.hpp has what follows the header.
#pragma once

#include <atomic>
#include <boost/endian/arithmetic.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/error.hpp"

namespace weft::wire {

using boost::endian::little_uint32_t;
using boost::endian::little_uint64_t;
using Bytes = std::span<const std::byte>;

enum class Type : uint8_t {
  kMessage,   ///< A whole message.
  kFirst,     ///< The start of a longer one, and
  kSegment,   ///< the rest.
  kRts,       ///< Ready to send: a message whose payload stays with the sender.
  kCts,       ///< Clear to send: asks for that payload as frames.
  kWithdraw,  ///< A step in canceling an RTS.
  kWrite,     ///< RMA, toward a target whose CPU must see it.
  kRead,
  kAtomic,
  kData,      ///< Part of the answer to a CTS or a read, and
  kResult,    ///< the end of any answer. The answer to an RTS is the rendezvous's FIN.
  kWritten,   ///< The CQ data of the RDMA writes just before it.
  kThrottle,  ///< What the peer should keep to itself.
  // The lane's user never sees these three. The last two are neither counted nor replayed.
  kGoodbye,
  kAck,
  kResume,
};

// The bits of Header::control.
inline constexpr uint32_t kTypeMask = 0x0F;
inline constexpr uint32_t kTagged = 0x10;
inline constexpr uint32_t kHasData = 0x20;
inline constexpr uint32_t kWantsAck = 0x40;
inline constexpr uint32_t kLast = 0x80;
/// The rest is the lane's: the low 24 bits of the number of frames that the sender has received.
inline constexpr int kAckShift = 8;

constexpr uint32_t control(Type type, uint32_t flags = 0) {
  return std::to_underlying(type) | flags;
}
constexpr Type type_of(uint32_t control) { return static_cast<Type>(control & kTypeMask); }
constexpr bool is_counted(Type type) { return type < Type::kAck; }
/// Whether its receiver looks at each byte after the header only once, so that it does no harm if
/// they change meanwhile.
constexpr bool is_read_once(Type type) {
  return type <= Type::kSegment || type == Type::kData || type == Type::kResult;
}

struct Header {
  little_uint32_t control = 0;
  little_uint32_t data = 0;
  little_uint64_t tag = 0;  ///< Outside messages, mostly the handle of a request.
};
static_assert(sizeof(Header) == 16);

/// Of something that may change. The compiler won't go back to the original.
template <typename T>
[[gnu::always_inline]] inline T copy_of(const T& original) {
  const T copy = original;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return copy;
}

template <typename T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

/// Takes a T off the front.
template <typename T>
Result<T> take(Bytes& bytes) {
  T value;
  if (bytes.size() < sizeof value) return fail(FI_WEFT_E_MALFORMED);
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes = bytes.subspan(sizeof value);
  return value;
}

}  // namespace weft::wire
