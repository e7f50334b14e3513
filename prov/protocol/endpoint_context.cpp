// A context's bindings, and finding and naming its peers.
#include "protocol/endpoint_context.hpp"

#include <cinttypes>

#include "protocol/thresholds.hpp"
#include "transport/limits.hpp"

namespace weft::protocol {

EndpointContext::EndpointContext(std::shared_ptr<Worker> worker, transport::LaneFactory& lanes,
                                 const Plan& plan)
    : peer_mask_(plan.addresses != nullptr ? UINT64_MAX : 0),
      longest_send_(std::min(plan.message_size, least_eager_limit(worker->settings()))),
      longest_inject_(std::min(plan.inject_size, longest_send_)),
      worker_(std::move(worker)),
      lanes_(lanes),
      plan_(plan) {}

// If this throws, the destructor undoes as much as has been done.
void EndpointContext::start() {
  worker_->add(*this);
  if (plan_.addresses != nullptr) {
    plan_.addresses->add_observer(*this);
  } else {
    route(0, 0);  // So that add() needs no memory.
  }
  worker_->domain().exit_hooks().push_back(*this);
  lanes_.set_accepting(true);
}

EndpointContext::~EndpointContext() {
  detach(kBothSides);
  if (plan_.addresses != nullptr) plan_.addresses->remove_observer(*this);
  worker_->remove(*this);
}

// ---- Bindings

Result<> EndpointContext::attach(const Bindings& bindings, uint64_t sides) {
  WEFT_TRY(bindings.attach(worker_->domain(), *worker_));
  if ((sides & FI_SEND) != 0) transmit_ = &bindings;
  if ((sides & FI_RECV) != 0) receive_ = &bindings;
  cache_bindings();
  return {};
}

void EndpointContext::detach(uint64_t sides) {
  const auto release = [&](const Bindings*& side) {
    const Bindings* old = std::exchange(side, &unbound_);
    if (old != &unbound_ && old != transmit_ && old != receive_)
      old->detach(worker_->domain(), *worker_);
  };
  if ((sides & FI_SEND) != 0) release(transmit_);
  if ((sides & FI_RECV) != 0) release(receive_);
  cache_bindings();
}

void EndpointContext::cache_bindings() {
  send_counter_ = transmit_->sends.get();
  transmit_queue_ = transmit_->transmit_queue.get();
  receive_queue_ = receive_->receive_queue.get();
  for (Peer& peer : peers_)
    name(peer, peer.source() == kUnknownSource ? FI_ADDR_NOTAVAIL : peer.source());
}

// ---- Finding peers

[[gnu::noinline]] Result<Peer*> EndpointContext::find_peer(const Transfer& transfer) {
  if (const Error failure = worker_->interface().failure()) return fail(failure);
  if (plan_.addresses == nullptr) {
    if (disconnection_) return refuse(FI_ENOTCONN, "%s", disconnection_.sentence().c_str());
    return refuse(FI_ENOTCONN, "the endpoint has neither connected nor accepted");
  }

  const fi_addr_t index = transfer.peer & plan_.addresses->index_mask();
  const unsigned peer_context = plan_.addresses->context_of(transfer.peer);
  if (peer_context < routes_.size() && index < routes_[peer_context].size() &&
      routes_[peer_context][index] != nullptr) {
    return &peer_of(*routes_[peer_context][index]);
  }
  if (!plan_.addresses->at(index))
    return invalid("the address %#" PRIx64 " is not in the AV", transfer.peer);
  if (peer_context >= transport::kContextLimit)
    return invalid("no endpoint has a receive context %u", peer_context);

  const bool is_refusable = (transfer.flags & kInjectCall) != 0 ||
                            ((transfer.flags & FI_COMPLETION) == 0 && transfer.counter == nullptr);
  transport::Lane* lane = WEFT_TRY(find_or_connect(
      static_cast<Source>(index), static_cast<uint8_t>(peer_context), is_refusable));
  // Another process may have put it in a named AV, and we may not have heard.
  if (peer_of(*lane).source() != index) rename(lane->address(), index);
  route(peer_context, index) = lane;
  return &peer_of(*lane);
}

Result<transport::Lane*> EndpointContext::find_or_connect(Source index, uint8_t peer_context,
                                                          bool is_refusable) {
  const Address address = plan_.addresses->at(index);
  const Address& own = lanes_.address();
  if (address.family() != own.family()) {
    return invalid("%s and this endpoint's %s are of different families", address.text().c_str(),
                   own.text().c_str());
  }
  transport::Lane* lane = lanes_.find(address, peer_context);
  if (lane == nullptr && !worker_->interface().failure()) {
    const auto gone = gone_.find(index);
    if (gone != gone_.end() && gone->second.refusal && is_refusable)
      return fail(std::exchange(gone->second.refusal, {}));
    using enum transport::LaneFactory::Patience;
    lane =
        &lanes_.connect(address, peer_context, gone != gone_.end() ? kOneAttempt : kUntilTimeout);
  }
  if (const Error failure = worker_->interface().failure()) return fail(failure);
  return lane;
}

transport::Lane*& EndpointContext::route(size_t peer_context, size_t index) {
  if (peer_context >= routes_.size()) routes_.resize(peer_context + 1);
  std::vector<transport::Lane*>& routes = routes_[peer_context];
  if (index >= routes.size()) routes.resize(index + 1);
  first_routes_ = routes_[0];
  return routes[index];
}

void EndpointContext::unroute(const Peer& peer) {
  const size_t index = plan_.addresses != nullptr ? peer.source() : 0;
  if (peer.lane().peer_context() >= routes_.size()) return;
  std::vector<transport::Lane*>& routes = routes_[peer.lane().peer_context()];
  if (index < routes.size() && routes[index] == &peer.lane()) routes[index] = nullptr;
}

Result<> EndpointContext::retry_later() {
  worker_->progress();
  return would_block();
}

Result<> EndpointContext::check_unconnected() const {
  if (peers_.empty() && !disconnection_) return {};
  return refuse(FI_EISCONN, "an endpoint connects only once");
}

// The peer owns itself, until its lane is disposable or drop_peers() comes.
void EndpointContext::adopt(std::unique_ptr<transport::Lane> lane) {
  new Peer(*this, std::move(lane));
}

void EndpointContext::add(Peer& peer) {
  peers_.insert(peer);
  if (plan_.addresses == nullptr && !peer.lane().is_echo()) route(0, 0) = &peer.lane();
  name(peer, plan_.addresses != nullptr ? plan_.addresses->find(peer.address()) : FI_ADDR_NOTAVAIL);
}

void EndpointContext::on_connected(const Peer& peer) {
  // An echo's end is not noted either, and its news may come after that of the peer's own lane.
  if (!peer.lane().is_echo()) gone_.erase(peer.source());
  has_reported_outage_ = false;
}

// ---- Names

void EndpointContext::name(Peer& peer, fi_addr_t index) {
  const bool known = index != FI_ADDR_NOTAVAIL;
  const bool plain = !receive_->receives && (known || (plan_.capabilities & FI_SOURCE_ERR) == 0);
  const bool reported = known && (plan_.capabilities & FI_SOURCE) != 0;
  peer.set_source(known ? static_cast<Source>(index) : kUnknownSource,
                  reported ? plan_.addresses->source_of(index) : FI_ADDR_NOTAVAIL,
                  plain ? receive_queue_ : nullptr);
}

void EndpointContext::rename(const Address& address, fi_addr_t index) {
  bool has_unexpected = false;
  for (auto [next, end] = peers_.equal_range(address); next != end; ++next) {
    unroute(*next);
    name(*next, index);
    has_unexpected |= next->unexpected() != 0;
  }
  if (!has_unexpected) return;
  worker_->receives().relabel();
  // A match may have given a lane work, while every thread that drives it is asleep.
  worker_->interface().want_tick();
}

void EndpointContext::on_insert(fi_addr_t index, const Address& address) noexcept {
  rename(address, index);
}

void EndpointContext::on_remove(fi_addr_t index, const Address& address) noexcept {
  rename(address, FI_ADDR_NOTAVAIL);
  gone_.erase(static_cast<Source>(index));
}

// ---- Reports

void EndpointContext::report_remote(const Peer& peer, uint64_t kind, uint64_t length,
                                    uint32_t data) const {
  if (receive_queue_ == nullptr) return;
  receive_queue_->push({.flags = kind | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
                        .length = length,
                        .data = data,
                        .source = peer.reported_source()});
}

void EndpointContext::report_event(Error error, uint64_t data) const {
  if (plan_.events != nullptr) plan_.events->post_error(*plan_.source, error, data);
}

void EndpointContext::on_rail(uint8_t rail, bool works, bool has_been_used) const {
  if (plan_.events == nullptr || closing_sides_ == kBothSides) return;
  // A MSG endpoint's EQ may be read by a loop that expects nothing but connection events.
  if (plan_.addresses == nullptr && !has_been_used) return;
  plan_.events->post(FI_NOTIFY, *plan_.source, plan_.source->context,
                     (works ? FI_WEFT_RAIL_UP : FI_WEFT_RAIL_DOWN) | rail);
}

fi_weft_statistics EndpointContext::read_statistics() const {
  worker_->interface().update_statistics();
  fi_weft_statistics statistics = statistics_;
  const auto add = [](fi_weft_traffic& total, const fi_weft_traffic& part) {
    total = {total.messages + part.messages, total.bytes + part.bytes};
  };
  add(statistics.sent_inline, short_inline_sends_);
  add(statistics.sent_buffered, short_buffered_sends_);
  add(statistics.sent_inline, short_local_sends_);
  add(statistics.shm_sent, short_local_sends_);
  statistics.rails[0].bytes += short_inline_sends_.bytes + short_buffered_sends_.bytes;
  statistics.unmatched_peak = worker_->receives().peak_messages();
  statistics.unmatched_bytes_peak = worker_->receives().peak_bytes();
  statistics.cache_hits = worker_->domain().caches().hits();
  statistics.cache_misses = worker_->domain().caches().misses();
  // A context that sends to itself has a peer for each end of that lane.
  for (const Peer& peer : peers_) {
    if (peer.state() >= Peer::State::kEnding || peer.lane().is_echo()) continue;
    ++statistics.sessions;
    if (peer.lane().is_local()) ++statistics.shm_sessions;
  }
  return statistics;
}

}  // namespace weft::protocol
