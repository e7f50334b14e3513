// The sending half of a DGRAM endpoint. Every datagram is copied, so no buffer needs a region.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "datagram/lookup.hpp"
#include "memory/buffer_pool.hpp"
#include "object/data_path.hpp"

namespace weft::datagram {

class Sender : Immovable {
 public:
  explicit Sender(Site& site);

  bool is_full() const { return posted_.size() + waiting_ >= site_.depth; }
  bool has_spare_buffer() const { return buffers_.available() != 0; }
  bool is_idle() const { return posted_.empty(); }

  /// To the AV's entry `transfer.peer`, which is looked up first if it must be.
  Result<> send(const Transfer& transfer);
  Result<> send(const Transfer& transfer, const Destination::Shared& destination);
  /// Cancels a send that still waits for a lookup.
  bool cancel(void* context);
  /// Cancels all such sends to an entry that has left the AV.
  void forget(fi_addr_t index);

  /// Sends or fails what waited for the lookups that have been answered.
  void on_mail();
  void on_completion(Error error);
  void fail_all(Error error);
  /// Drops what waits, and reports nothing from now on.
  void silence();

 private:
  struct Datagram {
    Report report;
    memory::Buffer* buffer;
    uint32_t length;
    uint32_t data;
    bool has_data;
    Destination::Shared destination;
  };

  struct Route {
    Destination::Shared destination;  ///< Stays in use while a newer lookup is under way.
    std::unique_ptr<Lookup> lookup;
    bool is_asking = false;
    Error failure;  ///< Of the last lookup, while an inject has yet to hear of it.
    bool turned_inject_away = false;
    std::vector<Datagram> waiting;
  };

  Result<> ask(fi_addr_t index);
  void on_answer(Route& route);
  void fail_waiting(Route& route, Error error);
  Result<Datagram> copy(const Transfer& transfer);
  Result<> post(Datagram& datagram, const Destination::Shared& destination);
  void finish(const Datagram& datagram, Error error);

  Site& site_;
  CompletionQueue* queue_;
  memory::BufferPool buffers_;
  std::deque<Datagram> posted_;
  size_t waiting_ = 0;
  std::vector<Route> routes_;      // By the AV's index.
  std::vector<fi_addr_t> asking_;  // Those whose lookups are under way.
};

}  // namespace weft::datagram
