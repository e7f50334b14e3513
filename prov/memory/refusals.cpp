#include "memory/refusals.hpp"

#include <new>

#include "base/mappings.hpp"

namespace weft::memory {
namespace {

/// For shared huge pages, and for memory that another library's userfaultfd has.
constexpr Milliseconds kRefusalLife = 1000;
/// Linux's default limit on a process's mappings. Past it, most of ours must be out of date.
constexpr size_t kRefusalLimit = 65530;

}  // namespace

void Refusals::add(Range mapping) noexcept try {
  if (refusals_.size() == kRefusalLimit) refusals_.clear();
  auto next = refusals_.upper_bound(mapping.begin);
  while (next != refusals_.end() && next->second.mapping.overlaps(mapping))
    next = refusals_.erase(next);
  refusals_.emplace(mapping.end, Refusal{mapping, file_mapped_at(mapping), now() + kRefusalLife});
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next transfer asks again.
}

bool Refusals::overlap(Range range) {
  auto next = refusals_.upper_bound(range.begin);
  while (next != refusals_.end() && next->second.mapping.overlaps(range)) {
    const auto& [mapping, file, expiry] = next->second;
    if (file != 0 ? file_mapped_at(mapping) == file : now() < expiry) return true;
    next = refusals_.erase(next);
  }
  return false;
}

}  // namespace weft::memory
