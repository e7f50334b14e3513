// A station's sessions: finding, naming and reporting on them.
#include "engine/station.hpp"

#include <cinttypes>
#include <new>

#include "base/log.hpp"

namespace weft::engine {

Station::Station(std::shared_ptr<Engine> engine, Switchboard& board, const Plan& plan)
    : peer_mask_(plan.addresses != nullptr ? UINT64_MAX : 0),
      engine_(std::move(engine)),
      plan_(plan) {
  switchboard = &board;
  mailbox = &engine_->mailbox();
  observer = plan.observer;
  queue_pair = engine_->link_attributes();
  context_index = plan.context;
  terms = {
      .buffer_size = static_cast<uint32_t>(engine_->transmitter().buffers().buffer_size()),
      .rma_by_message = (plan.capabilities & FI_RMA_EVENT) != 0 ||
                        (plan.capabilities & FI_RMA) == 0 ||
                        !engine_->domain().regions().has_device_keys(),
  };
}

std::unique_ptr<Station> Station::open(std::shared_ptr<Engine> engine, Switchboard& switchboard,
                                       const Plan& plan) {
  // If these throw, the destructor undoes as much as has been done.
  auto station = std::make_unique<Station>(std::move(engine), switchboard, plan);
  station->engine_->add(*station);
  if (plan.addresses != nullptr) plan.addresses->add_observer(*station);
  station->engine_->domain().exit_hooks().push_back(*station);
  switchboard.add(*station);
  return station;
}

Station::~Station() {
  switchboard->remove(*this);
  silent_sides_ = closing_sides_ = kBothSides;
  engine_->read_mail();
  for_each_session([](Session& session) { session.abandon(Error(FI_WEFT_E_CANCELED)); });
  engine_->inbox().drop_messages(*this);
  while (!sessions_.empty()) destroy(*sessions_.begin());
  detach(kBothSides);
  if (plan_.addresses != nullptr) plan_.addresses->remove_observer(*this);
  engine_->remove(*this);
}

// ---- Bindings

Result<> Station::attach(const Bindings& bindings, uint64_t sides) {
  WEFT_TRY(bindings.attach(engine_->domain(), *engine_));
  if ((sides & FI_SEND) != 0) transmit_ = &bindings;
  if ((sides & FI_RECV) != 0) receive_ = &bindings;
  cache_bindings();
  return {};
}

void Station::detach(uint64_t sides) {
  const auto release = [&](const Bindings*& side) {
    const Bindings* old = std::exchange(side, &unbound_);
    if (old != &unbound_ && old != transmit_ && old != receive_)
      old->detach(engine_->domain(), *engine_);
  };
  if ((sides & FI_SEND) != 0) release(transmit_);
  if ((sides & FI_RECV) != 0) release(receive_);
  cache_bindings();
}

void Station::cache_bindings() {
  send_counter_ = transmit_->sends.get();
  transmit_queue_ = transmit_->transmit_queue.get();
  receive_queue_ = receive_->receive_queue.get();
  for (Session& session : sessions_)
    name(session, session.source() == kUnknownSource ? FI_ADDR_NOTAVAIL : session.source());
}

// ---- Finding sessions

Result<Session*> Station::session_for(fi_addr_t peer, bool refusable) {
  const fi_addr_t masked = peer & peer_mask_;
  if (masked < first_routes_.size() && first_routes_[masked] != nullptr)
    return first_routes_[masked];
  if (engine_->failure()) return fail(engine_->failure());
  if (plan_.addresses == nullptr) {
    if (disconnection_) return refuse(FI_ENOTCONN, "%s", disconnection_.sentence().c_str());
    return refuse(FI_ENOTCONN, "the endpoint has neither connected nor accepted");
  }

  const fi_addr_t index = peer & plan_.addresses->index_mask();
  const unsigned peer_context = plan_.addresses->context_of(peer);
  if (peer_context < routes_.size() && index < routes_[peer_context].size() &&
      routes_[peer_context][index] != nullptr) {
    return routes_[peer_context][index];
  }
  if (!plan_.addresses->at(index))
    return invalid("the address %#" PRIx64 " is not in the AV", peer);
  if (peer_context >= kContextLimit)
    return invalid("no endpoint has a receive context %u", peer_context);

  Session* session = WEFT_TRY(
      find_or_dial(static_cast<Source>(index), static_cast<uint8_t>(peer_context), refusable));
  // Another process may have put it in a named AV, and we may not have heard.
  if (session->source() != index) rename(session->address(), index);
  route(peer_context, index) = session;
  return session;
}

Session*& Station::route(size_t peer_context, size_t index) {
  if (peer_context >= routes_.size()) routes_.resize(peer_context + 1);
  std::vector<Session*>& routes = routes_[peer_context];
  if (index >= routes.size()) routes.resize(index + 1);
  first_routes_ = routes_[0];
  return routes[index];
}

Result<Session*> Station::find_or_dial(Source index, uint8_t peer_context, bool refusable) {
  const Address address = plan_.addresses->at(index);
  const Address& own = switchboard->address();
  if (address.family() != own.family()) {
    return invalid("%s and this endpoint's %s are of different families", address.text().c_str(),
                   own.text().c_str());
  }
  // While we hold the control mutex and have read the mail, we know of every session.
  const auto lock = engine_->domain().fabric().events().lock();
  engine_->read_mail();
  if (engine_->failure()) return fail(engine_->failure());
  for (auto [next, end] = sessions_.equal_range(address); next != end; ++next) {
    if (next->peer_context() == peer_context && next->takes_operations()) return &*next;
  }

  const auto gone = gone_.find(index);
  if (gone != gone_.end() && gone->second.refusal && refusable)
    return fail(std::exchange(gone->second.refusal, {}));
  const bool to_self = address == own && peer_context == context_index;
  Line& line =
      open_line({address, peer_context, context_index, to_self ? Role::kSelfCallee : Role::kPeer});
  admit(line.session());
  line.dial(gone != gone_.end() ? Line::Patience::kOneAttempt : Line::Patience::kUntilTimeout);
  return &line.session();
}

Result<> Station::connect(const Address& passive, Bytes data) {
  const auto lock = engine_->domain().fabric().events().lock();
  std::vector<std::byte> introduction(data.begin(), data.end());
  WEFT_TRY(open_connection(passive))->introduce(std::move(introduction));
  return {};
}

Result<> Station::accept(verbs::CmId id, const rdma_conn_param& request, const Hello& hello,
                         Bytes data) {
  const auto lock = engine_->domain().fabric().events().lock();
  Line& line = *WEFT_TRY(open_connection(id.peer_address().with_port(hello.port)));
  return line.accept_introduction(std::move(id), request, hello, data);
}

Result<Line*> Station::open_connection(const Address& peer) {
  if (!routes_.empty() && (!sessions_.empty() || disconnection_))
    return refuse(FI_EISCONN, "an endpoint connects only once");
  Session*& only = route(0, 0);
  only = &open_line({.peer = peer}).session();
  admit(*only);
  return &only->line();
}

// ---- The life of a session

Line& Station::open_line(const LineKey& key) { return (new Session(*this, key))->line(); }

void Station::admit(Session& session) {
  sessions_.insert(session);
  name(session,
       plan_.addresses != nullptr ? plan_.addresses->find(session.address()) : FI_ADDR_NOTAVAIL);
}

void Station::on_linked(const Session& session) {
  gone_.erase(session.source());
  outage_reported_ = false;
}

void Station::on_ending(const Session& session) {
  unroute(session);
  if (plan_.addresses == nullptr) disconnection_ = session.ending();
  if (session.source() == kUnknownSource || closing_sides_ != 0) return;
  try {
    gone_[session.source()].refusal = session.has_refused() ? session.ending() : Error();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next attempt takes longer.
  }
}

void Station::on_ended(const Session& session) {
  const Error error = session.ending();
  // Nothing more can come for the receives of a MSG endpoint that shares them with no other.
  if (closing_sides_ == 0 && plan_.addresses == nullptr && engine_.use_count() == 1 &&
      !engine_->failure())
    engine_->inbox().remove_receives(Error(FI_WEFT_E_CANCELED));
  if (closing_sides_ != 0 || plan_.addresses == nullptr || engine_->failure() ||
      error.code() == FI_WEFT_E_PEER_CLOSED)
    return;
  WEFT_WARN("%s is gone: %s", session.address().text().c_str(), error.sentence().c_str());
  if (error.code() == FI_WEFT_E_PORT_DOWN) {
    if (!std::exchange(outage_reported_, true)) report_event(error);
    return;
  }
  const auto gone = gone_.find(session.source());
  if (gone == gone_.end() || !std::exchange(gone->second.reported, true)) {
    report_event(error, session.source() == kUnknownSource ? FI_ADDR_NOTAVAIL : session.source());
  }
}

void Station::destroy(Session& session) {
  const auto lock = engine_->domain().fabric().events().lock();
  delete &session;
}

// ---- Names

void Station::name(Session& session, fi_addr_t index) {
  const bool known = index != FI_ADDR_NOTAVAIL;
  const bool plain = !receive_->receives && (known || (plan_.capabilities & FI_SOURCE_ERR) == 0);
  const bool reported = known && (plan_.capabilities & FI_SOURCE) != 0;
  session.set_source(known ? static_cast<Source>(index) : kUnknownSource,
                     reported ? plan_.addresses->source_of(index) : FI_ADDR_NOTAVAIL,
                     plain ? receive_queue_ : nullptr);
}

void Station::unroute(const Session& session) {
  const size_t index = plan_.addresses != nullptr ? session.source() : 0;
  if (session.peer_context() >= routes_.size()) return;
  std::vector<Session*>& routes = routes_[session.peer_context()];
  if (index < routes.size() && routes[index] == &session) routes[index] = nullptr;
}

void Station::rename(const Address& address, fi_addr_t index) {
  bool has_unmatched = false;
  for (auto [next, end] = sessions_.equal_range(address); next != end; ++next) {
    unroute(*next);
    name(*next, index);
    has_unmatched |= next->unmatched() != 0;
  }
  if (has_unmatched) engine_->inbox().relabel();
}

void Station::on_insert(fi_addr_t index, const Address& address) noexcept {
  rename(address, index);
}

void Station::on_remove(fi_addr_t index, const Address& address) noexcept {
  rename(address, FI_ADDR_NOTAVAIL);
  gone_.erase(static_cast<Source>(index));
}

// ---- Reports

void Station::report(const Report& report, Error error) const {
  if (!error) return report.succeed(transmit_queue_);
  if ((silent_sides_ & FI_SEND) == 0 && report.flags != 0) report.fail(transmit_queue_, error);
}

void Station::warn_of_limit(Limit limit, const Address& peer) {
  if (std::exchange(warned_of_limit_[std::to_underlying(limit)], true)) return;
  WEFT_WARN("sends to %s are refused until it posts receives: %s", peer.text().c_str(),
            limit == Limit::kOwn ? "those that wait for one have reached FI_WEFT_UNSENT_LIMIT"
                                 : "it has reached its FI_WEFT_UNMATCHED_MESSAGES");
}

void Station::report_remote(const Session& session, uint64_t kind, uint64_t length,
                            uint32_t data) const {
  if (receive_queue_ == nullptr) return;
  receive_queue_->push({.flags = kind | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
                        .length = length,
                        .data = data,
                        .source = session.reported_source()});
}

void Station::report_event(Error error, uint64_t data) const {
  if (plan_.events != nullptr && plan_.addresses != nullptr)
    plan_.events->post_error(*plan_.source, error, data);
}

fi_weft_statistics Station::statistics() const {
  fi_weft_statistics statistics = tally_;
  statistics.unmatched_peak = engine_->inbox().peak_messages();
  statistics.unmatched_bytes_peak = engine_->inbox().peak_bytes();
  statistics.cache_hits = engine_->domain().caches().hits();
  statistics.cache_misses = engine_->domain().caches().misses();
  for (const Session& session : sessions_)
    statistics.sessions += session.takes_operations() ? 1 : 0;
  return statistics;
}

}  // namespace weft::engine
