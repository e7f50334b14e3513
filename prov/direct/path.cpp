#include "direct/path.hpp"

#include <sched.h>

#include "base/check.hpp"
#include "base/log.hpp"
#include "object/linger.hpp"
#include "verbs/faults.hpp"

namespace weft::direct {
namespace {

/// A device flushes a queue pair within moments, or never.
constexpr Milliseconds kFlushTime = 1000;
/// After this long, a peer that takes no inject may itself be waiting for us to take its own.
constexpr Milliseconds kStandoffTime = 1000;
constexpr size_t kSinkSize = size_t{64} << 10;

Result<> check_limit(const char* name, size_t asked, size_t limit) {
  if (asked <= limit) return {};
  return invalid("%s is %zu, and the device's limit is %zu", name, asked, limit);
}

size_t depth_of(size_t asked, const verbs::Port& port) {
  return asked != 0 ? asked : std::min(kDefaultQueueSize, queue_limit(port));
}

uint32_t pieces_of(size_t asked) {
  return static_cast<uint32_t>(std::clamp<size_t>(asked, 1, kIovLimit));
}

}  // namespace

Path::Path(Domain& domain, const SendQueue::Limits& limits, size_t receive_depth,
           const Bindings& bindings, Connection& connection)
    : receives_(receive_depth, bindings),
      sends_(limits, bindings),
      domain_(domain),
      bindings_(bindings),
      connection_(connection),
      copies_(domain.protection(), (limits.depth + 1) * limits.inline_size),
      sinks_(domain.protection(), kSinkSize) {}

Result<std::unique_ptr<Path>> Path::open(Domain& domain, const fi_info& info,
                                         const Bindings& bindings, Connection& connection) {
  const verbs::Port& port = domain.port();
  const SendQueue::Limits limits = {depth_of(info.tx_attr->size, port), info.tx_attr->inject_size,
                                    info.ep_attr->max_msg_size, port.blames_unsignalled()};
  const size_t receive_depth = depth_of(info.rx_attr->size, port);
  WEFT_TRY(check_limit("tx_attr->size", limits.depth, queue_limit(port)));
  WEFT_TRY(check_limit("rx_attr->size", receive_depth, queue_limit(port)));
  WEFT_TRY(check_limit("inject_size", limits.inline_size, inject_limit(port)));
  WEFT_TRY(check_limit("max_msg_size", limits.message_size, message_limit(port)));
  WEFT_TRY(check_limit("rma_iov_limit", info.tx_attr->rma_iov_limit, kRmaIovLimit));

  std::unique_ptr<Path> path(new Path(domain, limits, receive_depth, bindings, connection));
  const bool copies = port.max_inline == 0 && limits.inline_size != 0;
  if (copies) {
    if (const Result<> grown = path->copies_.grow(1); !grown)
      return memory::registration_failed(grown.error(), path->copies_.buffer_size());
    path->sends_.copy_inline_to(*path->copies_.take());
  }
  WEFT_TRY(path->events_.open(port.context, limits.depth + 1 + receive_depth));
  WEFT_TRY(bindings.attach(domain, *path));
  const ibv_qp_init_attr attributes = {
      .send_cq = path->events_.queue().get(),
      .recv_cq = path->events_.queue().get(),
      .cap = {.max_send_wr = static_cast<uint32_t>(limits.depth + 1),
              .max_recv_wr = static_cast<uint32_t>(receive_depth),
              .max_send_sge = pieces_of(info.tx_attr->iov_limit),
              .max_recv_sge = pieces_of(info.rx_attr->iov_limit),
              .max_inline_data = copies ? 0 : static_cast<uint32_t>(limits.inline_size)},
      .qp_type = IBV_QPT_RC,
  };
  const Result<ibv_qp*> queue_pair = connection.enable(attributes, *bindings.events, path->events_);
  if (!queue_pair) {
    bindings.detach(domain, *path);
    return fail(queue_pair.error());
  }
  path->queue_pair_ = *queue_pair;
  path->receives_.open(*queue_pair);
  domain.exit_hooks().push_back(*path);
  return path;
}

Path::~Path() {
  if (queue_pair_ == nullptr) return;
  connection_.release();
  bindings_.detach(domain_, *this);
}

Result<> Path::open_for_sending() {
  switch (connection_.state()) {
    case Connection::State::kEstablished:
      if (closing_) return refuse(FI_ENOTCONN, "the endpoint is shutting down");
      sends_.open(queue_pair_);
      return {};
    case Connection::State::kResolving:
    case Connection::State::kRequesting:
    case Connection::State::kAccepting:
      return would_block();
    case Connection::State::kEnded:
      return refuse(FI_ENOTCONN, "%s", connection_.cause().sentence().c_str());
    default:
      return refuse(FI_ENOTCONN, "the endpoint isn't connected");
  }
}

Result<> Path::send(const Transfer& transfer) {
  if (sends_.is_full() || events_.has_mail()) progress();
  if (!sends_.is_open()) WEFT_TRY(open_for_sending());
  if (sends_.is_full()) return would_block();
  const bool may_wait = WEFT_TRY(sends_.append(transfer));
  if (may_wait) {
    bindings_.lock.wake_group();  // In case what follows is only a receive, and then a sleep.
  } else {
    post_chain();
  }
  return {};
}

Result<> Path::receive(const Transfer& transfer) {
  if (receives_.is_full() || events_.has_mail()) progress();
  if (ended_) {
    // An application that reposts can't know that the peer has just left, so this is no refusal.
    Pending{transfer.context, transfer.flags, transfer.counter}.fail(bindings_.receive_queue.get(),
                                                                     leftover_error());
    return {};
  }
  if (receives_.is_full()) return would_block();
  return receives_.post(transfer);
}

void Path::post_chain() {
  if (const int status = sends_.post_chain(); status != 0) on_refused_send(status);
}

// The call has been accepted, and what follows it must not arrive without it.
void Path::on_refused_send(int status) noexcept {
  const Error error = call_failed(FI_WEFT_E_POST_SEND, std::abs(status)).error();
  sends_.withdraw(error);
  end(error);
}

void Path::on_refused_receive(int status) noexcept {
  receives_.withdraw(call_failed(FI_WEFT_E_POST_RECV, std::abs(status)).error());
}

// The common cases make no call after the poll, which spares saving registers.
void Path::progress() noexcept {
  if (events_.has_mail() || sends_.has_chain()) [[unlikely]]
    return attend();
  const int count = poll();
  if (count <= 0) {
    if (count < 0) [[unlikely]]
      continue_progress(0, count);
    return;
  }
  const ibv_wc* next = completions_.data();
  int left = count;
  do {
    if (next->status != IBV_WC_SUCCESS ||
        !(next->wr_id == kReceiveId ? receives_.try_deliver(*next)
                                    : sends_.try_retire(next->wr_id))) [[unlikely]] {
      const auto first = static_cast<int>(next - completions_.data());
      return continue_progress(first, first + left);
    }
    ++next;
  } while (--left != 0);
}

void Path::continue_progress(int first, int count) noexcept {
  if (const Error error = handle_completions(first, count)) end(error);
}

Error Path::handle_completions(int first, int count) {
  Error failure;
  for (; count >= 0; first = 0, count = poll()) {
    for (int i = first; i < count; ++i) {
      const ibv_wc& completion = completions_[i];
      const Error error =
          completion.status == IBV_WC_SUCCESS ? Error() : verbs::completion_error(completion);
      if (!failure) failure = error;
      if (completion.wr_id == kReceiveId) {
        receives_.on_completion(completion, error);
      } else {
        sends_.on_completion(completion.wr_id, error);
      }
    }
    if (count < kPollBatch) return failure;
  }
  return call_failed(FI_WEFT_E_POLL_CQ, EIO).error();
}

// The only mail is the connection's end. It is never taken, and so keeps progress() off the CQ.
void Path::attend() noexcept {
  flush();
  if (events_.has_mail()) return end({});
  continue_progress(0, poll());
}

bool Path::arm() noexcept {
  if (const Result<> armed = events_.arm(); !armed) end(armed.error());
  attend();  // Unlike progress(), this always empties the CQ.
  return true;
}

Error Path::leftover_error() const {
  return is_device_lost(connection_.cause()) ? connection_.cause() : Error(FI_WEFT_E_FLUSHED);
}

void Path::end(Error cause) noexcept {
  if (ended_) return;
  ended_ = true;
  if (sends_.has_chain()) post_chain();
  connection_.end(cause);
  sends_.close();
  receives_.close();

  // What succeeded before the end is still in the CQ, and the rest follows as flushed.
  const bool flushes = !is_device_lost(connection_.cause());
  if (flushes) {
    // Soft-RoCE leaves a receive that was posted in the error state until it enters that again.
    ibv_qp_attr attributes = {.qp_state = IBV_QPS_ERR};
    ibv_modify_qp(queue_pair_, &attributes, IBV_QP_STATE);
    (void)sends_.post_marker();
  }
  for (const Milliseconds deadline = now() + kFlushTime;; sched_yield()) {
    const bool lost = is_device_lost(handle_completions(0, poll())) || !flushes;
    if (lost || (receives_.is_empty() && !sends_.awaits_marker()) || now() >= deadline) break;
  }
  connection_.release();
  sends_.fail_all(leftover_error());
  receives_.fail_all(leftover_error());
}

void Path::silence() {
  sends_.silence();
  receives_.silence();
}

// A posted request can't be taken back, and its buffer may be on a stack that exit() now uses.
// Without its region, the request ends the connection when the device comes to it.
void Path::release_buffers() {
  silence();
  if (!sends_.holds_inject() && !sends_.has_chain()) return end(Error(FI_WEFT_E_PEER_CLOSED));
  if (!receives_.is_empty()) domain_.regions().revoke(FI_RECV);
  if (sends_.holds_buffer()) domain_.regions().revoke(UINT64_MAX);
}

void Path::drain(Domain::Guard& guard, Milliseconds limit) {
  progress();
  closing_ = true;
  sends_.close();
  if (sends_.holds_inject()) deliver_injects(guard, std::min(limit, domain_.settings().linger));
  end(Error(FI_WEFT_E_PEER_CLOSED));
}

void Path::deliver_injects(Domain::Guard& guard, Milliseconds limit) {
  if (!sends_.post_marker()) return;
  const Address peer = connection_.peer_address();
  const auto awaited = [&](Milliseconds waited) -> std::optional<Address> {
    if (!sends_.holds_inject()) return std::nullopt;
    if (waited >= kStandoffTime) discard_arrivals();
    return peer;
  };
  if (linger(domain_, guard, *this, limit, awaited)) return;
  WEFT_WARN("%s has not taken every injected message within %s", peer.text().c_str(),
            limit == domain_.settings().linger ? "FI_WEFT_LINGER" : "FI_WEFT_PEER_TIMEOUT");
}

void Path::discard_arrivals() {
  if (!receives_.is_empty()) return;
  if (sink_ == nullptr && sinks_.grow(1)) sink_ = sinks_.take();
  if (sink_ == nullptr) return;
  (void)receives_.post_sink({reinterpret_cast<uintptr_t>(sink_->bytes), kSinkSize, sink_->key});
}

}  // namespace weft::direct
