// The wait of a closing data path for its peers.
#pragma once

#include <optional>

#include "base/address.hpp"
#include "base/log.hpp"
#include "object/domain.hpp"

namespace weft {

/// Drives the domain until `awaited(Milliseconds waited)` names no peer, and is false if `limit`
/// passes first. It sleeps on `driver`, with `guard` released.
bool linger(Domain& domain, Domain::Guard& guard, Driver& driver, Milliseconds limit,
            const auto& awaited) {
  constexpr Milliseconds kWarningPeriod = 10'000;
  // Between looks at the domain's other endpoints, which may be the peers that we wait for.
  constexpr Milliseconds kNap = 1;

  const Milliseconds start = now();
  for (Milliseconds warn_after = kWarningPeriod;;) {
    const bool is_idle = driver.arm();
    const Milliseconds waited = now() - start;
    const std::optional<Address> peer = awaited(waited);
    if (!peer) return true;
    if (waited >= limit) return false;
    if (waited >= warn_after) {
      WEFT_WARN("closing waits for %s to take what was sent to it; FI_WEFT_LINGER sets a bound",
                peer->text().c_str());
      warn_after += kWarningPeriod;
    }
    domain.drivers().drive();
    const Descriptors descriptors = driver.descriptors();
    guard.unlock();
    wait_until_readable(descriptors, is_idle ? kNap : 0);
    guard.lock();
  }
}

}  // namespace weft
