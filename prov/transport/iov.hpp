// The local or the remote buffers of a request, seen as one run of bytes.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "object/data_path.hpp"

namespace weft::transport {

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

class Iov {
 public:
  /// A buffer of ours or of the peer's, with its key once that is known.
  struct Entry {
    std::byte* bytes() const { return reinterpret_cast<std::byte*>(address); }

    uint64_t address;
    uint64_t length;
    uint64_t key;
  };

  void clear() {
    count_ = 0;
    has_keys = false;
  }
  void add(const Entry& entry) { entries_[count_++] = entry; }
  /// Leaves an empty one out.
  void add(const void* bytes, size_t length) {
    if (length != 0) add({reinterpret_cast<uintptr_t>(bytes), length, 0});
  }

  void assign(const void* bytes, size_t length) {
    clear();
    add(bytes, length);
  }
  void assign(std::span<const iovec> buffers) {
    clear();
    for (const iovec& buffer : buffers) add(buffer.iov_base, buffer.iov_len);
  }
  /// From fi_rma_iov, or its form on the wire.
  template <typename Remote>
  void assign_remote(std::span<const Remote> buffers) {
    clear();
    for (const auto& [address, length, key] : buffers) add({address, length, key});
  }

  std::span<Entry> all() { return {entries_.data(), count_}; }
  std::span<const Entry> all() const { return {entries_.data(), count_}; }

  /// What is left of the entry that holds byte `offset`. Empty past the end.
  Entry from(uint64_t offset) const {
    for (const Entry& entry : all()) {
      if (offset < entry.length) return {entry.address + offset, entry.length - offset, entry.key};
      offset -= entry.length;
    }
    return {};
  }

  /// At most `length` bytes, from `offset` on.
  Iov slice(uint64_t offset, uint64_t length) const {
    Iov part;
    for (Entry rest = from(offset); rest.length != 0; rest = from(offset += rest.length))
      part.add(rest);
    part.truncate(length);
    return part;
  }

  /// Keeps the first `length` bytes, and returns how many there are.
  uint64_t truncate(uint64_t length) {
    uint64_t kept = 0;
    uint32_t count = 0;
    for (; count < count_ && kept < length; ++count) {
      entries_[count].length = std::min(entries_[count].length, length - kept);
      kept += entries_[count].length;
    }
    count_ = count;
    return kept;
  }

  void gather(uint64_t offset, std::span<std::byte> out) const {
    if (!is_one_piece(offset, out.size())) [[unlikely]]
      return copy_pieces<true>(offset, out.data(), out.size());
    copy_bytes(out.data(), entries_[0].bytes() + offset, out.size());
  }

  /// Drops what lies past the end.
  void scatter(uint64_t offset, std::span<const std::byte> in) const {
    if (!is_one_piece(offset, in.size())) [[unlikely]]
      return copy_pieces<false>(offset, in.data(), in.size());
    copy_bytes(entries_[0].bytes() + offset, in.data(), in.size());
  }

  /// Of a local one: it is registered, and so a device can use it without a copy.
  bool has_keys = false;

 private:
  bool is_one_piece(uint64_t offset, size_t length) const {
    return count_ == 1 && offset + length <= entries_[0].length;
  }

  template <bool kGathers>
  [[gnu::noinline]] void copy_pieces(uint64_t offset, auto* flat, size_t length) const {
    for (size_t done = 0; done < length;) {
      const Entry rest = from(offset + done);
      if (rest.length == 0) return;
      const size_t part = std::min<uint64_t>(rest.length, length - done);
      if constexpr (kGathers) {
        std::memcpy(flat + done, rest.bytes(), part);
      } else {
        std::memcpy(rest.bytes(), flat + done, part);
      }
      done += part;
    }
  }

  uint32_t count_ = 0;
  std::array<Entry, kIovLimit> entries_;
};

}  // namespace weft::transport
