#include "engine/line.hpp"

#include <algorithm>
#include <new>

#include "base/log.hpp"
#include "base/random.hpp"
#include "engine/switchboard.hpp"
#include "object/domain.hpp"

namespace weft::engine {
namespace {

// Between attempts. It doubles, so a peer that starts late is found soon, and cheaply.
constexpr Milliseconds kFirstPause = 2;
constexpr Milliseconds kLongestPause = 250;
/// After losing a tie-break: the winner's request is on its way, and ends the pause.
constexpr Milliseconds kCrossedPause = 50;

}  // namespace

Line::Line(Terminal& terminal, Session& session, const LineKey& key)
    : terminal_(terminal),
      session_(session),
      key_(key),
      incarnation_(random_number() | 1),
      timer_(verbs::Timer::calling<&Line::on_timer>(
          terminal.switchboard->domain().fabric().events(), *this)) {
  // A connection is filed once the peer has said where it listens.
  if (terminal.observer == nullptr) terminal.switchboard->add(*this);
  terminal.mailbox->post(*this);
}

// ---- Calling

void Line::dial(Patience patience) {
  if (state_ != State::kIdle) return;
  patience_ = patience;
  deadline_ = now() + terminal_.switchboard->domain().settings().peer_timeout;
  pause_ = kFirstPause;
  last_error_ = Error(FI_WEFT_E_UNREACHABLE);
  attempt();
}

void Line::introduce(std::vector<std::byte> application_data) {
  introduction_ = std::move(application_data);
  introducing_ = true;
  dial(Patience::kOneAttempt);
}

void Line::attempt() {
  state_ = State::kResolving;
  timer_.start(deadline_ - now());
  if (const Result<> started = start_attempt(); !started) on_attempt_failed(started.error());
}

Result<> Line::start_attempt() {
  attempt_.reset(new (std::nothrow) Link(*this));
  if (attempt_ == nullptr) return fail(FI_WEFT_E_NO_MEMORY);
  const Switchboard& switchboard = *terminal_.switchboard;
  attempt_->id =
      WEFT_TRY(verbs::CmId::create(switchboard.domain().fabric().events(), attempt_.get()));
  return attempt_->id.resolve_address(switchboard.address().with_port(0),
                                      key_.peer.in_zone_of(switchboard.address()));
}

void Line::on_event(Link& link, const verbs::CmEvent& event) {
  if (&link == live_) {
    if (event.type != RDMA_CM_EVENT_ESTABLISHED) return on_link_lost(event.error());
    if (!link.established) on_established({});
  } else if (event.type == RDMA_CM_EVENT_REJECTED) {
    on_rejected(event);
  } else if (const Result<> advanced = advance_attempt(event); !advanced) {
    on_attempt_failed(advanced.error());
  }
}

Result<> Line::advance_attempt(const verbs::CmEvent& event) {
  verbs::CmId& id = attempt_->id;
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      WEFT_TRY(id.set_traffic_class(terminal_.switchboard->traffic_class()));
      return id.resolve_route();
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      WEFT_TRY(create_queue_pair(id, *attempt_));
      state_ = State::kRequesting;
      ++epoch_;
      // A passive endpoint answers when its application does, which rdma_cm bounds by itself.
      if (introducing_) timer_.stop();
      return id.connect(terminal_.switchboard->domain().port(), own_hello(introduction_).bytes());
    case RDMA_CM_EVENT_ESTABLISHED: {
      const Hello hello = WEFT_TRY(parse_hello(event.private_data));
      if (introducing_ != (hello.role == Role::kIntroduction))
        return fail(FI_WEFT_E_PROTOCOL_MISMATCH);
      if (!is_resumed_by(hello)) return fail(FI_WEFT_E_PEER_RESTARTED);
      learn(hello);
      hand_over(std::move(attempt_));
      on_established(hello.application_data);
      return {};
    }
    default:
      return fail(event.error());
  }
}

void Line::on_rejected(const verbs::CmEvent& event) {
  const Error error = event.error();
  // A listener that closes rejects the requests that it hasn't read, without a word.
  const bool wordless =
      std::ranges::all_of(event.private_data, [](std::byte byte) { return byte == std::byte{}; });
  if (error.code() != FI_WEFT_E_REJECTED || wordless) return on_attempt_failed(error);

  const Result<Rejection> rejection = parse_rejection(event.private_data);
  if (!rejection) return on_attempt_failed(rejection.error());
  if (rejection->refusal == Refusal::kApplication)
    return end(rejection->error(), rejection->application_data);
  if (rejection->refusal == Refusal::kCrossed) pause_ = std::max(pause_, kCrossedPause);
  on_attempt_failed(rejection->error(), rejection->refusal >= Refusal::kCrossed);
}

void Line::on_attempt_failed(Error error, bool peer_is_there) {
  attempt_.reset();
  last_error_ = error;
  if (introducing_ || (!peer_is_there && is_final(error))) return end(error);
  state_ = State::kPausing;
  timer_.start(std::min(pause_, deadline_ - now()));
  pause_ = std::min(pause_ * 2, kLongestPause);
}

bool Line::is_final(Error error) const {
  switch (error.code()) {
    case FI_WEFT_E_NO_LISTENER:
      return peer_incarnation_ != 0 || patience_ == Patience::kOneAttempt;
    case FI_WEFT_E_PEER_RESTARTED:
    case FI_WEFT_E_PROTOCOL_MISMATCH:
    case FI_WEFT_E_WIRE_VERSION:
    case FI_WEFT_E_MALFORMED:
    case FI_WEFT_E_NO_SUCH_CONTEXT:
    case FI_WEFT_E_DEVICE_REMOVED:
    case FI_WEFT_E_INVALID_ARGUMENT:
      return true;
    default:
      return patience_ == Patience::kOneAttempt;
  }
}

void Line::on_timer() {
  if (state_ == State::kLinked) return on_link_lost(Error(FI_WEFT_E_PEER_TIMEOUT));
  if (state_ == State::kPausing && now() < deadline_) return attempt();
  WEFT_WARN("%s wasn't reached within FI_WEFT_PEER_TIMEOUT: %s", key_.peer.text().c_str(),
            last_error_.sentence().c_str());
  end(Error(FI_WEFT_E_PEER_TIMEOUT));
}

// ---- Being called

bool Line::is_resumed_by(const Hello& hello) const {
  return (peer_incarnation_ == 0 || peer_incarnation_ == hello.incarnation) &&
         (hello.peer_incarnation == 0 || hello.peer_incarnation == incarnation_);
}

bool Line::outranks(const Hello& hello) const {
  if (state_ == State::kLinked) return static_cast<int32_t>(hello.epoch - epoch_) <= 0;
  // Both ends compare the same two numbers, so exactly one of two crossed requests survives.
  return state_ == State::kRequesting && incarnation_ > hello.incarnation;
}

void Line::answer(verbs::CmId id, const rdma_conn_param& request, const Hello& hello) {
  if (outranks(hello)) return refuse_request(std::move(id), Refusal::kCrossed);
  const bool is_new = state_ == State::kIdle && epoch_ == 0;
  const Result<> accepted = accept(id, request, hello, {});
  if (accepted) return;
  if (id) refuse_request(std::move(id), Refusal::kNotNow);
  // The engine may have queued work on it by now, so a line that we can't open must call back.
  if (is_new) dial();
}

Result<> Line::accept_introduction(verbs::CmId id, const rdma_conn_param& request,
                                   const Hello& hello, Bytes application_data) {
  introducing_ = true;
  const Result<> accepted = accept(id, request, hello, application_data);
  if (!accepted) close(accepted.error());  // The application hears of it from fi_accept.
  return accepted;
}

Result<> Line::accept(verbs::CmId& id, const rdma_conn_param& request, const Hello& hello,
                      Bytes application_data) {
  std::unique_ptr<Link> link(new (std::nothrow) Link(*this));
  if (link == nullptr) return fail(FI_WEFT_E_NO_MEMORY);
  WEFT_TRY(create_queue_pair(id, *link));
  // The old link stops before the new one starts, so that their frames can't interleave.
  if (live_ != nullptr) drop(*live_);
  attempt_.reset();
  learn(hello);
  link->id = std::move(id);
  link->id.set_handler(link.get());
  hand_over(std::move(link));

  const Domain& domain = terminal_.switchboard->domain();
  timer_.start(domain.settings().peer_timeout);
  const Result<> accepted =
      live_->id.accept(domain.port(), request, own_hello(application_data).bytes());
  if (!accepted) drop(*live_);
  return accepted;
}

// ---- Either way

Result<> Line::create_queue_pair(verbs::CmId& id, Link& link) const {
  ibv_qp_init_attr attributes = terminal_.queue_pair;
  attributes.qp_context = &link;
  return id.create_queue_pair(terminal_.switchboard->domain().protection(), attributes);
}

PrivateData Line::own_hello(Bytes application_data) const {
  return PrivateData(Hello{
      .role = introducing_ ? Role::kIntroduction : key_.peer_role,
      .rma_by_message = terminal_.terms.rma_by_message,
      .source_context = key_.context,
      .target_context = key_.peer_context,
      .port = terminal_.switchboard->address().port(),
      .buffer_size = terminal_.terms.buffer_size,
      .incarnation = incarnation_,
      .peer_incarnation = peer_incarnation_,
      .epoch = epoch_,
      .application_data = application_data,
      .negotiates = true,
  });
}

void Line::learn(const Hello& hello) {
  if (static_cast<int32_t>(hello.epoch - epoch_) > 0) epoch_ = hello.epoch;
  if (peer_incarnation_ != 0) return;
  peer_incarnation_ = hello.incarnation;
  terms_ = {hello.buffer_size, hello.rma_by_message, hello.negotiates};
  if (introducing_) {
    epoch_ = 1;
    key_.peer = key_.peer.with_port(hello.port);
    terminal_.switchboard->add(*this);
  }
}

void Line::hand_over(std::unique_ptr<Link> link) {
  state_ = State::kLinked;
  link->number = link->id.queue_pair()->qp_num;
  live_ = link.release();
  new_links_.push_back(*live_);
  terminal_.mailbox->post(*this);
}

void Line::on_established(Bytes application_data) {
  timer_.stop();
  live_->established = true;
  live_->id.shorten_not_ready_delay();
  terminal_.mailbox->post(*this);
  introduction_.clear();
  if (std::exchange(introducing_, false)) terminal_.observer->on_connected(application_data);
}

void Line::on_link_lost(Error error) {
  WEFT_INFO("the link to %s is down: %s", key_.peer.text().c_str(), error.sentence().c_str());
  if (introducing_ || error.code() == FI_WEFT_E_DEVICE_REMOVED) return end(error);
  drop(*live_);
  // An engine redials once it has read all that the link brought, which may be a goodbye. But an
  // application may wait for FI_SHUTDOWN without driving its engine.
  if (terminal_.observer != nullptr) dial();
}

void Line::drop(Link& link) {
  if (&link != live_) return;
  timer_.stop();
  state_ = State::kIdle;
  live_ = nullptr;
  link.line = nullptr;
  link.id.disconnect();
  terminal_.mailbox->post(*this);
}

void Line::close(Error reason) {
  if (live_ != nullptr) drop(*live_);
  attempt_.reset();
  timer_.stop();
  state_ = State::kEnded;
  const bool outage = terminal_.mailbox->port_is_down && reason.code() != FI_WEFT_E_PEER_CLOSED;
  ending_ = outage ? Error(FI_WEFT_E_PORT_DOWN) : reason;
  Filed::unlink();
  terminal_.mailbox->post(*this);
}

void Line::end(Error reason, Bytes rejection) {
  if (state_ == State::kEnded) return;
  close(reason);
  if (terminal_.observer == nullptr) return;
  if (introducing_) return terminal_.observer->on_refused(ending_, rejection);
  terminal_.observer->on_shutdown();
}

}  // namespace weft::engine
