// An endpoint's membership of a multicast group.
#pragma once

#include <rdma/fi_cm.h>

#include <atomic>

#include "datagram/destination.hpp"
#include "datagram/site.hpp"
#include "verbs/cm_id.hpp"

namespace weft::datagram {

/// Has an id of its own, so that its events need no sorting, and it can join only to send.
class Membership final : verbs::CmHandler, Immovable {
 public:
  /// Events name `source`. `directions` has FI_SEND, FI_RECV or both.
  Membership(Site& site, EventQueue& events, ::fid& source, const Address& group,
             uint64_t directions)
      : site_(site), events_(events), source_(source), group_(group), directions_(directions) {}
  /// Leaves the group, and withdraws its unread events.
  ~Membership();

  Result<> join();
  const Address& group() const { return group_; }
  Result<Destination::Shared> destination();

 private:
  void on_cm_event(const verbs::CmEvent& event) override;
  Result<> attach(const rdma_ud_param& answer);

  Site& site_;
  EventQueue& events_;
  ::fid& source_;
  Address group_;
  uint64_t directions_;
  bool has_asked_ = false;
  bool is_attached_ = false;
  std::atomic<bool> has_joined_ = false;
  rdma_ud_param answer_ = {};  // Fixed once it has joined.
  Destination::Shared destination_;
  verbs::CmId id_;
};

}  // namespace weft::datagram
