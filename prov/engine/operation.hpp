// An operation in progress: whatever takes more than one inline send, or has to wait.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "base/clock.hpp"
#include "base/list.hpp"
#include "engine/pieces.hpp"
#include "memory/registration_cache.hpp"
#include "object/bindings.hpp"

namespace weft::engine {

class Session;
struct Receive;

/// What travels with a message besides its payload.
struct Envelope {
  uint64_t tag;
  uint64_t length;
  uint32_t data;
  uint32_t flags;  ///< wire::kTagged and wire::kHasData.
};

/// The flags of an Envelope, from those of a call.
constexpr uint32_t envelope_flags(uint64_t flags) {
  return ((flags & FI_TAGGED) != 0 ? wire::kTagged : 0) |
         ((flags & FI_REMOTE_CQ_DATA) != 0 ? wire::kHasData : 0);
}

/// A transfer as the application sees it, in either direction.
struct Message {
  Envelope envelope;
  Report report;
  uint64_t flags;   ///< The call's.
  uint64_t length;  ///< Bytes to move: fewer than the envelope's, if the receive is too short.
  void* buffer;     ///< Where a receive's completion says that it starts.
  Receive* shared;  ///< The multi-receive buffer that `local` is part of, if any.
  Pieces local;
};

struct Queued;
struct OfSession;

struct Operation : Message, Hook<Queued>, Hook<OfSession> {
  enum class Origin : uint8_t {
    kApplication,  ///< A send, RMA or atomic of ours.
    kReceive,      ///< A message on its way into a receive.
    kService,      ///< Something that we owe the peer, and the application never hears of.
  };

  /// What its next packet is.
  enum class Step : uint8_t {
    kSend,
    kSegment,
    kOffer,
    kPull,
    kWithdraw,
    kAnswer,  ///< `local` as data frames, and a result.
    kWrite,
    kWritten,
    kRead,
    kServeRead,
    kServeAtomic,
    kAtomic,
  };

  /// Whether the application will hear of its success.
  bool is_watched() const {
    return (report.flags & FI_COMPLETION) != 0 || report.counter != nullptr;
  }

  /// Registers `local`, unless it has its keys. False if the data must go through our buffers.
  bool pin(memory::RegistrationCache& cache, memory::Use use);
  void unpin();
  /// Unpins it so that no request can use its keys any more, whoever else holds them.
  void revoke();
  /// Makes `local` a copy of the application's bytes. It may throw std::bad_alloc, unless `copy`
  /// has the capacity already.
  void keep_copy();

  Operation* next;  ///< The pool's.
  uint64_t handle;  ///< What the peer calls it by. Never reused.
  uint64_t peer_handle;
  Session* session;
  uint64_t offset;  ///< Bytes cut into packets, or received in frames.
  Error error;

  /// It ends when nothing holds it: one for a place in a queue, one for an answer that it awaits,
  /// and one for each packet that watches for it.
  uint32_t holds;
  Origin origin;
  Step step;
  bool owed;       ///< Closing must deliver it: nothing would tell the application, or the peer.
  bool started;    ///< Its first packet has been cut.
  bool probed;     ///< A fence has sent its probe.
  bool canceling;  ///< fi_cancel waits for it, until `cancel_deadline`.
  bool awaiting;   ///< It awaits frames from the peer.
  bool pinned;     ///< `local` has its keys.

  uint32_t charge;  ///< What it counts toward FI_WEFT_UNSENT_LIMIT, while it is an open offer.
  Milliseconds cancel_deadline;
  wire::Withdrawal withdrawal;
  wire::Atomic atomic;
  Pieces remote;
  std::array<memory::Registration, kIovLimit> registrations;
  /// An injected payload, or an atomic's operands or result. It keeps its capacity in the pool.
  std::vector<std::byte> copy;
};

/// A pool whose operations can be found by a handle that the peer may have made up.
class Operations {
 public:
  /// Makes sure that the next take() doesn't throw std::bad_alloc, and returns what it will.
  Operation& reserve();
  bool has_reserve() const { return free_ != nullptr; }
  /// Everything but the Message is reset.
  Operation& take(Operation::Origin origin, Operation::Step step);
  void give(Operation& operation);

  /// Null unless it is `session`'s, and awaits frames.
  Operation* find_awaiting(uint64_t handle, const Session& session) const;

 private:
  Operation* free_ = nullptr;
  std::vector<std::unique_ptr<Operation>> all_;
};

}  // namespace weft::engine
