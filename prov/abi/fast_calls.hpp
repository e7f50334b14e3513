// The message calls with a concrete data path's try_send and try_receive inlined. A miss is a tail
// call of the general route, which has the same signature, so a hit builds no Transfer.
#pragma once

#include "abi/messages.hpp"
#include "abi/submit.hpp"
#include "abi/tagged.hpp"

namespace weft::abi {

/// Flags that need no check, and that are the only ones that a path's fast members ever see.
inline constexpr uint64_t kPlainReceiveFlags = FI_COMPLETION | FI_MORE;
inline constexpr uint64_t kPlainSendFlags =
    kPlainReceiveFlags | kCompletionLevels | FI_INJECT | FI_REMOTE_CQ_DATA;

template <typename Path, bool kLocked>
class FastCalls {
 public:
  static void install_messages(EndpointHandle& handle) {
    static constinit fi_ops_msg tables[] = {message_table(true, false), message_table(false, true),
                                            message_table(true, true)};
    if (const int sides = fast_sides(handle, FI_MSG); sides != 0) handle.msg = &tables[sides - 1];
  }

  static void install_tagged(EndpointHandle& handle) {
    static constinit fi_ops_tagged tables[] = {tagged_table(true, false), tagged_table(false, true),
                                               tagged_table(true, true)};
    if (const int sides = fast_sides(handle, FI_TAGGED); sides != 0)
      handle.tagged = &tables[sides - 1];
  }

 private:
  /// Bit 0 if sends, and bit 1 if receives, pass the general route's checks whatever their flags.
  static int fast_sides(const EndpointHandle& handle, uint64_t family) {
    const uint64_t capabilities = handle.endpoint->capabilities();
    const Bindings& bindings = handle.endpoint->bindings();
    if ((capabilities & family) == 0) return 0;
    const bool sends = (capabilities & FI_SEND) != 0 && bindings.transmit_queue &&
                       (handle.transmit_flags & ~kPlainSendFlags) == 0;
    const bool receives = (capabilities & FI_RECV) != 0 && bindings.receive_queue &&
                          (handle.receive_flags & ~kPlainReceiveFlags) == 0;
    return (sends ? 1 : 0) | (receives ? 2 : 0);
  }

  struct NoGuard {
    explicit NoGuard(const GroupLock& /*lock*/) {}
  };
  using Guard = std::conditional_t<kLocked, BasicGroupGuard<true>, NoGuard>;

  /// FI_MORE is only a hint, and as a default for every call it says nothing.
  static uint64_t usual(fid_ep* ep) {
    return handle_of(ep).transmit_flags & kPlainSendFlags & ~FI_MORE;
  }

  /// Some paths have a leaner send for short messages, and a leaner receive for when no message
  /// waits. The miss of either is a tail call of their other one.
  static constexpr bool kHasTwoTiers = requires { Path::is_short(0); };

  template <bool kIsShort>
  [[gnu::always_inline]] static bool sent(fid_ep* ep, const void* buffer, size_t length,
                                          void* descriptor, fi_addr_t peer, uint64_t flags,
                                          uint64_t data, uint64_t tag, void* context) {
    if constexpr (kIsShort) {
      if (!Path::is_short(length)) return false;
    }
    const EndpointHandle& handle = handle_of(ep);
    auto& path = static_cast<Path&>(*handle.path);
    const Guard guard(handle.endpoint->lock());
    if constexpr (kHasTwoTiers) {
      return path.template try_send<kIsShort>(buffer, length, descriptor, peer, flags, data, tag,
                                              context);
    } else {
      return path.try_send(buffer, length, descriptor, peer, flags, data, tag, context);
    }
  }

  template <bool kIsLean>
  [[gnu::always_inline]] static bool posted(fid_ep* ep, void* buffer, size_t length,
                                            void* descriptor, fi_addr_t peer, uint64_t flags,
                                            uint64_t tag, uint64_t ignore, void* context) {
    const EndpointHandle& handle = handle_of(ep);
    auto& path = static_cast<Path&>(*handle.path);
    const Guard guard(handle.endpoint->lock());
    if constexpr (kHasTwoTiers) {
      return path.template try_receive<kIsLean>(buffer, length, descriptor, peer, flags, tag,
                                                ignore, context);
    } else {
      return path.try_receive(buffer, length, descriptor, peer, flags, tag, ignore, context);
    }
  }

  /// Pieces that the fast members can take.
  struct Single {
    void* buffer = nullptr;
    size_t length = 0;
    void* descriptor = nullptr;

    [[gnu::always_inline]] bool take(const iovec* pieces, void** descriptors, size_t count) {
      if (count != 1 || pieces == nullptr) return count == 0;
      *this = {pieces->iov_base, pieces->iov_len, descriptors != nullptr ? *descriptors : nullptr};
      return true;
    }
  };

  // The tagged calls have more arguments in the middle. `Tag` is that pack: empty, the tag, or the
  // tag and the bits to ignore.
  static uint64_t tag_of(uint64_t tag = 0, uint64_t /*ignore*/ = 0) { return tag; }
  static uint64_t ignore_of(uint64_t /*tag*/ = 0, uint64_t ignore = 0) { return ignore; }
  static uint64_t tag_of(const fi_msg& /*message*/) { return 0; }
  static uint64_t ignore_of(const fi_msg& /*message*/) { return 0; }
  static uint64_t tag_of(const fi_msg_tagged& message) { return message.tag; }
  static uint64_t ignore_of(const fi_msg_tagged& message) { return message.ignore; }

  /// A miss under a lock would have to take it twice.
  static constexpr bool kStartsLean = kHasTwoTiers && !kLocked;

  template <uint64_t kKind, auto kGeneral, bool kIsLean, typename... Tag>
  [[gnu::noinline]] static ssize_t receive(fid_ep* ep, void* buffer, size_t length,
                                           void* descriptor, fi_addr_t peer, Tag... tag,
                                           void* context) noexcept {
    const uint64_t flags = (handle_of(ep).receive_flags & kPlainReceiveFlags) | kKind;
    if (posted<kIsLean>(ep, buffer, length, descriptor, peer, flags, tag_of(tag...),
                        ignore_of(tag...), context)) [[likely]]
      return 0;
    if constexpr (kIsLean)
      return receive<kKind, kGeneral, false, Tag...>(ep, buffer, length, descriptor, peer, tag...,
                                                     context);
    return kGeneral(ep, buffer, length, descriptor, peer, tag..., context);
  }

  template <auto kSingle, auto kGeneral, typename... Tag>
  static ssize_t vector(fid_ep* ep, const iovec* pieces, void** descriptors, size_t count,
                        fi_addr_t peer, Tag... tag, void* context) noexcept {
    if (Single one; count == 1 && one.take(pieces, descriptors, count))
      return kSingle(ep, one.buffer, one.length, one.descriptor, peer, tag..., context);
    return kGeneral(ep, pieces, descriptors, count, peer, tag..., context);
  }

  /// The lean one also spares a short receive the eight instructions that fetch its descriptor.
  template <uint64_t kKind, auto kGeneral, typename Message, bool kIsLean = kStartsLean>
  [[gnu::noinline]] static ssize_t receive_message(fid_ep* ep, const Message* message,
                                                   uint64_t flags) noexcept {
    Single one;
    bool fits = (flags & ~kPlainReceiveFlags) == 0 &&
                one.take(message->msg_iov, kIsLean ? nullptr : message->desc, message->iov_count);
    if constexpr (kIsLean) fits = fits && one.length <= Path::kCopiedReceive;
    if (fits && posted<kIsLean>(
                    ep, one.buffer, one.length, one.descriptor, message->addr,
                    (handle_of(ep).endpoint->settle_receive(flags) & kPlainReceiveFlags) | kKind,
                    tag_of(*message), ignore_of(*message), message->context)) [[likely]]
      return 0;
    if constexpr (kIsLean)
      return receive_message<kKind, kGeneral, Message, false>(ep, message, flags);
    return kGeneral(ep, message, flags);
  }

  /// The sends of one kind. Each leaves what it misses to the same call in `kNext`.
  template <uint64_t kKind, const auto& kNext, bool kIsShort, typename Message, typename... Tag>
  struct Sends {
    [[gnu::noinline]] static ssize_t send(fid_ep* ep, const void* buffer, size_t length,
                                          void* descriptor, fi_addr_t peer, Tag... tag,
                                          void* context) noexcept {
      const uint64_t flags = (usual(ep) & ~FI_REMOTE_CQ_DATA) | kKind;
      if (sent<kIsShort>(ep, buffer, length, descriptor, peer, flags, 0, tag_of(tag...), context))
          [[likely]]
        return 0;
      return kNext.send(ep, buffer, length, descriptor, peer, tag..., context);
    }

    [[gnu::noinline]] static ssize_t send_data(fid_ep* ep, const void* buffer, size_t length,
                                               void* descriptor, uint64_t data, fi_addr_t peer,
                                               Tag... tag, void* context) noexcept {
      const uint64_t flags = usual(ep) | FI_REMOTE_CQ_DATA | kKind;
      if (sent<kIsShort>(ep, buffer, length, descriptor, peer, flags, data, tag_of(tag...),
                         context)) [[likely]]
        return 0;
      return kNext.senddata(ep, buffer, length, descriptor, data, peer, tag..., context);
    }

    [[gnu::noinline]] static ssize_t inject(fid_ep* ep, const void* buffer, size_t length,
                                            fi_addr_t peer, Tag... tag) noexcept {
      const uint64_t flags = as_inject(usual(ep) & ~FI_REMOTE_CQ_DATA) | kKind;
      if (sent<kIsShort>(ep, buffer, length, nullptr, peer, flags, 0, tag_of(tag...), nullptr))
          [[likely]]
        return 0;
      return kNext.inject(ep, buffer, length, peer, tag...);
    }

    [[gnu::noinline]] static ssize_t inject_data(fid_ep* ep, const void* buffer, size_t length,
                                                 uint64_t data, fi_addr_t peer,
                                                 Tag... tag) noexcept {
      const uint64_t flags = as_inject(usual(ep)) | FI_REMOTE_CQ_DATA | kKind;
      if (sent<kIsShort>(ep, buffer, length, nullptr, peer, flags, data, tag_of(tag...), nullptr))
          [[likely]]
        return 0;
      return kNext.injectdata(ep, buffer, length, data, peer, tag...);
    }

    [[gnu::noinline]] static ssize_t send_message(fid_ep* ep, const Message* message,
                                                  uint64_t flags) noexcept {
      Single one;
      if ((flags & ~kPlainSendFlags) == 0 &&
          one.take(message->msg_iov, message->desc, message->iov_count) &&
          sent<kIsShort>(ep, one.buffer, one.length, one.descriptor, message->addr,
                         (handle_of(ep).endpoint->settle_transmit(flags) & kPlainSendFlags) | kKind,
                         message->data, tag_of(*message), message->context)) [[likely]]
        return 0;
      return kNext.sendmsg(ep, message, flags);
    }

    static constexpr auto kCalls = [] {
      auto table = kNext;
      table.send = send;
      table.sendv = vector<send, kNext.sendv, Tag...>;
      table.sendmsg = send_message;
      table.inject = inject;
      table.senddata = send_data;
      table.injectdata = inject_data;
      return table;
    }();
  };

  template <uint64_t kKind, const auto& kGeneral, typename... Types>
  static constexpr auto with_sends() {
    constexpr const auto& kAnyLength = Sends<kKind, kGeneral, false, Types...>::kCalls;
    if constexpr (kHasTwoTiers) return Sends<kKind, kAnyLength, true, Types...>::kCalls;
    return kAnyLength;
  }

  static constexpr fi_ops_msg message_table(bool sends, bool receives) {
    fi_ops_msg table = sends ? with_sends<kSend, messages::kCalls, fi_msg>() : messages::kCalls;
    if (receives) {
      constexpr auto kSingle = receive<kReceive, messages::receive, kStartsLean>;
      table.recv = kSingle;
      table.recvv = vector<kSingle, messages::receive_vector>;
      table.recvmsg = receive_message<kReceive, messages::receive_message, fi_msg>;
    }
    return table;
  }

  static constexpr fi_ops_tagged tagged_table(bool sends, bool receives) {
    fi_ops_tagged table =
        sends ? with_sends<kTaggedSend, tagged::kCalls, fi_msg_tagged, uint64_t>() : tagged::kCalls;
    if (receives) {
      constexpr auto kSingle =
          receive<kTaggedReceive, tagged::receive, kStartsLean, uint64_t, uint64_t>;
      table.recv = kSingle;
      table.recvv = vector<kSingle, tagged::receive_vector, uint64_t, uint64_t>;
      table.recvmsg = receive_message<kTaggedReceive, tagged::receive_message, fi_msg_tagged>;
    }
    return table;
  }
};

/// Replaces the general tables of an enabled endpoint whose path is a `Path`, where it can.
template <typename Path>
void install_fast_messages(EndpointHandle& handle) {
  if (handle.endpoint->domain().needs_lock())
    return FastCalls<Path, true>::install_messages(handle);
  FastCalls<Path, false>::install_messages(handle);
}

template <typename Path>
void install_fast_tagged(EndpointHandle& handle) {
  if (handle.endpoint->domain().needs_lock()) return FastCalls<Path, true>::install_tagged(handle);
  FastCalls<Path, false>::install_tagged(handle);
}

}  // namespace weft::abi
