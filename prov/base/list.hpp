// Intrusive lists: joining and leaving one never allocates, and so never fails.
#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set_hook.hpp>
#include <utility>

#include "base/immovable.hpp"

namespace weft {

/// A base for each kind of list that an object can be on. It leaves the list when it is destroyed.
template <typename Tag>
using Hook =
    boost::intrusive::list_base_hook<boost::intrusive::tag<Tag>,
                                     boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

template <typename T, typename Tag>
struct List : boost::intrusive::list<T, boost::intrusive::base_hook<Hook<Tag>>,
                                     boost::intrusive::constant_time_size<false>> {
  /// Boost's also tests for a null link, which a list's own head never has.
  bool empty() const { return this->begin() == this->end(); }
};

/// The same for a place in an ordered index.
using SetHook =
    boost::intrusive::set_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

template <typename Tag>
bool is_listed(const Hook<Tag>& item) {
  return item.is_linked();
}

/// Does nothing if it isn't listed.
template <typename Tag>
void unlist(Hook<Tag>& item) {
  item.unlink();
}

/// First in, first out, through a pointer that the items have anyway for their Pool.
template <typename T, T* T::* kNext = &T::next>
class Fifo : Immovable {
 public:
  bool empty() const { return head_ == nullptr; }
  /// Null if it is empty.
  T* front() const { return head_; }

  void push(T& item) {
    item.*kNext = nullptr;
    *end_ = &item;
    end_ = &(item.*kNext);
  }

  T& pop() {
    T& item = *head_;
    head_ = item.*kNext;
    if (head_ == nullptr) end_ = &head_;
    return item;
  }

  /// Takes all that is before `end`, or all if that is null. They stay linked, from the result to
  /// `end`.
  T* pop_until(T* end) {
    if (end == nullptr) end_ = &head_;
    return std::exchange(head_, end);
  }

  /// Moves all of `other` to the back of this.
  void append(Fifo& other) {
    if (other.empty()) return;
    *end_ = other.head_;
    end_ = other.end_;
    other.head_ = nullptr;
    other.end_ = &other.head_;
  }

 private:
  T* head_ = nullptr;
  T** end_ = &head_;
};

}  // namespace weft
