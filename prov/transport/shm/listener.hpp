// The factory of a context's lanes: it calls and answers the peers on this host, and leaves all
// others to the device's factory.
#pragma once

#include <boost/intrusive/set.hpp>

#include "transport/lane.hpp"
#include "transport/shm/connector.hpp"

namespace weft::shm {

class Interface;

/// Its lanes must be destroyed before it is.
class LaneFactory final : public transport::LaneFactory, Immovable {
 public:
  struct Options {
    uint8_t context;
    bool rma_by_message;  ///< RMA toward this context must travel as frames.
  };

  LaneFactory(Interface& interface, transport::LaneFactory& device, transport::LaneOwner& owner,
              const Options& options);
  ~LaneFactory();

  /// Without this, or if it can't be done, every lane is the device's.
  void listen();
  /// The same from now on. Lanes that exist stay.
  void stop();

  const Address& address() const override { return device_.address(); }
  transport::Lane* find(const Address& address, uint8_t context) override;
  transport::Lane& connect(const Address& address, uint8_t context, Patience patience) override;
  void connect_one_way(const Address& address, uint8_t context,
                       transport::LaneOwner& owner) override {
    device_.connect_one_way(address, context, owner);
  }
  void set_accepting(bool accepting) override;

  Interface& interface() const { return interface_; }
  transport::LaneFactory& device() const { return device_; }
  const Options& options() const { return options_; }

 private:
  /// A connection whose hello has yet to come.
  struct Caller : Hook<Caller> {
    Caller(LaneFactory& its_factory, LocalSocket its_socket);
    void on_readable();

    LaneFactory& factory;
    LocalSocket socket;
    verbs::DescriptorWatch watch;
  };

  struct KeyOf {
    using type = PeerKey;
    const PeerKey& operator()(const Connector& connector) const { return connector.key(); }
  };

  Text name_of(const PeerKey& key) const;
  PeerKey own_key() const { return {address(), options_.context}; }
  Connector* connector_for(const PeerKey& key);
  Connector& open(const PeerKey& key, bool is_echo);
  void on_caller();
  void on_call(Call call);

  Interface& interface_;
  transport::LaneFactory& device_;
  transport::LaneOwner& owner_;
  Options options_;

  // Under the control mutex.
  uint64_t subnet_ = 0;
  bool is_enabled_ = false;
  bool is_accepting_ = false;
  boost::intrusive::set<Connector, boost::intrusive::key_of_value<KeyOf>,
                        boost::intrusive::constant_time_size<false>>
      connectors_;
  List<Caller, Caller> callers_;
  LocalSocket socket_;
  verbs::DescriptorWatch watch_;
  verbs::Timer timer_;
};

}  // namespace weft::shm
