// A lane's routes. The two ends tell each other their rails, and a repair may then connect on any
// pair of them. The log stays as it is: a link that is away from home finds other keys for it.
#include "base/log.hpp"
#include "object/memory_region.hpp"
#include "transport/rc/factory.hpp"
#include "transport/rc/interface.hpp"

namespace weft::rc {

// ---- Changing routes

void Lane::take_route(Link& link) {
  const bool is_home = link.route.is_home();
  is_unusual_ = !is_home || signalling_ != Signalling::kAsWanted;
  short_depth_ = is_home && !is_iwarp() ? depth_ : 0;
  terms_.has_routes = connector_.router().has_choice();
  // A request from away had no room for the address of our flush target.
  if (!route_ && (connector_.announces() || link.keys != nullptr)) due_ |= kAnnouncement;
  // Each rail has a CQ of its own, so a frame on this one could pass those that lie in another. The
  // peer's resume says that it has taken them.
  if (!link.awaits_resume) drained_rail_ = link.route.peer;
  awaits_peer_drain_ = drained_rail_ != link.route.peer;
  if (awaits_peer_drain_) short_window_ = 0;
}

void Lane::on_peer_drained() {
  drained_rail_ = link_->route.peer;
  if (!std::exchange(awaits_peer_drain_, false)) return;
  short_window_ = window_ != 0 ? window_ - 1 : kCountMask;
  credit_ = Credit::kAvailable;
  wake();
}

/// The link is about to be used.
void Lane::note_route() {
  update_statistics();
  const Route route = link_->route;
  const Route before = std::exchange(route_, route).value_or(route);
  if (before == route) return;
  ++connector_.factory().statistics().failovers;
  WEFT_INFO("the session with %s is now on %s, and the peer's rail %u", address().text().c_str(),
            link_->rail.port().name.c_str(), route.peer);
  // A port that is down speaks for itself.
  const bool is_return = route.is_home() && was_parked_;
  if (!is_return && route.own != before.own && !interface().rail(before.own).is_down())
    note_rail(before.own, false);
  if (route.is_home() || route.own != before.own) note_rail(route.own, true);
}

void Lane::note_rail(uint8_t rail, bool works) {
  if (((lost_rails_ >> rail & 1) == 0) == works) return;
  lost_rails_ ^= 1 << rail;
  Rail& lost = interface().rail(rail);
  works ? --lost.lanes_without : ++lost.lanes_without;
  interface().report(lost);
}

// That a peer has gone doesn't show that the rails to it work again, so nobody is told.
Lane::~Lane() {
  for (uint8_t rail = 0; rail < kMostRails; ++rail) {
    if ((lost_rails_ >> rail & 1) == 0) continue;
    Rail& lost = interface().rail(rail);
    if (--lost.lanes_without == 0 && !lost.is_down()) lost.is_reported_down = false;
  }
}

void Lane::on_rails_changed() {
  connector_.review_route();
  if (connector_.announces()) due_ |= kAnnouncement;
  if (link_ != nullptr && link_->rail.failure) break_link(*link_);
  if (state_ != State::kEnded) wake();
}

transport::RouteSet Lane::routes() const {
  const Router& router = connector_.router();
  if (router.table() == nullptr) return transport::Lane::routes();
  return router.table()->stripes(route_.value_or(Route()), interface().down_rails(), peer_down_);
}

void Lane::connect_bulk(Route route, transport::LaneOwner& owner) {
  const auto lock = interface().lock_control();
  if (interface().budget().has_room_for(Budget::Extra::kBulk, true))
    connector_.factory().connect_bulk(connector_, route, owner);
}

// ---- What the ends tell each other

void Lane::announce_rails() {
  const Announcement announcement = {connector_.factory().listener().rails(),
                                     interface().down_rails(), interface().flush_page().address()};
  if (post_extension(encode(announcement))) due_ &= ~kAnnouncement;
}

void Lane::exchange_keys() {
  if (state_ != State::kReady || (due_ & kResume) != 0) return;
  const auto post = [this](auto KeyMap::* due) {
    if (queue_pair_ == nullptr) return false;
    auto& message = (*link_->keys).*due;
    if (message && post_extension(encode(*message))) message.reset();
    return !message;
  };
  if (post(&KeyMap::grant_due) && post(&KeyMap::query_due)) due_ &= ~kKeys;
}

bool Lane::post_extension(const ExtensionBytes& body) {
  return has_credit(false) && post_own(Packet::Kind::kFrame, {wire::control(wire::Type::kAck)},
                                       {body.data(), body.size()});
}

Result<> Lane::on_extension(Link& link, wire::Bytes bytes) {
  if (!connector_.terms().has_rails || is_bulk()) return fail(FI_WEFT_E_MALFORMED);
  Extension extension = WEFT_TRY(parse_extension(bytes, address()));
  if (auto* announcement = std::get_if<Announcement>(&extension)) {
    on_announcement(link, *announcement);
    return {};
  }
  if (link.keys == nullptr) return fail(FI_WEFT_E_MALFORMED);
  if (&link != link_) return {};
  if (const auto* query = std::get_if<KeyQuery>(&extension)) {
    if (link.route.own == 0) return fail(FI_WEFT_E_MALFORMED);
    link.keys->grant_due = grant_for(query->key, link.route.own);
    due_ |= kKeys;
  } else {
    link.keys->on_grant(std::get<KeyGrant>(extension));
  }
  wake();
  return {};
}

void Lane::on_announcement(const Link& link, Announcement& announcement) {
  const auto lock = interface().lock_control();
  // It may have been on its way for longer than this link's rail was down.
  announcement.down &= ~(1U << link.route.peer);
  connector_.learn_rails(announcement);
  terms_.has_routes = connector_.router().has_choice();
  const unsigned changed = std::exchange(peer_down_, announcement.down) ^ announcement.down;
  for (const Route route : connector_.router().table()->pairs()) {
    if (route.own != 0 && route.peer != 0 && (changed >> route.peer & 1) != 0)
      note_rail(route.own, (announcement.down >> route.peer & 1) == 0);
  }
}

// ---- Keys

KeyGrant Lane::grant_for(uint32_t key, uint8_t rail) const {
  MemoryRegion* region = interface().domain().regions().with_key(key);
  const Result<uint32_t> rail_key =
      region != nullptr ? region->remote_key_on(rail) : fail(FI_WEFT_E_REMOTE_ACCESS);
  if (!rail_key) return {key};
  return {key,
          *rail_key,
          (region->access() & FI_REMOTE_READ) != 0,
          (region->access() & FI_REMOTE_WRITE) != 0,
          reinterpret_cast<uintptr_t>(region->start()),
          region->length()};
}

/// A reply's get is that of a rendezvous, whose key is no region's, so nobody asks for it.
Result<KeyMap::Keys> Lane::find_keys(const KeyMap::Transfer& transfer, bool is_reply) {
  if (is_reply && link_->route.peer != 0) return fail(FI_WEFT_E_REMOTE_ACCESS);
  KeyMap& keys = *link_->keys;
  keys.release(posted_);
  const Result<KeyMap::Keys> found = keys.prepare(transfer);
  if (keys.query_due) due_ |= kKeys;
  if (found == KeyMap::Keys::kAwaited) is_blocked_ = true;
  if (keys.is_waiting()) want_tick();
  return found;
}

/// Whether there is a packet to replay, and its keys are known. It drops those that have none.
bool Lane::has_keys_to_replay() {
  while (!replay_.empty() && link_->keys != nullptr) {
    const Packet& packet = *replay_.front();
    // What follows a refused write, such as its CQ data, must not arrive either.
    Error error = packet.tracker != nullptr ? packet.tracker->error : Error();
    if (!error) {
      if (!packet.is_transfer()) return true;
      const Result<KeyMap::Keys> keys =
          find_keys({packet.rdma.local, packet.rdma.remote, packet.length, packet.rdma.remote_key,
                     packet.state.kind == Packet::Kind::kRead},
                    packet.state.is_reply);
      if (keys) return *keys == KeyMap::Keys::kReady;
      // A rendezvous can still be asked for with a CTS.
      error = packet.state.is_reply ? Error(FI_WEFT_E_REMOTE_ACCESS) : keys.error();
    }
    lose(replay_.pop(), error);
  }
  return !replay_.empty();
}

/// For the request that has just been chained on a link that is away from home.
void Lane::change_keys(const Packet& packet, ibv_send_wr& request) {
  interface().poll_for(*link_);
  if (link_->keys != nullptr) {
    link_->keys->note_posted();
    if (packet.is_transfer()) link_->keys->apply(request, packet.rdma.local == 0);
  }
  if (packet.buffer == nullptr || link_->route.own == 0) return;
  const Result<uint32_t> key = pool_.key_on(link_->route.own, packet);
  if (key) {
    request.sg_list->lkey = *key;
    return;
  }
  pool_.take_chain();
  first_at_posted_level_ = nullptr;
  on_post_failed(ENOMEM);
}

}  // namespace weft::rc
