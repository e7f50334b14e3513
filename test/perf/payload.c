#include "payload.h"

#include <ctype.h>
#include <stdlib.h>

enum {
  kPageSize = 4096,
  kLargestSize = 1 << 30,
  kPatternPeriod = 251,  // A prime, so that a misplaced segment doesn't match.
};

size_t size_in_name(const char* loop, const char* prefix) {
  if (strncmp(loop, prefix, strlen(prefix)) != 0) return 0;
  const char* digits = loop + strlen(prefix);
  char* end = NULL;
  const unsigned long size = strtoul(digits, &end, 10);
  if (!isdigit((unsigned char)*digits) || *end != '\0' || size < sizeof(uint64_t) ||
      size > kLargestSize) {
    fail("%sN takes a size from 8 to %d, not '%s'", prefix, kLargestSize, digits);
  }
  return size;
}

static char* allocate_pages(size_t size) {
  void* pages = NULL;
  if (posix_memalign(&pages, kPageSize, size) != 0) fail("out of memory");
  return memset(pages, 0, size);
}

struct payload make_payload(size_t size) {
  const struct payload payload = {allocate_pages(size), allocate_pages(size), size};
  for (size_t i = 0; i < size; ++i) payload.sent[i] = (char)(1 + i % kPatternPeriod);
  return payload;
}

void check_payload(const struct payload* payload, uint64_t sequence) {
  uint64_t stamp = 0;
  memcpy(&stamp, payload->received + payload->size - sizeof stamp, sizeof stamp);
  check_word(stamp, sequence);
  if (is_counting()) return;
  if (memcmp(payload->received, payload->sent, payload->size) != 0) {
    fail("message %lu arrived damaged", (unsigned long)sequence);
  }
  memset(payload->received, 0, payload->size);
}
