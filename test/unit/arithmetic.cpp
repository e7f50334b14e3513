// Every atomic operation on every type, against the formulas of fi_atomic(3).
#include "protocol/arithmetic.hpp"

#include <sys/mman.h>

#include <cmath>
#include <limits>
#include <thread>

extern "C" {
#include "../api/support.h"
}

namespace {

using namespace weft::protocol;
using enum AtomicFamily;

constexpr unsigned kDifference = 19;  // FI_DIFF in libfabric 2.
constexpr unsigned kTypeCount = FI_UINT128 + 1;
constexpr size_t kElements = 200;

template <typename T>
concept Real = requires(T value) { value < value; };
template <typename T>
concept Whole = requires(T value) { value % value; };

/// Often an edge, and often from so few values that comparisons meet equal ones.
template <typename T>
T random_value(uint64_t* seed) {
  const uint64_t bits = next_random(seed);
  if constexpr (!Real<T>) {
    T value;
    __real__ value = random_value<decltype(+__real__ value)>(seed);
    __imag__ value = bits % 2 == 0 ? 0 : random_value<decltype(+__real__ value)>(seed);
    return value;
  } else if constexpr (Whole<T>) {
    const auto top = static_cast<T>(__uint128_t{1} << (8 * sizeof(T) - 1));
    const T edges[] = {0, 1, 2, static_cast<T>(-1), top, static_cast<T>(~top)};
    if (bits % 2 == 0) return edges[bits / 2 % std::size(edges)];
    return static_cast<T>(__uint128_t{next_random(seed)} << 64 | next_random(seed));
  } else {
    using Limits = std::numeric_limits<T>;
    const T edges[] = {0, -T{0}, 1, -1, Limits::infinity(), Limits::quiet_NaN(), Limits::max()};
    if (bits % 2 == 0) return edges[bits / 2 % std::size(edges)];
    return static_cast<T>(static_cast<int16_t>(bits >> 8)) / 8;
  }
}

template <typename T>
bool same(T left, T right) {
  if constexpr (!Real<T>) {
    return same(__real__ left, __real__ right) && same(__imag__ left, __imag__ right);
  } else if constexpr (Whole<T>) {
    return left == right;
  } else {
    if (std::isnan(left)) return std::isnan(right);
    return left == right && std::signbit(left) == std::signbit(right);
  }
}

/// Does to `addr` what the man page says. False if C has no such operation on this type.
template <typename T>
bool model(unsigned operation, T& addr, T buf, T compare) {
  using Wrapping = std::conditional_t<Whole<T>, __uint128_t, T>;
  const T zero = 0;
  const auto when = [&](unsigned named, auto value) {
    if (operation == named) addr = static_cast<T>(value);
    return operation == named;
  };
  bool known = when(FI_SUM, static_cast<Wrapping>(addr) + static_cast<Wrapping>(buf)) ||
               when(kDifference, static_cast<Wrapping>(addr) - static_cast<Wrapping>(buf)) ||
               when(FI_PROD, static_cast<Wrapping>(addr) * static_cast<Wrapping>(buf)) ||
               when(FI_LOR, addr != zero || buf != zero) ||
               when(FI_LAND, addr != zero && buf != zero) ||
               when(FI_LXOR, (addr != zero && buf == zero) || (addr == zero && buf != zero)) ||
               when(FI_ATOMIC_READ, addr) || when(FI_ATOMIC_WRITE, buf) ||
               when(FI_CSWAP, compare == addr ? buf : addr) ||
               when(FI_CSWAP_NE, compare != addr ? buf : addr);
  if constexpr (Real<T>) {
    known = known || when(FI_MIN, buf < addr ? buf : addr) ||
            when(FI_MAX, buf > addr ? buf : addr) ||
            when(FI_CSWAP_LE, compare <= addr ? buf : addr) ||
            when(FI_CSWAP_LT, compare < addr ? buf : addr) ||
            when(FI_CSWAP_GE, compare >= addr ? buf : addr) ||
            when(FI_CSWAP_GT, compare > addr ? buf : addr);
  }
  if constexpr (Whole<T>) {
    known = known || when(FI_BOR, addr | buf) || when(FI_BAND, addr & buf) ||
            when(FI_BXOR, addr ^ buf) || when(FI_MSWAP, (buf & compare) | (addr & ~compare));
  }
  return known;
}

/// The same three things for every type, on bytes.
struct Model {
  size_t size;
  void (*randomize)(std::byte* element, uint64_t* seed);
  bool (*apply)(unsigned operation, std::byte* addr, const std::byte* buf,
                const std::byte* compare);
  bool (*same)(const std::byte* left, const std::byte* right);
};

template <typename T>
T element_at(const std::byte* bytes) {
  T value;
  memcpy(&value, bytes, sizeof value);
  return value;
}

template <typename T>
constexpr Model kModel = {
    sizeof(T),
    [](std::byte* element, uint64_t* seed) {
      const T value = random_value<T>(seed);
      memcpy(element, &value, sizeof value);
    },
    [](unsigned operation, std::byte* addr, const std::byte* buf, const std::byte* compare) {
      T value = element_at<T>(addr);
      const bool known = model(operation, value, element_at<T>(buf), element_at<T>(compare));
      memcpy(addr, &value, sizeof value);
      return known;
    },
    [](const std::byte* left, const std::byte* right) {
      return same(element_at<T>(left), element_at<T>(right));
    }};

constexpr std::pair<fi_datatype, Model> kModels[kTypeCount] = {
    {FI_INT8, kModel<int8_t>},
    {FI_UINT8, kModel<uint8_t>},
    {FI_INT16, kModel<int16_t>},
    {FI_UINT16, kModel<uint16_t>},
    {FI_INT32, kModel<int32_t>},
    {FI_UINT32, kModel<uint32_t>},
    {FI_INT64, kModel<int64_t>},
    {FI_UINT64, kModel<uint64_t>},
    {FI_INT128, kModel<__int128_t>},
    {FI_UINT128, kModel<__uint128_t>},
    {FI_FLOAT, kModel<float>},
    {FI_DOUBLE, kModel<double>},
    {FI_LONG_DOUBLE, kModel<long double>},
    {FI_FLOAT_COMPLEX, kModel<_Complex float>},
    {FI_DOUBLE_COMPLEX, kModel<_Complex double>},
    {FI_LONG_DOUBLE_COMPLEX, kModel<_Complex long double>},
};

bool compares(unsigned operation) { return operation >= FI_CSWAP && operation <= FI_MSWAP; }

bool is_defined(const Model& model, unsigned operation) {
  std::byte zero[32] = {};
  return model.apply(operation, zero, zero, zero);
}

/// They end where their allocation does, so that ASan sees an overrun.
std::byte* random_elements(const Model& model, size_t misalignment, uint64_t* seed) {
  auto* bytes =
      static_cast<std::byte*>(blank(misalignment + kElements * model.size)) + misalignment;
  for (size_t i = 0; i < kElements; ++i) model.randomize(bytes + i * model.size, seed);
  return bytes;
}

void check_operation(unsigned type, const Model& model, unsigned operation, size_t misalignment,
                     bool fetch) {
  uint64_t seed = type << 16 | operation << 8 | misalignment << 1 | (fetch ? 1 : 0);
  std::byte* target = random_elements(model, misalignment, &seed);
  const std::byte* operand = random_elements(model, 1, &seed);
  const std::byte* compare = random_elements(model, 3, &seed);
  std::byte* before = random_elements(model, 5, &seed);
  const size_t size = kElements * model.size;
  auto* expected = static_cast<std::byte*>(memcpy(blank(size), target, size));

  apply_atomic(type, operation, kElements, target, operation == FI_ATOMIC_READ ? nullptr : operand,
               compares(operation) ? compare : nullptr, fetch ? before : nullptr);

  if (fetch) assert_memory_equal(before, expected, size);
  for (size_t at = 0; at < size; at += model.size) {
    model.apply(operation, expected + at, operand + at, compare + at);
    if (model.same(target + at, expected + at)) continue;
    FAIL("type %u, operation %u: element %zu is wrong", type, operation, at / model.size);
  }
}

}  // namespace

TEST(exactly_the_operations_that_c_defines_are_valid) {
  for (const auto& [type, model] : kModels) {
    assert_int_equal(atomic_type_size(type), model.size);
    for (unsigned operation = 0; operation < 300; ++operation) {
      const bool defined = is_defined(model, operation);
      const bool fetches = defined && !compares(operation);
      assert_int_equal(is_valid_atomic(kFetch, type, operation), fetches);
      assert_int_equal(is_valid_atomic(kPlain, type, operation),
                       fetches && operation != FI_ATOMIC_READ);
      assert_int_equal(is_valid_atomic(kCompare, type, operation), defined && compares(operation));
    }
  }
}

TEST(unknown_types_and_operations_are_refused) {
  for (const unsigned unknown : {kTypeCount, unsigned{FI_VOID}, UINT32_MAX}) {
    assert_int_equal(atomic_type_size(unknown), 0);
    assert_false(is_valid_atomic(kPlain, unknown, FI_SUM));
  }
  assert_false(is_valid_atomic(kFetch, FI_INT32, UINT32_MAX));
}

TEST(every_operation_follows_the_man_page_at_any_alignment) {
  for (const auto& [type, model] : kModels) {
    for (unsigned operation = 0; operation <= kDifference; ++operation) {
      if (!is_defined(model, operation)) continue;
      for (const size_t misalignment : {0, 1, 4}) {
        check_operation(type, model, operation, misalignment, true);
        check_operation(type, model, operation, misalignment, false);
      }
      clean_up();
    }
  }
}

TEST(a_read_does_not_write) {
  auto* page = reinterpret_cast<std::byte*>(map_pages(4 * KIB));
  fill_pattern(page, 4 * KIB, 1);
  assert_ok(mprotect(page, 4 * KIB, PROT_READ));
  for (const auto& [type, model] : kModels) {
    std::byte before[64];
    apply_atomic(type, FI_ATOMIC_READ, 2, page, nullptr, nullptr, before);
    assert_memory_equal(before, page, 2 * model.size);
  }
}

TEST(an_aligned_element_is_atomic_against_the_cpu) {
  constexpr uint32_t kSteps = 300'000;
  const uint32_t one = 1;
  uint32_t sum = 0;
  std::thread other([&] {
    for (uint32_t i = 0; i < kSteps; ++i) __atomic_fetch_add(&sum, 1, __ATOMIC_RELAXED);
  });
  for (uint32_t i = 0; i < kSteps; ++i) {
    apply_atomic(FI_UINT32, FI_SUM, 1, reinterpret_cast<std::byte*>(&sum),
                 reinterpret_cast<const std::byte*>(&one), nullptr, nullptr);
  }
  other.join();
  assert_int_equal(sum, 2 * kSteps);
}
