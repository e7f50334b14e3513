// The receive side of an engine: posted receives, and the messages that wait for one.
#pragma once

#include <array>
#include <memory>

#include "base/pool.hpp"
#include "engine/limits.hpp"
#include "engine/matcher.hpp"
#include "engine/session.hpp"

namespace weft::engine {

struct Receive : Pattern {
  /// One buffer, one CQ entry and nothing else. Only the next five members are then set.
  bool plain;
  Receive* next;  ///< The pool's.
  void* context;
  uint64_t flags;  ///< The call's, or if plain, the completion's.
  std::byte* buffer;
  size_t capacity;  ///< What is left.

  Counter* counter;
  Pieces local;

  // Of a multi-receive buffer.
  size_t minimum;
  uint32_t users;  ///< Messages on their way in.
  bool used;
  bool retired;  ///< It takes no more.
  bool silent;   ///< Its release needs no entry of its own.
  Error ending;
};

/// A message that has no receive yet, in storage of its own size.
struct Unmatched : Label {
  enum class Form : uint8_t { kWhole, kPartial, kOffer, kWithdrawn };

  Envelope envelope() const { return {tag, length, data, flags}; }
  /// The payload, or an offer's handle and pieces.
  std::span<std::byte> stored() { return {large != nullptr ? large.get() : small.data(), size}; }
  uint64_t offer_handle();
  std::span<const wire::Piece> offer_pieces();

  uint32_t data;
  uint64_t length;
  Session* session;
  void* claimant;
  uint32_t size;
  uint8_t flags;
  Form form;
  bool claimed;
  std::unique_ptr<std::byte[]> large;
  std::array<std::byte, kAlwaysEager> small;
};
// With malloc's header and its share of two hash tables, that is under 256 bytes.
static_assert(sizeof(Unmatched) <= 168);

class Inbox : Pinned {
 public:
  Inbox(Engine& engine, bool directed, const Settings& settings);
  ~Inbox();

  // ---- fast_path.hpp

  bool try_post(void* buffer, size_t length, fi_addr_t peer, uint64_t flags, uint64_t tag,
                uint64_t ignore, void* context);
  /// Delivers a whole message to a plain receive with room for it, or stores a short early one.
  bool try_deliver(Session& session, const wire::Header& header, wire::Bytes payload);

  // ---- The application's side

  Result<> post(const Transfer& transfer);
  bool cancel(void* context);
  /// Reports each with `error`, or silently drops them without one.
  void remove_receives(Error error);
  /// Has try_post() decline from now on.
  void stop_fast_path();

  size_t& multi_receive_minimum() { return minimum_; }

  // ---- The sessions' side. These three may throw std::bad_alloc, which changes nothing.

  void on_message(Session& session, const wire::Frame& frame);
  /// Exactly one of the two is not null.
  std::pair<Operation*, Unmatched*> on_first(Session& session, const wire::Frame& frame);
  void on_offer(Session& session, const wire::Frame& frame);

  /// Null unless the session's offer still waits for a receive.
  Unmatched* find_offer(const Session& session, uint64_t handle);
  void discard(Unmatched& message);
  /// Reports a message that is in its receive, or never will be.
  void finish(Session& session, const Message& message, Error error);

  /// Follows a change in sessions' sources.
  void relabel();
  /// Drops the unmatched messages that came through `station`.
  void drop_messages(const Station& station);
  /// Drops only its offers, and tells their senders, who may be waiting for that in order to close.
  void decline_offers(const Station& station) noexcept;

  uint64_t peak_messages() const { return peak_messages_; }
  uint64_t peak_bytes() const { return peak_bytes_; }

 private:
  Matcher& matcher_for(bool tagged) { return tagged ? tagged_ : untagged_; }
  Matcher& matcher_of(const Receive& receive) {
    return matcher_for((receive.flags & FI_TAGGED) != 0);
  }
  Matcher& matcher_of(const Unmatched& message) {
    return matcher_for((message.flags & wire::kTagged) != 0);
  }

  // inbox.cpp
  void post_or_deliver(Matcher& matcher, Receive& receive) noexcept;
  Pattern pattern_of(const Transfer& transfer) const;
  Receive& make_receive(const Transfer& transfer);
  Result<> peek(const Transfer& transfer);
  Result<> receive_claimed(const Transfer& transfer);
  void rematch() noexcept;
  Receive* match(const Session& session, const Envelope& envelope);
  bool has_room(Receive& receive, uint64_t length);
  bool consume(Receive& receive, const Envelope& envelope, Message& message);
  Operation& begin_receive(Session& session, Receive& receive, const Envelope& envelope);
  bool deliver(Unmatched& message, Receive& receive);
  void remove(Receive& receive, Error error);
  void count_error(const Receive& receive) const;
  void retire(Receive& shared, Error error);
  void release(Receive& shared, CompletionQueue* queue);

  // unmatched.cpp
  bool try_store(Session& session, const wire::Header& header, size_t size) noexcept;
  Unmatched& store(Session& session, const Envelope& envelope, Unmatched::Form form, size_t size);
  void claim(Unmatched& message, void* context);
  void halt(Session& session);
  void release_halted(Session& session);
  void for_each_message(const auto& visit);

  Pool<Receive> receives_;
  Source undirected_;  // All ones if sources are to be ignored.
  Matcher tagged_;
  Matcher untagged_;

  Engine& engine_;
  size_t minimum_ = kMultiReceiveMinimum;
  List<Label, InOrder> claimed_;
  List<Label, InOrder> spare_;
  size_t spare_count_ = 0;

  size_t throttle_at_;
  size_t halt_at_;
  bool has_warned_ = false;
  size_t held_bytes_ = 0;
  uint64_t held_messages_ = 0;
  uint64_t peak_bytes_ = 0;
  uint64_t peak_messages_ = 0;
  List<Session, Throttled> throttled_;
  List<Session, Halted> halted_;
};

}  // namespace weft::engine
