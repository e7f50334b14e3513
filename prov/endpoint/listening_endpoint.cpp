#include "endpoint/listening_endpoint.hpp"

#include <algorithm>
#include <cinttypes>
#include <cstring>

#include "base/log.hpp"
#include "endpoint/engine_endpoints.hpp"

namespace weft {
namespace {

engine::Engine::Shape shape_of(const fi_info& info, bool shared) {
  const bool connected = info.ep_attr->type == FI_EP_MSG;
  return {.directed = !connected && (info.caps & FI_DIRECTED_RECV) != 0,
          .single_peer = connected && !shared};
}

}  // namespace

Result<std::shared_ptr<DataPath>> open_shared_engine(Domain& domain, const fi_info& info) {
  return WEFT_TRY(engine::Engine::open(domain, shape_of(info, true)));
}

// ---- ListeningEndpoint

ListeningEndpoint::ListeningEndpoint(Domain& domain, const fi_info& info, size_t fid_class,
                                     size_t contexts, void* context)
    : Endpoint(domain, info, fid_class, context), switchboard_(domain, contexts, traffic_class()) {}

// Not bound at once: the application may have opened several from one fi_info, to rename them.
Result<Address> ListeningEndpoint::name() {
  if (!switchboard_.address()) {
    const Address source = WEFT_TRY(source_address());
    WEFT_TRY(switchboard_.bind(source));
  }
  return switchboard_.address();
}

Result<> ListeningEndpoint::set_name(const Address& address) {
  const Address own = WEFT_TRY(name_for(address));
  return switchboard_.bind(own);
}

Result<std::unique_ptr<engine::Station>> ListeningEndpoint::open_station(
    std::shared_ptr<engine::Engine> shared, uint8_t index, engine::ConnectionObserver* observer) {
  WEFT_TRY(ListeningEndpoint::name());
  if (shared == nullptr) shared = WEFT_TRY(engine::Engine::open(domain(), shape_of(info(), false)));
  auto station = engine::Station::open(
      std::move(shared), switchboard_,
      {
          .capabilities = capabilities(),
          .ordered_writes = (info().tx_attr->msg_order & (FI_ORDER_WAW | FI_ORDER_RMA_WAW)) != 0,
          .context = index,
          .addresses = observer == nullptr ? bindings_.addresses.get() : nullptr,
          .observer = observer,
          .events = bindings_.events.get(),
          .source = &fid,
      });
  WEFT_TRY(switchboard_.listen());
  return station;
}

// ---- StationOptions

Result<> StationOptions::get(const engine::Station* station, int name, void* value,
                             size_t* length) const {
  if (name == FI_OPT_MIN_MULTI_RECV) {
    const size_t minimum = station != nullptr
                               ? station->engine().inbox().multi_receive_minimum()
                               : multi_receive_minimum_.value_or(engine::kMultiReceiveMinimum);
    return give_size(minimum, value, length);
  }
  const fi_weft_statistics statistics =
      station != nullptr ? station->statistics() : fi_weft_statistics{};
  *length = std::min(*length, sizeof statistics);
  std::memcpy(value, &statistics, *length);
  return {};
}

Result<> StationOptions::set(engine::Station* station, int name, const void* value, size_t length) {
  if (name != FI_OPT_MIN_MULTI_RECV)
    return refuse(FI_ENOPROTOOPT, "the statistics can only be read");
  multi_receive_minimum_ = WEFT_TRY(take_size(value, length));
  if (station != nullptr) apply(*station);
  return {};
}

void StationOptions::apply(engine::Station& station) const {
  if (multi_receive_minimum_)
    station.engine().inbox().multi_receive_minimum() = *multi_receive_minimum_;
}

// ---- SingleEndpoint

Result<Endpoint::Started> SingleEndpoint::start_station(engine::ConnectionObserver* observer) {
  WEFT_TRY(shared_.check(info()));
  auto station = WEFT_TRY(
      open_station(std::static_pointer_cast<engine::Engine>(shared_.receive_path()), 0, observer));
  WEFT_TRY(station->attach(bindings_, engine::kBothSides));
  options_.apply(*station);
  station_ = std::move(station);
  return Started{station_.get(), PathKind::kEngine};
}

void SingleEndpoint::finish(Domain::Guard& guard) {
  if (station_ == nullptr) return;
  if (shared_.receive_path() == nullptr) station_->engine().inbox().remove_receives({});
  station_->close(guard);
  log_statistics(*station_);
  station_.reset();
}

Result<> SingleEndpoint::get_option(int name, void* value, size_t* length) const {
  if (StationOptions::has(name)) return options_.get(station_.get(), name, value, length);
  return Endpoint::get_option(name, value, length);
}

Result<> SingleEndpoint::set_option(int name, const void* value, size_t length) {
  if (StationOptions::has(name)) return options_.set(station_.get(), name, value, length);
  return Endpoint::set_option(name, value, length);
}

void log_statistics(const engine::Station& station) {
  if (!station.engine().domain().settings().statistics) return;
  const fi_weft_statistics all = station.statistics();
  const auto text = [](const fi_weft_traffic& traffic) {
    return Text::format("%" PRIu64 "/%" PRIu64, traffic.messages, traffic.bytes);
  };
  WEFT_INFO("%s statistics: sent=%" PRIu64
            " inline=%s buffered=%s rendezvous=%s written=%s read=%s atomic=%s"
            " unmatched_peak=%s cache_hits=%" PRIu64 " cache_misses=%" PRIu64 " reconnects=%" PRIu64
            " replays=%" PRIu64,
            station.switchboard->address().text().c_str(),
            all.sent_inline.messages + all.sent_buffered.messages + all.sent_rendezvous.messages,
            text(all.sent_inline).c_str(), text(all.sent_buffered).c_str(),
            text(all.sent_rendezvous).c_str(), text(all.written).c_str(), text(all.read).c_str(),
            text(all.atomic).c_str(), text({all.unmatched_peak, all.unmatched_bytes_peak}).c_str(),
            all.cache_hits, all.cache_misses, all.reconnects, all.replays);
}

}  // namespace weft
