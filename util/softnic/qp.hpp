// A queue pair. qp.cpp has its life and its states, send.cpp its send queue, and transfer.cpp
// what one request does at the responder. habits.cpp and iwarp.cpp have what some adapters add, and
// path.cpp what the devices at both ends do to a request on its way.
#pragma once

#include <list>
#include <optional>

#include "cq.hpp"
#include "datagram.hpp"
#include "faults.hpp"
#include "late_writes.hpp"
#include "path.hpp"
#include "receive.hpp"

namespace softnic {

class Visit;

// An attempt at a request ends in a completion status. These four mean "not yet": the request
// stays at the head of the queue, and fails only when the queue pair's patience runs out.
inline constexpr ibv_wc_status kNotReady = IBV_WC_RNR_RETRY_EXC_ERR;  // No receive is posted.
inline constexpr ibv_wc_status kSilent = IBV_WC_RETRY_EXC_ERR;        // It may yet answer.
inline constexpr ibv_wc_status kGone = IBV_WC_RESP_TIMEOUT_ERR;       // It never will.
inline constexpr ibv_wc_status kLinking =
    IBV_WC_INV_EEC_STATE_ERR;  // It awaits an arena or a wire.

inline bool is_atomic(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

inline bool is_send(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

/// Whether the response is written to the request's buffers.
inline bool fetches(ibv_wr_opcode opcode) { return opcode >= IBV_WR_RDMA_READ; }

inline bool is_inline(const ibv_send_wr& wr) {
  return (wr.send_flags & IBV_SEND_INLINE) != 0 && !fetches(wr.opcode);
}

inline std::span<const ibv_sge> sges_of(const ibv_send_wr& wr) {
  return {wr.sg_list, static_cast<size_t>(wr.num_sge)};
}

/// Spans the responder's buffers for which messages may still be waiting in its CQ.
struct Staged {
  uintptr_t start = UINTPTR_MAX;
  uintptr_t end = 0;
};

class Qp : public ibv_qp {
 public:
  // These need control().
  Qp(ibv_pd* protection, const ibv_qp_init_attr& init);
  void modify(const ibv_qp_attr& wanted, int mask);
  void query(ibv_qp_attr& attributes, ibv_qp_init_attr& init);
  /// Takes it off the fabric, after which it raises no event.
  void retire();
  /// Moves it to the error state, unless it is there already.
  void fail(std::optional<ibv_event_type> event = std::nullopt);
  /// Finishes what a requester began with Visit::fail.
  void report_failure(ibv_event_type event);
  void handle_death(const Peer& peer, bool killed);
  void retry();
  /// On iWARP, ties it to the connection of the id with this handle.
  void join_stream(uint32_t id, bool accepted);
  bool uses_stream(uint32_t id);

  int post(ibv_send_wr* wr, ibv_send_wr** bad);
  void flush_receives();
  void attach(const ibv_gid& group);
  bool detach(const ibv_gid& group);
  bool attached();

  Device& device() const { return device_; }
  Nic nic() const { return nic_; }
  uint16_t lid() const { return lid_; }
  ibv_qp_state current_state() const { return shared_.state; }
  ReceiveQueue* own_receives() { return receives_ ? &receives_->queue : nullptr; }

 private:
  /// Why it enters the error state: the program or rdma_cm moved it there, or something broke.
  enum class Cause { kAsked, kFault };

  /// A request that could not finish within ibv_post_send. It owns all that `wr` points to.
  struct Deferred {
    Deferred(const ibv_send_wr& original, uint64_t size, bool datagram);
    Deferred(const Deferred&) = delete;

    ibv_send_wr wr;
    uint64_t length;
    std::vector<ibv_sge> sges;
    std::vector<std::byte> inline_data;
    Ah ah{};
    Break fault = Break::kNo;
    bool found_no_receive = false;
    bool unanswered = false;  // A read whose response never comes.
    Microseconds due = 0;     // When to carry it out; after that, when to complete it.
    Microseconds posted = now();
    bool paced = false;  // It has had its turn on the wires.
  };

  // The rest needs the send queue's lock.
  void check(const ibv_qp_attr& wanted, int mask) const;
  void adopt(const ibv_qp_attr& wanted, int mask);
  void reset();
  void enter_error(Cause cause = Cause::kFault);
  void leave_srq(Cause cause);

  int admit(const ibv_send_wr& wr, uint64_t& length) const;
  [[gnu::noinline]] void defer(const ibv_send_wr& wr, uint64_t length, ibv_wc_status status);
  void run_backlog();
  bool may_start(const Deferred& request) const;
  ibv_wc_status carry_out(Deferred& request);
  void give_up(ibv_wc_status status);
  [[gnu::cold]] void fail_request(const ibv_send_wr& wr, ibv_wc_status status);
  ibv_wc_status blame_unretired(ibv_wc_status status);
  void place_writes(Microseconds time);
  bool keeps_trying(ibv_wc_status status);
  void complete_landed(Microseconds time);
  void succeed(const ibv_send_wr& wr, uint64_t length);
  void complete(const ibv_send_wr& wr, uint64_t length, ibv_wc_status status);
  void flush_sends();

  std::optional<Path> path() const;
  bool is_cut() const;
  ibv_wc_status cross_path(Deferred& request);
  void await_acknowledgements();
  void leave_strays();

  ibv_wc_status attempt(const ibv_send_wr& wr, uint64_t length);
  [[gnu::noinline]] ibv_wc_status attempt_one_sided(Visit& visit, SharedQp& responder,
                                                    const ibv_send_wr& wr,
                                                    std::span<const iovec> buffers,
                                                    uint64_t length);
  [[gnu::noinline]] ibv_wc_status attempt_datagram(const ibv_send_wr& wr, std::span<iovec> packet,
                                                   uint64_t length);
  ibv_wc_status attempt_on_stream(const ibv_send_wr& wr, uint64_t length);
  template <class Action>
  void with_responder(const Action& action);
  void close_stream();

  Device& device_;
  Arena& arena_;
  Use<Pd> domain_;
  Use<Cq> send_cq_;
  Use<Cq> receive_cq_;
  Use<Srq> srq_;
  std::optional<ReceiveRing> receives_;
  SharedQp& shared_;
  ibv_qp_attr attributes_{};
  bool signal_all_;
  Nic nic_;
  uint16_t lid_;
  bool flushed_ = false;  // The error state has been acted on.

  PeerRef peer_;  // For UD, the last one sent to.
  uint32_t peer_node_ = 0;
  Staged staged_;
  uint32_t unreported_ = 0;  // Slots of finished requests, which the next completion frees.
  std::list<Deferred> backlog_;
  std::list<Deferred> landed_;  // Carried out, with their completions delayed.
  ibv_wc_status stall_ = IBV_WC_SUCCESS;
  Microseconds stalled_since_ = 0;
  Microseconds response_deadline_ = kNever;  // When an unanswered read fails.
  LateWrites late_writes_;
  std::vector<uint64_t> unretired_;  // With blames_oldest, the ids of those in `unreported_`.
  uint32_t stream_ = 0;              // On iWARP, the handle of its id while it is connected.
  bool must_speak_first_ = false;
  /// How an attempt ends while either process is impaired. Only the backlog looks at the path, so
  /// a request that has just been posted is sent there.
  ibv_wc_status crossing_ = kLinking;
  bool left_strays_ = false;
};

/// Changes a request as the driver would misread it. Returns the errno if the driver refuses it.
int adapt_to_driver(ibv_send_wr& wr);
int post_send(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad);

}  // namespace softnic
