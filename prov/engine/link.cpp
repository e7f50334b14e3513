#include "engine/link.hpp"

#include <memory>
#include <new>

#include "engine/line.hpp"

namespace weft::engine {

void Link::on_cm_event(const verbs::CmEvent& event) {
  if (line != nullptr) line->on_event(*this, event);
}

void LinkTable::add(Link& link) noexcept {
  if (++count_ > buckets_.size()) {
    try {
      const std::vector<Link*> old =
          std::exchange(buckets_, std::vector<Link*>(buckets_.size() * 2));
      mask_ = static_cast<uint32_t>(buckets_.size() - 1);
      for (Link* next : old) {
        while (next != nullptr) insert(*std::exchange(next, next->next_in_bucket));
      }
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): longer chains work too.
    }
  }
  insert(link);
}

void LinkTable::insert(Link& link) {
  link.next_in_bucket = std::exchange(buckets_[link.number & mask_], &link);
}

void LinkTable::bury(Link& link) {
  link.session = link.fast_session = nullptr;
  unlist<Owner>(link);
  buried_.push_back(link);
  ++buried_count_;
}

void LinkTable::age_buried() {
  for (Link& link : buried_) link.stale = true;
}

uint32_t LinkTable::destroy_buried() {
  uint32_t slots = 0;
  while (has_due()) {
    const std::unique_ptr<Link> link(&buried_.front());
    Link** place = &buckets_[link->number & mask_];
    while (*place != link.get()) place = &(*place)->next_in_bucket;
    *place = link->next_in_bucket;
    --count_;
    --buried_count_;
    slots += link->slots;
  }
  return slots;
}

}  // namespace weft::engine
