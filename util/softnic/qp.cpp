#include "qp.hpp"

#include <utility>

#include "cm.hpp"
#include "entry.hpp"
#include "visit.hpp"

namespace softnic {
namespace {

/// The attributes that a change of state needs, and those that it also allows.
struct Transition {
  ibv_qp_type type;
  ibv_qp_state from;
  ibv_qp_state to;
  int required;
  int optional;
};

constexpr int kRcInit = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int kRcReceive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int kRcSend =
    IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
constexpr int kRcRunning = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
constexpr int kUdInit = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
constexpr int kUdRunning = IBV_QP_CUR_STATE | IBV_QP_QKEY;

constexpr auto kTransitions = std::to_array<Transition>({
    {IBV_QPT_RC, IBV_QPS_RESET, IBV_QPS_INIT, kRcInit, 0},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_INIT, 0, kRcInit},
    {IBV_QPT_RC, IBV_QPS_INIT, IBV_QPS_RTR, kRcReceive, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPT_RC, IBV_QPS_RTR, IBV_QPS_RTS, kRcSend, kRcRunning},
    {IBV_QPT_RC, IBV_QPS_RTS, IBV_QPS_RTS, 0, kRcRunning},
    {IBV_QPT_UD, IBV_QPS_RESET, IBV_QPS_INIT, kUdInit, 0},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_INIT, 0, kUdInit},
    {IBV_QPT_UD, IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {IBV_QPT_UD, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, kUdRunning},
    {IBV_QPT_UD, IBV_QPS_RTS, IBV_QPS_RTS, 0, kUdRunning},
});

bool is_legal(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to, int mask) {
  mask &= ~IBV_QP_STATE;
  if (to == IBV_QPS_RESET) return mask == 0;
  if (to == IBV_QPS_ERR) return mask == 0 && from != IBV_QPS_RESET;
  for (const Transition& each : kTransitions) {
    if (each.type == type && each.from == from && each.to == to) {
      return (mask & ~each.optional) == each.required;
    }
  }
  return false;
}

/// Takes slots in rotation, so that a number stays out of use for as long as possible.
uint32_t free_number(Device& device) {
  require(std::ssize(device.qps) < settings.max_qp, ENOMEM);
  for (;;) {
    device.last_qp_slot = (device.last_qp_slot + 1) % kQpSlots;
    const uint32_t number = device.fabric().node() << kSlotBits | device.last_qp_slot;
    if (!device.qps.contains(number)) return number;
  }
}

void check_creation(const ibv_pd& pd, const ibv_qp_init_attr& init) {
  require_device(pd.context);
  require(init.qp_type == IBV_QPT_RC || (init.qp_type == IBV_QPT_UD && !is_iwarp()), EOPNOTSUPP);
  for (ibv_cq* cq : {init.send_cq, init.recv_cq}) {
    require(cq != nullptr && cq->context == pd.context &&
            !static_cast<Cq*>(cq)->device.inherited());
  }
  const ibv_qp_cap& cap = init.cap;
  require(cap.max_send_wr <= settings.max_qp_wr && cap.max_send_sge <= settings.max_sge);
  require(cap.max_inline_data <= settings.max_inline_data || settings.lowers_inline != 0);
  if (init.srq != nullptr) {
    require(init.srq->context == pd.context && !static_cast<Srq*>(init.srq)->device.inherited());
  } else {
    require(cap.max_recv_wr <= settings.max_qp_wr && cap.max_recv_sge <= receive_sge_limit());
  }
}

}  // namespace

Qp::Qp(ibv_pd* protection, const ibv_qp_init_attr& init)
    : ibv_qp{.context = protection->context,
             .qp_context = init.qp_context,
             .pd = protection,
             .send_cq = init.send_cq,
             .recv_cq = init.recv_cq,
             .srq = init.srq,
             .qp_num = free_number(Device::get()),
             .qp_type = init.qp_type},
      device_(Device::get()),
      arena_(device_.arena()),
      domain_(protection),
      send_cq_(init.send_cq),
      receive_cq_(init.recv_cq),
      srq_(init.srq),
      shared_(arena_.qp(qp_num)),
      attributes_{.cap = init.cap},
      signal_all_(init.sq_sig_all != 0),
      nic_(nic_of(context)),
      lid_(kLid + nic_) {
  if (srq == nullptr) receives_.emplace(device_, *pd, init.cap.max_recv_wr, init.cap.max_recv_sge);
  device_.qps[qp_num] = this;
  counters.queue_pairs.set(device_.qps.size());
  shared_.send_queue.depth = init.cap.max_send_wr;
  shared_.send_queue.max_sge = init.cap.max_send_sge;
  const Visit visit(device_);
  shared_.number = qp_num;
  shared_.type = qp_type;
  shared_.nic = nic_;
  shared_.pd = pd->handle;
  shared_.receive_queue = (receives_ ? *receives_ : srq_->ring).block.offset();
  shared_.receive_cq = receive_cq_->header.offset();
}

void Qp::retire() {
  const std::lock_guard lock(shared_.send_queue.lock);
  {
    const Visit visit(device_);
    shared_.number = 0;
  }
  reset();
  device_.qps.erase(qp_num);
  counters.queue_pairs.set(device_.qps.size());
}

void Qp::check(const ibv_qp_attr& wanted, int mask) const {
  const auto given = [&](int attribute) { return (mask & attribute) != 0; };
  const ibv_qp_state from = given(IBV_QP_CUR_STATE) ? wanted.cur_qp_state : current_state();
  const ibv_qp_state to = given(IBV_QP_STATE) ? wanted.qp_state : from;
  require(to != IBV_QPS_SQD && !given(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE), EOPNOTSUPP);
  require(from == current_state() && is_legal(qp_type, from, to, mask));
  require(!given(IBV_QP_PORT) || wanted.port_num == kPort);
  require(!given(IBV_QP_PKEY_INDEX) || wanted.pkey_index == 0);
  require(!given(IBV_QP_AV) || wanted.ah_attr.port_num == kPort);
  require(!given(IBV_QP_AV) || wanted.ah_attr.is_global == 0 || wanted.ah_attr.grh.sgid_index == 0);
  require(!given(IBV_QP_AV) || wanted.ah_attr.is_global != 0 || !is_roce());
  require(!given(IBV_QP_PATH_MTU) ||
          (wanted.path_mtu >= IBV_MTU_256 && wanted.path_mtu <= IBV_MTU_4096));
  require(!given(IBV_QP_DEST_QPN) || wanted.dest_qp_num <= kMulticastQp);
  require(!given(IBV_QP_TIMEOUT) || wanted.timeout < 32);
  require(!given(IBV_QP_MAX_QP_RD_ATOMIC) || wanted.max_rd_atomic <= settings.max_qp_rd_atom);
  require(!given(IBV_QP_MAX_DEST_RD_ATOMIC) ||
          wanted.max_dest_rd_atomic <= settings.max_qp_rd_atom);
}

void Qp::adopt(const ibv_qp_attr& wanted, int mask) {
  const auto take = [&](int attribute, auto member) {
    if ((mask & attribute) != 0) attributes_.*member = wanted.*member;
  };
  take(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  take(IBV_QP_PORT, &ibv_qp_attr::port_num);
  take(IBV_QP_QKEY, &ibv_qp_attr::qkey);
  take(IBV_QP_AV, &ibv_qp_attr::ah_attr);
  take(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
  take(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
  take(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
  take(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
  take(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
  take(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
  take(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
  take(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
  if (settings.ignores_rnr_timer == 0) take(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
  take(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
}

void Qp::modify(const ibv_qp_attr& wanted, int mask) {
  const std::lock_guard lock(shared_.send_queue.lock);
  check(wanted, mask);
  if ((mask & IBV_QP_DEST_QPN) != 0) {
    peer_ = device_.fabric().find_node(wanted.dest_qp_num >> kSlotBits);
  }
  adopt(wanted, mask);
  const bool moves = (mask & IBV_QP_STATE) != 0;
  if (moves) state = wanted.qp_state;
  if (moves && state == IBV_QPS_RESET) return reset();
  if (moves && state == IBV_QPS_ERR) return enter_error(Cause::kAsked);

  const Visit visit(device_);
  // A requester may have failed it since the check.
  if (moves && shared_.state != IBV_QPS_ERR) shared_.state = state;
  shared_.remote_number = attributes_.dest_qp_num;
  shared_.qkey = attributes_.qkey;
  shared_.access = attributes_.qp_access_flags;
  shared_.min_rnr_timer = attributes_.min_rnr_timer;
}

void Qp::query(ibv_qp_attr& attributes, ibv_qp_init_attr& init) {
  attributes = attributes_;
  attributes.qp_state = attributes.cur_qp_state = current_state();
  init = {qp_context, send_cq, recv_cq, srq, attributes_.cap, qp_type, signal_all_ ? 1 : 0};
}

void Qp::reset() {
  leave_strays();
  place_writes(kNever);
  close_stream();
  {
    Visit visit(device_);
    shared_.state = IBV_QPS_RESET;
    shared_.remote_number = 0;
    shared_.awaits_first_request = false;
    visit.await_transfers(&Transfer::qp_number, qp_num);
  }
  // Completions stay in their CQs, but no longer free slots.
  send_cq_->settle(arena_.offset_of(&shared_.send_queue));
  shared_.send_queue.retired = shared_.send_queue.posted.load();
  receive_cq_->settle(receives_ ? receives_->block.offset() : 0);
  if (ReceiveQueue* queue = own_receives()) {
    const Visit visit(device_);
    queue->retired = queue->consumed = queue->known_posted = queue->posted;
  }
  backlog_.clear();
  landed_.clear();
  peer_.reset();
  attributes_ = {.cap = attributes_.cap};
  unreported_ = 0;
  unretired_.clear();
  response_deadline_ = kNever;
  must_speak_first_ = false;
  stall_ = IBV_WC_SUCCESS;
  flushed_ = false;
  left_strays_ = false;
}

void Qp::enter_error(Cause cause) {
  if (std::exchange(flushed_, true)) return;
  if (current_state() == IBV_QPS_ERR) cause = Cause::kFault;  // A requester got there first.
  // What was acknowledged must land, but iWARP has acknowledged nothing.
  if (is_iwarp() && cause == Cause::kFault) late_writes_.discard();
  place_writes(kNever);
  leave_strays();
  {
    Visit visit(device_);
    shared_.state = IBV_QPS_ERR;
    visit.await_transfers(&Transfer::qp_number, qp_num);
  }
  flush_sends();
  srq == nullptr ? flush_receives() : leave_srq(cause);
  close_stream();
}

void Qp::flush_receives() {
  const std::lock_guard lock(receives_->queue.lock);
  Visit visit(device_);
  while (receives_->queue.next() != nullptr) {
    visit.complete_receive(shared_, {.status = IBV_WC_WR_FLUSH_ERR});
  }
}

void Qp::fail(std::optional<ibv_event_type> event) {
  const std::lock_guard lock(shared_.send_queue.lock);
  if (flushed_ || current_state() == IBV_QPS_RESET) return;
  if (event) Context::of(context).raise(*event, static_cast<ibv_qp*>(this));
  enter_error(event ? Cause::kFault : Cause::kAsked);
}

void Qp::report_failure(ibv_event_type event) {
  if (current_state() != IBV_QPS_ERR) return;  // It has been reset since.
  // A receive's completion has told of the error, or else the event does.
  if (event != kNoEvent) Context::of(context).raise(event, static_cast<ibv_qp*>(this));
  fail();
}

void Qp::handle_death(const Peer& peer, bool killed) {
  if (qp_type == IBV_QPT_RC && peer_.get() != &peer) return;
  if (current_state() == IBV_QPS_ERR) return fail();  // It may have died before it could tell us.
  if (qp_type != IBV_QPT_RC || !killed) return;
  // rdma_cm reports a death itself. Without it, a program that only receives would wait for ever.
  const uint32_t remote = attributes_.dest_qp_num;
  if (peer.arena.load()->qp(remote).number == remote && !device_.cm().manages(qp_num)) {
    fail(IBV_EVENT_QP_FATAL);
  }
}

SOFTNIC_EXPORT ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* init) {
  return pointer_call(__func__, [&]() -> ibv_qp* {
    check_creation(*pd, *init);
    if (init->srq != nullptr) init->cap.max_recv_wr = init->cap.max_recv_sge = 0;
    init->cap.max_inline_data =
        std::min<int64_t>(init->cap.max_inline_data, settings.max_inline_data);
    const std::lock_guard lock(control());
    return new Qp(pd, *init);
  });
}

SOFTNIC_EXPORT int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attributes, int mask) {
  return errno_call(__func__, [&] {
    require_device(qp->context);
    const std::lock_guard lock(control());
    require(!static_cast<Qp*>(qp)->device().inherited());
    static_cast<Qp*>(qp)->modify(*attributes, mask);
  });
}

SOFTNIC_EXPORT int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attributes, int mask,
                                ibv_qp_init_attr* init) {
  return errno_call(__func__, [&] {
    require_device(qp->context);
    const std::lock_guard lock(control());
    static_cast<Qp*>(qp)->query(*attributes, *init);
    if ((mask & IBV_QP_STATE) != 0) qp->state = attributes->qp_state;
  });
}

SOFTNIC_EXPORT int ibv_destroy_qp(ibv_qp* base) {
  return errno_call(__func__, [&] {
    auto* qp = static_cast<Qp*>(base);
    if (qp->device().inherited()) return;
    std::unique_lock lock(control());
    require(!qp->attached(), EBUSY);
    qp->retire();
    lock.unlock();
    Context::of(base->context).forget(base);
    lock.lock();
    delete qp;
  });
}

/// The kernel copies a large write in no particular order.
SOFTNIC_EXPORT int ibv_query_qp_data_in_order(ibv_qp*, ibv_wr_opcode, uint32_t) { return 0; }

}  // namespace softnic
