#include "endpoint/passive_endpoint.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/log.hpp"
#include "direct/limits.hpp"
#include "transport/limits.hpp"
#include "verbs/naming.hpp"
#include "verbs/port.hpp"
#include "verbs/rebind.hpp"

namespace weft {
namespace {

constexpr size_t kAnsweredKept = 64;

/// Under the control mutex, of which a process has one.
constinit PassiveEndpoint* first_open = nullptr;

const char* domain_name_of(const fi_info& info) {
  return info.domain_attr != nullptr ? info.domain_attr->name : nullptr;
}

/// For an fi_info without a source: the port's own address, or else the wildcard.
Address default_address(const fi_info& info, const Settings& settings) {
  const bool any_family = info.addr_format != FI_SOCKADDR_IN && info.addr_format != FI_SOCKADDR_IN6;
  const sa_family_t family = info.addr_format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_INET;
  if (const char* name = domain_name_of(info)) {
    if (const Result<verbs::Port> port = verbs::find_port(name)) {
      const verbs::Naming naming = {*port, settings, info};
      if (const Result<Address> own = naming.own(any_family ? AF_UNSPEC : family)) return *own;
    }
  }
  const sockaddr_in6 wildcard = {.sin6_family = family};
  return *Address::from(&wildcard);
}

/// What to bind for `given`. A passive endpoint has no domain, so the wildcard stays, and listens
/// on every port. Another address that needs a port takes the fi_info's, or else the first that
/// fits.
Result<Address> listening_address(const Address& given, const fi_info& info,
                                  const Settings& settings) {
  const Address address = given.unmapped();
  const bool needs_port =
      verbs::means_this_host(address) || (address.is_link_local() && address.zone() == 0);
  if (!needs_port || address.is_wildcard()) return address;

  const std::vector<verbs::Port> ports = WEFT_TRY(verbs::usable_ports());
  const char* name = domain_name_of(info);
  const auto merit = [&](const verbs::Port& port) {
    int best = 0;
    for (const verbs::PortAddress& own : port.addresses) {
      if (verbs::names(address, own.address))
        best = std::max(best, is_admitted(settings, port, own) ? 2 : 1);
    }
    return best != 0 && name != nullptr && has_name(port, name) ? 3 : best;
  };
  const auto port = std::ranges::max_element(ports, {}, merit);
  if (port == ports.end()) return address;
  return verbs::Naming{*port, settings, info}.meaning_of(address);
}

/// libfabric frees an fi_info's parts with free().
template <typename T>
Result<> replace(T*& part, const void* bytes, size_t size) {
  void* copy = std::malloc(size);
  if (copy == nullptr) return fail(FI_WEFT_E_NO_MEMORY);
  std::free(std::exchange(part, static_cast<T*>(std::memcpy(copy, bytes, size))));
  return {};
}

}  // namespace

PassiveEndpoint::PassiveEndpoint(Fabric& fabric, OwnedInfo info, void* context)
    : fid_pep{}, fabric_(fabric), info_(std::move(info)) {
  fid.fclass = FI_CLASS_PEP;
  fid.context = context;
  const auto lock = fabric.events().lock();
  next_ = std::exchange(first_open, this);
}

Result<std::unique_ptr<PassiveEndpoint>> PassiveEndpoint::open(Fabric& fabric, const fi_info& info,
                                                               void* context) {
  const Protocol protocol = WEFT_TRY(protocol_of(info));
  OwnedInfo copy(fi_dupinfo(&info));
  if (copy == nullptr) return fail(FI_WEFT_E_NO_MEMORY);
  std::unique_ptr<PassiveEndpoint> endpoint(new PassiveEndpoint(fabric, std::move(copy), context));
  endpoint->protocol_ = protocol;
  if (info.src_addr != nullptr) {
    const Address source = WEFT_TRY(Address::from(info.src_addr, info.src_addrlen));
    WEFT_TRY(endpoint->set_name(source));
  }
  return endpoint;
}

PassiveEndpoint::~PassiveEndpoint() {
  const auto lock = fabric_->events().lock();
  PassiveEndpoint** link = &first_open;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
  for (const auto& [handle, request] : requests_) (void)request->reject({});
  requests_.clear();
  id_.reset();
  if (events_) events_->withdraw(fid);
}

Result<> PassiveEndpoint::bind(EventQueue& events, uint64_t flags) {
  const auto lock = fabric_->events().lock();
  if (flags != 0) return invalid("a passive endpoint takes no bind flags");
  if (&events.fabric() != fabric_.get())
    return invalid("the event queue belongs to another fabric");
  if (events_) return invalid("an event queue is already bound");
  events_ = Ref(events);
  return {};
}

Result<> PassiveEndpoint::check_idle() const {
  if (state_ == State::kIdle) return {};
  return refuse(FI_EOPBADSTATE, "the passive endpoint %s",
                state_ == State::kListening ? "is listening" : "has handed its address over");
}

Result<> PassiveEndpoint::ensure_bound() {
  if (id_) return {};
  return set_name(address_ ? address_ : default_address(*info_, fabric_->settings()));
}

Result<Address> PassiveEndpoint::name() {
  const auto lock = fabric_->events().lock();
  if (state_ == State::kIdle) WEFT_TRY(ensure_bound());
  return address_;
}

Result<> PassiveEndpoint::set_name(const Address& address) {
  const Address own = WEFT_TRY(listening_address(address, *info_, fabric_->settings()));
  const auto lock = fabric_->events().lock();
  WEFT_TRY(check_idle());
  WEFT_TRY(verbs::rebind(id_, fabric_->events(), own));
  id_.set_handler(this);
  address_ = id_.local_address();
  return {};
}

Result<> PassiveEndpoint::set_backlog(int backlog) {
  if (backlog <= 0) return invalid("a backlog of %d leaves no room for a request", backlog);
  const auto lock = fabric_->events().lock();
  backlog_ = backlog;
  return {};
}

Result<> PassiveEndpoint::listen() {
  const auto lock = fabric_->events().lock();
  if (!events_) return refuse(FI_ENOEQ, "a passive endpoint needs an event queue to listen");
  if (state_ == State::kListening) return {};
  WEFT_TRY(check_idle());
  WEFT_TRY(ensure_bound());
  const uint32_t traffic_class =
      info_->tx_attr != nullptr ? info_->tx_attr->tclass : uint32_t{FI_TC_UNSPEC};
  WEFT_TRY(id_.set_traffic_class(fabric_->settings(), traffic_class));
  // The kernel's backlog counts only what the event thread has yet to fetch.
  WEFT_TRY(id_.listen(SOMAXCONN));
  state_ = State::kListening;
  return {};
}

size_t PassiveEndpoint::connection_data_limit() const {
  return protocol_ == Protocol::kEngine ? transport::kConnectionDataLimit
                                        : direct::kConnectionDataLimit;
}

void PassiveEndpoint::on_cm_event(const verbs::CmEvent& event) {
  WEFT_WARN("the passive endpoint at %s: %s", address_.text().c_str(),
            event.error().sentence().c_str());
  if (events_) events_->post_error(fid, event.error());
}

void PassiveEndpoint::on_request(verbs::CmId id, const verbs::CmEvent& event) {
  auto request = std::make_unique<ConnectionRequest>(std::move(id), protocol_, event);
  const Result<std::span<const std::byte>> data = request->screen();
  if (!data) return;
  if (requests_.size() >= static_cast<size_t>(backlog_))
    return request->turn_away("the backlog is full");
  Result<OwnedInfo> info = describe(request->id());
  if (!info) return request->turn_away("memory has run out");
  ::fid* handle = (*info)->handle = request->handle();
  requests_.emplace(handle, std::move(request));
  events_->post_connection(FI_CONNREQ, fid, *data, *std::move(info));
}

Result<OwnedInfo> PassiveEndpoint::describe(const verbs::CmId& id) const {
  OwnedInfo info(fi_dupinfo(info_.get()));
  if (info == nullptr) return fail(FI_WEFT_E_NO_MEMORY);
  const Address local = id.local_address();
  const Address peer = id.peer_address();
  WEFT_TRY(replace(info->src_addr, local.get(), info->src_addrlen = local.size()));
  WEFT_TRY(replace(info->dest_addr, peer.get(), info->dest_addrlen = peer.size()));
  if (info->addr_format != FI_SOCKADDR)
    info->addr_format = local.family() == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6;

  // A request to a wildcard address may have come through any port.
  const std::string port = verbs::port_name(id.get()->verbs, id.get()->port_num);
  if (fi_domain_attr* domain = info->domain_attr;
      domain != nullptr && (domain->name == nullptr || domain->name != port)) {
    WEFT_TRY(replace(domain->name, port.c_str(), port.size() + 1));
    domain->domain = nullptr;
  }
  return info;
}

Result<> PassiveEndpoint::reject(const ::fid* handle, std::span<const std::byte> data) {
  const auto lock = fabric_->events().lock();
  const auto found = requests_.find(handle);
  if (found == requests_.end())
    return invalid("the handle is no unanswered request of this passive endpoint");
  const Result<> rejected = found->second->reject(data);
  retire(handle);
  return rejected;
}

void PassiveEndpoint::retire(const ::fid* handle) {
  if (answered_.size() == kAnsweredKept) answered_.pop_front();
  answered_.push_back(std::move(requests_.extract(handle).mapped()));
}

PassiveEndpoint* PassiveEndpoint::owner_of(const ::fid* handle) {
  PassiveEndpoint* owner = first_open;
  while (owner != nullptr && handle != &owner->fid && !owner->requests_.contains(handle))
    owner = owner->next_;
  return owner;
}

Result<Inheritance> PassiveEndpoint::hand_over(const ::fid* handle) {
  if (handle != &fid) {
    Inheritance heritage = WEFT_TRY(requests_.at(handle)->hand_over());
    retire(handle);
    return heritage;
  }
  WEFT_TRY(check_idle());
  WEFT_TRY(ensure_bound());
  id_.set_handler(nullptr);
  state_ = State::kHandedOver;
  return Inheritance{.id = std::move(id_)};
}

Result<Inheritance> inherit(Fabric& fabric, const fi_info& info) {
  if (info.handle == nullptr) return Inheritance{};
  const auto lock = fabric.events().lock();
  PassiveEndpoint* owner = PassiveEndpoint::owner_of(info.handle);
  if (owner == nullptr)
    return invalid("the handle is neither an open passive endpoint nor an unanswered request");
  if (owner->fabric_.get() != &fabric) return invalid("the handle belongs to another fabric");
  if (info.handle != &owner->fid && WEFT_TRY(protocol_of(info)) != owner->protocol_)
    return invalid("the endpoint and the request differ in ep_attr->protocol");
  return owner->hand_over(info.handle);
}

}  // namespace weft
