// Which registrations a cache keeps, how they are found, and when they go.
#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>
#include <cstddef>

#include "base/pages.hpp"
#include "memory/monitor.hpp"
#include "memory/registration_cache.hpp"
#include "verbs/resources.hpp"

namespace weft::memory {

/// Lives while it has a holder or is in an index.
struct CacheEntry : boost::intrusive::set_base_hook<>, boost::intrusive::list_base_hook<> {
  Range range;
  Use use = Use::kLocalRead;
  size_t holders = 1;
  uint64_t idle_since = 0;  ///< By the clock of the CacheSet.
  CacheIndex* index = nullptr;
  verbs::Owned<ibv_mr> region;
};

/// It has a lock of its own, because other workers evict its idle entries. They leave held ones
/// alone.
class alignas(kCacheLine) CacheIndex : Immovable {
 public:
  explicit CacheIndex(CacheSet& set) : mutex_(set.mutex_.is_needed()), set_(set) {}
  ~CacheIndex() { clear(); }

  /// Adds a holder to an entry that has the present pages of `range`. Null if there is none, or if
  /// a change has yet to reach the log.
  CacheEntry* hold(Range range, Use use);
  /// Takes a holder from an entry, in an index or not.
  static void release(CacheEntry& entry);

  /// Takes in an entry that hold() just failed to find, if no other contains it, its memory can be
  /// watched and room can be made. Call it before registering, so that no change falls between the
  /// two.
  void offer(CacheEntry& entry);
  /// Removes an entry that the caller holds.
  void evict(CacheEntry& entry);

  // For any worker.
  /// Of the entry that has been idle for longest, or UINT64_MAX if none is idle.
  uint64_t idle_since();
  /// Removes that entry. False if there was none.
  bool evict_oldest();

 private:
  struct End {
    using type = uintptr_t;
    uintptr_t operator()(const CacheEntry& entry) const { return entry.range.end; }
  };
  /// No entry contains another, so this is also the order of their beginnings.
  using Entries = boost::intrusive::set<CacheEntry, boost::intrusive::key_of_value<End>>;

  Entries& entries(Use use) { return entries_[static_cast<size_t>(use)]; }
  CacheEntry* find(Range range, Use use);
  bool prepare_for(const CacheEntry& entry);
  void remove(CacheEntry& entry);
  void remove_changed();
  void remove_overlapping(Range range);
  void clear() { remove_overlapping({0, UINTPTR_MAX}); }

  OptionalMutex mutex_;
  CacheSet& set_;
  Entries entries_[3];
  boost::intrusive::list<CacheEntry> idle_;  // Least recently used first.
  size_t count_ = 0;
  Monitor* monitor_ = nullptr;
  Monitor::Position position_ = 0;
};

}  // namespace weft::memory
