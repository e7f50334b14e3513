#include "base/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>

#include "base/check.hpp"
#include "base/fork.hpp"

namespace weft {
namespace {

// The two bytes of the file that are locked: one to write, open or close, and one by every user.
constexpr off_t kWriterByte = 0;
constexpr off_t kUserByte = 1;

struct flock one_byte(short type, off_t byte) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

int set_lock(const Descriptor& file, short type, off_t byte) {
  const struct flock range = one_byte(type, byte);
  return TEMP_FAILURE_RETRY(fcntl(file.get(), F_OFD_SETLKW, &range));
}

std::string path_of(std::string_view name) {
  std::string path = Text::format("/weft-%u-", geteuid()).c_str();
  for (const char character : name) {
    if (character == '/' || character == '%') {
      path += Text::format("%%%02x", character).c_str();
    } else {
      path += character;
    }
  }
  return path;
}

/// Empty if there is no such file.
Result<Descriptor> open_file(const std::string& path, int flags) {
  const ForkGuard guard;
  const int number = shm_open(path.c_str(), O_RDWR | flags, S_IRUSR | S_IWUSR);
  if (number < 0 && errno == ENOENT) return Descriptor();
  return Descriptor::adopt(number);
}

}  // namespace

SharedMemory::WriteLock::WriteLock(const SharedMemory* memory) : memory_(memory) {
  if (memory_ != nullptr) set_lock(memory_->file_, F_WRLCK, kWriterByte);
}

SharedMemory::WriteLock::~WriteLock() {
  if (memory_ != nullptr) set_lock(memory_->file_, F_UNLCK, kWriterByte);
}

Result<std::unique_ptr<SharedMemory>> SharedMemory::open(std::string_view name, size_t size) {
  const std::string path = path_of(name);
  if (path.size() > NAME_MAX) return invalid("the name is too long for shared memory");
  while (true) {
    auto memory = std::make_unique<SharedMemory>();
    memory->path_ = path;
    if (WEFT_TRY(memory->try_open(size))) return memory;
  }
}

// False if its last user removed the file just after we opened it.
Result<bool> SharedMemory::try_open(size_t size) {
  const auto absent = [this] { return refuse(FI_ENOENT, "no process has %s open", path_.c_str()); };
  Descriptor file = WEFT_TRY(open_file(path_, size != 0 ? O_CREAT : 0));
  if (!file) return absent();
  const int number = file.get();
  struct stat status = {};
  WEFT_TRY(check_errno(FI_WEFT_E_SYSTEM, fstat(number, &status)));
  if (status.st_uid != geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0)
    return refuse(FI_EACCES, "other users can reach %s", path_.c_str());
  file_ = std::move(file);

  const WriteLock lock(this);
  WEFT_TRY(check_errno(FI_WEFT_E_SYSTEM, fstat(number, &status)));
  if (status.st_nlink == 0) return false;
  if (has_other_users()) {
    size = static_cast<size_t>(status.st_size);
  } else {
    if (size == 0) return absent();
    WEFT_TRY(check_errno(FI_WEFT_E_SYSTEM, ftruncate(number, 0)));
    // All of it now: a full file system would otherwise show later, as SIGBUS.
    WEFT_TRY(check_status(FI_WEFT_E_SYSTEM, posix_fallocate(number, 0, static_cast<off_t>(size))));
  }
  WEFT_TRY(check_errno(FI_WEFT_E_SYSTEM, set_lock(file_, F_RDLCK, kUserByte)));
  // A forked child inherits the mapping, and with it the locks of the descriptor that was mapped.
  const Descriptor unlocked = WEFT_TRY(open_file(path_, 0));
  if (!unlocked) return false;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, unlocked.get(), 0);
  if (start == MAP_FAILED) return call_failed(FI_WEFT_E_SYSTEM, errno);
  bytes_ = {static_cast<std::byte*>(start), size};
  return true;
}

bool SharedMemory::has_other_users() const {
  struct flock range = one_byte(F_WRLCK, kUserByte);
  return fcntl(file_.get(), F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

SharedMemory::~SharedMemory() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
  if (!file_) return;
  const WriteLock lock(this);
  set_lock(file_, F_UNLCK, kUserByte);
  struct stat status = {};
  const bool linked = fstat(file_.get(), &status) == 0 && status.st_nlink != 0;
  if (linked && !has_other_users()) shm_unlink(path_.c_str());
}

}  // namespace weft
