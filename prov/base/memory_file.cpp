#include "base/memory_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

namespace weft {

Result<Descriptor> create_memory_file(const char* name, size_t size) {
  // Going past this limit would raise SIGXFSZ.
  if (rlimit limit = {}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size)
    return fail(FI_WEFT_E_SYSTEM, EFBIG);
  const int number = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (number < 0) return fail(FI_WEFT_E_DESCRIPTOR, errno);
  Descriptor file = WEFT_TRY(Descriptor::adopt(number));
  if (ftruncate(number, static_cast<off_t>(size)) != 0 ||
      fcntl(number, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
    return fail(FI_WEFT_E_SYSTEM, errno);
  return file;
}

SharedPages::~SharedPages() {
  if (size() != 0) munmap(&as<std::byte>(), size());
}

Result<SharedPages> SharedPages::of(const Descriptor& file, size_t size, size_t length) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct stat status = {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file.get(), &status) != 0 ||
      std::cmp_less(status.st_size, size))
    return fail(FI_WEFT_E_MALFORMED);
  void* address = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) return fail(FI_WEFT_E_NO_MEMORY);
  madvise(address, length, MADV_DONTFORK);
  SharedPages pages;
  pages.range_ = Range::of(address, length);
  return pages;
}

bool SharedPages::extend_for_reading(size_t length) {
  const size_t writable = range_.pages().size();
  void* address = mremap(&as<std::byte>(), size(), length, MREMAP_MAYMOVE);
  if (address == MAP_FAILED) return false;
  range_ = Range::of(address, length);
  mprotect(&as<std::byte>() + writable, length - writable, PROT_READ);
  return true;
}

}  // namespace weft
