#include "object/bindings.hpp"

namespace weft {
namespace {

/// Null where nothing is bound.
std::array<DriverSet*, 9> sets_of(const Bindings& bindings, Domain& domain) {
  const auto of = [](const auto& object) { return object ? &object->drivers() : nullptr; };
  return {of(bindings.transmit_queue), of(bindings.receive_queue), of(bindings.sends),
          of(bindings.receives),       of(bindings.writes),        of(bindings.reads),
          of(bindings.remote_writes),  of(bindings.remote_reads),  &domain.drivers()};
}

void remove_from(std::span<DriverSet* const> sets, Driver& driver) {
  for (DriverSet* set : sets) {
    if (set != nullptr) set->remove(driver);
  }
}

Result<> add_to(std::span<DriverSet* const> sets, Driver& driver) {
  for (size_t i = 0; i < sets.size(); ++i) {
    const Result<> added = sets[i] != nullptr ? sets[i]->add(driver) : Result<>();
    if (added) continue;
    remove_from(sets.first(i), driver);
    return added;
  }
  return {};
}

}  // namespace

Result<> Bindings::attach(Domain& domain, Driver& driver) const {
  return add_to(sets_of(*this, domain), driver);
}

void Bindings::detach(Domain& domain, Driver& driver) const {
  remove_from(sets_of(*this, domain), driver);
}

}  // namespace weft
