#include "engine/switchboard.hpp"

#include "base/log.hpp"
#include "object/domain.hpp"

namespace weft::engine {
namespace {

/// A whole job may call at once. The kernel makes those beyond it try again.
constexpr int kBacklog = 4096;

Role opposite(Role role) {
  if (role == Role::kSelfCallee) return Role::kSelfCaller;
  return role == Role::kSelfCaller ? Role::kSelfCallee : role;
}

}  // namespace

void refuse_request(verbs::CmId request, Refusal refusal) {
  // If this fails, destroying the id rejects the caller without the reason.
  (void)request.reject(PrivateData(Rejection{refusal}).bytes());
}

Switchboard::Switchboard(Domain& domain, size_t contexts, uint32_t traffic_class)
    : domain_(domain), traffic_class_(traffic_class), terminals_(contexts) {}

Result<> Switchboard::bind(const Address& address) {
  if (listening_) return refuse(FI_EOPBADSTATE, "the address can't change once it is in use");
  stop();
  verbs::CmId id = WEFT_TRY(verbs::CmId::create(domain_.fabric().events(), nullptr));
  WEFT_TRY(id.bind(address));
  const ibv_context* bound = id.get()->verbs;
  if (bound == nullptr || bound->device != domain_.port().context->device) {
    return refuse(FI_EADDRNOTAVAIL, "%s is not an address of %s", address.text().c_str(),
                  domain_.port().name.c_str());
  }
  adopt(std::move(id));
  return {};
}

void Switchboard::adopt(verbs::CmId id) {
  listener_ = std::move(id);
  address_ = listener_.local_address();
  listener_.set_handler(this);
}

Result<> Switchboard::listen() {
  if (listening_) return {};
  WEFT_TRY(listener_.set_traffic_class(traffic_class_));
  WEFT_TRY(listener_.listen(kBacklog));
  listening_ = true;
  return {};
}

void Switchboard::stop() {
  listener_.reset();
  if (!listening_) address_ = {};
}

void Switchboard::add(Terminal& terminal) {
  const auto lock = domain_.fabric().events().lock();
  terminals_[terminal.context_index] = &terminal;
}

void Switchboard::remove(const Terminal& terminal) {
  const auto lock = domain_.fabric().events().lock();
  terminals_[terminal.context_index] = nullptr;
}

Line* Switchboard::find(const LineKey& key) {
  const auto found = lines_.find(key);
  return found != lines_.end() ? &*found : nullptr;
}

void Switchboard::on_request(verbs::CmId request, const verbs::CmEvent& event) {
  Result<Hello> hello = parse_hello(event.private_data);
  if (hello && hello->role == Role::kIntroduction) hello = fail(FI_WEFT_E_PROTOCOL_MISMATCH);
  if (!hello) {
    WEFT_WARN("refused a connection from %s: %s", request.peer_address().text().c_str(),
              hello.error().sentence().c_str());
    return refuse_request(std::move(request), refusal_for(hello.error()));
  }
  const auto line = line_for(request.peer_address().with_port(hello->port), *hello);
  if (!line) return refuse_request(std::move(request), line.error());
  (*line)->answer(std::move(request), event.parameters.conn, *hello);
}

std::expected<Line*, Refusal> Switchboard::line_for(const Address& caller, const Hello& hello) {
  if (hello.target_context >= terminals_.size()) {
    WEFT_WARN("refused a connection from %s to receive context %u, of %zu", caller.text().c_str(),
              hello.target_context, terminals_.size());
    return std::unexpected(Refusal::kNoSuchContext);
  }
  const LineKey key = {caller, hello.source_context, hello.target_context, opposite(hello.role)};
  Line* line = find(key);
  if (line != nullptr && line->is_resumed_by(hello)) return line;
  if (hello.peer_incarnation != 0) return std::unexpected(Refusal::kNoSuchSession);

  Terminal* terminal = terminals_[hello.target_context];
  if (terminal != nullptr && terminal->observer != nullptr)
    return std::unexpected(Refusal::kMismatch);
  if (line != nullptr) line->end(Error(FI_WEFT_E_PEER_RESTARTED));
  if (terminal == nullptr || !terminal->accepting) return std::unexpected(Refusal::kNotNow);
  return &terminal->open_line(key);
}

void Switchboard::on_cm_event(const verbs::CmEvent& event) {
  if (event.type != RDMA_CM_EVENT_DEVICE_REMOVAL) return;
  for (const Terminal* terminal : terminals_) {
    if (terminal != nullptr) terminal->mailbox->post_failure(event.error());
  }
}

}  // namespace weft::engine
