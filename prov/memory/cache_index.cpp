#include "memory/cache_index.hpp"

#include <tuple>

namespace weft::memory {

CacheEntry* CacheIndex::hold(Range range, Use use) {
  const std::lock_guard lock(mutex_);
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
  CacheIndex* index = entry.index;
  if (index == nullptr) {
    delete &entry;
    return;
  }
  entry.idle_since = index->set_.clock_.load(std::memory_order_relaxed);
  const std::lock_guard lock(index->mutex_);
  index->idle_.push_back(entry);
}

CacheEntry* CacheIndex::find(Range range, Use use) {
  const auto found = entries(use).lower_bound(range.end);
  return found != entries(use).end() && found->range.contains(range) ? &*found : nullptr;
}

void CacheIndex::offer(CacheEntry& entry) {
  const size_t bytes = entry.range.pages().size();
  if (bytes > set_.byte_limit_ || !prepare_for(entry)) return;
  // Without our lock, since making room takes that of each cache in turn.
  if (!set_.admit(bytes, monitor_->cached_bytes)) return monitor_->unwatch(entry.range);
  const std::lock_guard lock(mutex_);
  entries(entry.use).insert(entry);
  entry.index = this;
  ++count_;
}

/// Watches the entry's memory, and removes the entries inside it. False if it can't be cached.
bool CacheIndex::prepare_for(const CacheEntry& entry) {
  const std::lock_guard lock(mutex_);
  // Inside another entry it would break their order, and so hide that one from its changes.
  if (find(entry.range, entry.use) != nullptr) return false;
  if (count_ == 0) {
    monitor_ = Monitor::shared();
    if (monitor_ == nullptr) return false;
    monitor_->settle();  // Or a change that is already over might cost us this entry.
    position_ = monitor_->end();
  }
  // Before anything is removed, which might end the watch on this same mapping.
  if (!monitor_->watch(entry.range)) return false;

  Entries& peers = entries(entry.use);
  for (auto next = peers.upper_bound(entry.range.begin);
       next != peers.end() && next->range.end <= entry.range.end;) {
    CacheEntry& old = *next++;
    if (entry.range.contains(old.range)) remove(old);
  }
  return true;
}

void CacheIndex::evict(CacheEntry& entry) {
  const std::lock_guard lock(mutex_);
  remove(entry);
}

uint64_t CacheIndex::idle_since() {
  const std::lock_guard lock(mutex_);
  return idle_.empty() ? UINT64_MAX : idle_.front().idle_since;
}

bool CacheIndex::evict_oldest() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) return false;
  remove(idle_.front());
  return true;
}

void CacheIndex::remove(CacheEntry& entry) {
  const size_t bytes = entry.range.pages().size();
  entries(entry.use).erase(entries(entry.use).iterator_to(entry));
  entry.index = nullptr;
  --count_;
  --set_.count_;
  set_.bytes_ -= bytes;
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
