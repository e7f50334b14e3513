// An open device, its asynchronous events, and protection domains.
#pragma once

#include <infiniband/verbs.h>

#include "event_queue.hpp"
#include "settings.hpp"

namespace softnic {

inline constexpr uint8_t kPort = 1;
inline constexpr uint16_t kPartitionKey = 0xffff;

inline constexpr uint64_t kGuid = 0x0277'6566'7400'0001;  // Locally administered, then "weft".
inline constexpr uint32_t kOwnVendor = kGuid >> 40;

Nic nic_of(const ibv_context* context);
/// Throws once the context's device has been removed.
inline void require_device(const ibv_context* context, int error = EIO) {
  require_device(nic_of(context), error);
}

ibv_gid port_gid(Nic nic);
/// Ethernet has none.
uint16_t port_lid(Nic nic);
/// How to address the port, with a global route where RoCE needs one.
ibv_ah_attr route_to_port(Nic nic);
/// Brings each ibv_device, which programs read without a call, into line with the settings.
void show_transport();

inline bool same_gid(const ibv_gid& a, const ibv_gid& b) {
  return a.global.subnet_prefix == b.global.subnet_prefix &&
         a.global.interface_id == b.global.interface_id;
}

/// It holds nothing of a Device, so a forked child can go on using it. Methods take leaf().
class Context : public verbs_context {
 public:
  explicit Context(Nic nic);
  void close();

  static Context& of(ibv_context* context) {
    return *static_cast<Context*>(verbs_get_ctx(context));
  }
  static void raise_everywhere(Nic nic, ibv_event_type type);
  /// In a forked child, with leaf() held.
  static void unshare_all();

  /// `object` is the queue pair, CQ or SRQ that the event is about.
  void raise(ibv_event_type type, void* object);
  bool next_event(ibv_async_event& event);
  /// Withdraws an object's unread events, and waits until the others are acknowledged.
  void forget(const void* object);

  int users = 0;  // Under control().

 private:
  EventQueue<ibv_async_event> events_;
};

/// Counts as a user of an object, which then refuses to be destroyed. Needs control().
template <class Object>
class Use {
 public:
  template <class Base>
  explicit Use(Base* object) : object_(static_cast<Object*>(object)) {
    if (object_) ++object_->users;
  }
  Use(const Use&) = delete;
  ~Use() {
    if (object_) --object_->users;
  }

  Object* operator->() const { return object_; }

 private:
  Object* object_;
};

struct Pd : ibv_pd {
  Use<Context> owner;
  int users = 0;
};

/// Needs control().
Pd* new_pd(ibv_context* context);

}  // namespace softnic
