#include "engine/wire.hpp"

namespace weft::engine::wire {
namespace {

Result<> require(bool condition) {
  if (!condition) return fail(FI_WEFT_E_MALFORMED);
  return {};
}

Result<> take_pieces(Frame& frame, Bytes& bytes, size_t count) {
  static_assert(alignof(Piece) == 1);
  WEFT_TRY(require(count <= kPieceLimit && count * sizeof(Piece) <= bytes.size()));
  frame.pieces = {reinterpret_cast<const Piece*>(bytes.data()), count};
  bytes = bytes.subspan(frame.pieces.size_bytes());
  for (const Piece& piece : frame.pieces) {
    const uint64_t length = piece.length;
    WEFT_TRY(require(!__builtin_add_overflow(frame.pieces_length, length, &frame.pieces_length)));
  }
  return {};
}

/// Takes what lies between the header and the payload, and checks the payload's length.
Result<> take_body(Frame& frame, Bytes& bytes) {
  switch (frame.type()) {
    case Type::kMessage:
    case Type::kSegment:
    case Type::kData:
    case Type::kResult:
      return {};
    case Type::kFirst:
      frame.extent = WEFT_TRY(take<Extent>(bytes));
      return require(bytes.size() < frame.extent.length && frame.extent.length <= kSegmentedLimit);
    case Type::kOffer:
      frame.extent = WEFT_TRY(take<Extent>(bytes));
      WEFT_TRY(take_pieces(frame, bytes, bytes.size() / sizeof(Piece)));
      WEFT_TRY(require(frame.pieces.empty() || frame.pieces_length == frame.extent.length));
      break;
    case Type::kPull:
      frame.extent = WEFT_TRY(take<Extent>(bytes));
      break;
    case Type::kWrite:
      WEFT_TRY(take_pieces(frame, bytes, 1));
      return require(bytes.size() <= frame.pieces_length);
    case Type::kRead:
      WEFT_TRY(take_pieces(frame, bytes, bytes.size() / sizeof(Piece)));
      break;
    case Type::kAtomic:
      frame.atomic = WEFT_TRY(take<Atomic>(bytes));
      return take_pieces(frame, bytes, frame.atomic.piece_count);
    default:
      break;
  }
  return require(bytes.empty());
}

}  // namespace

Result<Frame> parse(Bytes bytes) {
  Frame frame;
  frame.header = WEFT_TRY(take<Header>(bytes));
  WEFT_TRY(take_body(frame, bytes));
  frame.payload = bytes;
  return frame;
}

}  // namespace weft::engine::wire
