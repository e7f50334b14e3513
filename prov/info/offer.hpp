// What each kind of endpoint can do on a port.
#pragma once

#include "info/attributes.hpp"
#include "verbs/port.hpp"

namespace weft::info {

enum class Kind : uint8_t { kRdm, kDirectMsg, kEngineMsg, kDatagram };

/// In the order in which fi_getinfo lists them.
inline constexpr Kind kKinds[] = {Kind::kRdm, Kind::kDirectMsg, Kind::kEngineMsg, Kind::kDatagram};

const char* name_of(Kind kind);

/// The endpoint of this kind that comes nearest to the request, in which `ep.tx_ctx_cnt`, the
/// op_flags and the enumerations are still to be chosen.
struct Offer : Attributes {
  Offer(Kind kind, const verbs::Port& port, const Request& request);

  /// Every capability that could have been asked for. `caps` has those that the request gets.
  uint64_t possible_caps = 0;
};

}  // namespace weft::info
