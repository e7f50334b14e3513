#include "base/fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <charconv>
#include <cstdint>
#include <string_view>

#include "base/clock.hpp"

namespace weft {
namespace {

constexpr Milliseconds kForkPatience = 2000;
constexpr unsigned kForkPause = 100;  // In microseconds.

constinit std::atomic<int> forking_threads = 0;
constinit std::atomic<int> guarded_threads = 0;
constinit thread_local int guard_depth = 0;

/// A bit for each descriptor up to Linux's default fs.nr_open. A child keeps any beyond that.
constexpr int kWordBits = 64;
constexpr int kDescriptorLimit = 1 << 20;
constinit std::atomic<uint64_t> withheld[kDescriptorLimit / kWordBits];
constinit std::atomic<int> withheld_words = 0;  // Those after them have never had a bit set.

uint64_t bit_of(int descriptor) { return uint64_t{1} << descriptor % kWordBits; }

/// A signal handler may fork in a thread that holds a guard.
int own_guards() { return guard_depth > 0 ? 1 : 0; }

void before_fork() {
  ++forking_threads;
  const Milliseconds start = now();
  while (guarded_threads > own_guards() && now() - start < kForkPatience) usleep(kForkPause);
}

void after_fork_in_parent() { --forking_threads; }

// The numbers stay taken, or the inherited objects would name whatever the child opened next.
void after_fork_in_child() {
  forking_threads = 0;
  guarded_threads = own_guards();
  const int words = withheld_words.exchange(0);
  if (words == 0) return;
  const int saved_errno = errno;
  const int inert = open("/", O_PATH | O_CLOEXEC);
  for (int word = 0; word < words; ++word) {
    for (uint64_t bits = withheld[word].exchange(0); bits != 0; bits &= bits - 1) {
      const int descriptor = word * kWordBits + std::countr_zero(bits);
      if (dup3(inert, descriptor, O_CLOEXEC) < 0) close(descriptor);
    }
  }
  if (inert >= 0) close(inert);
  errno = saved_errno;
}

// First of all on loading, so that it comes before weft's other handlers in the child.
[[gnu::constructor(101)]] void watch_for_forks() {
  pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/// `line` is the start of a line of /proc/self/maps.
void blank_if_named(std::string_view line, std::string_view prefix) {
  const size_t path = line.find('/');
  if (path == std::string_view::npos || !line.substr(path).starts_with(prefix)) return;
  uintptr_t begin = 0;
  uintptr_t end = 0;
  const char* dash = std::from_chars(line.begin(), line.end(), begin, 16).ptr;
  if (std::from_chars(dash + 1, line.end(), end, 16).ec != std::errc()) return;
  (void)mmap(reinterpret_cast<void*>(begin), end - begin, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
}

}  // namespace

ForkGuard::ForkGuard() {
  if (guard_depth++ > 0) return;
  ++guarded_threads;
  if (forking_threads == 0) return;
  const Milliseconds start = now();
  do {
    --guarded_threads;
    usleep(kForkPause);
    ++guarded_threads;
  } while (forking_threads != 0 && now() - start < kForkPatience);
}

ForkGuard::~ForkGuard() {
  if (--guard_depth == 0) --guarded_threads;
}

void ForkGuard::withhold(int descriptor) const {
  if (descriptor < 0 || descriptor >= kDescriptorLimit) return;
  const int word = descriptor / kWordBits;
  withheld[word] |= bit_of(descriptor);
  for (int words = withheld_words; words <= word;) {
    if (withheld_words.compare_exchange_weak(words, word + 1)) break;
  }
}

void ForkGuard::forget(int descriptor) const {
  if (descriptor < 0 || descriptor >= kDescriptorLimit) return;
  withheld[descriptor / kWordBits] &= ~bit_of(descriptor);
}

// Without stdio or malloc, as the child of a threaded process has to.
void blank_mappings_of(const char* prefix) {
  const int saved_errno = errno;
  const int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  char chunk[2048];
  char line[160];
  size_t length = 0;
  for (ssize_t count = 0; (count = TEMP_FAILURE_RETRY(read(maps, chunk, sizeof chunk))) > 0;) {
    for (const char character : std::string_view(chunk, static_cast<size_t>(count))) {
      if (character == '\n') {
        blank_if_named({line, length}, prefix);
        length = 0;
      } else if (length < sizeof line) {
        line[length++] = character;
      }
    }
  }
  if (maps >= 0) close(maps);
  errno = saved_errno;
}

}  // namespace weft
