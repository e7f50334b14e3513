// What a process shows its peers. The requester does the work of both NICs, so everything that a
// responder's NIC would look at is here, in shared memory. All of it starts as zeros.
#pragma once

#include <infiniband/verbs.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "lock.hpp"
#include "softnic.h"

namespace softnic {

inline constexpr uint32_t kLayoutVersion = 6;  // Processes with different layouts never meet.
inline constexpr size_t kCacheLine = 64;

// A queue pair's number is its process's node number, then its slot in that process.
inline constexpr uint32_t kSlotBits = 14;
inline constexpr uint32_t kQpSlots = 1U << kSlotBits;
inline constexpr uint32_t kMulticastQp = 0xffffff;
inline constexpr uint32_t kNodes = (kMulticastQp >> kSlotBits) - 1;  // Neither 0 nor all ones.

// A key is a generation, then a slot.
inline constexpr uint32_t kRegionSlots = 1U << 18;

inline constexpr uint32_t kMaxSge = 32;
inline constexpr uint32_t kMaxAttachments = 1024;
inline constexpr uint32_t kMtu = 4096;
inline constexpr uint16_t kLid = 1;
inline constexpr uint16_t kMulticastLid = 0xc000;

/// Which of a process's devices: the K of softnicK.
using Nic = uint8_t;
inline constexpr Nic kMaxNics = SOFTNIC_MAX_DEVICES;

/// A place in an arena, which each process maps at an address of its own. Zero is nowhere.
using Offset = uint32_t;

inline void* pointer(uint64_t address) { return reinterpret_cast<void*>(address); }

/// An atomic that orders nothing, and so costs nothing.
template <class T>
class Relaxed {
 public:
  constexpr Relaxed(T value = {}) : value_(value) {}
  operator T() const { return value_.load(std::memory_order_relaxed); }
  Relaxed& operator=(T value) {
    value_.store(value, std::memory_order_relaxed);
    return *this;
  }
  T add(T amount) { return value_.fetch_add(amount, std::memory_order_relaxed); }

 private:
  std::atomic<T> value_;
};

/// Written under the arena's lock. The owner checks local keys without it.
struct SharedRegion {
  Relaxed<uint32_t> key;
  Relaxed<uint32_t> pd;
  Relaxed<uint32_t> access;
  Relaxed<uint64_t> iova;
  Relaxed<uint64_t> length;
  Relaxed<uint64_t> address;
};

/// The slots of a work queue. One is free again only when its completion has been polled.
struct WorkQueue {
  Lock lock;  // Among the owner's threads.
  uint32_t depth;
  uint32_t max_sge;
  std::atomic<uint32_t> retired;
  std::atomic<uint32_t> posted;

  bool full() const {
    return posted.load(std::memory_order_relaxed) - retired.load(std::memory_order_acquire) >=
           depth;
  }
};

struct Receive {
  uint64_t wr_id;
  uint64_t sge_count;

  ibv_sge* sges() { return reinterpret_cast<ibv_sge*>(this + 1); }
};

/// Followed by its ring of receives.
struct ReceiveQueue : WorkQueue {
  // Under the arena's lock, and apart from what the owner writes.
  alignas(kCacheLine) uint32_t consumed;
  uint32_t known_posted;
  uint32_t limit;

  alignas(kCacheLine) uint32_t mask;
  uint32_t stride;
  uint32_t pd;

  Receive& at(uint32_t index) {
    auto* ring = reinterpret_cast<std::byte*>(this + 1);
    return *reinterpret_cast<Receive*>(ring + size_t{index & mask} * stride);
  }

  /// The oldest receive that has not been consumed, if any.
  Receive* next() {
    if (consumed == known_posted) known_posted = posted.load(std::memory_order_acquire);
    return consumed == known_posted ? nullptr : &at(consumed);
  }
};

/// An entry of a CQ. It may have a message staged with it, which polling copies to the receive.
struct Completion {
  ibv_wc wc;
  Offset queue;  // Polling frees `slots` of this work queue.
  uint32_t slots;
  uint32_t staged_size;   // What it takes of the CQ's stage.
  uint32_t target_count;  // Zero if no message is left to copy.
};

/// How far a CQ's stage and ring have been written or read. Both counts wrap.
struct alignas(uint64_t) Position {
  uint32_t bytes;
  uint32_t entries;

  Position after(const Completion& entry) const { return {bytes + entry.staged_size, entries + 1}; }
};

enum class Armed : uint32_t { kNo, kSolicited, kAny };

/// The largest message that is staged. Beyond it one copy by the kernel beats two of ours.
inline constexpr uint32_t kMaxStaged = 64 * 1024;
inline constexpr uint32_t kMaxTargetList = kMaxSge * sizeof(iovec);
/// The same for a CQ of any size, so that the size a program asks for doesn't sway a benchmark.
inline constexpr uint32_t kStageSize = 512 * 1024;

struct SharedCq {
  // Under the arena's lock.
  std::atomic<Position> tail;
  Position known_head;
  Armed armed;
  Relaxed<bool> overrun;
  std::atomic<uint32_t> fired;  // Events that the owner has yet to pass to its channel.

  alignas(kCacheLine) Lock poll_lock;
  std::atomic<Position> head;

  // Changed under both locks.
  alignas(kCacheLine) Offset ring;
  uint32_t mask;
  uint32_t capacity;

  /// Each message is its list of targets, then its bytes. It never wraps, but runs on into slack.
  alignas(kCacheLine) std::array<std::byte, kStageSize + kMaxTargetList + kMaxStaged> stage;

  iovec* targets(Position position) {
    return reinterpret_cast<iovec*>(&stage[position.bytes % kStageSize]);
  }
};

struct SharedQp {
  WorkQueue send_queue;

  // Written under the arena's lock.
  alignas(kCacheLine) Relaxed<ibv_qp_state> state;
  uint32_t number;  // Zero while the slot is free.
  ibv_qp_type type;
  uint32_t pd;
  uint32_t remote_number;
  uint32_t qkey;
  uint32_t access;
  uint32_t min_rnr_timer;
  Offset receive_queue;
  Offset receive_cq;
  Relaxed<bool> awaits_first_request;  // On iWARP, the end that accepted sends nothing until then.
  Relaxed<Nic> nic;
};

inline bool can_receive(const SharedQp& qp) {
  const ibv_qp_state state = qp.state;
  return state == IBV_QPS_RTS || state == IBV_QPS_RTR;
}

struct Attachment {
  ibv_gid group;
  uint32_t qp_number;
};

/// Consuming a receive and publishing its completion are two stores. They are noted here first,
/// so that whoever inherits the lock from a killed process can finish them.
struct Journal {
  Relaxed<Offset> queue;  // Zero when there is nothing to finish.
  uint32_t consumed;
  Offset cq;
  Position tail;
};

/// A long one-sided copy. It runs without the arena's lock, so as not to hold up other traffic.
struct Transfer {
  pid_t requester;  // Zero while the entry is free.
  uint32_t key;
  uint32_t qp_number;
};

/// One direction of a device's link. The times are in nanoseconds.
struct Wire {
  std::atomic<int64_t> busy_until;
  std::atomic<int64_t> packets_until;  // The same, but only for requests of a single packet.
};

struct SharedNic {
  Relaxed<bool> port_down;
  Relaxed<bool> cut;
  Relaxed<int64_t> rate;  // In bytes a microsecond. Zero is no limit.
  Wire out, in;
};

/// The start of a process's shared memory. Rings are allocated after it.
struct Arena {
  /// Held by whoever acts as this process's NIC, so that nothing they use can change or go away.
  Lock lock;
  Journal journal;

  alignas(kCacheLine) Relaxed<bool> impaired;  // Requests must look at `nics`.
  Relaxed<bool> exited;                        // By exit(), rather than by a signal.
  alignas(kCacheLine) std::array<SharedNic, kMaxNics> nics;
  alignas(kCacheLine) std::array<Transfer, 16> transfers;
  uint32_t attachment_count;
  std::array<Attachment, kMaxAttachments> attachments;
  std::array<SharedQp, kQpSlots> qps;
  std::array<SharedRegion, kRegionSlots> regions;

  template <class T>
  T& at(Offset offset) {
    return *reinterpret_cast<T*>(reinterpret_cast<std::byte*>(this) + offset);
  }

  Offset offset_of(const void* object) const {
    return static_cast<const std::byte*>(object) - reinterpret_cast<const std::byte*>(this);
  }

  std::span<Attachment> attached() { return {attachments.data(), attachment_count}; }

  SharedQp& qp(uint32_t number) { return qps[number % kQpSlots]; }

  Completion& record(const SharedCq& cq, Position position) {
    return (&at<Completion>(cq.ring))[position.entries & cq.mask];
  }

  /// The owner's address for a range of a region, or null unless the key grants all of it.
  [[gnu::always_inline]] void* translate(uint32_t key, uint32_t pd, uint32_t access, uint64_t iova,
                                         uint64_t length) {
    const SharedRegion& region = regions[key % kRegionSlots];
    const uint64_t start = iova - region.iova;
    const uint64_t size = region.length;
    const bool granted = region.key == key && region.pd == pd &&
                         (region.access & access) == access && start <= size &&
                         length <= size - start;
    return granted ? pointer(region.address + start) : nullptr;
  }
};

}  // namespace softnic
