#include "datagram/path.hpp"

#include <sched.h>

#include <algorithm>
#include <cinttypes>

#include "base/log.hpp"
#include "verbs/faults.hpp"

namespace weft::datagram {
namespace {

constexpr int kPollBatch = 16;
/// A datagram waits for no peer, so the device sends it within moments, or never.
constexpr Milliseconds kSendTime = 1000;

}  // namespace

Path::Path(const Plan& plan)
    : site_{plan.domain,        plan.bindings, plan.address,
            plan.traffic_class, plan.depth,    plan.domain.port().max_inline},
      sender_(site_),
      receiver_(site_, *this, plan.shared_inbox),
      events_(plan.bindings.events.get()),
      source_(plan.source),
      watch_(site_.thread(), *this) {}

Result<> Path::start(verbs::CmId id, bool receives) {
  ibv_context* device = site_.domain.port().context;
  WEFT_TRY(site_.events.open(device, 2 * site_.depth));
  const auto depth = static_cast<uint32_t>(site_.depth);
  ibv_qp_init_attr attributes = {
      .send_cq = site_.events.queue().get(),
      .recv_cq = site_.events.queue().get(),
      .cap = {.max_send_wr = depth,
              .max_recv_wr = depth,
              .max_send_sge = 1,
              .max_recv_sge = 1,
              .max_inline_data = static_cast<uint32_t>(site_.inline_size)},
      .qp_type = IBV_QPT_UD,
  };
  {
    const auto lock = site_.thread().lock();
    listener_ = std::move(id);
    WEFT_TRY(listener_.create_queue_pair(site_.domain.protection(), attributes));
    site_.queue_pair = listener_.queue_pair();
    listener_.set_handler(this);
    WEFT_TRY(watch_.start(device));
  }
  if (!receives) receiver_.stop();
  WEFT_TRY(receiver_.replenish());
  WEFT_TRY(listener_.listen(SOMAXCONN));
  site_.bindings.addresses->add_observer(*this);
  const Result<> attached = site_.bindings.attach(site_.domain, *this);
  if (!attached) site_.bindings.addresses->remove_observer(*this);
  is_attached_ = attached.has_value();
  if (is_attached_) site_.domain.exit_hooks().push_back(*this);
  return attached;
}

Path::~Path() {
  if (is_attached_) {
    site_.bindings.detach(site_.domain, *this);
    site_.bindings.addresses->remove_observer(*this);
  }
  const auto lock = site_.thread().lock();
  fault_ = Error(FI_WEFT_E_PEER_CLOSED);  // The watch lasts a little longer.
  listener_.reset();
}

void Path::release_buffers() {
  receiver_.stop();
  sender_.silence();
}

void Path::finish() {
  release_buffers();
  for (const Milliseconds deadline = now() + kSendTime; !sender_.is_idle() && now() < deadline;
       sched_yield())
    progress();
}

Result<> Path::send(const Transfer& transfer) {
  if (sender_.is_full() || !sender_.has_spare_buffer() || site_.events.has_mail()) progress();
  if (failure_) return fail(failure_);
  if (sender_.is_full()) return would_block();
  Result<> sent;
  if ((transfer.flags & FI_MULTICAST) == 0) {
    sent = sender_.send(transfer);
  } else if (transfer.peer < groups_.size() && groups_[transfer.peer] != nullptr) {
    sent = sender_.send(transfer, WEFT_TRY(groups_[transfer.peer]->destination()));
  } else {
    return invalid("%" PRIu64 " is no multicast group of this endpoint", transfer.peer);
  }
  if (!sent && sent.error().code() == FI_WEFT_E_WOULD_BLOCK) progress();
  return sent;
}

Result<> Path::receive(const Transfer& transfer) {
  if (receiver_.is_shared()) return DataPath::receive(transfer);
  if (failure_) return fail(failure_);
  return receiver_.inbox().receive(transfer);
}

bool Path::cancel(void* context) {
  return (!receiver_.is_shared() && receiver_.inbox().cancel(context)) || sender_.cancel(context);
}

void Path::progress() noexcept {
  if (site_.events.has_mail()) [[unlikely]]
    take_mail();
  if (failure_) return;
  if (const Error error = poll()) [[unlikely]]
    fail_endpoint(error);
}

bool Path::arm() noexcept {
  if (const Result<> armed = site_.events.arm(); !armed) fail_endpoint(armed.error());
  progress();
  return true;
}

void Path::take_mail() {
  site_.events.take_mail();
  Error fault;
  {
    const auto lock = site_.thread().lock();
    fault = fault_;
  }
  if (fault) return fail_endpoint(fault);
  try {
    sender_.on_mail();
  } catch (const std::bad_alloc&) {
    fail_endpoint(Error(FI_WEFT_E_NO_MEMORY));
  }
}

Error Path::poll() {
  ibv_wc completions[kPollBatch];
  Error first;
  bool has_received = false;
  for (int count = kPollBatch; count == kPollBatch;) {
    count = site_.events.queue().poll(completions, kPollBatch);
    if (count < 0) return call_failed(FI_WEFT_E_POLL_CQ, EIO).error();
    for (const ibv_wc& completion : std::span(completions, static_cast<size_t>(count))) {
      const Error error =
          completion.status == IBV_WC_SUCCESS ? Error() : verbs::completion_error(completion);
      if (!first) first = error;
      if (completion.wr_id == kSendId) {
        sender_.on_completion(error);
      } else {
        receiver_.on_completion(completion);
        has_received = true;
      }
    }
  }
  // Only now, so that a flood can't keep the caller here.
  if (has_received && !first) (void)receiver_.replenish();
  return first;
}

// Whatever weft posts is valid, so any failure is the queue pair's or the device's.
void Path::fail_endpoint(Error error) {
  if (failure_) return;
  report_fault(error);
  failure_ = error;
  receiver_.stop();
  sender_.fail_all(error);
  if (!receiver_.is_shared()) receiver_.inbox().fail_all(error);
}

void Path::report_fault(Error error) {
  const auto lock = site_.thread().lock();
  if (fault_) return;
  WEFT_WARN("the endpoint at %s has failed: %s", site_.address.text().c_str(),
            error.sentence().c_str());
  fault_ = error;
  site_.events.send_mail();
  if (events_ != nullptr) events_->post_error(source_, error);
}

void Path::on_request(verbs::CmId request, const verbs::CmEvent& /*event*/) {
  rdma_conn_param answer = {.qp_num = site_.queue_pair->qp_num};
  (void)check_errno(FI_WEFT_E_ACCEPT, rdma_accept(request.get(), &answer));
}

void Path::on_cm_event(const verbs::CmEvent& event) { report_fault(event.error()); }

void Path::on_device_event(const verbs::DeviceEvent& event) {
  const bool is_ours =
      (event.type == IBV_EVENT_QP_FATAL && event.element == site_.queue_pair) ||
      (event.type == IBV_EVENT_CQ_ERR && event.element == site_.events.queue().get());
  if (is_ours || event.type == IBV_EVENT_DEVICE_FATAL)
    report_fault(verbs::device_error(event.type));
}

Result<fi_addr_t> Path::join(const Address& group, uint64_t directions, ::fid& source) {
  if (events_ == nullptr) return refuse(FI_ENOEQ, "joining a multicast group needs an EQ");
  // A queue pair is attached to a group once, however often it is asked to be.
  const auto is_same = [&](const auto& member) {
    return member != nullptr && member->group().with_port(0) == group.with_port(0);
  };
  if (std::ranges::any_of(groups_, is_same))
    return refuse(FI_EADDRINUSE, "the endpoint is in the group %s already", group.text().c_str());
  auto slot = std::ranges::find(groups_, nullptr, &std::unique_ptr<Membership>::get);
  if (slot == groups_.end()) slot = groups_.emplace(slot);
  auto member = std::make_unique<Membership>(site_, *events_, source, group, directions);
  WEFT_TRY(member->join());
  *slot = std::move(member);
  return static_cast<fi_addr_t>(slot - groups_.begin());
}

void Path::leave(fi_addr_t group) { groups_[group] = nullptr; }

}  // namespace weft::datagram
