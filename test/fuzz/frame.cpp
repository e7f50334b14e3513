// Whatever bytes arrive on a link are refused, or make a frame that keeps the parser's promises.
#include "engine/wire.hpp"
#include "target.hpp"

namespace {

using namespace weft::engine::wire;

void check_pieces(const Frame& frame, Bytes input) {
  require(lies_within(std::as_bytes(frame.pieces), input), "the pieces are in the input");
  require(frame.pieces.size() <= kPieceLimit, "and within their limit");
  uint64_t left = frame.pieces_length;
  for (const Piece& piece : frame.pieces) {
    require(piece.length <= left, "their lengths add up without wrapping");
    left -= piece.length;
  }
  require(left == 0, "to pieces_length");
}

void check_lengths(const Frame& frame) {
  if (frame.type() == Type::kFirst) {
    require(frame.payload.size() < frame.extent.length, "a first segment is less than the whole");
    require(frame.extent.length <= kSegmentedLimit, "which the receiver can afford");
  }
  if (frame.type() == Type::kOffer && !frame.pieces.empty()) {
    require(frame.pieces_length == frame.extent.length, "an offer's pieces are the whole message");
  }
  if (frame.type() == Type::kWrite) {
    require(frame.pieces.size() == 1 && frame.payload.size() <= frame.pieces_length,
            "a write fits its one piece");
  }
}

}  // namespace

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Bytes input = std::as_bytes(std::span(data, size));
  const weft::Result<Frame> frame = parse(input);
  if (!frame) {
    require(frame.error().code() == FI_WEFT_E_MALFORMED, "a refusal says that it is malformed");
    return 0;
  }
  require(size >= sizeof(Header), "a frame has a header");
  require(lies_within(frame->payload, input.subspan(sizeof(Header))), "and the payload follows it");
  check_pieces(*frame, input);
  check_lengths(*frame);
  return 0;
}
