#include "memory/buffer_pool.hpp"

#include <cerrno>
#include <new>

#include "base/log.hpp"
#include "base/pages.hpp"
#include "memory/access.hpp"
#include "memory/spare_keys.hpp"

namespace weft::memory {
namespace {

constexpr size_t kCacheLine = 64;

size_t kibibytes(size_t bytes) { return bytes / 1024 + (bytes % 1024 != 0 ? 1 : 0); }

}  // namespace

struct BufferPool::Chunk {
  std::vector<Buffer> buffers;
  Pages pages;
  // Last, so that the devices let go before the pages do.
  verbs::Owned<ibv_mr> region;
  SpareKeys spare_keys;
};

BufferPool::BufferPool(Protection domain, size_t buffer_size, bool takes_reads)
    : buffer_size_(buffer_size), domain_(domain), takes_reads_(takes_reads) {}

BufferPool::~BufferPool() = default;

unsigned BufferPool::access() const {
  return (takes_reads_ ? landing_access(domain_) : unsigned{IBV_ACCESS_LOCAL_WRITE}) |
         ordering_access(domain_.is_relaxed);
}

Result<uint32_t> BufferPool::key_on(size_t rail, ibv_pd* domain, const Buffer& buffer) {
  Chunk& chunk = *chunks_[buffer.chunk];
  return WEFT_TRY(
             chunk.spare_keys.on(rail, domain, chunk.pages.bytes(), chunk.region->length, access()))
      ->lkey;
}

Result<> BufferPool::grow(size_t count) try {
  if (count == 0) return {};
  const size_t stride = (buffer_size_ + kCacheLine - 1) / kCacheLine * kCacheLine;
  size_t length = 0;
  if (__builtin_mul_overflow(count, stride, &length)) return fail(FI_WEFT_E_NO_MEMORY);

  auto chunk = std::make_unique<Chunk>();
  chunk->pages = WEFT_TRY(Pages::map(length));
  std::byte* bytes = chunk->pages.bytes();
  chunk->region = WEFT_TRY(verbs::register_memory(domain_, bytes, length, access()));
  chunk->buffers.resize(count);
  Chunk& added = *chunks_.emplace_back(std::move(chunk));
  for (size_t i = count; i-- > 0;) {
    added.buffers[i] = {.bytes = bytes + i * stride,
                        .key = added.region->lkey,
                        .chunk = static_cast<uint32_t>(chunks_.size() - 1)};
    give(added.buffers[i]);
  }
  return {};
} catch (const std::bad_alloc&) {
  return fail(FI_WEFT_E_NO_MEMORY);
}

Failure registration_failed(Error error, size_t needed) {
  // The kernel answers EPERM under a limit of zero, and ENOMEM under any other.
  const bool refused =
      error.code() == FI_WEFT_E_REGISTER && (error.detail() == ENOMEM || error.detail() == EPERM);
  const std::optional<size_t> limit = lock_limit();
  if (refused && limit) {
    WEFT_WARN("can't pin %zu KiB more: the limit on locked memory (ulimit -l) is %zu KiB",
              kibibytes(needed), kibibytes(*limit));
    return fail(FI_WEFT_E_LOCK_LIMIT);
  }
  WEFT_WARN("can't register %zu KiB: %s", kibibytes(needed), error.sentence().c_str());
  return fail(error);
}

}  // namespace weft::memory
