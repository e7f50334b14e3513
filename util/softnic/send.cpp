// The send queue. A request normally runs to its end inside ibv_post_send. One that must wait
// joins a backlog, which pollers and the device's thread retry.
#include <cstring>
#include <utility>

#include "qp.hpp"
#include "visit.hpp"

namespace softnic {
namespace {

constexpr uint8_t kUnlimitedRnrRetries = 7;
// Long enough for a disconnection to be reported first, as it would be on hardware.
constexpr Microseconds kLongestWaitForTheGone = 100 * kMillisecond;

bool is_stall(ibv_wc_status status) {
  return status == kNotReady || status == kSilent || status == kGone || status == kLinking;
}

bool is_local_error(ibv_wc_status status) {
  return status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_LOC_PROT_ERR;
}

/// Whether the responder must have placed all earlier writes before it acts on this request.
bool follows_writes(const ibv_send_wr& wr, uint64_t length) {
  if (wr.opcode == IBV_WR_RDMA_READ) return length != 0 || is_iwarp();
  return wr.opcode != IBV_WR_RDMA_WRITE;
}

/// The delay that min_rnr_timer encodes: 10, 20, 30, 40, 60, 80, 120 µs and so on; 0 is longest.
Microseconds rnr_delay(uint32_t code) {
  code = code % 32 == 0 ? 32 : code % 32;
  if (code == 1) return 10;
  return Microseconds{code % 2 == 0 ? 20 : 30} << (code / 2 - 1);
}

ibv_wc_opcode completion_opcode(ibv_wr_opcode opcode) {
  constexpr std::array kOpcodes{IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_SEND,     IBV_WC_SEND,
                                IBV_WC_RDMA_READ,  IBV_WC_COMP_SWAP,  IBV_WC_FETCH_ADD};
  return kOpcodes[opcode];
}

int refuse(int error, ibv_send_wr* wr, ibv_send_wr** bad) {
  *bad = wr;
  return error;
}

}  // namespace

Qp::Deferred::Deferred(const ibv_send_wr& original, uint64_t size, bool datagram)
    : wr(original), length(size), sges(original.sg_list, original.sg_list + original.num_sge) {
  if (is_inline(wr)) {
    inline_data.resize(length);
    std::byte* next = inline_data.data();
    for (ibv_sge& sge : sges) {
      if (sge.length != 0) std::memcpy(next, pointer(sge.addr), sge.length);
      sge.addr = reinterpret_cast<uintptr_t>(next);
      next += sge.length;
    }
  }
  wr.sg_list = sges.data();
  if (datagram) {
    ah = *static_cast<Ah*>(wr.wr.ud.ah);
    wr.wr.ud.ah = &ah;
  }
}

/// The checks that a driver makes. All others end in a completion.
inline int Qp::admit(const ibv_send_wr& wr, uint64_t& length) const {
  if (current_state() < IBV_QPS_RTS) return EINVAL;
  if (shared_.send_queue.full()) return ENOMEM;
  if (static_cast<uint32_t>(wr.num_sge) > shared_.send_queue.max_sge) return EINVAL;
  if (static_cast<uint32_t>(wr.opcode) > IBV_WR_ATOMIC_FETCH_AND_ADD) return EOPNOTSUPP;
  if (qp_type == IBV_QPT_UD && (!is_send(wr.opcode) || wr.wr.ud.ah == nullptr)) return EINVAL;
  for (const ibv_sge& sge : sges_of(wr)) length += sge.length;
  if (is_inline(wr) && length > attributes_.cap.max_inline_data) return EINVAL;
  if (is_atomic(wr.opcode) && length != sizeof(uint64_t)) return EINVAL;
  return 0;
}

inline void Qp::succeed(const ibv_send_wr& wr, uint64_t length) {
  if (signal_all_ || (wr.send_flags & IBV_SEND_SIGNALED) != 0) {
    complete(wr, length, IBV_WC_SUCCESS);
  } else {
    ++unreported_;
  }
}

[[gnu::always_inline]] inline int Qp::post(ibv_send_wr* wr, ibv_send_wr** bad) {
  WorkQueue& queue = shared_.send_queue;
  const std::lock_guard lock(queue.lock);
  for (; wr != nullptr; wr = wr->next) {
    uint64_t length = 0;
    if (const int error = admit(*wr, length)) return refuse(error, wr, bad);
    queue.posted.store(queue.posted.load(std::memory_order_relaxed) + 1, std::memory_order_release);
    const bool direct = backlog_.empty() && landed_.empty() && !settings.instrumented &&
                        current_state() == IBV_QPS_RTS;
    const ibv_wc_status status = direct ? attempt(*wr, length) : kLinking;
    if (status == IBV_WC_SUCCESS) [[likely]] {
      succeed(*wr, length);
    } else if (is_stall(status)) {
      defer(*wr, length, status);
    } else {
      fail_request(*wr, status);
    }
  }
  return 0;
}

namespace {

[[gnu::noinline]] int post_instrumented(Qp& qp, ibv_send_wr* wr, ibv_send_wr** bad) {
  if (const int error = injected_failure("ibv_post_send")) return refuse(error, wr, bad);
  count(counters.send_doorbells);
  if (!has_posting_habits()) return qp.post(wr, bad);
  for (; wr != nullptr; wr = wr->next) {
    ibv_send_wr single = *wr;
    single.next = nullptr;
    ibv_send_wr* refused = nullptr;
    int error = adapt_to_driver(single);
    if (error == 0) error = qp.post(&single, &refused);
    if (error != 0) return refuse(error, wr, bad);
  }
  return 0;
}

}  // namespace

int post_send(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad) {
  idle_polls = 0;
  if (settings.instrumented) [[unlikely]] {
    return post_instrumented(*static_cast<Qp*>(qp), wr, bad);
  }
  return static_cast<Qp*>(qp)->post(wr, bad);
}

void Qp::complete(const ibv_send_wr& wr, uint64_t length, ibv_wc_status status) {
  const uint32_t slots = std::exchange(unreported_, 0) + 1;
  Visit visit(device_);
  Completion* record = visit.reserve(send_cq_->shared);
  if (record == nullptr) return;
  *record = {.wc = {.wr_id = wr.wr_id, .status = status, .qp_num = qp_num},

             .queue = arena_.offset_of(&shared_.send_queue),
             .slots = slots};
  if (status == IBV_WC_SUCCESS) {
    record->wc.opcode = completion_opcode(wr.opcode);
    record->wc.byte_len = length;
  } else {
    record->wc.opcode = kUndefinedOpcode;
  }
  visit.publish(send_cq_->shared, *record, false);
}

void Qp::defer(const ibv_send_wr& wr, uint64_t length, ibv_wc_status status) {
  const bool first = backlog_.empty() && landed_.empty();
  Deferred& request = backlog_.emplace_back(wr, length, qp_type == IBV_QPT_UD);
  request.found_no_receive = status == kNotReady;
  if (request.found_no_receive) counters.rnr_waits.add(1);
  if (settings.instrumented) {
    count(counters.sends);
    count(counters.wire_bytes, length);
    count(counters.device_bytes[nic_], length);
    if (qp_type == IBV_QPT_RC && current_state() == IBV_QPS_RTS) {
      request.fault = next_break();
      request.unanswered = wr.opcode == IBV_WR_RDMA_READ && loses(Loss::kResponse);
    }
    if (settings.send_delay != 0) request.due = now() + random_delay(settings.send_delay);
  }
  // Older requests are left to retry(): it holds control(), so their memory stays registered.
  if (first || current_state() == IBV_QPS_ERR) run_backlog();
}

void Qp::retry() {
  const std::lock_guard lock(shared_.send_queue.lock);
  run_backlog();
}

void Qp::run_backlog() {
  while (!backlog_.empty() && current_state() == IBV_QPS_RTS && may_start(backlog_.front())) {
    Deferred& request = backlog_.front();
    ibv_wc_status status = IBV_WC_RETRY_EXC_ERR;
    if (request.fault != Break::kBefore) {
      status = carry_out(request);
      if (is_stall(status) && keeps_trying(status)) break;
      if (status == kSilent) leave_strays();
      if (status == kGone || request.fault == Break::kAfter) status = IBV_WC_RETRY_EXC_ERR;
    }
    stall_ = IBV_WC_SUCCESS;
    const Microseconds delay = random_delay(settings.completion_delay);
    request.due = delay != 0 ? now() + delay : 0;
    landed_.splice(landed_.end(), backlog_, backlog_.begin());
    if (status == IBV_WC_SUCCESS) {
      complete_landed(delay != 0 ? now() : 0);
    } else {
      give_up(status);
    }
  }
  if (response_deadline_ != kNever && !flushed_ && now() >= response_deadline_) give_up(kSilent);
  if (!landed_.empty() && current_state() == IBV_QPS_RTS) await_acknowledgements();
  if (current_state() == IBV_QPS_ERR) {
    enter_error();
    return flush_sends();
  }
  if (!late_writes_.empty()) place_writes(now());
  if (!backlog_.empty() || !landed_.empty() || !late_writes_.empty()) device_.retry_later(qp_num);
}

bool Qp::may_start(const Deferred& request) const {
  if (settings.hold != 0 || shared_.awaits_first_request) return false;
  if (response_deadline_ != kNever && (request.wr.send_flags & IBV_SEND_FENCE) != 0) return false;
  return request.due == 0 || request.due <= now();
}

ibv_wc_status Qp::carry_out(Deferred& request) {
  if (follows_writes(request.wr, request.length) || late_writes_.full()) place_writes(kNever);
  if (request.unanswered) {
    response_deadline_ = std::min(response_deadline_, now() + kLongestWaitForTheGone);
    return IBV_WC_SUCCESS;
  }
  crossing_ = cross_path(request);
  if (qp_type == IBV_QPT_UD && crossing_ != IBV_WC_SUCCESS) {
    return crossing_ == kSilent ? IBV_WC_SUCCESS : crossing_;
  }
  ibv_wc_status status = is_iwarp() ? attempt_on_stream(request.wr, request.length)
                                    : attempt(request.wr, request.length);
  crossing_ = kLinking;
  if (status == kGone && is_cut()) status = kSilent;
  if (status == kNotReady && !std::exchange(request.found_no_receive, true)) {
    counters.rnr_waits.add(1);
  }
  return status;
}

/// Completes the requests whose acknowledgements are due, unless a cut is losing those.
void Qp::await_acknowledgements() {
  if (is_iwarp() || !is_cut()) {
    if (backlog_.empty()) stall_ = IBV_WC_SUCCESS;
    complete_landed(now());
  } else if (!keeps_trying(kSilent)) {
    give_up(kSilent);
  }
}

void Qp::place_writes(Microseconds time) {
  if (!late_writes_.empty()) late_writes_.place(device_, *peer_, time);
}

/// Fails the queue pair for the last request in `landed_`, or for an unanswered read before it.
void Qp::give_up(ibv_wc_status status) {
  const bool read_waits = response_deadline_ != kNever;
  if (read_waits) status = IBV_WC_RETRY_EXC_ERR;
  // On iWARP a send or a write is complete once it has left, and only a read learns of trouble.
  const bool unreported = is_iwarp() && !is_local_error(status);
  landed_.back().unanswered = !unreported || fetches(landed_.back().wr.opcode);
  // A responder's refusal acknowledges all before it. A timeout blames the oldest request.
  if (unreported || read_waits || status != IBV_WC_RETRY_EXC_ERR) complete_landed(kNever);
  if (unreported) return enter_error();
  const ibv_send_wr blamed{.wr_id = landed_.front().wr.wr_id};
  landed_.pop_front();
  fail_request(blamed, status);
}

void Qp::fail_request(const ibv_send_wr& wr, ibv_wc_status status) {
  complete(wr, 0, blame_unretired(status));
  enter_error();
}

void Qp::complete_landed(Microseconds time) {
  for (; !landed_.empty() && landed_.front().due <= time; landed_.pop_front()) {
    const Deferred& request = landed_.front();
    if (request.unanswered) return;
    succeed(request.wr, request.length);
    if (unreported_ == 0) {
      unretired_.clear();
    } else if (settings.blames_oldest != 0) {
      unretired_.push_back(request.wr.wr_id);
    }
  }
}

/// Whether the head of the backlog, stalled in this way, still has retries left.
bool Qp::keeps_trying(ibv_wc_status status) {
  if (std::exchange(stall_, status) != status) stalled_since_ = now();
  const Microseconds waited = now() - stalled_since_;
  if (status == kLinking) return true;
  if (status == kNotReady) {
    if (is_iwarp()) return false;
    if (attributes_.rnr_retry >= kUnlimitedRnrRetries) return true;
    const Visit visit(device_, *peer_, *peer_->arena);
    const uint32_t code = visit.arena().qp(attributes_.dest_qp_num).min_rnr_timer;
    return waited < attributes_.rnr_retry * rnr_delay(code);
  }
  if (status == kGone && (is_iwarp() || waited >= kLongestWaitForTheGone)) return false;
  const Microseconds timeout = (Microseconds{4096} << attributes_.timeout) / 1000;
  return attributes_.timeout == 0 || waited < timeout * (attributes_.retry_cnt + 1);
}

void Qp::flush_sends() {
  blame_unretired(IBV_WC_WR_FLUSH_ERR);
  landed_.splice(landed_.end(), backlog_);
  for (const Deferred& request : landed_) complete(request.wr, 0, IBV_WC_WR_FLUSH_ERR);
  landed_.clear();
}

}  // namespace softnic
