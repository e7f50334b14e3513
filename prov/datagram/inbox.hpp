// Pairs receives with datagrams, each in the order of their coming. It is one endpoint's, or a
// shared receive context's.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include "memory/buffer_pool.hpp"
#include "object/data_path.hpp"

namespace weft::datagram {

class Receiver;

struct Receive {
  std::array<iovec, kIovLimit> pieces;
  void* context;
  uint64_t flags;
  Counter* counter;
};

/// A datagram that is still in its receiver's buffer.
struct Arrival {
  Receiver* receiver;
  memory::Buffer* buffer;
  uint32_t length;
  uint32_t data;
  bool has_data;
};

class Inbox final : public DataPath, Immovable {
 public:
  explicit Inbox(size_t depth) : depth_(depth) {}

  Result<> receive(const Transfer& transfer) override;
  bool cancel(void* context) override;

  void add(Receiver& receiver) { receivers_.push_back(&receiver); }
  /// Drops the datagrams that wait in its buffers.
  void remove(Receiver& receiver);
  void on_arrival(const Arrival& arrival);
  void fail_all(Error error);
  size_t posted() const { return receives_.size(); }

 private:
  size_t depth_;
  std::deque<Receive> receives_;
  std::deque<Arrival> arrivals_;  // One of the two is always empty.
  std::vector<Receiver*> receivers_;
};

}  // namespace weft::datagram
