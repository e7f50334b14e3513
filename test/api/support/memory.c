#include "../support.h"

static void** buffers;
static size_t buffer_count;
static size_t buffer_capacity;

void* blank(size_t size) {
  if (buffer_count == buffer_capacity) {
    buffer_capacity = 2 * buffer_capacity + 64;
    void** grown = realloc(buffers, buffer_capacity * sizeof *buffers);
    if (!grown) FAIL("out of memory");
    buffers = grown;
  }
  void* buffer = calloc(1, size ? size : 1);
  if (!buffer) FAIL("out of memory");
  return buffers[buffer_count++] = buffer;
}

void free_all_buffers(void) {
  while (buffer_count) free(buffers[--buffer_count]);
}

static uint64_t pattern_word(uint64_t seed, size_t offset) {
  const uint64_t word = (seed * 0x9e3779b97f4a7c15 + offset + 1) * 0xbf58476d1ce4e5b9;
  return (word ^ (word >> 32)) | 0x8080808080808080;
}

void fill_pattern(void* buffer, size_t size, uint64_t seed) {
  size_t offset = 0;
  for (; offset + sizeof(uint64_t) <= size; offset += sizeof(uint64_t)) {
    const uint64_t word = pattern_word(seed, offset);
    memcpy((char*)buffer + offset, &word, sizeof word);
  }
  const uint64_t last = pattern_word(seed, offset);
  if (offset < size) memcpy((char*)buffer + offset, &last, size - offset);
}

void* patterned(size_t size, uint64_t seed) {
  void* buffer = blank(size);
  fill_pattern(buffer, size, seed);
  return buffer;
}

/// The offset of the first word that differs, or `size`.
static size_t find_difference(const char* bytes, size_t size, uint64_t seed) {
  size_t offset = 0;
  for (; offset + sizeof(uint64_t) <= size; offset += sizeof(uint64_t)) {
    uint64_t word;
    memcpy(&word, bytes + offset, sizeof word);
    if (word != pattern_word(seed, offset)) return offset;
  }
  const uint64_t last = pattern_word(seed, offset);
  return offset < size && memcmp(bytes + offset, &last, size - offset) != 0 ? offset : size;
}

bool has_pattern(const void* buffer, size_t size, uint64_t seed) {
  return find_difference(buffer, size, seed) == size;
}

void check_pattern(const void* buffer, size_t size, uint64_t seed, const char* file, int line) {
  const size_t offset = find_difference(buffer, size, seed);
  if (offset != size) fail_at(file, line, "wrong bytes at offset %zu of %zu", offset, size);
}

bool is_blank(const void* buffer, size_t size) {
  const char* bytes = buffer;
  return size == 0 || (bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0);
}

struct region* register_memory(struct node* node, void* buffer, size_t size, uint64_t access) {
  static uint64_t requested_key;
  struct region* region = blank(sizeof *region);
  assert_ok(
      fi_mr_reg(node->domain, buffer, size, access, 0, ++requested_key, 0, &region->mr, NULL));
  region->next = node->regions;
  node->regions = region;
  region->desc = fi_mr_desc(region->mr);
  region->bytes = buffer;
  region->size = size;
  region->address = node->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)buffer : 0;
  region->key = fi_mr_key(region->mr);
  return region;
}

struct region* expose(struct node* node, size_t size) {
  return register_memory(node, blank(size), size, FI_REMOTE_READ | FI_REMOTE_WRITE);
}
