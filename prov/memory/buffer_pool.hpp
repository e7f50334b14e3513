// Equal buffers in registered memory.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/error.hpp"
#include "base/immovable.hpp"
#include "memory/protection.hpp"

namespace weft::memory {

struct Buffer {
  Buffer* next;  ///< The pool's while the buffer is free.
  std::byte* bytes;
  uint32_t key;  ///< The lkey. No peer can use it, unless the pool takes reads on iWARP.
  uint32_t chunk;
};

class BufferPool : Immovable {
 public:
  /// `takes_reads` says that RDMA reads land in the buffers.
  BufferPool(Protection domain, size_t buffer_size, bool takes_reads = false);
  ~BufferPool();

  /// Adds `count` buffers, aligned to cache lines. Logs nothing.
  Result<> grow(size_t count);

  /// Null if none is free.
  Buffer* take() {
    Buffer* buffer = free_;
    if (buffer != nullptr) {
      free_ = buffer->next;
      --available_;
    }
    return buffer;
  }

  void give(Buffer& buffer) {
    buffer.next = free_;
    free_ = &buffer;
    ++available_;
  }

  /// The buffer's lkey on a spare port, whose protection domain is `domain`. Logs nothing.
  Result<uint32_t> key_on(size_t rail, ibv_pd* domain, const Buffer& buffer);

  size_t available() const { return available_; }
  size_t buffer_size() const { return buffer_size_; }

 private:
  struct Chunk;

  unsigned access() const;

  Buffer* free_ = nullptr;
  size_t available_ = 0;
  size_t buffer_size_;
  Protection domain_;
  bool takes_reads_;
  std::vector<std::unique_ptr<Chunk>> chunks_;
};

/// Logs a failure to register `needed` bytes. If the lock limit is the likely cause, it names the
/// limit and the need, and the result is FI_WEFT_E_LOCK_LIMIT.
Failure registration_failed(Error error, size_t needed);

}  // namespace weft::memory
