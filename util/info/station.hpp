// One end of the traffic test: an RDM endpoint with its buffers, whose every wait has a deadline.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_ext_weft.h>

#include <functional>
#include <optional>
#include <span>
#include <stop_token>

#include "base/immovable.hpp"
#include "base/pages.hpp"
#include "calls.hpp"

namespace weft::tool {

/// After it has thrown Trouble, it is good only for statistics().
class Station : Immovable {
 public:
  /// Room for a message above the highest eager limit.
  static constexpr size_t kLargeSize = size_t{17} << 20;
  /// Small, so that two stations fit the usual lock limit.
  static constexpr size_t kRegisteredSize = size_t{256} << 10;
  /// The address of the only peer.
  static constexpr fi_addr_t kPeer = 0;

  struct Buffers {
    std::span<std::byte> incoming;
    std::span<std::byte> outgoing;
    void* descriptor;
  };

  static OwnedInfo hints();
  Station(fi_info& info, Milliseconds timeout);

  fid_ep* endpoint() const { return endpoint_.get(); }
  Milliseconds timeout() const { return timeout_; }
  size_t inject_size() const { return inject_size_; }
  /// Without this, the peer is whoever sends first.
  void set_peer(const Address& address);
  const Address& peer() const { return peer_; }
  /// Has every wait fail once a stop is requested.
  void obey(std::stop_token stop) { stop_ = std::move(stop); }

  /// The registered incoming buffer is also the one that the peer reads and writes.
  Buffers buffers(bool registered) const;
  /// A few bytes that outlive the endpoint, as a buffer must whose operation never ends.
  Buffers control();
  uint64_t key() const { return fi_mr_key(region_.get()); }
  /// Of a region at the same address that gives peers no right.
  uint64_t barred_key() const { return fi_mr_key(barred_.get()); }

  /// Makes a call until it is accepted.
  void retry(const char* name, const std::function<ssize_t()>& call);
  /// The same for one that completes. `call` gets its context.
  void post(const char* name, const std::function<ssize_t(void*)>& call);
  /// For a receive, which must bring exactly `length` bytes.
  void post_receive(size_t length, const std::function<ssize_t(void*)>& call);
  /// For an operation that must fail.
  void post_doomed(const char* name, const std::function<ssize_t(void*)>& call);
  /// Waits for all that was posted.
  void finish() { finish(timeout_); }
  void finish(Milliseconds timeout);

  fi_weft_statistics statistics() const;

 private:
  void post(const char* name, const std::function<ssize_t(void*)>& call, uintptr_t context);
  void progress(Milliseconds deadline, int pause);
  void take_error();

  Milliseconds timeout_;
  size_t inject_size_;
  std::stop_token stop_;
  Address peer_;
  size_t unfinished_ = 0;
  alignas(uint64_t) std::byte control_[2][64] = {};
  Pages large_;
  Pages registered_;
  Handle<fid_fabric> fabric_;
  Handle<fid_domain> domain_;
  Handle<fid_av> addresses_;
  Handle<fid_cq> completions_;
  Handle<fid_mr> region_;
  Handle<fid_mr> barred_;
  Handle<fid_ep> endpoint_;
};

}  // namespace weft::tool
