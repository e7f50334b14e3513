// What the endpoints on the engine have in common.
#pragma once

#include <memory>

#include "endpoint/shared_context.hpp"
#include "engine/station.hpp"

namespace weft {

/// An endpoint whose name is the address of its switchboard.
class ListeningEndpoint : public Endpoint {
 public:
  Result<Address> name() override;
  Result<> set_name(const Address& address) override;

 protected:
  ListeningEndpoint(Domain& domain, const fi_info& info, size_t fid_class, size_t contexts,
                    void* context);

  /// Opens the station for one context, at an engine of its own if `shared` is null.
  Result<std::unique_ptr<engine::Station>> open_station(
      std::shared_ptr<engine::Engine> shared, uint8_t index,
      engine::ConnectionObserver* observer = nullptr);

  engine::Switchboard switchboard_;
};

/// The options of an endpoint or a context that has, or is yet to have, a station.
class StationOptions {
 public:
  static bool has(int name) {
    return name == FI_OPT_MIN_MULTI_RECV || name == FI_WEFT_OPT_STATISTICS;
  }

  Result<> get(const engine::Station* station, int name, void* value, size_t* length) const;
  Result<> set(engine::Station* station, int name, const void* value, size_t length);
  /// Passes on what was set before there was a station.
  void apply(engine::Station& station) const;

 private:
  std::optional<size_t> multi_receive_minimum_;
};

/// An endpoint with one transmit and one receive context, either of which may be shared.
class SingleEndpoint : public ListeningEndpoint {
 public:
  void finish(Domain::Guard& guard) override;
  Result<> get_option(int name, void* value, size_t* length) const override;
  Result<> set_option(int name, const void* value, size_t length) override;

 protected:
  SingleEndpoint(Domain& domain, const fi_info& info, void* context)
      : ListeningEndpoint(domain, info, FI_CLASS_EP, 1, context) {}

  Result<Started> start_station(engine::ConnectionObserver* observer);
  Result<> bind_shared(::fid& context) override { return shared_.bind(*this, context); }

  SharedContexts shared_;
  StationOptions options_;
  std::unique_ptr<engine::Station> station_;
};

/// If FI_WEFT_STATS asks for it.
void log_statistics(const engine::Station& station);

}  // namespace weft
