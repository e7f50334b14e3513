// Large transfers that pass the descriptor of an open region.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../seccomp.h"
#include "support.h"
#include "support/faults.h"

static const size_t kSize = 192 * KIB;  // By rendezvous.

static struct pair open_rma_pair(void) {
  return open_pair(OPTIONS(.caps = FI_MSG | FI_TAGGED | FI_RMA));
}

/// In shared memory, which the cache takes only from a region.
static struct region* shared_region(struct node* node, size_t size, uint64_t access) {
  return register_memory(node, map_file(size, MAP_SHARED, NULL), size, access);
}

static uint64_t misses_of(struct pair pair) {
  return statistics_of(pair.a).cache_misses + statistics_of(pair.b).cache_misses;
}

enum style { kSingle, kMessage, kPieces, kMultiple, kClaimed, kStyles };

static void post_receive(struct node* node, enum style style, struct region* target) {
  const size_t half = kSize / 2;
  const struct iovec whole = {target->bytes, kSize};
  const struct iovec pieces[] = {{NULL, 0}, {target->bytes, half}, {target->bytes + half, half}};
  void* descriptors[] = {NULL, target->desc, target->desc};
  if (style == kSingle) {
    POST(fi_trecv(node->ep, target->bytes, kSize, target->desc, FI_ADDR_UNSPEC, 0, 0, NULL));
  } else if (style == kPieces) {
    POST(fi_trecvv(node->ep, pieces, descriptors, 3, FI_ADDR_UNSPEC, 0, 0, NULL));
  } else if (style == kMultiple) {
    const struct fi_msg message = {&whole, &target->desc, 1, FI_ADDR_UNSPEC};
    POST(fi_recvmsg(node->ep, &message, FI_MULTI_RECV | FI_COMPLETION));
  } else {
    struct fi_msg_tagged message = {&whole, &target->desc, 1, FI_ADDR_UNSPEC, .context = target};
    if (style == kClaimed) {
      AWAIT(fi_trecvmsg(node->ep, &message, FI_PEEK | FI_CLAIM) == 0 &&
            next_completion(node->rx_cq).err == 0);
    }
    POST(fi_trecvmsg(node->ep, &message, FI_COMPLETION | (style == kClaimed ? FI_CLAIM : 0)));
  }
}

static void exchange(struct pair pair, enum style style, struct region* source, size_t offset,
                     struct region* target) {
  static uint64_t seed;
  char* bytes = source->bytes + offset;
  fill_pattern(bytes, kSize, ++seed);
  POST(style == kMultiple
           ? fi_send(pair.a->ep, bytes, kSize, source->desc, pair.a->peer, NULL)
           : fi_tsend(pair.a->ep, bytes, kSize, source->desc, pair.a->peer, 0, NULL));
  post_receive(pair.b, style, target);
  assert_int_equal(next_completion(pair.b->rx_cq).err, 0);
  expect_completion(pair.a->tx_cq, NULL);
  assert_pattern(target->bytes, kSize, seed);
}

static void check_that_buffers_register_once(struct process* unused) {
  (void)unused;
  const struct pair pair = open_pair(OPTIONS(.caps = FI_MSG | FI_TAGGED | FI_RMA | FI_MULTI_RECV));
  struct region* source = shared_region(pair.a, kSize, FI_SEND);
  struct region* target = shared_region(pair.b, kSize, FI_RECV);
  for (enum style style = 0; style < kStyles; ++style) {
    exchange(pair, style, source, 0, target);
    const uint64_t misses = misses_of(pair);
    exchange(pair, style, source, 0, target);
    assert_int_equal(misses_of(pair), misses);
  }
}

TEST(a_buffer_in_a_region_registers_once_whatever_its_kind) {
  check_that_buffers_register_once(NULL);
}

static void check_without_userfaultfd(struct process* parent) {
  assert_ok(deny_system_call(SYS_userfaultfd));
  capture_log();
  check_that_buffers_register_once(parent);
  assert_int_equal(warnings_logged(), 0);
}

TEST(a_buffer_in_a_region_needs_no_userfaultfd) {
  join_child(start_child(check_without_userfaultfd));
}

TEST(a_region_that_lacks_the_right_to_take_a_read_still_saves_registering_again) {
  const struct pair pair = open_rma_pair();
  struct region* far = expose(pair.b, kSize);
  struct region* near = shared_region(pair.a, kSize, FI_SEND);
  for (uint64_t round = 0; round < 3; ++round) {
    fill_pattern(far->bytes, kSize, round);
    POST(fi_read(pair.a->ep, near->bytes, kSize, near->desc, pair.a->peer, far->address, far->key,
                 NULL));
    expect_completion(pair.a->tx_cq, NULL);
    assert_pattern(near->bytes, kSize, round);
  }
  assert_int_equal(misses_of(pair), 1);
}

TEST(each_buffer_that_is_sent_from_a_region_has_a_key_of_its_own) {
  const struct pair pair = open_rma_pair();
  struct region* source = shared_region(pair.a, 2 * kSize, FI_SEND | FI_REMOTE_READ);
  struct region* target = shared_region(pair.b, kSize, FI_RECV);
  for (size_t round = 0; round < 6; ++round) exchange(pair, kSingle, source, round % 3, target);
  assert_int_equal(statistics_of(pair.a).cache_misses, 3);
}

TEST(a_region_is_not_bounded_by_the_size_of_the_cache_unless_that_is_zero) {
  const char* sizes[] = {"0", "4k"};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    set_variable("FI_WEFT_CACHE_SIZE", sizes[i]);
    const struct pair pair = open_rma_pair();
    struct region* source = shared_region(pair.a, kSize, FI_SEND);
    struct region* target = shared_region(pair.b, kSize, FI_RECV);
    for (int round = 0; round < 3; ++round) exchange(pair, kSingle, source, 0, target);
    assert_int_equal(statistics_of(pair.a).cache_misses, i == 0 ? 3 : 1);
  }
}

TEST(closing_a_region_unpins_all_that_was_sent_from_it_even_by_an_unfinished_send) {
  require_softnic();
  const char* sizes[] = {"0", "1g"};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    set_variable("FI_WEFT_CACHE_SIZE", sizes[i]);
    const struct pair pair = open_rma_pair();
    struct region* target = shared_region(pair.b, kSize, FI_RECV);
    struct region* source = shared_region(pair.a, 2 * kSize, FI_SEND);
    exchange(pair, kSingle, source, kSize, target);
    fill_pattern(source->bytes, kSize, 77);
    POST(fi_tsend(pair.a->ep, source->bytes, kSize, source->desc, pair.a->peer, 0, NULL));
    AWAIT(statistics_of(pair.a).sent_rendezvous.messages == 2);
    const uint64_t before = device_counters().registered_bytes;
    CLOSE(source->mr);
    const size_t keys = i == 0 ? 1 : 2;
    assert_int_equal(before - device_counters().registered_bytes, source->size + keys * kSize);

    post_receive(pair.b, kSingle, target);
    expect_completion(pair.b->rx_cq, NULL);
    expect_completion(pair.a->tx_cq, NULL);
    assert_pattern(target->bytes, kSize, 77);
  }
}

TEST(giving_up_a_send_takes_its_key_and_leaves_the_region) {
  require_softnic();
  set_variable("FI_WEFT_PEER_TIMEOUT", "1");
  const struct pair pair = open_rma_pair();
  struct region* source = shared_region(pair.a, kSize, FI_SEND);
  struct region* target = shared_region(pair.b, kSize, FI_RECV);
  exchange(pair, kSingle, source, 0, target);
  const uint64_t with_key = device_counters().registered_bytes;
  pair.b->asleep = true;
  POST(fi_tsend(pair.a->ep, source->bytes, kSize, source->desc, pair.a->peer, 5, source));
  assert_ok(fi_cancel(&pair.a->ep->fid, source));
  expect_error(pair.a->tx_cq, source, FI_ECANCELED);
  assert_int_equal(device_counters().registered_bytes, with_key - kSize);
  pair.b->asleep = false;
  exchange(pair, kSingle, source, 0, target);
}

static void replace_pages(char* bytes) {
  const int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED;
  assert_ptr_equal(mmap(bytes, kSize, PROT_READ | PROT_WRITE, flags, -1, 0), bytes);
}

TEST(a_region_vouches_for_nothing_where_its_pages_may_change) {
  const struct pair pair = open_pair(OPTIONS(.caps = FI_TAGGED));
  assert_int_equal(pair.a->info->domain_attr->mr_mode & FI_MR_ALLOCATED, 0);
  struct region* source = shared_region(pair.a, kSize, FI_SEND);
  struct region* target = shared_region(pair.b, kSize, FI_RECV);
  for (uint64_t round = 1; round <= 2; ++round) {
    exchange(pair, kSingle, source, 0, target);
    assert_int_equal(misses_of(pair), 2 * round);
    replace_pages(source->bytes);
    replace_pages(target->bytes);
  }
}

TEST(a_transfer_without_the_right_descriptor_takes_nothing_from_an_open_region) {
  const struct pair pair = open_rma_pair();
  struct region source = *shared_region(pair.a, kSize, FI_SEND);
  struct region target = *shared_region(pair.b, kSize, FI_RECV);
  exchange(pair, kSingle, &source, 0, &target);
  void* others[] = {NULL, (void*)UINTPTR_MAX, shared_region(pair.a, kSize, FI_SEND)->desc,
                    shared_region(pair.b, kSize, FI_RECV)->desc};
  for (size_t i = 0; i < COUNT_OF(others); ++i) {
    replace_pages(source.bytes);
    replace_pages(target.bytes);
    source.desc = target.desc = others[i];
    const uint64_t misses = misses_of(pair);
    exchange(pair, kSingle, &source, 0, &target);
    assert_int_equal(misses_of(pair), misses + 2);
  }
}
