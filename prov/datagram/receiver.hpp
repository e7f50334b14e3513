// The receiving half of a DGRAM endpoint. Datagrams land in its buffers, which take the route
// header and hold those that come before their receives.
#pragma once

#include "datagram/inbox.hpp"
#include "datagram/site.hpp"

namespace weft::datagram {

class Receiver : Immovable {
 public:
  /// `driver` is what polls the site's CQ. Without a `shared` inbox it has one of its own.
  Receiver(Site& site, Driver& driver, std::shared_ptr<Inbox> shared);
  ~Receiver() { inbox_->remove(*this); }

  Driver& driver() const { return driver_; }
  Inbox& inbox() const { return *inbox_; }
  bool is_shared() const { return is_shared_; }

  /// Keeps a buffer posted for each receive, and some for early datagrams. With `depth` buffers
  /// in use, the device drops what comes.
  Result<> replenish() noexcept;
  void stop() { stopped_ = true; }

  void on_completion(const ibv_wc& completion);
  void deliver(const Arrival& arrival, const Receive& wanted);
  void fail(const Receive& wanted, Error error) const;

 private:
  Counter* counter_of(const Receive& wanted) const;

  Site& site_;
  Driver& driver_;
  bool is_shared_;
  std::shared_ptr<Inbox> inbox_;
  memory::BufferPool buffers_;
  size_t allocated_ = 0;
  size_t most_buffers_;
  size_t posted_ = 0;
  bool stopped_ = false;
};

}  // namespace weft::datagram
