// The matcher against two plain lists that are searched from the front.
#include "protocol/tag_matcher.hpp"

#include <algorithm>
#include <list>

extern "C" {
#include "../api/support.h"
}

namespace {

using namespace weft::protocol;

/// Few values make matches and shared buckets common. Many make the tables grow.
struct Mix {
  uint32_t sources;
  uint64_t tags;
  unsigned wildcard_percent;
};

class Model {
 public:
  Model(uint64_t seed, Mix mix) : seed_(seed), mix_(mix) {}

  void step(unsigned post_percent) {
    const uint64_t choice = below(100);
    if (choice == 0) return cancel();
    if (choice == 1) return rename();
    below(100) < post_percent ? post() : arrive();
  }

  size_t matches() const { return matches_; }
  size_t deepest() const { return deepest_; }

 private:
  uint64_t below(uint64_t limit) { return next_random(&seed_) % limit; }
  bool is_wild() { return below(100) < mix_.wildcard_percent; }
  uint64_t any_tag() { return below(mix_.tags) | below(2) << 62 | below(2) << 32; }
  Source any_source() { return static_cast<Source>(below(mix_.sources)); }

  static bool accepts(const Pattern& pattern, const Label& label) {
    return (pattern.source == kAnySource || pattern.source == label.source) &&
           (pattern.tag | pattern.ignore) == (label.tag | pattern.ignore);
  }

  void post() {
    // Protocol bits that come to be left out of the hash, and masks too wide for that.
    constexpr uint64_t kIgnored[] = {1ULL << 62, 1ULL << 32, 3, 0xFFFFFFFF, UINT64_MAX};
    Pattern& pattern = receives_.emplace_back();
    pattern.tag = any_tag();
    pattern.source = is_wild() ? kAnySource : any_source();
    pattern.ignore = is_wild() ? kIgnored[below(std::size(kIgnored))] : 0;
    const auto expected = std::ranges::find_if(
        messages_, [&](const Label& label) { return accepts(pattern, label); });

    if (!matcher_.is_prepared_for(pattern.ignore)) matcher_.prepare(pattern);
    assert_int_equal(matcher_.has_messages(), !messages_.empty());
    assert_ptr_equal(matcher_.find_message(pattern),
                     expected != messages_.end() ? &*expected : nullptr);
    if (expected == messages_.end()) {
      deepest_ = std::max(deepest_, receives_.size());
      return matcher_.post(pattern);
    }
    matcher_.remove(*expected);
    messages_.erase(expected);
    receives_.pop_back();
    ++matches_;
  }

  void arrive() {
    Label& label = messages_.emplace_back();
    label.tag = any_tag();
    label.source = below(20) == 0 ? kUnknownSource : any_source();
    const auto expected = std::ranges::find_if(
        receives_, [&](const Pattern& pattern) { return accepts(pattern, label); });

    assert_ptr_equal(matcher_.find_receive(label.source, label.tag),
                     expected != receives_.end() ? &*expected : nullptr);
    if (expected == receives_.end()) {
      matcher_.prepare_to_add();
      return matcher_.add(label);
    }
    matcher_.remove(*expected);
    receives_.erase(expected);
    messages_.pop_back();
    ++matches_;
  }

  void cancel() {
    size_t posted = 0;
    matcher_.for_each_receive([&](const Pattern& /*pattern*/) { ++posted; });
    assert_int_equal(posted, receives_.size());
    if (receives_.empty()) return;
    const auto chosen =
        std::next(receives_.begin(), static_cast<ptrdiff_t>(below(receives_.size())));
    matcher_.remove(*chosen);
    receives_.erase(chosen);
  }

  /// An unknown sender is inserted in the AV.
  void rename() {
    const Source name = any_source();
    for (Label& label : messages_)
      label.source = label.source == kUnknownSource ? name : label.source;
    matcher_.reindex_messages();
  }

  uint64_t seed_;
  Mix mix_;
  TagMatcher matcher_;
  std::list<Pattern> receives_;
  std::list<Label> messages_;
  size_t matches_ = 0;
  size_t deepest_ = 0;
};

/// Swings between mostly posting and mostly arriving, so that each side gets deep and runs dry.
void compare(Mix mix, size_t least_depth) {
  for (uint64_t seed = 1; seed <= scaled(4, 200); ++seed) {
    Model model(seed, mix);
    for (const unsigned post_percent : {50, 90, 10, 10, 90, 50}) {
      for (int step = 0; step < 600; ++step) model.step(post_percent);
    }
    assert_true(model.matches() > 100);
    assert_true(model.deepest() >= least_depth);
  }
}

}  // namespace

TEST(exact_receives_match_as_a_linear_search_would) { compare({8, 16, 0}, 128); }

TEST(a_few_wildcards_keep_their_place_among_hashed_receives) { compare({8, 16, 3}, 128); }

TEST(many_wildcards_match_as_a_linear_search_would) { compare({4, 8, 50}, 128); }

TEST(one_source_and_tag_match_first_in_first_out) { compare({1, 1, 5}, 128); }
