// Whatever bytes arrive on a link are refused, or make a frame that keeps the parser's promises.
#include "protocol/wire.hpp"
#include "target.hpp"

namespace {

using namespace weft::wire;

void check_pieces(const Frame& frame, Bytes input) {
  require(lies_within(std::as_bytes(frame.iov), input), "the pieces are in the input");
  if (frame.type() == Type::kRts && frame.has(kStriped)) {
    require(frame.iov.size() <= weft::transport::kMostRails, "a rail has one offer at most");
    for (const RemoteIov& offer : frame.iov)
      require(is_rail_key(offer.key) && offer.length == frame.iov_length, "each is the whole");
    return;
  }
  require(frame.iov.size() <= kRemoteIovLimit, "and within their limit");
  uint64_t left = frame.iov_length;
  for (const RemoteIov& piece : frame.iov) {
    require(piece.length <= left, "their lengths add up without wrapping");
    left -= piece.length;
  }
  require(left == 0, "to iov_length");
}

void check_lengths(const Frame& frame) {
  if (frame.type() == Type::kFirst) {
    require(frame.payload.size() < frame.extent.length, "a first segment is less than the whole");
    require(frame.extent.length <= kSegmentedLimit, "which the receiver can afford");
  }
  if (frame.type() == Type::kRts && !frame.iov.empty()) {
    require(frame.iov_length == frame.extent.length, "an offer's pieces are the whole message");
  }
  if (frame.type() == Type::kWrite) {
    require(frame.iov.size() == 1 && frame.payload.size() <= frame.iov_length,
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
