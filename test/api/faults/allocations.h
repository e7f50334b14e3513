// Stands between weft and the allocator, to weigh what it holds and to make a request fail. Other
// libraries pass through unseen. A program that links this must export its symbols.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/// Call it before any of these, and before weft opens anything.
void watch_allocations(void);

/// Heap blocks with their overhead, and mappings. Only differences mean anything.
int64_t bytes_held_by_weft(void);
/// The mappings alone, which LeakSanitizer does not watch.
int64_t bytes_mapped_by_weft(void);

/// Makes weft's Nth request from now fail, or with 0 none.
void fail_allocation(int64_t number);
bool allocation_has_failed(void);

size_t open_descriptors(void);
