// The local and the remote buffers of an operation, each seen as one run of bytes.
#pragma once

#include <rdma/fi_rma.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "engine/wire.hpp"
#include "object/data_path.hpp"

namespace weft::engine {

static_assert(kIovLimit == wire::kPieceLimit);

/// One or two words, which is what most latency-bound messages are.
constexpr bool is_short(size_t length) { return length - 8 <= 8; }

/// memcpy, without the call if it is short. Either end of an empty copy may be null.
[[gnu::always_inline]] inline void copy_bytes(void* to, const void* from, size_t length) {
  if (is_short(length)) [[likely]] {
    std::memcpy(to, from, 8);
    std::memcpy(static_cast<std::byte*>(to) + length - 8,
                static_cast<const std::byte*>(from) + length - 8, 8);
  } else if (length != 0) {
    std::memcpy(to, from, length);
  }
}

/// A buffer of ours or of the peer's, with its lkey or rkey once that is known.
struct Piece {
  std::byte* bytes() const { return reinterpret_cast<std::byte*>(address); }

  uint64_t address;
  uint64_t length;
  uint64_t key;
};

class Pieces {
 public:
  void clear() { count_ = 0; }
  void add(const Piece& piece) { pieces_[count_++] = piece; }
  /// Leaves an empty one out.
  void add(const void* bytes, size_t length) {
    if (length != 0) add({reinterpret_cast<uintptr_t>(bytes), length, 0});
  }

  void assign(std::span<const iovec> buffers) {
    clear();
    for (const iovec& buffer : buffers) add(buffer.iov_base, buffer.iov_len);
  }
  void assign(std::span<const fi_rma_iov> buffers) {
    clear();
    for (const fi_rma_iov& buffer : buffers) add({buffer.addr, buffer.len, buffer.key});
  }
  void assign(std::span<const wire::Piece> buffers) {
    clear();
    for (const wire::Piece& buffer : buffers) add({buffer.address, buffer.length, buffer.key});
  }

  std::span<Piece> all() { return {pieces_.data(), count_}; }
  std::span<const Piece> all() const { return {pieces_.data(), count_}; }

  /// What is left of the piece that holds byte `offset`. Empty past the end.
  Piece from(uint64_t offset) const {
    for (const Piece& piece : all()) {
      if (offset < piece.length) return {piece.address + offset, piece.length - offset, piece.key};
      offset -= piece.length;
    }
    return {};
  }

  /// Keeps the first `length` bytes, and returns how many there are.
  uint64_t truncate(uint64_t length) {
    uint64_t kept = 0;
    size_t count = 0;
    for (; count < count_ && kept < length; ++count) {
      pieces_[count].length = std::min(pieces_[count].length, length - kept);
      kept += pieces_[count].length;
    }
    count_ = count;
    return kept;
  }

  void gather(uint64_t offset, std::span<std::byte> out) const {
    walk(offset, out.size(), [&](std::byte* piece, size_t done, size_t length) {
      std::memcpy(out.data() + done, piece, length);
    });
  }

  /// Drops what lies past the end.
  void scatter(uint64_t offset, wire::Bytes in) const {
    walk(offset, in.size(), [&](std::byte* piece, size_t done, size_t length) {
      std::memcpy(piece, in.data() + done, length);
    });
  }

 private:
  void walk(uint64_t offset, size_t length, const auto& copy) const {
    for (size_t done = 0; done < length;) {
      const Piece rest = from(offset + done);
      if (rest.length == 0) return;
      const size_t part = std::min<uint64_t>(rest.length, length - done);
      copy(rest.bytes(), done, part);
      done += part;
    }
  }

  size_t count_ = 0;
  std::array<Piece, kIovLimit> pieces_;
};

/// Pieces as they travel.
class WirePieces {
 public:
  explicit WirePieces(std::span<const Piece> pieces) : count_(pieces.size()) {
    std::ranges::transform(pieces, pieces_.begin(), [](const Piece& piece) {
      return wire::Piece{piece.address, piece.length, piece.key};
    });
  }

  wire::Bytes bytes() const { return std::as_bytes(std::span(pieces_.data(), count_)); }

 private:
  size_t count_;
  std::array<wire::Piece, kIovLimit> pieces_;
};

}  // namespace weft::engine
