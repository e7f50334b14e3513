// The size at which a message had better go by rendezvous. docs/architecture.md has the reasoning.
#pragma once

#include <algorithm>
#include <bit>

#include "base/settings.hpp"
#include "transport/lane.hpp"

namespace weft::protocol {

/// No peer's limit is below this, so the short path needn't ask.
inline size_t least_eager_limit(const Settings& settings) {
  return settings.derives_eager_limit ? std::min(settings.buffer_size, settings.eager_limit)
                                      : settings.eager_limit;
}

inline size_t eager_limit_for(const Settings& settings, const transport::Lane::Costs& costs) {
  // In nanoseconds: one core copies 10 GB/s, and both ends look a registration up.
  constexpr double kCopyPerByte = 0.1;
  constexpr double kLookUps = 1500;

  const size_t most = settings.eager_limit;
  const double saved_per_byte = kCopyPerByte - costs.nanoseconds_per_byte;
  if (!settings.derives_eager_limit || costs.nanoseconds_per_byte == 0 || saved_per_byte <= 0)
    return most;
  const double break_even = std::min((costs.round_trip_nanoseconds + kLookUps) / saved_per_byte,
                                     static_cast<double>(most));
  return std::max(std::bit_floor(static_cast<size_t>(break_even)), least_eager_limit(settings));
}

}  // namespace weft::protocol
