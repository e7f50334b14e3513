#include "transport/rc/rail.hpp"

#include "transport/rc/interface.hpp"
#include "verbs/faults.hpp"

namespace weft::rc {

Rail::Rail(Interface& interface, Domain& domain, uint8_t index, const Geometry& geometry)
    : ring(domain.protection(index), geometry.frame_size, domain.port(index).shares_receives(),
           geometry.receive_depth, geometry.receive_capacity),
      windows(ring, geometry.receive_depth, domain.port(index).device.max_qp_wr),
      cache(domain.caches(), domain.protection(index)),
      interface_(interface),
      port_(domain.port(index)),
      protection_(domain.protection(index)),
      index_(index),
      watch_(domain.fabric().events(), *this) {}

Result<> Rail::pin_buffers(const FlushPage& flush_page) {
  flush_region = WEFT_TRY(flush_page.pin(protection_));
  return ring.pin_buffers();
}

Result<> Rail::open(int entries) {
  WEFT_TRY(events.open(port_.context, entries));
  WEFT_TRY(ring.start());
  is_open_.store(true, std::memory_order_release);
  return {};
}

void Rail::query_port() {
  ibv_port_attr attributes = {};
  if (ibv_query_port(port_.context, port_.number, &attributes) == 0 &&
      attributes.state != IBV_PORT_ACTIVE)
    on_device_event({.type = IBV_EVENT_PORT_ERR, .port = port_.number});
}

bool Rail::needs_polling() {
  while (!polled.empty() && (polled.front().lane == nullptr || polled.front().lane->is_at_rest()))
    polled.pop_front();
  return !polled.empty() || links.has_retired() || has_chores() ||
         (failure && is_open() && !is_exhausted);
}

void Rail::post_failure(Error error) {
  if (!posted_failure_) posted_failure_ = error;
  has_failed_.store(true, std::memory_order_relaxed);
  interface_.post_rail_news();
}

void Rail::on_device_event(const verbs::DeviceEvent& event) {
  const ibv_cq* queue = events.queue().get();
  const bool is_ours = (event.type == IBV_EVENT_CQ_ERR && event.element == queue) ||
                       (event.type == IBV_EVENT_SRQ_ERR && event.element == ring.queue());
  if (is_ours || event.type == IBV_EVENT_DEVICE_FATAL)
    return post_failure(verbs::device_error(event.type));
  if (event.type == IBV_EVENT_SRQ_LIMIT_REACHED && event.element == ring.queue())
    return ring.on_low();
  if (event.queue != nullptr && event.queue == queue) {
    Link& link = *static_cast<Link*>(event.context);
    if (event.type == IBV_EVENT_COMM_EST) return link.connection.note_traffic();
    link.has_last_receive = true;
    return interface_.post_news();
  }
  const bool is_down = event.type == IBV_EVENT_PORT_ERR;
  if (event.port != port_.number || (!is_down && event.type != IBV_EVENT_PORT_ACTIVE)) return;
  is_port_down_.store(is_down, std::memory_order_relaxed);
  interface_.post_rail_news();
}

}  // namespace weft::rc
