#include "protocol/tag_matcher.hpp"

#include <bit>

namespace weft::protocol {
namespace {

constexpr int kFirstTableBits = 6;
/// Enough for any MPI's protocol bits, and at worst 256 tags share a bucket.
constexpr int kMostUnhashedBits = 8;
/// Up to this many waiting messages are found sooner in order than they are hashed.
constexpr size_t kFewMessages = 4;

Pattern* earlier(Pattern* one, Pattern* other) {
  return one == nullptr || (other != nullptr && other->order < one->order) ? other : one;
}

}  // namespace

TagMatcher::TagMatcher()
    : posted_room_(ptrdiff_t{1} << kFirstTableBits),
      posted_(kFirstTableBits),
      by_source_(kFirstTableBits),
      by_tag_(kFirstTableBits) {}

void TagMatcher::prepare(const Pattern& pattern) {
  if (posted_room_ <= 0) rehash_receives(posted_.bits() + 1, hashed_bits_);
  const uint64_t fewer = hashed_bits_ & ~pattern.ignore;
  if (fewer != hashed_bits_ && std::popcount(~fewer) <= kMostUnhashedBits) {
    rehash_receives(posted_.bits(), fewer);
    reindex_messages();
  }
}

void TagMatcher::rehash_receives(int bits, uint64_t hashed_bits) {
  Table<Pattern, InOrder> table(bits);
  List<Pattern, InOrder> all;
  for (size_t index = 0; index < posted_.size(); ++index)
    all.splice(all.end(), posted_.buckets[index]);
  // Buckets may merge, and each must stay in posting order.
  all.sort([](const Pattern& one, const Pattern& other) { return one.order < other.order; });

  posted_room_ += static_cast<ptrdiff_t>(table.size() - posted_.size());
  posted_ = std::move(table);
  hashed_bits_ = hashed_bits;
  all.clear_and_dispose([&](Pattern* pattern) {
    posted_.at(hash(pattern->source, pattern->tag)).push_back(*pattern);
  });
}

Pattern* TagMatcher::find_among_kinds(Source source, uint64_t tag) {
  Pattern* first = nullptr;
  if ((kinds_ & kDirected) != 0) first = find_hashed(source, tag);
  if ((kinds_ & kUndirected) != 0) first = earlier(first, find_hashed(kAnySource, tag));
  for (Pattern& wildcard : wildcards_) {
    if (first != nullptr && first->order < wildcard.order) break;
    if (wildcard.accepts(source, tag)) return &wildcard;
  }
  // With nothing posted, start afresh: one odd receive shouldn't slow every later message.
  if (posted_room_ + (first != nullptr ? 1 : 0) == static_cast<ptrdiff_t>(posted_.size()) &&
      wildcards_.empty()) {
    kinds_ = first == nullptr ? 0 : first->source == kAnySource ? kUndirected : kDirected;
  }
  return first;
}

void TagMatcher::prepare_to_add() {
  if (is_prepared_to_add()) return;
  Table<Label, BySource> by_source(by_tag_.bits() + 1);
  by_tag_ = Table<Label, ByTag>(by_tag_.bits() + 1);
  by_source_ = std::move(by_source);
  waiting_room_ = by_tag_.size();
  reindex_messages();
}

void TagMatcher::add(Label& label) {
  waiting_.push_back(label);
  if (++waiting_count_ > kFewMessages || is_indexed_) index_newest();
}

[[gnu::noinline]] void TagMatcher::index_newest() {
  std::exchange(is_indexed_, true) ? index(waiting_.back()) : reindex_messages();
}

void TagMatcher::reindex_messages() {
  if (!is_indexed_) return;
  // Each goes to the back of its buckets in turn, which leaves them in order of arrival.
  for (Label& label : waiting_) {
    unlist<BySource>(label);
    unlist<ByTag>(label);
    index(label);
  }
}

void TagMatcher::index(Label& label) {
  by_source_.at(hash(label.source, label.tag)).push_back(label);
  by_tag_.at(hash(kAnySource, label.tag)).push_back(label);
}

}  // namespace weft::protocol
