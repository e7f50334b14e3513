#include "datagram/sender.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "datagram/limits.hpp"

namespace weft::datagram {
namespace {

constexpr size_t kBufferBatch = 32;

}  // namespace

Sender::Sender(Site& site)
    : site_(site),
      queue_(site.bindings.transmit_queue.get()),
      buffers_(site.domain.protection(), message_limit(site.domain.port())) {}

Result<> Sender::send(const Transfer& transfer) {
  const fi_addr_t index = transfer.peer;
  // Nothing is accepted without a completion to come before the device has it.
  const bool may_wait = (transfer.flags & FI_COMPLETION) != 0 ||
                        (transfer.counter != nullptr && (transfer.flags & kInjectCall) == 0);
  if (index >= routes_.size() || !routes_[index].lookup) [[unlikely]] {
    const Error failure =
        index < routes_.size() ? std::exchange(routes_[index].failure, {}) : Error();
    if (failure && !may_wait) return fail(failure);
    WEFT_TRY(ask(index));
  }
  Route& route = routes_[index];
  if (!route.is_asking && route.lookup->state() == Lookup::State::kStale) [[unlikely]]
    WEFT_TRY(ask(index));
  if (route.destination) [[likely]]
    return send(transfer, route.destination);

  if (!may_wait) {
    route.turned_inject_away = true;
    return would_block();
  }
  route.waiting.push_back(WEFT_TRY(copy(transfer)));
  ++waiting_;
  return {};
}

Result<> Sender::send(const Transfer& transfer, const Destination::Shared& destination) {
  Datagram datagram = WEFT_TRY(copy(transfer));
  const Result<> posted = post(datagram, destination);
  if (!posted) buffers_.give(*datagram.buffer);
  return posted;
}

Result<> Sender::ask(fi_addr_t index) {
  const Address peer = site_.bindings.addresses->at(index);
  if (!peer) return invalid("%" PRIu64 " is no entry of the address vector", index);
  if (index >= routes_.size()) routes_.resize(index + 1);
  auto lookup = std::make_unique<Lookup>(site_);
  WEFT_TRY(lookup->start(peer));
  asking_.push_back(index);
  routes_[index].lookup = std::move(lookup);
  routes_[index].is_asking = true;
  return {};
}

void Sender::on_mail() {
  std::erase_if(asking_, [this](fi_addr_t index) {
    if (routes_[index].lookup->state() == Lookup::State::kAsking) return false;
    on_answer(routes_[index]);
    return true;
  });
}

void Sender::on_answer(Route& route) {
  route.is_asking = false;
  const Result<Destination::Shared> destination = route.lookup->destination();
  if (!destination) {
    route.destination = nullptr;
    route.lookup = nullptr;
    if (std::exchange(route.turned_inject_away, false)) route.failure = destination.error();
    return fail_waiting(route, destination.error());
  }
  route.destination = *destination;
  route.turned_inject_away = false;
  for (Datagram& datagram : std::exchange(route.waiting, {})) {
    --waiting_;
    if (const Result<> posted = post(datagram, *destination); !posted)
      finish(datagram, posted.error());
  }
}

void Sender::fail_waiting(Route& route, Error error) {
  waiting_ -= route.waiting.size();
  for (const Datagram& datagram : std::exchange(route.waiting, {})) finish(datagram, error);
}

Result<Sender::Datagram> Sender::copy(const Transfer& transfer) {
  if (transfer.length > buffers_.buffer_size())
    return refuse(FI_EMSGSIZE, "a datagram has at most %zu bytes", buffers_.buffer_size());
  if (buffers_.available() == 0) {
    if (const Result<> grown = buffers_.grow(kBufferBatch); !grown) {
      if (!posted_.empty() || waiting_ != 0) return would_block();
      return memory::registration_failed(grown.error(), kBufferBatch * buffers_.buffer_size());
    }
  }
  memory::Buffer* buffer = buffers_.take();
  std::byte* end = buffer->bytes;
  for (const iovec& piece : transfer.local)
    end = std::copy_n(static_cast<const std::byte*>(piece.iov_base), piece.iov_len, end);
  return Datagram{
      .report = {transfer.context, transfer.flags & (kKindFlags | FI_MULTICAST | FI_COMPLETION),
                 transfer.counter},
      .buffer = buffer,
      .length = static_cast<uint32_t>(transfer.length),
      .data = static_cast<uint32_t>(transfer.data),
      .has_data = (transfer.flags & FI_REMOTE_CQ_DATA) != 0};
}

Result<> Sender::post(Datagram& datagram, const Destination::Shared& destination) {
  ibv_sge piece = {reinterpret_cast<uintptr_t>(datagram.buffer->bytes), datagram.length,
                   datagram.buffer->key};
  const bool is_inline = datagram.length <= site_.inline_size;
  ibv_send_wr request = {
      .wr_id = kSendId,
      .sg_list = &piece,
      .num_sge = datagram.length != 0 ? 1 : 0,
      .opcode = datagram.has_data ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND,
      .send_flags = IBV_SEND_SIGNALED | (is_inline ? unsigned{IBV_SEND_INLINE} : 0U),
  };
  request.imm_data = htonl(datagram.data);
  request.wr.ud = {destination->handle.get(), destination->queue_pair, destination->queue_key};
  datagram.destination = destination;
  posted_.push_back(datagram);
  ibv_send_wr* refused = nullptr;
  const Result<> posted =
      check_status(FI_WEFT_E_POST_SEND, ibv_post_send(site_.queue_pair, &request, &refused));
  if (!posted) posted_.pop_back();
  return posted;
}

void Sender::finish(const Datagram& datagram, Error error) {
  buffers_.give(*datagram.buffer);
  if (error) return datagram.report.fail(queue_, error);
  datagram.report.succeed(queue_);
}

void Sender::on_completion(Error error) {
  finish(posted_.front(), error);
  posted_.pop_front();
}

bool Sender::cancel(void* context) {
  for (const fi_addr_t index : asking_) {
    std::vector<Datagram>& waiting = routes_[index].waiting;
    const auto found = std::ranges::find(
        waiting, context, [](const Datagram& datagram) { return datagram.report.context; });
    if (found == waiting.end()) continue;
    finish(*found, Error(FI_WEFT_E_CANCELED));
    waiting.erase(found);
    --waiting_;
    return true;
  }
  return false;
}

void Sender::forget(fi_addr_t index) {
  if (index >= routes_.size()) return;
  fail_waiting(routes_[index], Error(FI_WEFT_E_CANCELED));
  std::erase(asking_, index);
  routes_[index] = {};
}

void Sender::fail_all(Error error) {
  while (!posted_.empty()) on_completion(error);
  for (Route& route : routes_) fail_waiting(route, error);
  routes_.clear();
  asking_.clear();
}

void Sender::silence() {
  queue_ = nullptr;
  for (Datagram& datagram : posted_) datagram.report = {};
  routes_.clear();
  asking_.clear();
  waiting_ = 0;
}

}  // namespace weft::datagram
