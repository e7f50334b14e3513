#include "object/address_vector.hpp"

#include <algorithm>
#include <bit>
#include <cinttypes>
#include <numeric>

#include "verbs/port.hpp"

namespace weft {
namespace {

constexpr int kMostContextBits = 32;  // An index takes the rest.
constexpr size_t kSmallestTable = 64;
// A named AV can't grow, so it has at least this much room, whatever `count` says.
constexpr size_t kSmallestNamedTable = 16384;

Result<> check(const fi_av_attr& attributes) {
  const uint64_t unknown = attributes.flags & ~(FI_EVENT | FI_READ | FI_SYMMETRIC | FI_AV_USER_ID);
  if (unknown != 0) return refuse(FI_EBADFLAGS, "an AV has no flags %#" PRIx64, unknown);
  if (static_cast<unsigned>(attributes.type) > FI_AV_TABLE)
    return invalid("AV type %d is unknown", attributes.type);
  if (attributes.rx_ctx_bits < 0 || attributes.rx_ctx_bits > kMostContextBits)
    return invalid("rx_ctx_bits is %d, not from 0 to %d", attributes.rx_ctx_bits, kMostContextBits);
  if ((attributes.flags & FI_READ) != 0 && attributes.name == nullptr)
    return invalid("a read-only AV needs a name");
  return {};
}

// A named AV's block is an array of each address's fi_addr_t, and then the table.
size_t named_block_size(size_t capacity) {
  return capacity * sizeof(fi_addr_t) + AddressTable::block_size(capacity);
}

Failure too_many() {
  return refuse(FI_ENOSPC, "an AV holds at most %zu addresses", AddressTable::kLargestCapacity);
}

}  // namespace

Result<std::unique_ptr<AddressVector>> AddressVector::open(Domain& domain, fi_av_attr& attributes,
                                                           void* context) {
  WEFT_TRY(check(attributes));
  auto vector = std::make_unique<AddressVector>();
  vector->fid = {.fclass = FI_CLASS_AV, .context = context};
  vector->domain_ = Ref(domain);
  vector->context_bits_ = static_cast<unsigned>(attributes.rx_ctx_bits);
  vector->has_user_ids_ = (attributes.flags & FI_AV_USER_ID) != 0;
  vector->read_only_ = (attributes.flags & FI_READ) != 0;
  vector->asynchronous_ = (attributes.flags & FI_EVENT) != 0;
  // A private AV grows in linear time, so it needn't trust `count`.
  WEFT_TRY(attributes.name != nullptr ? vector->open_named(attributes) : vector->reserve(1));
  if (attributes.type == FI_AV_UNSPEC) attributes.type = FI_AV_TABLE;
  return vector;
}

Result<> AddressVector::open_named(fi_av_attr& attributes) {
  if (attributes.count > AddressTable::kLargestCapacity) return too_many();
  const size_t wanted = std::bit_ceil(std::max(attributes.count, kSmallestNamedTable));
  const std::string name = "av1-" + domain_->port().name + "-" + attributes.name;
  shared_block_ = WEFT_TRY(SharedMemory::open(name, read_only_ ? 0 : named_block_size(wanted)));

  // Its creator chose the capacity.
  const std::span<std::byte> block = shared_block_->bytes();
  const size_t capacity = block.size() / (named_block_size(1) - named_block_size(0));
  if (!std::has_single_bit(capacity) || named_block_size(capacity) != block.size())
    return invalid("the shared memory of AV \"%s\" is damaged", attributes.name);
  auto* handles = reinterpret_cast<fi_addr_t*>(block.data());
  table_ = AddressTable(handles + capacity, capacity);
  announced_.resize(capacity);
  if (!read_only_) {
    const SharedMemory::WriteLock lock(shared_block_.get());
    if (table_.extent() == 0) std::iota(handles, handles + capacity, fi_addr_t{0});
  }
  if (attributes.map_addr == nullptr) attributes.map_addr = handles;

  // Whatever the application polls must look for changes, before the data paths run.
  WEFT_TRY(domain_->drivers().add(*this, DriverSet::Turn::kFirst));
  return domain_->drivers().lead_all();
}

AddressVector::~AddressVector() {
  if (events_) events_->withdraw(fid);
  if (shared_block_) domain_->drivers().remove(*this);
}

Result<> AddressVector::bind(EventQueue& queue, uint64_t flags) {
  if (flags != 0) return invalid("fi_av_bind takes no flags");
  if (&queue.fabric() != &domain_->fabric())
    return invalid("the event queue belongs to another fabric");
  if (events_) return invalid("an event queue is already bound");
  events_ = Ref(queue);
  return {};
}

fi_addr_t AddressVector::find(const Address& address) const {
  const fi_addr_t index = table_.find(address);
  return table_.uses(index) != 0 ? index : FI_ADDR_NOTAVAIL;
}

Result<> AddressVector::reserve(size_t count) {
  if (count > AddressTable::kLargestCapacity) return too_many();
  if (shared_block_) return {};
  const size_t needed = count + (private_block_ ? table_.extent() - free_indices_.size() : 0);
  if (needed <= table_.capacity()) return {};
  if (needed > AddressTable::kLargestCapacity) return too_many();

  const size_t capacity = std::bit_ceil(std::max(needed, kSmallestTable));
  std::unique_ptr<void, Free> block(std::calloc(AddressTable::block_size(capacity), 1));
  if (!block) return refuse(FI_ENOMEM, "no memory for an AV of %zu addresses", capacity);
  AddressTable table(block.get(), capacity);
  if (private_block_) table.copy_from(table_);
  table_ = table;
  private_block_ = std::move(block);
  return {};
}

Result<fi_addr_t> AddressVector::claim_index(const Address& address) {
  fi_addr_t index = table_.find(address);
  if (index != FI_ADDR_NOTAVAIL) return index;
  if (free_indices_.empty()) {
    index = table_.extent();
    if (index == table_.capacity())
      return refuse(FI_ENOSPC, "the named AV is full: create it with a count above %zu", index);
  } else {
    std::ranges::pop_heap(free_indices_, std::greater());
    index = free_indices_.back();
    free_indices_.pop_back();
  }
  table_.place(index, address);
  return index;
}

Result<fi_addr_t> AddressVector::insert(const Address& address, const fi_addr_t* user_id) {
  if (user_id != nullptr && user_ids_.capacity() < table_.capacity())
    user_ids_.reserve(table_.capacity());  // What can fail comes first.
  const fi_addr_t index = WEFT_TRY(claim_index(address));
  const uint32_t uses = table_.uses(index);
  if (uses == UINT32_MAX) return refuse(FI_ENOSPC, "the address has been inserted too often");
  table_.set_uses(index, uses + 1);
  if (user_id != nullptr) store_user_id(index, *user_id);
  if (uses == 0 || user_id != nullptr) announce(index, true);
  return index;
}

Result<> AddressVector::remove(std::span<const fi_addr_t> addresses, uint64_t flags) {
  if (flags != 0) return refuse(FI_EBADFLAGS, "fi_av_remove takes no flags");
  if (read_only_) return refuse(FI_EACCES, "the AV is read-only");
  const size_t most_free = free_indices_.size() + addresses.size();
  if (most_free > free_indices_.capacity()) free_indices_.reserve(std::bit_ceil(most_free));

  const SharedMemory::WriteLock lock(shared_block_.get());
  Result<> outcome;
  for (const fi_addr_t address : addresses) {
    const fi_addr_t index = address & index_mask();
    const uint32_t uses = table_.uses(index);
    if (uses == 0) {
      outcome = invalid("fi_addr_t %#" PRIx64 " is not in the AV", address);
      continue;
    }
    table_.set_uses(index, uses - 1);
    if (uses > 1) continue;
    if (!shared_block_) {
      table_.erase(index);
      free_indices_.push_back(static_cast<uint32_t>(index));
      std::ranges::push_heap(free_indices_, std::greater());
    }
    announce(index, false);
  }
  return outcome;
}

Result<> AddressVector::set_user_id(fi_addr_t address, fi_addr_t user_id, uint64_t flags) {
  if (flags != 0) return refuse(FI_EBADFLAGS, "fi_av_set_user_id takes no flags");
  if (!has_user_ids_) return invalid("fi_av_set_user_id needs an AV opened with FI_AV_USER_ID");
  const fi_addr_t index = address & index_mask();
  if (table_.uses(index) == 0) return invalid("fi_addr_t %#" PRIx64 " is not in the AV", address);
  store_user_id(index, user_id);
  announce(index, true);
  return {};
}

void AddressVector::store_user_id(fi_addr_t index, fi_addr_t user_id) {
  while (user_ids_.size() <= index) user_ids_.push_back(default_source(user_ids_.size()));
  user_ids_[index] = user_id;
}

void AddressVector::announce(fi_addr_t index, bool present) noexcept {
  if (shared_block_) announced_[index] = present;
  if (!present && index < user_ids_.size()) user_ids_[index] = default_source(index);
  const Address& address = table_.address(index);
  for (AddressObserver* observer : observers_)
    present ? observer->on_insert(index, address) : observer->on_remove(index, address);
}

void AddressVector::progress() noexcept {
  const uint32_t generation = table_.generation();
  if (std::exchange(announced_generation_, generation) == generation) return;
  for (size_t index = 0; index < table_.extent(); ++index) {
    const bool present = table_.uses(index) != 0;
    if (present != announced_[index]) announce(index, present);
  }
}

bool AddressVector::arm() noexcept {
  progress();
  return true;
}

AddressVector::Insertion::Insertion(AddressVector& vector, fi_addr_t* results, uint64_t flags,
                                    void* context)
    : vector_(vector),
      lock_(vector.shared_block_.get()),
      results_(results),
      flags_(flags),
      context_(context) {}

Result<> AddressVector::Insertion::begin(size_t count) {
  if (const uint64_t unknown = flags_ & ~(FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID))
    return refuse(FI_EBADFLAGS, "an AV insertion has no flags %#" PRIx64, unknown);
  if (vector_.read_only_) return refuse(FI_EACCES, "the AV is read-only");
  if (vector_.asynchronous_ && !vector_.events_)
    return refuse(FI_ENOEQ, "an AV opened with FI_EVENT needs an event queue");
  if ((flags_ & FI_SYNC_ERR) != 0 && (vector_.asynchronous_ || context_ == nullptr))
    return invalid("FI_SYNC_ERR needs a synchronous AV, and an array of int as the context");
  if ((flags_ & FI_AV_USER_ID) != 0 && (vector_.has_user_ids_ || results_ == nullptr))
    return invalid("FI_AV_USER_ID needs the ids in fi_addr, and an AV opened without that flag");
  return vector_.reserve(count);
}

void AddressVector::Insertion::add(const Result<Address>& address) noexcept {
  const size_t position = position_++;
  const fi_addr_t* user_id = (flags_ & FI_AV_USER_ID) != 0 ? results_ + position : nullptr;
  Result<fi_addr_t> index = fail(FI_WEFT_E_NO_MEMORY);
  try {
    index = address ? vector_.insert(*address, user_id) : fail(address.error());
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): `index` says so already.
  }

  if (results_ != nullptr) results_[position] = index.value_or(FI_ADDR_NOTAVAIL);
  if ((flags_ & FI_SYNC_ERR) != 0)
    static_cast<int*>(context_)[position] = index ? 0 : index.error().fi_errno();
  if (index) {
    ++inserted_;
  } else if (vector_.asynchronous_) {
    vector_.events_->post_call_error(vector_.fid, context_, index.error(), position);
  }
}

int AddressVector::Insertion::finish() noexcept {
  if (!vector_.asynchronous_) return inserted_;
  vector_.events_->post(FI_AV_COMPLETE, vector_.fid, context_, static_cast<uint64_t>(inserted_));
  return 0;
}

}  // namespace weft
