// What each atomic operation does to each type.
#pragma once

#include <rdma/fi_domain.h>

#include <cstddef>
#include <cstdint>

#include "base/mutex.hpp"

namespace weft::protocol {

enum class AtomicFamily : uint8_t { kPlain, kFetch, kCompare };

/// Zero for a type that weft doesn't know. The type and the operation are plain numbers here, as
/// they come from the wire, or from an application built with newer headers.
size_t atomic_type_size(unsigned type);

bool is_valid_atomic(AtomicFamily family, unsigned type, unsigned operation);
/// Whether a valid operation is one of the compare family.
bool is_comparing_atomic(unsigned operation);

/// Applies a valid operation to `count` elements. `before`, unless null, gets their old values.
/// `operand` is unused by FI_ATOMIC_READ, and `compare` by all but the compare family. Nothing need
/// be aligned. An aligned element of up to 8 bytes changes in one atomic step of the CPU. Any
/// other changes under one of `mutexes`, which may be null if no other thread applies atomics.
void apply_atomic(unsigned type, unsigned operation, size_t count, std::byte* target,
                  const std::byte* operand, const std::byte* compare, std::byte* before,
                  AddressMutexes* mutexes = nullptr);

/// Converts elements in place between this host's byte order and the wire's, little-endian.
void swap_atomic_bytes(unsigned type, size_t count, std::byte* elements);

}  // namespace weft::protocol
