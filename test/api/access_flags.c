// The flags that memory is registered with. The program stands in front of libibverbs to see them,
// since no software device reorders anything.
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include "support.h"

enum { kRemote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };
static const size_t kSize = 192 * KIB;  // By rendezvous.

static struct {
  int relaxed;
  int strict;
  int strict_flush_pages;
  unsigned last;
} seen;

struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd* pd, void* addr, size_t length, uint64_t iova,
                                unsigned access) {
  const bool is_relaxed = (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
  const bool is_flush_page = length == 4 * KIB && (access & IBV_ACCESS_REMOTE_READ) != 0;
  ++*(is_relaxed ? &seen.relaxed : is_flush_page ? &seen.strict_flush_pages : &seen.strict);
  seen.last = access;
  return ((__typeof__(&ibv_reg_mr_iova2))dlsym(RTLD_NEXT, __func__))(pd, addr, length, iova,
                                                                     access);
}

static unsigned flags_of_region(struct node* node, uint64_t access) {
  register_memory(node, blank(KIB), KIB, access);
  return seen.last;
}

static void check_ordering(const char* setting, bool own, bool local, bool remote) {
  set_variable("FI_WEFT_RELAXED_ORDERING", setting);
  seen.relaxed = seen.strict = seen.strict_flush_pages = 0;
  const struct pair pair = open_pair(OPTIONS(.caps = FI_MSG | FI_RMA));
  POST(fi_recv(pair.b->ep, blank(kSize), kSize, NULL, FI_ADDR_UNSPEC, NULL));
  POST(fi_send(pair.a->ep, blank(kSize), kSize, NULL, pair.a->peer, NULL));
  expect_completion(pair.b->rx_cq, NULL);
  expect_completion(pair.a->tx_cq, NULL);
  assert_int_not_equal(own ? seen.relaxed : seen.strict, 0);
  assert_int_equal(own ? seen.strict : seen.relaxed, 0);
  // A read of an endpoint's flush page must not pass the writes before it, whatever the setting.
  assert_int_equal(seen.strict_flush_pages, 2);

  const uint64_t rights[] = {FI_SEND | FI_RECV | FI_READ | FI_WRITE, FI_REMOTE_READ,
                             FI_REMOTE_WRITE};
  for (size_t i = 0; i < COUNT_OF(rights); ++i) {
    assert_int_equal((flags_of_region(pair.a, rights[i]) & IBV_ACCESS_RELAXED_ORDERING) != 0,
                     i == 0 ? local : remote);
  }
}

TEST(by_default_all_is_relaxed_but_the_regions_that_peers_reach) {
  check_ordering("auto", true, true, false);
}

TEST(the_setting_relaxes_all_or_nothing) {
  check_ordering("on", true, true, true);
  check_ordering("off", false, false, false);
}

TEST(a_region_that_reads_land_in_gives_peers_no_right) {
  struct node* node = open_node(OPTIONS(.caps = FI_RMA));
  assert_int_equal(flags_of_region(node, FI_READ) & kRemote, 0);
  assert_int_equal(flags_of_region(node, FI_READ | FI_REMOTE_READ) & kRemote,
                   IBV_ACCESS_REMOTE_READ);
}
