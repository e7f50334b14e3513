// The passive endpoint: it holds an address, listens on it, and reports requests on its EQ.
#pragma once

#include <rdma/fi_endpoint.h>

#include <deque>
#include <memory>
#include <unordered_map>

#include "endpoint/connection_request.hpp"
#include "object/event_queue.hpp"
#include "verbs/event_thread.hpp"

namespace weft {

/// Serves MSG endpoints of the protocol in its fi_info. It belongs to no domain: its methods take
/// the control mutex, which covers all of its state.
class PassiveEndpoint final : public fid_pep, verbs::CmHandler, Immovable {
 public:
  using Fid = fid_pep;

  static Result<std::unique_ptr<PassiveEndpoint>> open(Fabric& fabric, const fi_info& info,
                                                       void* context);
  /// Rejects the unanswered requests, and withdraws their unread events.
  ~PassiveEndpoint();

  Result<> bind(EventQueue& events, uint64_t flags);
  Result<Address> name();
  Result<> set_name(const Address& address);
  /// The most requests that wait for an answer. Further ones are rejected.
  Result<> set_backlog(int backlog);
  Result<> listen();
  Result<> reject(const ::fid* handle, std::span<const std::byte> data);
  size_t connection_data_limit() const;

 private:
  friend Result<Inheritance> inherit(Fabric& fabric, const fi_info& info);

  enum class State : uint8_t { kIdle, kListening, kHandedOver };

  PassiveEndpoint(Fabric& fabric, OwnedInfo info, void* context);

  /// The open endpoint that `handle` is, or is an unanswered request of. The handle isn't followed,
  /// since an fi_info outlives what it names.
  static PassiveEndpoint* owner_of(const ::fid* handle);

  void on_cm_event(const verbs::CmEvent& event) override;
  void on_request(verbs::CmId id, const verbs::CmEvent& event) override;
  Result<OwnedInfo> describe(const verbs::CmId& id) const;
  Result<> check_idle() const;
  Result<> ensure_bound();
  Result<Inheritance> hand_over(const ::fid* handle);
  void retire(const ::fid* handle);

  Ref<Fabric> fabric_;
  Ref<EventQueue> events_;
  OwnedInfo info_;
  Protocol protocol_ = Protocol::kDirect;
  State state_ = State::kIdle;
  int backlog_ = SOMAXCONN;
  Address address_;
  std::unordered_map<const ::fid*, std::unique_ptr<ConnectionRequest>> requests_;
  /// Kept for a while, so that a stale handle isn't at once the address of a new request.
  std::deque<std::unique_ptr<ConnectionRequest>> answered_;
  PassiveEndpoint* next_ = nullptr;  // Among all that are open.
  verbs::CmId id_;
};

}  // namespace weft
