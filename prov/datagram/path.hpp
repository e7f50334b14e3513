// The data path of a DGRAM endpoint: a UD queue pair, and the listener that tells peers its number.
#pragma once

#include "datagram/membership.hpp"
#include "datagram/receiver.hpp"
#include "datagram/sender.hpp"
#include "object/exit_hook.hpp"

namespace weft::datagram {

class Path final : public DataPath,
                   public Driver,
                   public ExitHook,
                   AddressObserver,
                   verbs::CmHandler,
                   verbs::DeviceHandler,
                   Immovable {
 public:
  struct Plan {
    Domain& domain;
    const Bindings& bindings;  ///< With an AV.
    Address address;
    uint32_t traffic_class;
    size_t depth;
    std::shared_ptr<Inbox> shared_inbox;
    ::fid& source;  ///< What the EQ, if there is one, names when the endpoint fails.
  };

  explicit Path(const Plan& plan);
  ~Path();

  /// Takes over an id that is bound to the plan's address.
  Result<> start(verbs::CmId id, bool receives);
  /// Waits until the device has sent what it holds. Nothing is reported from now on.
  void finish();

  Result<> send(const Transfer& transfer) override;
  Result<> receive(const Transfer& transfer) override;
  bool cancel(void* context) override;

  void progress() noexcept override;
  bool arm() noexcept override;
  Descriptors descriptors() const override { return site_.events.descriptors(); }

  /// Returns the fi_addr_t that names the group in sends with FI_MULTICAST.
  Result<fi_addr_t> join(const Address& group, uint64_t directions, ::fid& source);
  void leave(fi_addr_t group);

 private:
  void on_insert(fi_addr_t /*index*/, const Address& /*address*/) noexcept override {}
  void on_remove(fi_addr_t index, const Address& /*address*/) noexcept override {
    sender_.forget(index);
  }
  void release_buffers() override;
  void drain(Domain::Guard& /*guard*/, Milliseconds /*limit*/) override { finish(); }
  void on_request(verbs::CmId request, const verbs::CmEvent& event) override;
  void on_cm_event(const verbs::CmEvent& event) override;
  void on_device_event(const verbs::DeviceEvent& event) override;

  /// From the event thread.
  void report_fault(Error error);
  void take_mail();
  Error poll();
  void fail_endpoint(Error error);

  Site site_;
  Sender sender_;
  Receiver receiver_;
  EventQueue* events_;
  ::fid& source_;
  bool is_attached_ = false;
  Error fault_;  // Under the control mutex.
  Error failure_;
  verbs::CmId listener_;  // Holds the queue pair, which goes before the buffers.
  std::vector<std::unique_ptr<Membership>> groups_;
  verbs::DeviceWatch watch_;
};

}  // namespace weft::datagram
