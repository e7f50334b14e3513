// Pools of registered buffers, and what is said when the lock limit refuses one.
#include "memory/buffer_pool.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include "memory_fixture.hpp"

using weft::memory::Buffer;
using weft::memory::BufferPool;

TEST(buffers_are_aligned_and_disjoint) {
  constexpr size_t kBytes = 1000;
  auto& pool = make<BufferPool>(open_protection_domain(), kBytes);
  assert_null(pool.take());
  assert_true(pool.grow(3) && pool.grow(0) && pool.grow(5));
  assert_int_equal(pool.available(), 8);
  Buffer* taken[8];
  for (size_t i = 0; i < std::size(taken); ++i) {
    taken[i] = pool.take();
    assert_int_equal(reinterpret_cast<uintptr_t>(taken[i]->bytes) % 64, 0);
    fill_pattern(taken[i]->bytes, kBytes, i);
  }
  assert_null(pool.take());
  for (size_t i = 0; i < std::size(taken); ++i) assert_pattern(taken[i]->bytes, kBytes, i);
  pool.give(*taken[2]);
  assert_ptr_equal(pool.take(), taken[2]);
}

TEST(a_pool_that_cannot_grow_stays_as_it_was) {
  auto& pool = make<BufferPool>(open_protection_domain(), kSize);
  assert_true(pool.grow(1).has_value());
  assert_int_equal(pool.grow(SIZE_MAX / 2).error().code(), FI_WEFT_E_NO_MEMORY);
  assert_int_equal(pool.available(), 1);
}

TEST(the_lock_limit_is_named_as_the_cause) {
  auto& pool = make<BufferPool>(open_protection_domain(), kSize);
  limit_locked_memory(4 * kSize);
  capture_log();
  const weft::Result<> grown = pool.grow(16);
  assert_false(grown.has_value());
  assert_int_equal(warnings_logged(), 0);
  assert_int_equal(weft::memory::registration_failed(grown.error(), 16 * kSize).error().code(),
                   FI_WEFT_E_LOCK_LIMIT);
  assert_int_equal(times_logged("1024 KiB more: the limit on locked memory (ulimit -l) is 256 KiB"),
                   1);
  const weft::Error other(FI_WEFT_E_REGISTER, EFAULT);
  assert_int_equal(weft::memory::registration_failed(other, kSize).error().fi_errno(), EFAULT);
}

TEST(a_forked_child_shares_no_page_of_a_pool) {
  auto& pool = make<BufferPool>(open_protection_domain(), kSize);
  assert_true(pool.grow(1).has_value());
  std::byte* bytes = pool.take()->bytes;
  fill_pattern(bytes, kSize, 1);
  const pid_t child = fork();
  if (child == 0) _exit(is_blank(bytes, kSize) ? 0 : 1);
  int status = -1;
  assert_int_equal(waitpid(child, &status, 0), child);
  assert_int_equal(status, 0);
  assert_pattern(bytes, kSize, 1);
}
