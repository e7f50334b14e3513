// Mappings that a test takes apart, and the limit on pinning them.
#pragma once

#include "harness.h"

/// Private anonymous pages between two inaccessible ones, so that the kernel merges them with
/// nothing. Whatever is at these addresses is unmapped when the test ends.
__attribute__((returns_nonnull)) char* map_pages(size_t size);
/// Fills a hole with new pages. False if the addresses are taken.
bool map_pages_at(void* address, size_t size);
/// Maps a new file in memory. `sharing` is MAP_SHARED or MAP_PRIVATE.
__attribute__((returns_nonnull)) char* map_file(size_t size, int sharing, int* descriptor);

/// Whether this process can have the userfaultfd that weft's registration cache needs.
bool has_userfaultfd(void);

/// Until the test ends, this thread and those that it starts have an ordinary user's privileges,
/// and the process may pin only so much. Call it in a child that has yet to open the device: once a
/// process's capabilities change, Linux refuses it the device files that librdmacm keeps for good.
void limit_locked_memory(size_t bytes);
/// Skips the test if a child couldn't set this limit.
void require_lock_limit(size_t bytes);
