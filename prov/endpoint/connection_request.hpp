// A request that a passive endpoint has reported, and the application has yet to answer.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <vector>

#include "base/immovable.hpp"
#include "verbs/cm_id.hpp"

namespace weft {

class Fabric;

/// What a MSG endpoint gets from `fi_info::handle`.
struct Inheritance {
  /// Has no handler. Empty if there was no handle.
  verbs::CmId id;
  /// False if the handle was a passive endpoint, whose bound id this is.
  bool is_request = false;
  rdma_conn_param parameters = {};
  /// As it came from the wire.
  std::vector<std::byte> private_data;
};

/// Takes over the request or passive endpoint that `info.handle` names, if any. Refuses one of
/// another fabric or protocol, and one that has been answered or withdrawn. Hold the control mutex
/// until the id has its new handler, or an event may be lost.
Result<Inheritance> inherit(Fabric& fabric, const fi_info& info);

/// The two protocols of MSG endpoints.
enum class Protocol : uint8_t { kDirect, kEngine };

/// Refuses an fi_info that isn't a MSG endpoint's.
Result<Protocol> protocol_of(const fi_info& info);

/// Used under the control mutex.
class ConnectionRequest final : verbs::CmHandler, Immovable {
 public:
  ConnectionRequest(verbs::CmId id, Protocol protocol, const verbs::CmEvent& event);

  ::fid* handle() { return &handle_; }
  const verbs::CmId& id() const { return heritage_.id; }

  /// The application's part of the private data. A caller of another protocol is told so instead.
  Result<std::span<const std::byte>> screen();
  /// Rejects it for want of resources.
  void turn_away(const char* reason);
  /// Rejects it for the application, and cuts `data` to what the protocol carries.
  Result<> reject(std::span<const std::byte> data);
  /// Fails if the caller has given up. The request must still be rejected then.
  Result<Inheritance> hand_over();

 private:
  void on_cm_event(const verbs::CmEvent& event) override;
  Result<> answer(std::span<const std::byte> private_data);

  ::fid handle_;
  Protocol protocol_;
  Error abandoned_;
  Inheritance heritage_;
};

}  // namespace weft
