// The data path of a plain MSG endpoint: an operation is one work request, with no header or copy.
#pragma once

#include "direct/connection.hpp"
#include "direct/receive_queue.hpp"
#include "direct/send_queue.hpp"
#include "memory/buffer_pool.hpp"
#include "object/exit_hook.hpp"

namespace weft::direct {

class Path final : public Driver, public DataPath, public ExitHook, Immovable {
 public:
  /// `bindings`, which have an EQ, and `connection` outlive it.
  static Result<std::unique_ptr<Path>> open(Domain& domain, const fi_info& info,
                                            const Bindings& bindings, Connection& connection);
  ~Path();

  [[gnu::always_inline]] bool try_send(const void* buffer, size_t length, void* descriptor,
                                       fi_addr_t /*peer*/, uint64_t flags, uint64_t data,
                                       uint64_t /*tag*/, void* context) noexcept {
    if (!sends_.stage(buffer, length, descriptor, flags, data, context)) return false;
    if (const int status = sends_.post_staged(); status != 0) [[unlikely]]
      on_refused_send(status);
    return true;
  }

  [[gnu::always_inline]] bool try_receive(void* buffer, size_t length, void* descriptor,
                                          fi_addr_t /*peer*/, uint64_t flags, uint64_t /*tag*/,
                                          uint64_t /*ignore*/, void* context) noexcept {
    if (!receives_.stage(buffer, length, descriptor, flags, context)) return false;
    if (const int status = receives_.post_staged(); status != 0) [[unlikely]]
      on_refused_receive(status);
    return true;
  }

  Result<> send(const Transfer& transfer) override;
  Result<> write(const Transfer& transfer) override { return send(transfer); }
  Result<> read(const Transfer& transfer) override { return send(transfer); }
  Result<> receive(const Transfer& transfer) override;
  void flush() override {
    if (sends_.has_chain()) post_chain();
  }

  void progress() noexcept override;
  bool arm() noexcept override;
  Descriptors descriptors() const override { return events_.descriptors(); }

  /// Delivers the injects, disconnects, and cancels all else. It may sleep with `guard` released.
  void shut_down(Domain::Guard& guard) { drain(guard, kForever); }
  /// From now on nothing is reported.
  void silence();

 private:
  static constexpr int kPollBatch = 16;

  Path(Domain& domain, const SendQueue::Limits& limits, size_t receive_depth,
       const Bindings& bindings, Connection& connection);

  Result<> open_for_sending();
  void post_chain();
  int poll() { return events_.queue().poll(completions_.data(), kPollBatch); }
  /// Handles the polled completions from `first` on, and all that follow. Returns the first
  /// failure.
  Error handle_completions(int first, int count);
  [[gnu::noinline]] void continue_progress(int first, int count) noexcept;
  [[gnu::cold]] void on_refused_send(int status) noexcept;
  [[gnu::cold]] void on_refused_receive(int status) noexcept;
  [[gnu::cold]] void attend() noexcept;
  [[gnu::cold]] void end(Error cause) noexcept;
  void release_buffers() override;
  void drain(Domain::Guard& guard, Milliseconds limit) override;
  void deliver_injects(Domain::Guard& guard, Milliseconds limit);
  void discard_arrivals();
  /// For operations that the device never ended.
  Error leftover_error() const;

  verbs::PathEvents events_;
  bool closing_ = false;
  bool ended_ = false;
  ReceiveQueue receives_;
  SendQueue sends_;
  std::array<ibv_wc, kPollBatch> completions_;
  Domain& domain_;
  const Bindings& bindings_;
  Connection& connection_;
  ibv_qp* queue_pair_ = nullptr;
  memory::BufferPool copies_;
  memory::BufferPool sinks_;
  memory::Buffer* sink_ = nullptr;
};

}  // namespace weft::direct
