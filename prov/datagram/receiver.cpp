#include "datagram/receiver.hpp"

#include <arpa/inet.h>

#include <algorithm>

#include "base/check.hpp"

namespace weft::datagram {
namespace {

/// Posted even while there is no receive. The pool also grows by this many.
constexpr size_t kSpareBuffers = 128;

/// A datagram too long for its buffer would fail the queue pair, and a peer's MTU may be larger.
size_t buffer_size(const verbs::Port& port) {
  return sizeof(ibv_grh) + (size_t{128} << port.attributes.max_mtu);
}

}  // namespace

Receiver::Receiver(Site& site, Driver& driver, std::shared_ptr<Inbox> shared)
    : site_(site),
      driver_(driver),
      is_shared_(shared != nullptr),
      inbox_(is_shared_ ? std::move(shared) : std::make_shared<Inbox>(site.depth)),
      buffers_(site.domain.protection(), buffer_size(site.domain.port())),
      most_buffers_(site.depth) {
  inbox_->add(*this);
}

Result<> Receiver::replenish() noexcept {
  if (stopped_) return {};
  for (const size_t target = std::max(kSpareBuffers, inbox_->posted()); posted_ < target;
       ++posted_) {
    if (buffers_.available() == 0) {
      const size_t count = std::min(kSpareBuffers, most_buffers_ - allocated_);
      if (count == 0) break;
      if (const Result<> grown = buffers_.grow(count); !grown) {
        most_buffers_ = allocated_;
        return memory::registration_failed(grown.error(), count * buffers_.buffer_size());
      }
      allocated_ += count;
    }
    memory::Buffer* buffer = buffers_.take();
    ibv_sge piece = {reinterpret_cast<uintptr_t>(buffer->bytes),
                     static_cast<uint32_t>(buffers_.buffer_size()), buffer->key};
    ibv_recv_wr request = {
        .wr_id = reinterpret_cast<uintptr_t>(buffer), .sg_list = &piece, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    if (const int status = ibv_post_recv(site_.queue_pair, &request, &refused); status != 0) {
      buffers_.give(*buffer);
      return check_status(FI_WEFT_E_POST_RECV, status);
    }
  }
  return {};
}

void Receiver::on_completion(const ibv_wc& completion) {
  --posted_;
  auto* buffer = reinterpret_cast<memory::Buffer*>(completion.wr_id);
  if (stopped_ || completion.status != IBV_WC_SUCCESS || completion.byte_len < sizeof(ibv_grh))
    return buffers_.give(*buffer);
  try {
    inbox_->on_arrival({.receiver = this,
                        .buffer = buffer,
                        .length = static_cast<uint32_t>(completion.byte_len - sizeof(ibv_grh)),
                        .data = ntohl(completion.imm_data),
                        .has_data = (completion.wc_flags & IBV_WC_WITH_IMM) != 0});
  } catch (const std::bad_alloc&) {
    buffers_.give(*buffer);  // Dropped, as any datagram may be.
  }
}

Counter* Receiver::counter_of(const Receive& wanted) const {
  const bool has_its_own = wanted.counter != nullptr || (wanted.flags & kDetached) != 0;
  return has_its_own ? wanted.counter : site_.bindings.receives.get();
}

void Receiver::deliver(const Arrival& arrival, const Receive& wanted) {
  const std::byte* payload = arrival.buffer->bytes + sizeof(ibv_grh);
  size_t copied = 0;
  for (const iovec& piece : wanted.pieces) {
    const size_t count = std::min(piece.iov_len, arrival.length - copied);
    std::copy_n(payload + copied, count, static_cast<std::byte*>(piece.iov_base));
    copied += count;
  }
  buffers_.give(*arrival.buffer);

  const Completion completion = {
      .context = wanted.context,
      .flags = FI_MSG | FI_RECV | (arrival.has_data ? FI_REMOTE_CQ_DATA : 0),
      .length = copied,
      .data = arrival.has_data ? arrival.data : 0};
  CompletionQueue* queue = site_.bindings.receive_queue.get();
  Counter* counter = counter_of(wanted);
  if (copied < arrival.length) {
    if (queue != nullptr)
      queue->push_error(completion, Error(FI_WEFT_E_TRUNCATED), arrival.length - copied);
    if (counter != nullptr) counter->count_error();
    return;
  }
  // A shared context's receives don't know the binding of the endpoint that they end on.
  const bool is_implied =
      is_shared_ && !site_.bindings.selective_receive && (wanted.flags & kDetached) == 0;
  if (queue != nullptr && ((wanted.flags & FI_COMPLETION) != 0 || is_implied))
    queue->push(completion);
  if (counter != nullptr) counter->count();
}

void Receiver::fail(const Receive& wanted, Error error) const {
  const Report report = {wanted.context, FI_MSG | FI_RECV, counter_of(wanted)};
  report.fail(site_.bindings.receive_queue.get(), error);
}

}  // namespace weft::datagram
