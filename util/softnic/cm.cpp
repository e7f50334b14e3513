// The life of an id, and the routing of messages to ids and of events to channels.
#include "cm.hpp"

#include <algorithm>
#include <utility>

#include "context.hpp"
#include "faults.hpp"

namespace softnic {

Id::Id(rdma_event_channel* events, void* user_context, rdma_port_space space)
    : rdma_cm_id{.channel = events,
                 .context = user_context,
                 .ps = space,
                 .qp_type = space == RDMA_PS_UDP ? IBV_QPT_UD : IBV_QPT_RC},
      device(Device::get()),
      handle(++device.cm().last_handle) {
  if (events == nullptr) {
    own_channel_ = std::make_unique<CmChannel>();
    channel = own_channel_.get();
  }
  device.cm().ids[handle] = this;
}

/// Tells the peer that this side is gone, in whatever way its state calls for.
void Id::hang_up() {
  if (is_iwarp()) fail_stream_qp();
  local = {};
  switch (state_) {
    case State::kConnecting:
      send(Message::Kind::kReject, kRejectTimeout);
      break;
    case State::kReplied:
    case State::kRequested:
    case State::kAccepted:
      send(Message::Kind::kReject, kRejectByConsumer);
      break;
    case State::kConnected:
      send(Message::Kind::kDisconnect);
      break;
    case State::kDisconnectReceived:
      send(Message::Kind::kDisconnectReply);
      break;
    default:
      break;
  }
  enter(State::kClosed);
}

void Id::retire() {
  ConnectionManager& cm = device.cm();
  if (cm.ids.erase(handle) == 0) return;
  hang_up();
  cm.listeners.erase(this);
  cm.ports.extract(counted_port_);
  release_ports();

  if (channel == nullptr) return;  // It was made for a request that nobody read.
  auto unread = events().events.withdraw([&](const auto& each) { return each->owner == this; });
  std::ranges::move(delayed_, std::back_inserter(unread));
  delayed_.clear();
  for (const auto& each : unread) {
    if (each->id == this) continue;
    const std::unique_ptr<Id> unseen(static_cast<Id*>(each->id));
    unseen->retire();
  }
}

void Id::migrate(rdma_event_channel* target) {
  require(target != nullptr || !synchronous());
  auto fresh = target == nullptr ? std::make_unique<CmChannel>() : nullptr;
  if (fresh) target = fresh.get();
  auto unread = events().events.withdraw([&](const auto& each) { return each->owner == this; });
  channel = target;
  own_channel_ = std::move(fresh);
  for (auto& each : unread) events().events.push(std::move(each));
}

std::unique_ptr<CmEvent> Id::new_event(rdma_cm_event_type type, int status, const Offer& offer) {
  auto made = std::make_unique<CmEvent>(
      CmEvent{{.id = this, .event = type, .status = status}, this, offer});
  const void* data = offer.private_data_size != 0 ? made->offer.private_data.data() : nullptr;
  if (datagram()) {
    made->param.ud = {.private_data = data,
                      .private_data_len = offer.private_data_size,
                      .ah_attr = route_to_port(remote_nic_),
                      .qp_num = offer.qp_number,
                      .qkey = RDMA_UDP_QKEY};
  } else if (is_iwarp()) {
    made->param.conn = {.private_data = data,
                        .private_data_len = offer.private_data_size,
                        .responder_resources = offer.initiator_depth,
                        .initiator_depth = offer.responder_resources};
  } else {
    // What the peer may initiate, this side must respond to.
    made->param.conn = {.private_data = data,
                        .private_data_len = offer.private_data_size,
                        .responder_resources = offer.initiator_depth,
                        .initiator_depth = offer.responder_resources,
                        .flow_control = offer.flow_control,
                        .retry_count = offer.retry_count,
                        .rnr_retry_count = offer.rnr_retry_count,
                        .srq = offer.srq,
                        .qp_num = offer.qp_number};
  }
  return made;
}

void Id::report(rdma_cm_event_type type, int status, const Offer& offer) {
  report(new_event(type, status, offer));
}

void Id::report(std::unique_ptr<CmEvent> news) {
  if (muted_) return;
  // The program knows a reply as ESTABLISHED, unless it manages the queue pair itself.
  const bool establishes = news->event == RDMA_CM_EVENT_CONNECT_RESPONSE && qp != nullptr;
  if (news->id == this && drops_event(establishes ? RDMA_CM_EVENT_ESTABLISHED : news->event))
    return;
  if (settings.cm_delay == 0 && delayed_.empty()) return events().events.push(std::move(news));
  delayed_.push_back(std::move(news));
  device.cm().later(*this, random_delay(settings.cm_delay), &Id::release_delayed);
}

/// Releases the oldest, whichever timer ran out, so that an id's events keep their order.
void Id::release_delayed() {
  if (delayed_.empty()) return;  // Leaving a group has withdrawn its event.
  events().events.push(std::move(delayed_.front()));
  delayed_.pop_front();
}

void Id::reveal(const Id& listener) {
  context = listener.context;
  channel = listener.channel;
  if (listener.synchronous()) migrate(nullptr);
}

void Id::learn_of_death() {
  ConnectionManager& cm = device.cm();
  if (ConnectionManager::is_cut(nic_, *peer_, remote_nic_)) {
    // Its kernel said goodbye only once, but refuses a request whenever that gets through.
    const Microseconds delay = std::max<Microseconds>(settings.cm_retransmit, 1);
    if (connecting()) cm.later(*this, delay, &Id::learn_of_death);
  } else if (settings.nics[nic_].port_down) {
    cm.hold([&cm, number = handle] {
      if (cm.ids.contains(number)) cm.ids.at(number)->learn_of_death();
    });
  } else {
    handle_death();
  }
}

void Id::handle_removal(Nic nic) {
  if (verbs == nullptr || nic != nic_) return;
  device.cm().listeners.erase(this);
  hang_up();
  report(RDMA_CM_EVENT_DEVICE_REMOVAL);
}

void ConnectionManager::later(const Id& id, Microseconds delay, std::function<void(Id&)> action) {
  device_.schedule(now() + delay, [this, handle = id.handle, action = std::move(action)] {
    if (const auto found = ids.find(handle); found != ids.end()) action(*found->second);
  });
}

bool ConnectionManager::is_cut(Nic own, const Peer& peer, Nic remote) {
  const Arena* theirs = peer.arena;
  return settings.nics[own].silent() || (theirs != nullptr && theirs->nics[remote].cut);
}

void ConnectionManager::send(const PeerRef& peer, Message message) {
  message.deadline = now() + settings.cm_timeout;
  if (settings.nics[message.from_nic].port_down) {
    hold([=, this] { send(peer, message); });
  } else if (message.kind == Message::Kind::kReady && loses(Loss::kReady)) {
    retransmit(peer, message);
  } else {
    transmit(peer, message);
  }
}

void ConnectionManager::transmit(const PeerRef& peer, const Message& message) {
  if (is_cut(message.from_nic, *peer, message.to_nic)) return retransmit(peer, message, true);
  if (settings.nics[message.from_nic].port_down || loses_cm_message()) {
    return retransmit(peer, message);
  }
  device_.fabric().send(*peer, message);
}

/// Stands for either end's retransmission: a lost answer is repeated when its question is. Nothing
/// repeats the last words of an id that is destroyed or gives up, so a cut loses those for good.
void ConnectionManager::retransmit(const PeerRef& peer, const Message& message, bool cut) {
  const Microseconds when = now() + std::max<Microseconds>(settings.cm_retransmit, 1);
  if (when >= message.deadline) return;
  if (cut && message.kind == Message::Kind::kReject && message.status == kRejectTimeout) return;
  device_.schedule(when, [=, this] {
    const auto sender = ids.find(message.source);
    if (cut && message.kind == Message::Kind::kDisconnect && sender == ids.end()) return;
    const bool wanted = sender != ids.end() && sender->second->connecting();
    if (wanted || message.kind != Message::Kind::kRequest) transmit(peer, message);
  });
}

void ConnectionManager::resume() {
  for (const auto& action : std::exchange(held_, {})) action();
}

Id* ConnectionManager::addressee(const Peer& peer, const Message& message) const {
  if (message.target != 0) {
    const auto found = ids.find(message.target);
    return found != ids.end() && found->second->talks_to(peer) ? found->second : nullptr;
  }
  // The sender gave up before it learned our handle.
  for (const auto& [handle, id] : ids) {
    if (id->talks_to(peer) && id->remote_handle == message.source) return id;
  }
  return nullptr;
}

void ConnectionManager::receive(const PeerRef& peer, const Message& message) {
  if (message.returned || settings.nics[message.to_nic].silent()) {
    Message lost = message;
    lost.returned = !message.returned;
    return message.returned ? retransmit(peer, lost, true) : device_.fabric().send(*peer, lost);
  }
  if (settings.nics[message.to_nic].port_down) return hold([=, this] { receive(peer, message); });
  const auto answer = [&](Message::Kind kind, int status) {
    send(peer, {.kind = kind,
                .target = message.source,
                .status = status,
                .from_nic = message.to_nic,
                .to_nic = message.from_nic});
  };
  if (message.kind != Message::Kind::kRequest) {
    if (Id* id = addressee(*peer, message)) return id->receive(message);
    if (message.kind == Message::Kind::kDisconnect) answer(Message::Kind::kDisconnectReply, 0);
    return;
  }
  if (!is_fitted(message.to_nic)) return;
  const auto listener =
      std::ranges::find_if(listeners, [&](Id* id) { return id->listens_for(message); });
  if (listener == listeners.end() || settings.nics[message.to_nic].removed) {
    return answer(Message::Kind::kReject, kRejectNoListener);
  }
  if (peer->dead || drops_event(RDMA_CM_EVENT_CONNECT_REQUEST)) return;
  (*listener)->take_request(peer, message);
}

void ConnectionManager::handle_death(const PeerRef& peer) {
  for (const auto& [handle, id] : ids) {
    if (id->talks_to(*peer)) id->learn_of_death();
  }
}

void ConnectionManager::retire_users_of(const rdma_event_channel* channel) {
  // One at a time, as a listener takes its unread requests with it.
  const auto uses = [&](const auto& entry) { return entry.second->channel == channel; };
  for (auto user = std::ranges::find_if(ids, uses); user != ids.end();
       user = std::ranges::find_if(ids, uses)) {
    user->second->retire();
  }
}

void ConnectionManager::handle_removal(Nic nic) {
  for (const auto& [handle, id] : ids) id->handle_removal(nic);
}

bool ConnectionManager::manages(uint32_t qp_number) const {
  return std::ranges::any_of(
      ids, [&](auto& entry) { return entry.second->local.qp_number == qp_number; });
}

}  // namespace softnic
