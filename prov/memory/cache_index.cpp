#include "memory/cache_index.hpp"

#include <tuple>

namespace weft::memory {

CacheEntry* CacheIndex::hold(Range range, Use use) {
  if (count_ == 0) return nullptr;
  const bool settled = monitor_->settle();
  remove_changed();
  // Until the log is whole, any entry may be stale. A later look-up will know which ones are.
  if (!settled) [[unlikely]]
    return nullptr;
  CacheEntry* entry = find(range, use);
  if (entry == nullptr) return nullptr;
  if (entry->holders++ == 0) idle_.erase(idle_.iterator_to(*entry));
  return entry;
}

void CacheIndex::release(CacheEntry& entry) {
  if (--entry.holders != 0) return;
  if (entry.index != nullptr) {
    entry.index->idle_.push_back(entry);
  } else {
    delete &entry;
  }
}

CacheEntry* CacheIndex::find(Range range, Use use) {
  const auto found = entries(use).lower_bound(range.end);
  return found != entries(use).end() && found->range.contains(range) ? &*found : nullptr;
}

void CacheIndex::offer(CacheEntry& entry) {
  const size_t bytes = entry.range.pages().size();
  if (bytes > byte_limit_) return;
  // Inside another entry it would break their order, and so hide that one from its changes.
  if (find(entry.range, entry.use) != nullptr) return;
  if (count_ == 0) {
    monitor_ = Monitor::shared();
    if (monitor_ == nullptr) return;
    monitor_->settle();  // Or a change that is already over might cost us this entry.
    position_ = monitor_->end();
  }
  // Before anything is removed, which might end the watch on this same mapping.
  if (!monitor_->watch(entry.range)) return;

  Entries& peers = entries(entry.use);
  for (auto next = peers.upper_bound(entry.range.begin);
       next != peers.end() && next->range.end <= entry.range.end;) {
    CacheEntry& old = *next++;
    if (entry.range.contains(old.range)) remove(old);
  }
  if (!make_room(bytes)) return monitor_->unwatch(entry.range);
  peers.insert(entry);
  entry.index = this;
  ++count_;
  bytes_ += bytes;
  monitor_->cached_bytes += bytes;
}

// The process's caches share half of its lock limit. The rest is for queues, buffer pools and the
// application's regions, whose owners can't reach into another domain's cache to make room.
bool CacheIndex::make_room(size_t bytes) {
  const size_t share = lock_limit().value_or(SIZE_MAX) / 2;
  if (bytes > share) return false;
  while (count_ == RegistrationCache::kEntryLimit || bytes_ + bytes > byte_limit_ ||
         monitor_->cached_bytes + bytes > share) {
    if (idle_.empty()) return false;
    remove(idle_.front());
  }
  return true;
}

void CacheIndex::remove(CacheEntry& entry) {
  const size_t bytes = entry.range.pages().size();
  entries(entry.use).erase(entries(entry.use).iterator_to(entry));
  entry.index = nullptr;
  --count_;
  bytes_ -= bytes;
  monitor_->cached_bytes -= bytes;
  if (monitor_->is_inherited()) {
    std::ignore = entry.region.release();  // Deregistering here would end the parent's region.
  } else {
    monitor_->unwatch(entry.range);
  }
  if (entry.holders == 0) {
    idle_.erase(idle_.iterator_to(entry));
    delete &entry;
  }
}

bool CacheIndex::trim() {
  const bool any = !idle_.empty();
  while (!idle_.empty()) remove(idle_.front());
  return any;
}

void CacheIndex::remove_changed() {
  if (monitor_->is_inherited()) [[unlikely]]
    return clear();
  monitor_->replay(position_,
                   [this](const Monitor::Change& change) { remove_overlapping(change.range); });
}

void CacheIndex::remove_overlapping(Range range) {
  for (Entries& some : entries_) {
    auto next = some.upper_bound(range.begin);
    while (next != some.end() && next->range.overlaps(range)) remove(*next++);
  }
}

}  // namespace weft::memory
