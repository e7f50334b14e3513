#include "engine/operation.hpp"

namespace weft::engine {
namespace {

/// A handle is an index, with the number of times that it has been reused above it.
constexpr uint64_t kReuse = uint64_t{1} << 32;

}  // namespace

bool Operation::pin(memory::RegistrationCache& cache, memory::Use use) {
  if (pinned) return true;
  auto registration = registrations.begin();
  for (Piece& piece : local.all()) {
    Result<memory::Registration> acquired = cache.acquire(piece.bytes(), piece.length, use);
    if (!acquired) {
      unpin();
      return false;
    }
    piece.key = use == memory::Use::kRemoteRead ? acquired->remote_key() : acquired->local_key();
    *registration++ = std::move(*acquired);
  }
  pinned = true;
  return true;
}

void Operation::unpin() {
  pinned = false;
  if (registrations.front()) registrations = {};
}

void Operation::revoke() {
  for (memory::Registration& registration : registrations) registration.revoke();
  unpin();
}

void Operation::keep_copy() {
  copy.resize(length);
  local.gather(0, copy);
  local.clear();
  local.add(copy.data(), copy.size());
}

Operation& Operations::reserve() {
  if (free_ == nullptr) {
    all_.push_back(std::make_unique<Operation>());
    free_ = all_.back().get();
    free_->handle = all_.size() - 1;
  }
  return *free_;
}

Operation& Operations::take(Operation::Origin origin, Operation::Step step) {
  Operation& operation = reserve();
  free_ = operation.next;
  operation.offset = 0;
  operation.error = {};
  operation.holds = 0;
  operation.origin = origin;
  operation.step = step;
  operation.started = false;
  operation.probed = false;
  operation.canceling = false;
  return operation;
}

void Operations::give(Operation& operation) {
  unlist<OfSession>(operation);
  operation.unpin();
  operation.handle += kReuse;
  operation.next = std::exchange(free_, &operation);
}

Operation* Operations::find_awaiting(uint64_t handle, const Session& session) const {
  if (handle % kReuse >= all_.size()) return nullptr;
  Operation& operation = *all_[handle % kReuse];
  const bool found =
      operation.handle == handle && operation.awaiting && operation.session == &session;
  return found ? &operation : nullptr;
}

}  // namespace weft::engine
