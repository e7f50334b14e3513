// A link: the RC queue pair that carries a session for now.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/list.hpp"
#include "verbs/cm_id.hpp"
#include "verbs/port.hpp"

namespace weft::engine {

class Line;
class Session;

/// A link passes from its line to its session, and from there to the engine's LinkTable to die.
/// Whichever of their lists it is on owns it.
struct Owner;

struct Link final : verbs::CmHandler, Hook<Owner>, Pinned {
  explicit Link(Line& its_line) : line(&its_line) {}
  void on_cm_event(const verbs::CmEvent& event) override;

  // The engine's.
  uint32_t number = 0;         ///< The queue pair's.
  Session* session = nullptr;  ///< Null once it has drained: what arrives after that isn't counted.
  /// The same for the fast path, which doesn't keep `frames`. Null until our kResume has been cut.
  Session* fast_session = nullptr;
  Link* next_in_bucket = nullptr;
  std::optional<uint32_t> peer_count;  ///< From the peer's kResume.
  uint32_t sent_before = 0;            ///< The session's frames that earlier links carried.
  uint32_t frames = 0;                 ///< That it has brought, which our kResume leaves out.
  uint32_t slots = 0;                  ///< CQ slots to give back when it is destroyed.
  bool usable = false;                 ///< The engine has heard that it is established.
  uint8_t ticks = 0;                   ///< Since it failed.
  bool marked = false;                 ///< The drain marker has been posted.
  bool vouches = false;                ///< Its next failure shows that all before it succeeded.
  bool stale = false;                  ///< A tick has passed since it drained.

  /// The device will take no more receives for it.
  std::atomic<bool> has_let_go = false;

  // Under the control mutex.
  Line* line;  ///< Null once it is down.
  bool established = false;
  verbs::CmId id;
};

class LinkList : public List<Link, Owner> {
 public:
  ~LinkList() {
    clear_and_dispose([](Link* link) { delete link; });
  }
};

/// An engine's links by queue pair number, which is all that a completion names.
class LinkTable : Pinned {
 public:
  /// Null if there is none.
  [[gnu::always_inline]] Link* find(uint32_t number) const {
    Link* link = buckets_[number & mask_];
    while (link != nullptr && link->number != number) [[unlikely]]
      link = link->next_in_bucket;
    return link;
  }

  void add(Link& link) noexcept;
  bool empty() const { return count_ == 0; }

  /// Visits the links of the next `count` buckets, going round the table from call to call.
  void visit_next(size_t count, const auto& visit) {
    for (count = std::min(count, buckets_.size()); count != 0; --count) {
      for (Link* link = buckets_[cursor_++ & mask_]; link != nullptr; link = link->next_in_bucket)
        visit(*link);
    }
  }
  size_t bucket_count() const { return buckets_.size(); }

  /// Takes over a link that has drained. One that didn't wait for the last-WQE event may still have
  /// a receive being filled, and destroying the queue pair would discard that completion, and the
  /// buffer with it. So the link is kept for a while.
  void bury(Link& link);
  bool has_buried() const { return !buried_.empty(); }
  bool is_crowded() const { return buried_count_ > kMostBuried; }
  bool has_due() const { return is_crowded() || (has_buried() && buried_.front().stale); }
  void age_buried();
  /// Destroys those that have waited long enough. Call it when the CQ is empty. Returns their
  /// slots.
  uint32_t destroy_buried();

 private:
  static constexpr size_t kMostBuried = 8;

  void insert(Link& link);

  std::vector<Link*> buckets_ = std::vector<Link*>(16);
  uint32_t mask_ = 15;
  uint32_t cursor_ = 0;
  size_t count_ = 0;
  size_t buried_count_ = 0;
  LinkList buried_;
};

}  // namespace weft::engine
