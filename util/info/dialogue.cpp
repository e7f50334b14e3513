#include "dialogue.hpp"

#include <endian.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstring>

namespace weft::tool {
namespace {

constexpr fi_addr_t kPeer = Station::kPeer;
constexpr uint64_t kTag = 0x8000'0000'0000'0001;

/// Every payload starts this far into its place, which no device finds convenient, and zeros
/// follow.
constexpr size_t kSkew = 3;
constexpr size_t kMargin = 64;

/// "wefttst" and a version.
constexpr uint64_t kMagic = 0x7765'6674'7473'7401;

enum class Verb : uint8_t {
  kGreet,   ///< The answer has the address of the follower's window, and two keys.
  kEcho,    ///< A Volley: its length, seed, count, and whether it is registered.
  kFill,    ///< Put a payload of this length and seed in the window.
  kCheck,   ///< The window should have one.
  kAnswer,  ///< Apart from a greeting's: zero, or one more than the offset of a wrong byte.
  kLeave,   ///< It has no answer.
};

/// On the wire it is kMagic, the verb and the arguments, as little-endian words.
struct Note {
  Verb verb;
  std::array<uint64_t, 4> arguments = {};
};
using Words = std::array<uint64_t, 6>;

Trouble not_understood() {
  return {"the peer sent something that is no part of this test",
          "Run the same version of `weft-info --test` at both ends."};
}

void send_note(Station& station, const Note& note) {
  Words words = {kMagic, std::to_underlying(note.verb)};
  std::ranges::copy(note.arguments, words.begin() + 2);
  for (uint64_t& word : words) word = htole64(word);
  void* bytes = std::memcpy(station.control().outgoing.data(), words.data(), sizeof words);
  if (note.verb == Verb::kLeave) {  // The peer may close before it has acknowledged this.
    station.retry("fi_inject",
                  [&] { return fi_inject(station.endpoint(), bytes, sizeof words, kPeer); });
  } else {
    station.post("fi_send", [&](void* context) {
      return fi_send(station.endpoint(), bytes, sizeof words, nullptr, kPeer, context);
    });
  }
}

/// Also waits for all else that was posted.
Note await_note(Station& station, Milliseconds timeout) {
  Words words;
  void* bytes = station.control().incoming.data();
  station.post_receive(sizeof words, [&](void* context) {
    return fi_recv(station.endpoint(), bytes, sizeof words, nullptr, FI_ADDR_UNSPEC, context);
  });
  station.finish(timeout);
  std::memcpy(words.data(), bytes, sizeof words);
  for (uint64_t& word : words) word = le64toh(word);
  if (words[0] != kMagic || words[1] > std::to_underlying(Verb::kLeave)) throw not_understood();
  return {static_cast<Verb>(words[1]), {words[2], words[3], words[4], words[5]}};
}

Note await_answer(Station& station) {
  const Note answer = await_note(station, station.timeout());
  if (answer.verb != Verb::kAnswer) throw not_understood();
  return answer;
}

/// The payloads of a volley, side by side in a buffer, with zeros between them.
class Layout {
 public:
  Layout(size_t length, uint64_t seed, size_t count = 1)
      : length_(length), seed_(seed), count_(count) {}

  bool fits(size_t room) const {
    return count_ != 0 && length_ < room && count_ <= room / (length_ + kMargin);
  }
  size_t count() const { return count_; }
  size_t offset_of(size_t index) const { return index * (length_ + kMargin) + kSkew; }
  size_t length_of(size_t index) const {
    // Each order of magnitude is as likely as the others.
    return index == 0 ? length_ : (mix(index) % (length_ + 1)) >> (index % 12);
  }

  void clear(std::span<std::byte> buffer) const {
    std::ranges::fill(buffer.first(size()), std::byte{});
  }
  void fill(std::span<std::byte> buffer) const {
    for_each_byte([&](size_t offset, std::byte byte) { buffer[offset] = byte; });
  }
  /// Zero if the buffer is as fill() would leave it, or else one more than the first wrong offset.
  uint64_t compare(std::span<const std::byte> buffer) const {
    uint64_t verdict = 0;
    for_each_byte([&](size_t offset, std::byte byte) {
      if (buffer[offset] != byte && verdict == 0) verdict = offset + 1;
    });
    return verdict;
  }

  void judge(uint64_t verdict, const char* where) const {
    if (verdict == 0) return;
    const size_t index = (verdict - 1) / (length_ + kMargin);
    throw Trouble{
        Text::format("wrong data arrived %s, from offset %" PRId64 " of %zu bytes", where,
                     static_cast<int64_t>(verdict - 1 - offset_of(index)), length_of(index))
            .c_str(),
        kReportIt};
  }

 private:
  uint64_t mix(uint64_t value) const {
    const uint64_t product = (value + (seed_ << 32)) * 0x9e37'79b9'7f4a'7c15;
    return ((product ^ (product >> 32)) * 0x9e37'79b9'7f4a'7c15) >> 32;
  }
  size_t size() const { return count_ * (length_ + kMargin); }

  void for_each_byte(const auto& visit) const {
    size_t offset = 0;
    for (size_t index = 0; index < count_; ++index) {
      for (; offset < offset_of(index); ++offset) visit(offset, std::byte{});
      for (const size_t end = offset + length_of(index); offset < end; ++offset)
        visit(offset, static_cast<std::byte>(1 + mix(offset) % 255));
    }
    for (; offset < size(); ++offset) visit(offset, std::byte{});
  }

  size_t length_;
  uint64_t seed_;
  size_t count_;
};

/// They all have one tag, so each lands in its place only if they keep their order.
void post_receives(Station& station, const Station::Buffers& buffers, const Layout& layout) {
  layout.clear(buffers.incoming);
  for (size_t index = 0; index < layout.count(); ++index) {
    station.post_receive(layout.length_of(index), [&](void* context) {
      return fi_trecv(station.endpoint(), &buffers.incoming[layout.offset_of(index)],
                      layout.length_of(index), buffers.descriptor, FI_ADDR_UNSPEC, kTag, 0,
                      context);
    });
  }
}

void send_message(Station& station, const Station::Buffers& buffers, const Layout& layout,
                  size_t index, bool may_inject) {
  const std::byte* bytes = &buffers.outgoing[layout.offset_of(index)];
  const size_t length = layout.length_of(index);
  if (may_inject && length <= station.inject_size()) {
    station.retry("fi_tinject",
                  [&] { return fi_tinject(station.endpoint(), bytes, length, kPeer, kTag); });
  } else {
    station.post("fi_tsend", [&](void* context) {
      return fi_tsend(station.endpoint(), bytes, length, buffers.descriptor, kPeer, kTag, context);
    });
  }
}

/// Returns the verdict on what arrived.
uint64_t echo(Station& station, const Station::Buffers& buffers, const Layout& in,
              const Layout& out) {
  post_receives(station, buffers, in);
  station.finish();
  out.fill(buffers.outgoing);
  for (size_t index = 0; index < out.count(); ++index)
    send_message(station, buffers, out, index, false);
  return in.compare(buffers.incoming);
}

}  // namespace

Leader::Leader(Station& station) : station_(station) {
  send_note(station_, {Verb::kGreet});
  const Note answer = await_answer(station_);
  address_ = answer.arguments[0];
  key_ = answer.arguments[1];
  barred_key_ = answer.arguments[2];
}

void Leader::exchange(const Volley& volley) {
  const Station::Buffers buffers = station_.buffers(volley.is_registered);
  const uint64_t seed = seed_ += 2;
  const Layout out(volley.length, seed, volley.count);
  const Layout in(volley.length, seed + 1, volley.count);
  out.fill(buffers.outgoing);
  post_receives(station_, buffers, in);
  send_note(station_, {Verb::kEcho, {volley.length, seed, volley.count, volley.is_registered}});
  for (size_t index = 0; index < volley.count; ++index) {
    if (volley.breaks_link && index == volley.count / 2) {
      // The peer's device refuses this, and a reliable connection doesn't survive a refusal.
      const Station::Buffers spare = station_.buffers(true);
      station_.post_doomed("fi_read", [&](void* context) {
        return fi_read(station_.endpoint(), &spare.incoming.back(), 1, spare.descriptor, kPeer,
                       address_, barred_key_, context);
      });
    }
    send_message(station_, buffers, out, index, volley.is_injected);
  }
  out.judge(await_answer(station_).arguments[0], "at the peer");
  in.judge(in.compare(buffers.incoming), "here");
}

void Leader::write(size_t length, bool is_registered) {
  const Station::Buffers buffers = station_.buffers(is_registered);
  const Layout layout(length, ++seed_);
  layout.fill(buffers.outgoing);
  send_note(station_, {Verb::kFill, {length, 0}});
  await_answer(station_);
  station_.post("fi_write", [&](void* context) {
    return fi_write(station_.endpoint(), &buffers.outgoing[kSkew], length, buffers.descriptor,
                    kPeer, address_ + kSkew, key_, context);
  });
  send_note(station_, {Verb::kCheck, {length, seed_}});  // FI_ORDER_SAW keeps it behind the write.
  layout.judge(await_answer(station_).arguments[0], "at the peer");
}

void Leader::read(size_t length, bool is_registered) {
  const Station::Buffers buffers = station_.buffers(is_registered);
  const Layout layout(length, ++seed_);
  layout.clear(buffers.incoming);
  send_note(station_, {Verb::kFill, {length, seed_}});
  await_answer(station_);
  station_.post("fi_read", [&](void* context) {
    return fi_read(station_.endpoint(), &buffers.incoming[kSkew], length, buffers.descriptor, kPeer,
                   address_ + kSkew, key_, context);
  });
  station_.finish();
  layout.judge(layout.compare(buffers.incoming), "here");
}

void Leader::count_atomically(uint64_t rounds) {
  constexpr uint64_t kStep = 0x0102'0304'0506'0708;  // It shows a wrong byte order.
  send_note(station_, {Verb::kFill, {0, 0}});
  await_answer(station_);
  fid_ep* endpoint = station_.endpoint();
  auto& [step, expected, next, found] =
      *new (station_.control().outgoing.data()) std::array<uint64_t, 4>{kStep};
  const auto check = [&](const char* call) {
    station_.finish();
    if (found != expected) {
      throw Trouble{
          Text::format("%s found %#" PRIx64 " instead of %#" PRIx64, call, found, expected)
              .c_str()};
    }
  };
  for (uint64_t round = 0; round < rounds; ++round) {
    station_.post("fi_atomic", [&](void* context) {
      return fi_atomic(endpoint, &step, 1, nullptr, kPeer, address_, key_, FI_UINT64, FI_SUM,
                       context);
    });
    station_.post("fi_fetch_atomic", [&](void* context) {
      return fi_fetch_atomic(endpoint, &step, 1, nullptr, &found, nullptr, kPeer, address_, key_,
                             FI_UINT64, FI_SUM, context);
    });
    expected += step;
    check("fi_fetch_atomic");
    expected += step;
    next = ~expected;
    station_.post("fi_compare_atomic", [&](void* context) {
      return fi_compare_atomic(endpoint, &next, 1, nullptr, &expected, nullptr, &found, nullptr,
                               kPeer, address_, key_, FI_UINT64, FI_CSWAP, context);
    });
    check("fi_compare_atomic");
    expected = next;
  }
}

void Leader::leave() { send_note(station_, {Verb::kLeave}); }

void follow(Station& station, Milliseconds patience_for_greeting) {
  const std::span<std::byte> window = station.buffers(true).incoming;
  // Longer than the leader's patience, since the leader can better say what was going on.
  for (Milliseconds patience = patience_for_greeting;; patience = 2 * station.timeout()) {
    const Note note = await_note(station, patience);
    const auto [length, seed, count, is_registered] = note.arguments;
    const bool is_echo = note.verb == Verb::kEcho;
    const Station::Buffers buffers = station.buffers(!is_echo || is_registered != 0);
    const Layout layout(length, seed, is_echo ? count : 1);
    if (!layout.fits(buffers.incoming.size())) throw not_understood();
    uint64_t verdict = 0;
    switch (note.verb) {
      case Verb::kGreet:
        send_note(station, {Verb::kAnswer,
                            {reinterpret_cast<uintptr_t>(window.data()), station.key(),
                             station.barred_key()}});
        continue;
      case Verb::kEcho:
        verdict = echo(station, buffers, layout, {length, seed + 1, count});
        break;
      case Verb::kFill:
        layout.fill(window);
        break;
      case Verb::kCheck:
        verdict = layout.compare(window);
        break;
      case Verb::kAnswer:
        throw not_understood();
      case Verb::kLeave:
        return;
    }
    send_note(station, {Verb::kAnswer, {verdict}});
    station.finish();
    layout.judge(verdict, "here");
  }
}

}  // namespace weft::tool
