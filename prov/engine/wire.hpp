// The frames that two engines exchange on a link. docs/protocol.md is the specification.
#pragma once

#include <boost/endian/arithmetic.hpp>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/error.hpp"

namespace weft::engine::wire {

using boost::endian::little_uint32_t;
using boost::endian::little_uint64_t;
using Bytes = std::span<const std::byte>;

enum class Type : uint8_t {
  kMessage,   ///< A whole message.
  kFirst,     ///< The start of a longer one, and
  kSegment,   ///< the rest.
  kOffer,     ///< A message whose payload stays with the sender.
  kPull,      ///< Asks for an offer's payload as frames.
  kWithdraw,  ///< A step in canceling an offer.
  kWrite,     ///< RMA, toward a target whose CPU must see it.
  kRead,
  kAtomic,
  kData,      ///< Part of the answer to a pull or a read, and
  kResult,    ///< the end of any answer.
  kWritten,   ///< The CQ data of the RDMA writes just before it.
  kThrottle,  ///< What the peer should keep to itself.
  kGoodbye,
  // These two belong to one link: they are neither counted nor replayed.
  kAck,
  kResume,
};

/// Header::data of kWithdraw.
enum class Withdrawal : uint8_t {
  kDone,     ///< The offer is gone, and so are its keys.
  kAsked,    ///< The sender would like to take it back. A result grants that.
  kTooLate,  ///< The receiver has matched it.
};

/// Header::data of kThrottle.
enum class Throttle : uint8_t { kOff, kPayloads, kMessages };

// The bits of Header::control.
inline constexpr uint32_t kTypeMask = 0x0F;
inline constexpr uint32_t kTagged = 0x10;
inline constexpr uint32_t kHasData = 0x20;
inline constexpr uint32_t kWantsAck = 0x40;
inline constexpr uint32_t kLast = 0x80;
/// The rest is the low 24 bits of the number of frames that the sender has received.
inline constexpr int kAckShift = 8;

/// Remote pieces in one frame.
inline constexpr size_t kPieceLimit = 4;
/// The longest message that travels as segments, and so the most that one frame makes us allocate.
inline constexpr size_t kSegmentedLimit = size_t{16} << 20;

constexpr uint32_t control(Type type, uint32_t flags = 0) {
  return std::to_underlying(type) | flags;
}
constexpr Type type_of(uint32_t control) { return static_cast<Type>(control & kTypeMask); }
constexpr bool is_counted(Type type) { return type < Type::kAck; }

struct Header {
  little_uint32_t control = 0;
  little_uint32_t data = 0;
  little_uint64_t tag = 0;  ///< Outside messages, mostly the handle of an operation.
};
static_assert(sizeof(Header) == 16);

/// Follows the header of kFirst, kOffer and kPull.
struct Extent {
  little_uint64_t length = 0;
  little_uint64_t handle = 0;
};
static_assert(sizeof(Extent) == 16);

struct Piece {
  little_uint64_t address;
  little_uint64_t length;
  little_uint64_t key;
};
static_assert(sizeof(Piece) == 24);

/// Follows the header of kAtomic.
struct Atomic {
  uint8_t family = 0;
  uint8_t type = 0;
  uint8_t operation = 0;
  uint8_t piece_count = 0;
  little_uint32_t reserved = 0;
};
static_assert(sizeof(Atomic) == 8);

/// A frame whose shape has been checked. What it asks for is still the session's to check.
struct Frame {
  Type type() const { return type_of(header.control); }
  bool has(uint32_t flag) const { return (header.control & flag) != 0; }

  Header header;
  Extent extent;
  Atomic atomic;
  /// These point into the bytes that were parsed.
  std::span<const Piece> pieces;
  Bytes payload;
  /// Of the pieces in all.
  uint64_t pieces_length = 0;
};

/// Fails with FI_WEFT_E_MALFORMED, and logs nothing.
Result<Frame> parse(Bytes bytes);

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

}  // namespace weft::engine::wire
