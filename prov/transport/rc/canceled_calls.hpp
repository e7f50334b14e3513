// iWARP: connection requests that are no longer wanted. The kernel blocks whoever destroys one
// until the peer has answered, which may be for seconds, or may take this very thread. So each is
// kept until then.
#pragma once

#include <algorithm>
#include <memory>

#include "transport/rc/link.hpp"

namespace weft::rc {

/// Used under the control mutex.
class CanceledCalls final : Connection::Owner, Immovable {
 public:
  void add(std::unique_ptr<Link> link) {
    link->place.enter(Budget::Place::Stage::kLeaving);
    link->connection.set_owner(this);
    links_.push_back(*link.release());
  }
  void clear() { links_.clear_and_dispose(std::default_delete<Link>()); }

 private:
  Result<> on_route(Connection& /*connection*/) override { return fail(FI_WEFT_E_CANCELED); }
  Result<> on_accepted(Connection::Bytes /*private_data*/) override {
    return fail(FI_WEFT_E_CANCELED);
  }
  void on_established(Connection::Bytes /*private_data*/) override {}
  void on_failure(Connection& connection, Error /*error*/,
                  Connection::Bytes /*private_data*/) override {
    delete &*std::ranges::find(links_, &connection, [](Link& link) { return &link.connection; });
  }

  LinkList links_;
};

}  // namespace weft::rc
