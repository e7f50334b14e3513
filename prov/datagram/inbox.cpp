#include "datagram/inbox.hpp"

#include <algorithm>

#include "datagram/receiver.hpp"

namespace weft::datagram {

Result<> Inbox::receive(const Transfer& transfer) {
  for (const iovec& piece : transfer.local) {
    if (piece.iov_base == nullptr && piece.iov_len != 0) return invalid("a receive buffer is null");
  }
  if (receives_.size() >= depth_) {
    for (Receiver* receiver : receivers_) receiver->driver().progress();
    if (receives_.size() >= depth_) return would_block();
  }
  Receive wanted = {
      .context = transfer.context, .flags = transfer.flags, .counter = transfer.counter};
  std::ranges::copy(transfer.local, wanted.pieces.begin());
  if (arrivals_.empty()) {
    receives_.push_back(wanted);
    for (Receiver* receiver : receivers_) (void)receiver->replenish();
    return {};
  }
  const Arrival arrival = arrivals_.front();
  arrivals_.pop_front();
  arrival.receiver->deliver(arrival, wanted);
  (void)arrival.receiver->replenish();
  return {};
}

void Inbox::on_arrival(const Arrival& arrival) {
  if (receives_.empty()) return arrivals_.push_back(arrival);
  arrival.receiver->deliver(arrival, receives_.front());
  receives_.pop_front();
}

// A shared context has no CQ of its own, so its failures go to its first endpoint's.

bool Inbox::cancel(void* context) {
  const auto found = std::ranges::find(receives_, context, &Receive::context);
  if (found == receives_.end()) return false;
  if (!receivers_.empty()) receivers_.front()->fail(*found, Error(FI_WEFT_E_CANCELED));
  receives_.erase(found);
  return true;
}

void Inbox::fail_all(Error error) {
  for (const Receive& wanted : receives_) receivers_.front()->fail(wanted, error);
  receives_.clear();
}

void Inbox::remove(Receiver& receiver) {
  std::erase(receivers_, &receiver);
  std::erase_if(arrivals_, [&](const Arrival& arrival) { return arrival.receiver == &receiver; });
}

}  // namespace weft::datagram
