#include "object/debtor.hpp"

#include <unistd.h>

#include <mutex>
#include <new>

namespace weft {
namespace {

/// Never destroyed: static destructors run before libfabric has finished with us.
struct Ledger {
  std::mutex mutex;
  List<Debtor, Open> debtors;
};

Ledger& ledger() {
  alignas(Ledger) static std::byte storage[sizeof(Ledger)];
  static Ledger& instance = *new (storage) Ledger;
  return instance;
}

/// The thread that holds it may be the one that is exiting, from a signal handler.
bool comes_free(std::mutex& mutex) {
  constexpr Milliseconds kPatience = 100;
  for (Milliseconds waited = 0; waited < kPatience; ++waited) {
    if (const std::unique_lock lock(mutex, std::try_to_lock); lock) return true;
    wait_until_readable({}, 1);
  }
  return false;
}

}  // namespace

void Debtor::enlist(Domain& domain) {
  home_ = &domain;
  process_ = getpid();
  const std::lock_guard guard(ledger().mutex);
  ledger().debtors.push_back(*this);
}

void Debtor::delist() {
  const std::lock_guard guard(ledger().mutex);
  unlist<Open>(*this);
}

void Debtor::settle_all() noexcept {
  List<Debtor, Open> open;
  if (!comes_free(ledger().mutex)) return;
  {
    const std::lock_guard guard(ledger().mutex);
    open.swap(ledger().debtors);
  }
  open.remove_if([](const Debtor& debtor) {
    return debtor.process_ != getpid() || !comes_free(debtor.home_->mutex());
  });
  for (Debtor& debtor : open) {
    const Domain::Guard guard(*debtor.home_);
    debtor.forget_application();
  }
  for (Debtor& debtor : open) {
    Domain::Guard guard(*debtor.home_);
    debtor.settle(guard, debtor.home_->settings().peer_timeout);
  }
}

}  // namespace weft
