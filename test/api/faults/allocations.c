#include "allocations.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <malloc.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../support.h"

// The allocator runs before the sanitizers are ready.
#define EARLY __attribute__((no_sanitize("address", "undefined")))
#define CALLER ((uintptr_t)__builtin_return_address(0))
#define NEXT(function, symbol)                                             \
  ({                                                                       \
    static __typeof__(&(function)) next_;                                  \
    if (!next_) next_ = (__typeof__(&(function)))dlsym(RTLD_NEXT, symbol); \
    next_;                                                                 \
  })

static uintptr_t weft_start, weft_end;
static _Atomic int64_t held, mapped;
static _Atomic int64_t countdown = -1;
static atomic_bool failed;

static int find_weft(struct dl_phdr_info* library, size_t size, void* unused) {
  (void)size, (void)unused;
  if (!strstr(library->dlpi_name, "libweft-fi")) return 0;
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    const ElfW(Phdr)* segment = &library->dlpi_phdr[i];
    if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X)) continue;
    weft_start = library->dlpi_addr + segment->p_vaddr;
    weft_end = weft_start + segment->p_memsz;
  }
  return 1;
}

void watch_allocations(void) {
  fi_freeinfo(get_info(OPTIONS()));  // Loads the plug-in.
  assert_true(dl_iterate_phdr(find_weft, NULL));
}

int64_t bytes_held_by_weft(void) { return held + mapped; }

int64_t bytes_mapped_by_weft(void) { return mapped; }

void fail_allocation(int64_t number) {
  failed = false;
  countdown = number;
}

bool allocation_has_failed(void) { return failed; }

size_t open_descriptors(void) {
  DIR* directory = opendir("/proc/self/fd");
  if (!directory) FAIL("can't list the descriptors");
  size_t count = 0;
  while (readdir(directory)) ++count;
  closedir(directory);
  return count;
}

EARLY static bool is_weft(uintptr_t caller) { return caller >= weft_start && caller < weft_end; }

EARLY static bool must_fail(uintptr_t caller) {
  if (!is_weft(caller) || --countdown != 0) return false;
  failed = true;
  errno = ENOMEM;
  return true;
}

EARLY static int64_t weight(uintptr_t caller, void* block) {
  return block && is_weft(caller) ? (int64_t)(malloc_usable_size(block) + sizeof(size_t)) : 0;
}

EARLY static void* note(uintptr_t caller, void* block) {
  held += weight(caller, block);
  return block;
}

/// dlsym frees its last error's text, so free can't be the one to look its successor up.
EARLY static __typeof__(&free) next_free(void) { return NEXT(free, "free"); }

EARLY void* malloc(size_t size) {
  next_free();
  return must_fail(CALLER) ? NULL : note(CALLER, NEXT(malloc, "malloc")(size));
}

EARLY void* calloc(size_t count, size_t size) {
  return must_fail(CALLER) ? NULL : note(CALLER, NEXT(calloc, "calloc")(count, size));
}

static int64_t in_pages(size_t size) {
  const size_t page = getpagesize();
  return (int64_t)((size + page - 1) / page * page);
}

EARLY void* mmap(void* address, size_t size, int protection, int flags, int file, off_t offset) {
  if (must_fail(CALLER)) return MAP_FAILED;
  void* mapping = NEXT(mmap, "mmap")(address, size, protection, flags, file, offset);
  if (mapping != MAP_FAILED && is_weft(CALLER)) mapped += in_pages(size);
  return mapping;
}

EARLY void* mremap(void* address, size_t old_size, size_t size, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  void* fixed = flags & MREMAP_FIXED ? va_arg(rest, void*) : NULL;
  va_end(rest);
  if (must_fail(CALLER)) return MAP_FAILED;
  void* mapping = NEXT(mremap, "mremap")(address, old_size, size, flags, fixed);
  if (mapping != MAP_FAILED && is_weft(CALLER)) mapped += in_pages(size) - in_pages(old_size);
  return mapping;
}

EARLY int munmap(void* address, size_t size) {
  if (is_weft(CALLER)) mapped -= in_pages(size);
  return NEXT(munmap, "munmap")(address, size);
}

// C++'s operators, by their names in the Itanium ABI for 64-bit targets. Each is declared with as
// many integer arguments as the longest has, and passes them on.

static void throw_bad_alloc(void) {
  ((void (*)(void))dlsym(RTLD_NEXT, "_ZSt17__throw_bad_allocv"))();
}

#define DEFINE_NEW(symbol, throws)                                     \
  void* symbol(size_t size, uintptr_t second, uintptr_t third) {       \
    if (!must_fail(CALLER)) {                                          \
      return note(CALLER, NEXT(symbol, #symbol)(size, second, third)); \
    }                                                                  \
    if (throws) throw_bad_alloc();                                     \
    return NULL;                                                       \
  }
DEFINE_NEW(_Znwm, true)
DEFINE_NEW(_Znam, true)
DEFINE_NEW(_ZnwmSt11align_val_t, true)
DEFINE_NEW(_ZnwmRKSt9nothrow_t, false)
DEFINE_NEW(_ZnamRKSt9nothrow_t, false)

// Subtracting comes last, so that the inner call is no tail call, which would seem to be weft's.
#define DEFINE_DELETE(symbol)                                   \
  void symbol(void* block, uintptr_t second, uintptr_t third) { \
    const int64_t bytes = weight(CALLER, block);                \
    NEXT(symbol, #symbol)(block, second, third);                \
    held -= bytes;                                              \
  }
DEFINE_DELETE(_ZdlPv)
DEFINE_DELETE(_ZdlPvm)
DEFINE_DELETE(_ZdaPv)
DEFINE_DELETE(_ZdaPvm)
DEFINE_DELETE(_ZdlPvSt11align_val_t)
DEFINE_DELETE(_ZdlPvmSt11align_val_t)

EARLY void free(void* block) {
  const int64_t bytes = weight(CALLER, block);
  next_free()(block);
  held -= bytes;
}
