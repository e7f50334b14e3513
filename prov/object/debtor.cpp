#include "object/debtor.hpp"

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <new>

namespace weft {
namespace {

/// Never destroyed: static destructors run before libfabric has finished with us.
struct Ledger {
  std::mutex mutex;
  List<Debtor, Open> debtors;
  std::shared_mutex closing;
};

Ledger& ledger() {
  alignas(Ledger) static std::byte storage[sizeof(Ledger)];
  static Ledger& instance = *new (storage) Ledger;
  return instance;
}

/// With a limit, as the holder may be the thread that is exiting, from a signal handler.
template <typename Mutex>
std::unique_lock<Mutex> try_for(Mutex& mutex, Milliseconds patience) {
  std::unique_lock lock(mutex, std::try_to_lock);
  for (Milliseconds waited = 0; !lock && waited < patience && !lock.try_lock(); ++waited)
    wait_until_readable({}, 1);
  return lock;
}

constexpr Milliseconds kLongestCall = 100;
constexpr Milliseconds kLongestClose = 2000;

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

std::shared_lock<std::shared_mutex> Debtor::permit_closing() {
  return std::shared_lock(ledger().closing);
}

void Debtor::settle_all() noexcept {
  const auto closing = try_for(ledger().closing, kLongestClose);
  if (!closing) return;
  List<Debtor, Open> open;
  if (const auto lock = try_for(ledger().mutex, kLongestCall)) open.swap(ledger().debtors);
  open.remove_if([](const Debtor& debtor) {
    return debtor.process_ != getpid() || !try_for(debtor.home_->mutex(), kLongestCall);
  });
  for (Debtor& debtor : open) {
    const Domain::Guard guard(*debtor.home_);
    debtor.forget_application();
  }
  const Milliseconds start = now();
  for (Debtor& debtor : open) {
    Domain::Guard guard(*debtor.home_);
    const Milliseconds left = debtor.home_->settings().peer_timeout - (now() - start);
    debtor.settle(guard, std::max<Milliseconds>(left, 0));
  }
}

}  // namespace weft
