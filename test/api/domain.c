// Opening fabrics and domains, and closing their objects in every order.
#include <dirent.h>

#include "support.h"

TEST(each_object_has_its_class_and_context) {
  struct node* node = open_resources(OPTIONS());
  struct fid_fabric** fabric = closed_at_end();
  struct fid_domain** domain = closed_at_end();
  struct fid_eq** eq = closed_at_end();
  struct fid_cq** cq = closed_at_end();
  struct fid_cntr** counter = closed_at_end();
  struct fid_av** av = closed_at_end();
  struct fid_mr** mr = closed_at_end();
  struct fid_stx** shared = closed_at_end();
  assert_ok(fi_fabric(node->info->fabric_attr, fabric, context_of(0)));
  assert_ok(fi_domain(*fabric, node->info, domain, context_of(1)));
  assert_ok(fi_eq_open(*fabric, &(struct fi_eq_attr){0}, eq, context_of(2)));
  assert_ok(fi_cq_open(*domain, &(struct fi_cq_attr){0}, cq, context_of(3)));
  assert_ok(fi_cntr_open(*domain, &(struct fi_cntr_attr){0}, counter, context_of(4)));
  assert_ok(fi_av_open(*domain, &(struct fi_av_attr){0}, av, context_of(5)));
  assert_ok(fi_mr_reg(*domain, blank(8), 8, FI_SEND, 0, 0, 0, mr, context_of(6)));
  assert_ok(fi_stx_context(*domain, NULL, shared, context_of(7)));

  struct fid* fids[] = {&(*fabric)->fid,  &(*domain)->fid, &(*eq)->fid, &(*cq)->fid,
                        &(*counter)->fid, &(*av)->fid,     &(*mr)->fid, &(*shared)->fid};
  const size_t classes[] = {FI_CLASS_FABRIC, FI_CLASS_DOMAIN, FI_CLASS_EQ, FI_CLASS_CQ,
                            FI_CLASS_CNTR,   FI_CLASS_AV,     FI_CLASS_MR, FI_CLASS_STX_CTX};
  for (size_t i = 0; i < COUNT_OF(fids); ++i) {
    assert_int_equal(fids[i]->fclass, classes[i]);
    assert_ptr_equal(fids[i]->context, context_of(i));
    assert_returns(fi_control(fids[i], 9999, NULL), -FI_ENOSYS);
    assert_returns(fi_open_ops(fids[i], "none", 0, &(void*){NULL}, NULL), -FI_ENOSYS);
    assert_non_null(fi_tostr(fids[i], FI_TYPE_FID));
  }
}

TEST(a_domain_needs_the_name_of_a_port) {
  struct node* node = open_resources(OPTIONS());
  struct fi_domain_attr attr = *node->info->domain_attr;
  struct fi_info info = *node->info;
  info.domain_attr = &attr;
  struct fid_domain* domain = NULL;
  capture_log();
  attr.name = "no-such-device";
  assert_returns(fi_domain(node->fabric, &info, &domain, NULL), -FI_ENODEV);
  expect_logged("no-such-device");
  attr.name = NULL;
  assert_returns(fi_domain(node->fabric, &info, &domain, NULL), -FI_EINVAL);
  assert_returns(fi_domain(node->fabric, NULL, &domain, NULL), -FI_EINVAL);
  assert_returns(fi_domain2(node->fabric, node->info, &domain, FI_PEER, NULL), -FI_EBADFLAGS);
  assert_null(domain);
}

TEST(wait_sets_and_poll_sets_are_declined) {
  struct node* node = open_resources(OPTIONS());
  assert_returns(node->fabric->ops->wait_open(node->fabric, NULL, NULL), -FI_ENOSYS);
  assert_returns(node->domain->ops->poll_open(node->domain, NULL, NULL), -FI_ENOSYS);
  const enum fi_wait_obj kinds[] = {FI_WAIT_SET, FI_WAIT_MUTEX_COND, FI_WAIT_POLLFD};
  for (size_t i = 0; i < COUNT_OF(kinds); ++i) {
    struct fi_eq_attr eq = {.wait_obj = kinds[i]};
    struct fi_cq_attr cq = {.wait_obj = kinds[i]};
    struct fi_cntr_attr counter = {.wait_obj = kinds[i]};
    assert_returns(fi_eq_open(node->fabric, &eq, closed_at_end(), NULL), -FI_ENOSYS);
    assert_returns(fi_cq_open(node->domain, &cq, closed_at_end(), NULL), -FI_ENOSYS);
    assert_returns(fi_cntr_open(node->domain, &counter, closed_at_end(), NULL), -FI_ENOSYS);
  }
}

TEST(a_domain_takes_one_event_queue_of_its_own_fabric) {
  struct node* node = open_resources(OPTIONS());
  struct node* other = open_resources(OPTIONS());
  assert_returns(fi_domain_bind(node->domain, &other->eq->fid, 0), -FI_EINVAL);
  assert_returns(fi_domain_bind(node->domain, &node->tx_cq->fid, 0), -FI_EINVAL);
  assert_returns(fi_domain_bind(node->domain, &node->eq->fid, FI_SEND), -FI_EBADFLAGS);
  CLOSE(other->eq);
  assert_ok(fi_domain_bind(node->domain, &node->eq->fid, 0));
  assert_returns(fi_domain_bind(node->domain, &node->eq->fid, 0), -FI_EINVAL);
  assert_returns(fi_close(&node->eq->fid), -FI_EBUSY);
}

static size_t entries_in(const char* path) {
  DIR* folder = opendir(path);
  if (!folder) FAIL("can't read %s", path);
  size_t count = 0;
  while (readdir(folder)) ++count;
  closedir(folder);
  return count;
}

TEST(closing_everything_leaves_no_descriptor_and_no_thread) {
  const struct options options =
      OPTIONS(.progress = FI_PROGRESS_AUTO, .wait = FI_WAIT_FD, .counters = true);
  close_node(open_node(options));  // rdma-core keeps what it opens the first time.
  const size_t descriptors = entries_in("/proc/self/fd");
  const size_t threads = entries_in("/proc/self/task");
  for (int i = 0; i < 3; ++i) close_node(open_node(options));
  assert_int_equal(entries_in("/proc/self/fd"), descriptors);
  AWAIT(entries_in("/proc/self/task") <= threads);
}

enum { kFabric, kEq, kDomain, kCq, kCounter, kAv, kRegion, kEndpoint, kAlias, kObjects };

#define BIT(object) (1U << (object))

/// What each object was opened from or is bound to.
static const unsigned kHolds[kObjects] = {
    [kEq] = BIT(kFabric),
    [kDomain] = BIT(kFabric),
    [kCq] = BIT(kDomain),
    [kCounter] = BIT(kDomain),
    [kAv] = BIT(kDomain),
    [kRegion] = BIT(kDomain) | BIT(kCounter),
    [kEndpoint] = BIT(kDomain) | BIT(kEq) | BIT(kCq) | BIT(kCounter) | BIT(kAv),
    [kAlias] = BIT(kEndpoint),
};

static void open_family(struct fi_info* info, struct fid** fids) {
  struct fid_fabric* fabric = NULL;
  struct fid_eq* eq = NULL;
  struct fid_domain* domain = NULL;
  struct fid_cq* cq = NULL;
  struct fid_cntr* counter = NULL;
  struct fid_av* av = NULL;
  struct fid_mr* mr = NULL;
  struct fid_ep* ep = NULL;
  struct fid_ep* alias = NULL;
  assert_ok(fi_fabric(info->fabric_attr, &fabric, NULL));
  assert_ok(fi_eq_open(fabric, &(struct fi_eq_attr){0}, &eq, NULL));
  assert_ok(fi_domain(fabric, info, &domain, NULL));
  assert_ok(fi_cq_open(domain, &(struct fi_cq_attr){0}, &cq, NULL));
  assert_ok(fi_cntr_open(domain, &(struct fi_cntr_attr){0}, &counter, NULL));
  assert_ok(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL));
  assert_ok(fi_mr_reg(domain, blank(8), 8, FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
  assert_ok(fi_mr_bind(mr, &counter->fid, FI_REMOTE_WRITE));
  assert_ok(fi_endpoint(domain, info, &ep, NULL));
  assert_ok(fi_ep_bind(ep, &eq->fid, 0));
  assert_ok(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
  assert_ok(fi_ep_bind(ep, &counter->fid, FI_SEND | FI_RECV));
  assert_ok(fi_ep_bind(ep, &av->fid, 0));
  assert_ok(fi_enable(ep));
  assert_ok(fi_ep_alias(ep, &alias, FI_TRANSMIT));
  struct fid* const opened[] = {&fabric->fid, &eq->fid, &domain->fid, &cq->fid,   &counter->fid,
                                &av->fid,     &mr->fid, &ep->fid,     &alias->fid};
  memcpy(fids, opened, sizeof opened);
}

static unsigned held_by(unsigned open) {
  unsigned held = 0;
  for (int i = 0; i < kObjects; ++i) held |= (open & BIT(i)) ? kHolds[i] : 0;
  return held;
}

/// Closes one that nothing holds, after trying all that something does.
static void close_one(struct fid** fids, unsigned* open, int chosen) {
  for (int i = 0; i < kObjects; ++i) {
    if (held_by(*open) & BIT(i)) assert_returns(fi_close(fids[i]), -FI_EBUSY);
  }
  assert_ok(fi_close(fids[chosen]));
  *open &= ~BIT(chosen);
}

/// Closes from the youngest to the oldest, which is always allowed, until only `kept` is open.
static void close_down_to(struct fid** fids, unsigned* open, unsigned kept) {
  for (int i = kObjects; i-- > 0;) {
    if (*open & ~kept & BIT(i)) close_one(fids, open, i);
  }
}

// Every order is a path through the sets that can be open together. This takes every step of them.
TEST(in_every_order_an_object_closes_just_when_nothing_holds_it) {
  set_variable("FI_WEFT_RECEIVE_QUEUE", "2");
  struct fi_info* info = open_resources(OPTIONS())->info;
  capture_log();
  size_t steps = 0;
  for (unsigned state = 1; state < BIT(kObjects); ++state) {
    if (held_by(state) & ~state) continue;
    for (int next = 0; next < kObjects; ++next) {
      if (!(state & ~held_by(state) & BIT(next))) continue;
      struct fid* fids[kObjects];
      open_family(info, fids);
      unsigned open = BIT(kObjects) - 1;
      close_down_to(fids, &open, state);
      close_one(fids, &open, next);
      close_down_to(fids, &open, 0);
      forget_log();
      ++steps;
    }
  }
  assert_true(steps > 50);
}
