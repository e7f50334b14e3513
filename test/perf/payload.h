// Buffers of any size for the counting loops, and the check that a message arrived whole.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "meter.h"

/// Both buffers start a page, and nobody has registered them.
struct payload {
  char* sent;
  char* received;
  size_t size;  // At least 8.
};

/// The N of a loop named `prefix` followed by N, or 0 if the name starts otherwise.
size_t size_in_name(const char* loop, const char* prefix);

struct payload make_payload(size_t size);

/// Makes this message differ from the one before, in its last 8 bytes.
static inline void stamp_payload(const struct payload* payload, uint64_t sequence) {
  memcpy(payload->sent + payload->size - sizeof sequence, &sequence, sizeof sequence);
}

/// Compares every byte during the warm-up. After that it compares only the stamp, because libc's
/// instructions are counted.
void check_payload(const struct payload* payload, uint64_t sequence);

static inline void check_word(uint64_t found, uint64_t expected) {
  if (found != expected) fail("found %lu, not %lu", (unsigned long)found, (unsigned long)expected);
}
