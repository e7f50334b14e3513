// The side channel: a stream socket on which the two sides agree what to run next.
#pragma once

#include <endian.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "plan.hpp"

namespace weft::perf {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

class Channel {
 public:
  /// For a local pair. It uses no network.
  static std::pair<Channel, Channel> pair();
  /// Says on standard error where it listens, and waits for one peer.
  static Channel accept(const std::string& address, uint16_t port);
  static Channel connect(const std::string& host, uint16_t port);

  Channel(Channel&& other) noexcept
      : socket_(std::exchange(other.socket_, -1)), timeout_(other.timeout_) {}
  ~Channel() { close(); }
  void close();

  /// Bounds each wait for the other side. Only the leader knows how long a step should take, so
  /// only it has a timeout.
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  bool is_overdue(Clock::time_point start) const {
    return timeout_ && Clock::now() - start > *timeout_;
  }
  /// Throws if a wait for a message that began at `start` is overdue.
  void check_deadline(Clock::time_point start) const;

  /// Makes sure that the other side is the same program.
  void greet();

  void send(std::string_view bytes);
  std::string receive();

  template <size_t kCount>
  void send_numbers(std::array<uint64_t, kCount> numbers) {
    for (uint64_t& number : numbers) number = htobe64(number);
    send({reinterpret_cast<const char*>(numbers.data()), sizeof numbers});
  }

  template <size_t kCount>
  std::array<uint64_t, kCount> receive_numbers() {
    const std::string bytes = receive();
    std::array<uint64_t, kCount> numbers{};
    if (bytes.size() != sizeof numbers) throw Failure("the peer sent a malformed message");
    std::memcpy(numbers.data(), bytes.data(), sizeof numbers);
    for (uint64_t& number : numbers) number = be64toh(number);
    return numbers;
  }

  bool readable() const;
  /// If the other side has gone, throws its reason.
  void check_peer();
  /// Tells the other side why this one gives up, as far as it still listens.
  void send_failure(std::string_view reason) noexcept;

 private:
  enum class Kind : char { kData = 'D', kFailure = 'F' };

  explicit Channel(int socket) : socket_(socket) {}
  bool send_frame(Kind kind, std::string_view bytes) const noexcept;
  void read_exactly(void* buffer, size_t size) const;
  bool has_event(short event, int wait_ms = 0) const;

  int socket_;
  std::optional<Seconds> timeout_;
};

}  // namespace weft::perf
