#include "protocol/arithmetic.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>
#include <limits>
#include <type_traits>

namespace weft::protocol {
namespace {

constexpr unsigned kDifference = FI_MSWAP + 1;  // FI_DIFF, which older headers lack.

template <typename... Operations>
constexpr uint32_t set_of(Operations... operations) {
  return ((uint32_t{1} << operations) | ...);
}

constexpr uint32_t kForEveryType = set_of(FI_SUM, kDifference, FI_PROD, FI_LOR, FI_LAND, FI_LXOR,
                                          FI_ATOMIC_READ, FI_ATOMIC_WRITE, FI_CSWAP, FI_CSWAP_NE);
constexpr uint32_t kNeedOrder =
    set_of(FI_MIN, FI_MAX, FI_CSWAP_LE, FI_CSWAP_LT, FI_CSWAP_GE, FI_CSWAP_GT);
constexpr uint32_t kNeedBits = set_of(FI_BOR, FI_BAND, FI_BXOR, FI_MSWAP);
constexpr uint32_t kComparing =
    set_of(FI_CSWAP, FI_CSWAP_NE, FI_CSWAP_LE, FI_CSWAP_LT, FI_CSWAP_GE, FI_CSWAP_GT, FI_MSWAP);

template <typename T>
concept Ordered = requires(T value) { value < value; };
template <typename T>
concept Integer = requires(T value) { value & value; };

template <typename T>
T load(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <typename T>
void store(std::byte* bytes, T value) {
  if constexpr (Ordered<T>) {
    // The x87's long double has padding, which would show the peer a piece of our stack.
    constexpr bool kPadded = std::is_same_v<T, long double> && std::numeric_limits<T>::digits == 64;
    std::memcpy(bytes, &value, kPadded ? 10 : sizeof value);
  } else {
    store(bytes, __real__ value);
    store(bytes + sizeof value / 2, __imag__ value);
  }
}

/// Whether an operation that chooses between the two values chooses the operand.
template <typename T>
bool replaces(unsigned operation, T target, T operand, T compare) {
  if constexpr (Ordered<T>) {
    if (operation == FI_MIN) return operand < target;
    if (operation == FI_MAX) return operand > target;
    if (operation == FI_CSWAP_LE) return compare <= target;
    if (operation == FI_CSWAP_LT) return compare < target;
    if (operation == FI_CSWAP_GE) return compare >= target;
    if (operation == FI_CSWAP_GT) return compare > target;
  }
  if (operation == FI_CSWAP) return compare == target;
  if (operation == FI_CSWAP_NE) return compare != target;
  return operation == FI_ATOMIC_WRITE;
}

template <typename T>
T calculate(unsigned operation, T target, T operand, T compare) {
  if (operation == FI_LOR) return T(target != T(0) || operand != T(0));
  if (operation == FI_LAND) return T(target != T(0) && operand != T(0));
  if (operation == FI_LXOR) return T((target != T(0)) != (operand != T(0)));
  if constexpr (Integer<T>) {
    T result = (operand & compare) | (target & ~compare);  // FI_MSWAP.
    if (operation == FI_BOR) result = target | operand;
    if (operation == FI_BAND) result = target & operand;
    if (operation == FI_BXOR) result = target ^ operand;
    // These wrap around, where the plain operators' overflow would be undefined.
    if (operation == FI_SUM) __builtin_add_overflow(target, operand, &result);
    if (operation == kDifference) __builtin_sub_overflow(target, operand, &result);
    if (operation == FI_PROD) __builtin_mul_overflow(target, operand, &result);
    return result;
  } else {
    if (operation == FI_SUM) return target + operand;
    return operation == kDifference ? target - operand : target * operand;
  }
}

/// Changes one element, in a copy that nobody else sees.
using Combine = void (*)(unsigned operation, std::byte* element, const std::byte* operand,
                         const std::byte* compare);

template <typename T>
void combine(unsigned operation, std::byte* element, const std::byte* operand,
             const std::byte* compare) {
  constexpr uint32_t kChoosing = kNeedOrder | set_of(FI_ATOMIC_WRITE, FI_CSWAP, FI_CSWAP_NE);
  if ((kChoosing & set_of(operation)) == 0) {
    store(element, calculate(operation, load<T>(element), load<T>(operand), load<T>(compare)));
  } else if (replaces(operation, load<T>(element), load<T>(operand), load<T>(compare))) {
    std::memcpy(element, operand, sizeof(T));
  }
}

struct ElementType {
  Combine combine;
  uint32_t operations;
  uint8_t size;
  uint8_t part_size;  ///< Half the size, for a complex number.
};

template <typename T>
constexpr ElementType kType = {
    combine<T>, kForEveryType | (Ordered<T> ? kNeedOrder : 0) | (Integer<T> ? kNeedBits : 0),
    sizeof(T), Ordered<T> ? sizeof(T) : sizeof(T) / 2};

/// In the order of enum fi_datatype.
constexpr ElementType kTypes[] = {
    kType<int8_t>,         kType<uint8_t>,
    kType<int16_t>,        kType<uint16_t>,
    kType<int32_t>,        kType<uint32_t>,
    kType<int64_t>,        kType<uint64_t>,
    kType<float>,          kType<double>,
    kType<_Complex float>, kType<_Complex double>,
    kType<long double>,    kType<_Complex long double>,
#ifdef __SIZEOF_INT128__
    kType<__int128_t>,     kType<__uint128_t>,
#endif
};
constexpr size_t kLargestElement = sizeof(_Complex long double);

// Both updates hand `change` a copy of the element, and leave its old value in `old`. Neither
// writes an element that stays the same: what FI_ATOMIC_READ reads may be read-only.

template <typename Word, typename Change>
void update_atomically(std::byte* target, std::byte* old, Change change) {
  auto* word = reinterpret_cast<Word*>(target);
  Word seen = __atomic_load_n(word, __ATOMIC_SEQ_CST);
  Word wanted = 0;
  do {
    wanted = seen;
    change(reinterpret_cast<std::byte*>(&wanted));
  } while (wanted != seen && !__atomic_compare_exchange_n(word, &seen, wanted, true,
                                                          __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
  if (old != nullptr) std::memcpy(old, &seen, sizeof seen);
}

template <typename Change>
void update_plainly(std::byte* target, size_t size, std::byte* old, Change change,
                    AddressMutexes* mutexes) {
  std::unique_lock<std::mutex> lock;
  if (mutexes != nullptr) lock = std::unique_lock(mutexes->of(target));
  std::byte wanted[kLargestElement];
  std::memcpy(wanted, target, size);
  change(wanted);
  if (old != nullptr) std::memcpy(old, target, size);
  if (std::memcmp(wanted, target, size) != 0) std::memcpy(target, wanted, size);
}

[[gnu::noinline]] void apply_to_each(unsigned type, unsigned operation, size_t count,
                                     std::byte* target, const std::byte* operand,
                                     const std::byte* compare, std::byte* before,
                                     AddressMutexes* mutexes) {
  const size_t size = kTypes[type].size;
  const size_t atomic_size = reinterpret_cast<uintptr_t>(target) % size == 0 ? size : 0;
  if ((kComparing & set_of(operation)) == 0) compare = operand;  // Loaded, and then ignored.
  for (size_t offset = 0; offset < count * size; offset += size) {
    const auto change = [&](std::byte* element) {
      if (operation == FI_ATOMIC_READ) return;
      kTypes[type].combine(operation, element, operand + offset, compare + offset);
    };
    std::byte* old = before != nullptr ? before + offset : nullptr;
    switch (atomic_size) {
      case 1:
        update_atomically<uint8_t>(target + offset, old, change);
        break;
      case 2:
        update_atomically<uint16_t>(target + offset, old, change);
        break;
      case 4:
        update_atomically<uint32_t>(target + offset, old, change);
        break;
      case 8:
        update_atomically<uint64_t>(target + offset, old, change);
        break;
      default:
        update_plainly(target + offset, size, old, change, mutexes);
    }
  }
}

}  // namespace

size_t atomic_type_size(unsigned type) { return type < std::size(kTypes) ? kTypes[type].size : 0; }

bool is_valid_atomic(AtomicFamily family, unsigned type, unsigned operation) {
  if (type >= std::size(kTypes) || operation > kDifference) return false;
  uint32_t in_family = family == AtomicFamily::kCompare ? kComparing : ~kComparing;
  if (family == AtomicFamily::kPlain) in_family &= ~set_of(FI_ATOMIC_READ);
  return (kTypes[type].operations & in_family & set_of(operation)) != 0;
}

bool is_comparing_atomic(unsigned operation) { return (kComparing & set_of(operation)) != 0; }

void apply_atomic(unsigned type, unsigned operation, size_t count, std::byte* target,
                  const std::byte* operand, const std::byte* compare, std::byte* before,
                  AddressMutexes* mutexes) {
  // A counter or a ticket, which the CPU adds to in one step that never has to be tried again.
  const bool is_counter = operation == FI_SUM && count == 1 &&
                          (type == FI_UINT64 || type == FI_INT64) &&
                          reinterpret_cast<uintptr_t>(target) % sizeof(uint64_t) == 0;
  if (!is_counter)
    return apply_to_each(type, operation, count, target, operand, compare, before, mutexes);
  const uint64_t old = __atomic_fetch_add(reinterpret_cast<uint64_t*>(target),
                                          load<uint64_t>(operand), __ATOMIC_SEQ_CST);
  if (before != nullptr) store(before, old);
}

void swap_atomic_bytes(unsigned type, size_t count, std::byte* elements) {
  if (std::endian::native == std::endian::little) return;
  const ElementType& known = kTypes[type];
  for (size_t offset = 0; offset < count * known.size; offset += known.part_size) {
    std::reverse(elements + offset, elements + offset + known.part_size);
  }
}

}  // namespace weft::protocol
