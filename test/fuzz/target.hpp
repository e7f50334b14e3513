// What a fuzz target is, for libFuzzer and for replay.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <span>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

inline void require(bool holds, const char* property) {
  if (holds) return;
  fprintf(stderr, "not so: %s\n", property);
  abort();
}

inline bool lies_within(std::span<const std::byte> part, std::span<const std::byte> whole) {
  return part.empty() ||
         (whole.data() <= part.data() && part.data() + part.size() <= whole.data() + whole.size());
}
