#include "object/exit_hook.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <new>

#include "base/fork.hpp"
#include "object/trigger_queue.hpp"

namespace weft {
namespace {

/// Never destroyed: static destructors run before libfabric has finished with us.
struct OpenDomains {
  std::mutex mutex;
  List<Domain, AtExit> domains;
  std::shared_mutex closing;
};

OpenDomains& open_domains() {
  alignas(OpenDomains) static std::byte storage[sizeof(OpenDomains)];
  static OpenDomains& instance = *new (storage) OpenDomains;
  return instance;
}

/// A thread of the parent's may have held these when it forked.
[[gnu::constructor]] void unlock_domains_in_children() {
  open_domains();
  pthread_atfork(nullptr, nullptr, [] {
    std::construct_at(&open_domains().mutex);
    std::construct_at(&open_domains().closing);
  });
}

/// The wait for a lock has a limit, as the holder may be the thread that is exiting, from a signal
/// handler.
constexpr Milliseconds kPatience = 2000;

template <typename Mutex>
std::unique_lock<Mutex> try_to_lock(Mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  for (const Milliseconds start = now(); !lock && now() - start < kPatience && !lock.try_lock();)
    wait_until_readable({}, 1);
  return lock;
}

}  // namespace

void ExitHook::add_domain(Domain& domain) {
  const std::lock_guard lock(open_domains().mutex);
  const ForkGuard whole_list;
  open_domains().domains.push_back(domain);
}

void ExitHook::remove_domain(Domain& domain) {
  const std::lock_guard lock(open_domains().mutex);
  const ForkGuard whole_list;
  unlist<AtExit>(domain);
}

std::shared_lock<std::shared_mutex> ExitHook::permit_closing() {
  return std::shared_lock(open_domains().closing);
}

void ExitHook::run_all() noexcept {
  // This lock keeps every listed domain from being destroyed.
  const auto listing = try_to_lock(open_domains().mutex);
  if (!listing) return;
  List<Domain, AtExit>& domains = open_domains().domains;

  for (auto next = domains.begin(); next != domains.end();) {
    Domain& domain = *next++;
    // A forked child leaves its parent's domains alone.
    if (domain.process() != getpid() || !domain.control_lock().try_lock_for(kPatience)) {
      unlist<AtExit>(domain);
      continue;
    }
    const std::lock_guard lock(domain.control_lock(), std::adopt_lock);
    domain.triggers().drop([](const Trigger& /*trigger*/) { return true; });
    for (ExitHook& hook : domain.exit_hooks()) hook.release_buffers();
    domain.caches().trim();
  }
  if (domains.empty()) return;

  const auto closing = try_to_lock(open_domains().closing);
  if (!closing) return;
  const Milliseconds start = now();
  for (Domain& domain : domains) {
    Domain::Guard guard = Domain::Guard::control(domain);
    while (!domain.exit_hooks().empty()) {
      ExitHook& hook = domain.exit_hooks().front();
      unlist<AtExit>(hook);
      const Milliseconds left = domain.settings().peer_timeout - (now() - start);
      hook.drain(guard, std::max<Milliseconds>(left, 0));
    }
  }
}

}  // namespace weft
