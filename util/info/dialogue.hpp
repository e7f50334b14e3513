// What the two ends of the traffic test say to each other. One leads, and the other does as it is
// asked. Both check every byte that they get, and that the bytes around it are untouched.
#pragma once

#include <cstddef>
#include <cstdint>

#include "station.hpp"

namespace weft::tool {

/// Tagged messages that go out together. The peer sends as many back once it has them all.
struct Volley {
  size_t length;  ///< Of the first. The others are of any length up to that.
  size_t count = 1;
  bool is_registered = false;
  bool is_injected = false;  ///< Those that are short enough.
  bool breaks_link = false;  ///< Halfway through.
};

/// Each call throws Trouble unless all went well.
class Leader {
 public:
  /// Greets the peer.
  explicit Leader(Station& station);

  void exchange(const Volley& volley);
  void write(size_t length, bool is_registered);
  void read(size_t length, bool is_registered);
  /// Runs each of the three kinds of atomic this many times.
  void count_atomically(uint64_t rounds);
  /// Ends the peer's follow().
  void leave();

 private:
  Station& station_;
  uint64_t seed_ = 0;
  uint64_t address_ = 0;
  uint64_t key_ = 0;
  uint64_t barred_key_ = 0;
};

/// Serves a Leader until it leaves. Throws Trouble.
void follow(Station& station, Milliseconds patience_for_greeting);

}  // namespace weft::tool
