#include <fcntl.h>
#include <linux/capability.h>
#include <linux/userfaultfd.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../../util/softnic/softnic.h"
#include "../support.h"

enum { kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS, kReadWrite = PROT_READ | PROT_WRITE };

static void unmap(void* argument) {
  const struct iovec* range = argument;
  munmap(range->iov_base, range->iov_len);
}

// Linux gives a new mapping the highest gap that fits. So with a gap just above these pages, no
// other thread's mapping lands in a hole that a test makes in them.
char* map_pages(size_t size) {
  const size_t page = getpagesize();
  const size_t gap = 64 * MIB;
  struct iovec* range = blank(sizeof *range);
  range->iov_len = size + 2 * page;
  range->iov_base = mmap(NULL, range->iov_len + gap, PROT_NONE, kAnonymous, -1, 0);
  assert_ptr_not_equal(range->iov_base, MAP_FAILED);
  assert_ok(munmap((char*)range->iov_base + (range->iov_len + page - 1) / page * page, gap));
  defer(unmap, range);
  char* pages = (char*)range->iov_base + page;
  assert_ok(mprotect(pages, size, kReadWrite));
  return pages;
}

bool map_pages_at(void* address, size_t size) {
  return mmap(address, size, kReadWrite, kAnonymous | MAP_FIXED_NOREPLACE, -1, 0) == address;
}

static void close_descriptor(void* number) { close((int)number_of(number)); }

char* map_file(size_t size, int sharing, int* descriptor) {
  const int file = memfd_create("weft-test", MFD_CLOEXEC);
  assert_true(file >= 0);
  defer(close_descriptor, context_of(file));
  assert_ok(ftruncate(file, (off_t)size));
  char* pages = map_pages(size);
  assert_ptr_equal(mmap(pages, size, kReadWrite, sharing | MAP_FIXED, file, 0), pages);
  if (descriptor) *descriptor = file;
  return pages;
}

bool has_userfaultfd(void) {
  const int descriptor = (int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
  if (descriptor < 0) return false;
  struct uffdio_api api = {.api = UFFD_API, .features = UFFD_FEATURE_PAGEFAULT_FLAG_WP};
  const bool can_protect = ioctl(descriptor, UFFDIO_API, &api) == 0;
  close(descriptor);
  return can_protect;
}

struct privileges {
  struct __user_cap_header_struct header;
  struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
  struct rlimit limit;
};

static void apply_privileges(void* argument) {
  struct privileges* privileges = argument;
  assert_ok(syscall(SYS_capset, &privileges->header, privileges->sets));
  assert_ok(setrlimit(RLIMIT_MEMLOCK, &privileges->limit));
}

static void reset_softnic(void* unused) {
  (void)unused;
  softnic_find()->reset();
}

void require_lock_limit(size_t bytes) {
  struct rlimit limit;
  assert_ok(getrlimit(RLIMIT_MEMLOCK, &limit));
  if (limit.rlim_max < bytes) skip_because("needs a higher limit on locked memory");
}

void limit_locked_memory(size_t bytes) {
  require_lock_limit(bytes);
  struct privileges* before = blank(sizeof *before);
  before->header.version = _LINUX_CAPABILITY_VERSION_3;
  assert_ok(syscall(SYS_capget, &before->header, before->sets));
  assert_ok(getrlimit(RLIMIT_MEMLOCK, &before->limit));
  defer(apply_privileges, before);

  struct privileges limited = *before;
  limited.sets[0].effective &= CAP_TO_MASK(CAP_DAC_OVERRIDE);  // For a build that isn't root's.
  limited.sets[1].effective = 0;
  limited.limit.rlim_cur = bytes;
  apply_privileges(&limited);

  if (!softnic_find()) return;
  char number[24];
  snprintf(number, sizeof number, "%zu", bytes);
  defer(reset_softnic, NULL);
  assert_ok(softnic_find()->set("memlock", number));
}
