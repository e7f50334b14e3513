#include "arena.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace softnic {
namespace {

constexpr size_t kArenaSize = size_t{1} << 32;  // All that an Offset reaches. It is sparse.

}  // namespace

size_t round_to_pages(size_t size) {
  const size_t page = getpagesize();
  return (size + page - 1) / page * page;
}

void Unmap::operator()(Arena* arena) const { munmap(arena, kArenaSize); }

Mapping map_arena(const Descriptor& file) {
  void* start = mmap(nullptr, kArenaSize, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) return nullptr;
  madvise(start, kArenaSize, MADV_DONTDUMP);
  return Mapping(static_cast<Arena*>(start));
}

void blank(Arena* arena) {
  constexpr int kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  if (mmap(arena, kArenaSize, PROT_READ | PROT_WRITE, kFlags, -1, 0) == MAP_FAILED) {
    munmap(arena, kArenaSize);
  }
}

Heap::Heap() : file_(checked(memfd_create("weft-softnic", MFD_CLOEXEC))) {
  checked(ftruncate(file_.get(), kArenaSize));
  arena_ = map_arena(file_);
  require(arena_ != nullptr, ENOMEM);
  const size_t start = round_to_pages(sizeof(Arena));
  free_[start] = kArenaSize - start;
}

Heap::Block::Block(Heap& heap, size_t size) : heap_(heap), size_(round_to_pages(size)) {
  const auto gap = std::ranges::find_if(heap.free_, [&](auto& g) { return g.second >= size_; });
  require(gap != heap.free_.end(), ENOMEM);
  offset_ = gap->first;
  if (gap->second > size_) heap.free_[offset_ + size_] = gap->second - size_;
  heap.free_.erase(gap);
}

Heap::Block::~Block() {
  if (madvise(&as<std::byte>(), size_, MADV_REMOVE) != 0) std::memset(&as<std::byte>(), 0, size_);
  auto& gaps = heap_.free_;
  const auto join_next = [&](auto gap) {
    const auto next = std::next(gap);
    if (next == gaps.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps.erase(next);
  };
  const auto gap = gaps.emplace(offset_, size_).first;
  join_next(gap);
  if (gap != gaps.begin()) join_next(std::prev(gap));
}

}  // namespace softnic
