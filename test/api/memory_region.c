// Registering memory: keys, rights, limits and bindings.
#include <sys/mman.h>

#include "support.h"

enum { kRemote = FI_REMOTE_READ | FI_REMOTE_WRITE };

static void no_mode(struct fi_info* hints) { hints->domain_attr->mr_mode = 0; }

#define DEVICE_KEYS OPTIONS(.caps = FI_MSG | FI_RMA)
#define OWN_KEYS OPTIONS(.caps = FI_MSG | FI_RMA | FI_RMA_EVENT, .adjust = no_mode)

static struct fid_mr** keyed(struct node* node, void* buffer, size_t size, uint64_t access,
                             uint64_t key) {
  struct fid_mr** mr = closed_at_end();
  assert_ok(fi_mr_reg(node->domain, buffer, size, access, 0, key, 0, mr, NULL));
  return mr;
}

static long try_register(struct node* node, void* buffer, size_t size, uint64_t access,
                         uint64_t key) {
  return fi_mr_reg(node->domain, buffer, size, access, 0, key, 0, closed_at_end(), NULL);
}

TEST(the_device_gives_each_region_its_own_key) {
  struct node* node = open_resources(DEVICE_KEYS);
  void* buffer = blank(64);
  struct fid_mr* first = *keyed(node, buffer, 64, kRemote, 5);
  struct fid_mr* second = *keyed(node, buffer, 64, kRemote, 5);
  struct fid_mr* empty = *keyed(node, NULL, 0, kRemote, 5);
  assert_int_not_equal(fi_mr_key(first), fi_mr_key(second));
  assert_int_not_equal(fi_mr_key(first), fi_mr_key(empty));
  assert_non_null(fi_mr_desc(empty));
  assert_ptr_not_equal(fi_mr_desc(first), fi_mr_desc(second));
}

TEST(a_requested_key_serves_one_region_at_a_time) {
  struct node* node = open_resources(OWN_KEYS);
  void* buffer = blank(64);
  const uint64_t key = 0x123456789abc;
  struct fid_mr** first = keyed(node, buffer, 64, kRemote, key);
  assert_int_equal(fi_mr_key(*first), key);
  assert_returns(try_register(node, buffer, 64, FI_REMOTE_READ, key), -FI_ENOKEY);
  assert_returns(try_register(node, buffer, 64, kRemote, FI_KEY_NOTAVAIL), -FI_EKEYREJECTED);

  struct fid_mr** local = keyed(node, buffer, 64, FI_SEND | FI_RECV, key);
  CLOSE(*local);
  assert_returns(try_register(node, buffer, 64, kRemote, key), -FI_ENOKEY);
  CLOSE(*first);
  assert_ok(try_register(node, buffer, 64, kRemote, key));
}

TEST(without_fi_mr_allocated_the_pages_need_not_exist_yet) {
  assert_ok(try_register(open_resources(OWN_KEYS), NULL, SIZE_MAX, kRemote, 1));
  assert_returns(try_register(open_resources(DEVICE_KEYS), (void*)4096, 4096, kRemote, 1), -EFAULT);
}

TEST(read_only_pages_can_be_a_source_and_nothing_else) {
  struct node* node = open_resources(DEVICE_KEYS);
  char* pages = map_pages(64 * KIB);
  memset(pages, 1, 64 * KIB);
  assert_ok(mprotect(pages, 64 * KIB, PROT_READ));
  assert_ok(try_register(node, pages, 64 * KIB, FI_SEND | FI_WRITE | FI_REMOTE_READ, 0));
  assert_returns(try_register(node, pages, 64 * KIB, FI_REMOTE_WRITE, 0), -EFAULT);
}

TEST(bad_requests_are_refused_with_their_reason) {
  struct node* node = open_resources(DEVICE_KEYS);
  void* buffer = blank(64);
  const struct iovec pieces[] = {{buffer, 8}, {buffer, 8}};
  struct fid_mr* mr = NULL;
  capture_log();
  assert_returns(try_register(node, buffer, 64, FI_MULTI_RECV, 0), -FI_EINVAL);
  expect_logged("access rights");
  assert_returns(try_register(node, buffer, SIZE_MAX, FI_SEND, 0), -FI_EINVAL);
  assert_returns(fi_mr_reg(node->domain, buffer, 8, FI_SEND, 1, 0, 0, &mr, NULL), -FI_EINVAL);
  assert_returns(fi_mr_regv(node->domain, pieces, 2, FI_SEND, 0, 0, 0, &mr, NULL), -FI_EINVAL);
  expect_logged("mr_iov_limit");
  const uint64_t dmabuf = 1ULL << 40;
  assert_returns(fi_mr_reg(node->domain, buffer, 8, FI_SEND, 0, 0, dmabuf, &mr, NULL),
                 -FI_EBADFLAGS);
  struct fi_mr_attr attr = {.mr_iov = pieces, .iov_count = 1, .iface = FI_HMEM_CUDA};
  assert_returns(fi_mr_regattr(node->domain, &attr, 0, &mr), -FI_ENOSYS);
  attr = (struct fi_mr_attr){.mr_iov = pieces, .iov_count = 1, .auth_key_size = 4};
  assert_returns(fi_mr_regattr(node->domain, &attr, 0, &mr), -FI_EINVAL);
  assert_null(mr);
}

static void register_under_a_lock_limit(struct process* parent) {
  (void)parent;
  limit_locked_memory(MIB);
  struct node* node = open_resources(DEVICE_KEYS);
  capture_log();
  assert_returns(try_register(node, map_pages(2 * MIB), 2 * MIB, kRemote, 0), -FI_ENOMEM);
  expect_logged("ulimit -l");
  assert_ok(try_register(node, map_pages(64 * KIB), 64 * KIB, kRemote, 0));
}

TEST(the_lock_limit_is_named_when_it_refuses_a_region) {
  require_lock_limit(MIB);
  join_child(start_child(register_under_a_lock_limit));
}

TEST(a_raw_key_maps_back_to_the_key) {
  struct node* nodes[] = {open_resources(DEVICE_KEYS), open_resources(OWN_KEYS)};
  void* buffer = blank(64);
  for (size_t i = 0; i < COUNT_OF(nodes); ++i) {
    struct fid_mr* mr = *keyed(nodes[i], buffer, 64, kRemote, 0x1122334455);
    uint64_t base = 1;
    size_t size = 0;
    assert_returns(fi_mr_raw_attr(mr, &base, NULL, &size, 0), -FI_ETOOSMALL);
    assert_int_equal(size, nodes[i]->info->domain_attr->mr_key_size);
    uint8_t* raw = blank(size);
    assert_ok(fi_mr_raw_attr(mr, &base, raw, &size, 0));
    assert_int_equal(base, i == 0 ? (uintptr_t)buffer : 0);
    uint64_t key = 0;
    assert_ok(fi_mr_map_raw(nodes[1 - i]->domain, base, raw, size, &key, 0));
    assert_int_equal(key, fi_mr_key(mr));
    assert_ok(fi_mr_unmap_key(nodes[1 - i]->domain, key));
  }
}

TEST(a_domain_can_report_each_registration) {
  struct node* node = open_resources(DEVICE_KEYS);
  assert_ok(fi_domain_bind(node->domain, &node->eq->fid, 1ULL << 59 /* FI_REG_MR */));
  struct fid_mr** unread = keyed(node, blank(8), 8, FI_SEND, 0);
  struct fid_mr** mr = closed_at_end();
  assert_ok(fi_mr_reg(node->domain, blank(8), 8, FI_SEND, 0, 0, 0, mr, context_of(3)));
  CLOSE(*unread);
  uint32_t type = 0;
  struct fi_eq_entry entry;
  assert_returns(fi_eq_read(node->eq, &type, &entry, sizeof entry, 0), sizeof entry);
  assert_int_equal(type, FI_MR_COMPLETE);
  assert_ptr_equal(entry.fid, &(*mr)->fid);
  assert_ptr_equal(entry.context, context_of(3));
}

/// Registers with the fi_mr_attr of API 2.0.
static long register_within(struct fid_domain* domain, struct fid_mr* base, struct iovec piece,
                            struct fid_mr** mr) {
  union {
    struct fi_mr_attr attr;
    void* words[14];
  } request = {.words = {0}};
  request.attr.mr_iov = &piece;
  request.attr.iov_count = 1;
  request.attr.access = kRemote;
  request.words[offsetof(struct fi_mr_attr, device) / sizeof(void*) + 3] = base;
  return fi_mr_regattr(domain, &request.attr, 0, mr);
}

TEST(a_sub_region_lies_within_its_base_and_holds_it) {
  struct node* node = open_resources(DEVICE_KEYS);
  struct fid_domain* domain = domain_of_version(node, FI_VERSION(2, 0));
  char* buffer = blank(64);
  struct fid_mr** base = closed_at_end();
  struct fid_mr** part = closed_at_end();
  assert_ok(register_within(domain, NULL, (struct iovec){buffer, 32}, base));
  assert_returns(register_within(domain, *base, (struct iovec){buffer + 16, 17}, part), -FI_EINVAL);
  assert_ok(register_within(domain, *base, (struct iovec){buffer + 16, 16}, part));
  assert_returns(fi_close(&(*base)->fid), -FI_EBUSY);
  // An older application's structure ends before that field.
  assert_ok(register_within(node->domain, *base, (struct iovec){buffer, 64}, closed_at_end()));
}

TEST(a_region_takes_one_counter_of_its_own_domain) {
  struct node* node = open_resources(OWN_KEYS);
  struct fid_cntr* foreign = *extra_counter(open_resources(OWN_KEYS), FI_WAIT_NONE);
  struct fid_cntr* counter = *extra_counter(node, FI_WAIT_NONE);
  struct fid_mr* mr = *keyed(node, blank(8), 8, kRemote, 1);
  assert_returns(fi_mr_bind(mr, &foreign->fid, FI_REMOTE_WRITE), -FI_EINVAL);
  assert_returns(fi_mr_bind(mr, &node->tx_cq->fid, FI_REMOTE_WRITE), -FI_EINVAL);
  assert_returns(fi_mr_bind(mr, &counter->fid, FI_SEND), -FI_EBADFLAGS);
  assert_ok(fi_mr_bind(mr, &counter->fid, FI_REMOTE_WRITE));
  assert_returns(fi_mr_bind(mr, &counter->fid, FI_REMOTE_WRITE), -FI_EINVAL);
  assert_ok(fi_mr_enable(mr));
}

/// The error of one write or read by `p.a`, or 0.
static int error_of(struct pair p, bool write, uint64_t address, size_t size, uint64_t key) {
  void* local = patterned(size, 1);
  POST(write ? fi_write(p.a->ep, local, size, NULL, p.a->peer, address, key, context_of(0))
             : fi_read(p.a->ep, local, size, NULL, p.a->peer, address, key, context_of(0)));
  return next_completion(p.a->tx_cq).err;
}

static void check_rights(struct options options) {
  options.tx_flags = FI_DELIVERY_COMPLETE;
  const struct pair p = open_pair(options);
  char* buffer = blank(96);
  const bool is_virtual = p.b->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
  const uint64_t start = is_virtual ? (uintptr_t)buffer + 32 : 0;
  const uint64_t local = fi_mr_key(*keyed(p.b, buffer + 32, 32, FI_RECV | FI_READ | FI_WRITE, 1));
  const uint64_t readable = fi_mr_key(*keyed(p.b, buffer + 32, 32, FI_REMOTE_READ, 2));
  struct fid_mr** mr = keyed(p.b, buffer + 32, 32, FI_REMOTE_WRITE, 3);
  const uint64_t writable = fi_mr_key(*mr);

  assert_int_equal(error_of(p, true, start, 32, local), FI_EACCES);
  assert_int_equal(error_of(p, false, start, 32, local), FI_EACCES);
  assert_int_equal(error_of(p, true, start, 32, readable), FI_EACCES);
  assert_int_equal(error_of(p, false, start, 32, writable), FI_EACCES);
  assert_int_equal(error_of(p, true, start + 1, 32, writable), FI_EACCES);
  assert_int_equal(error_of(p, true, start - 1, 2, writable), FI_EACCES);
  assert_blank(buffer, 96);
  assert_int_equal(error_of(p, false, start, 32, readable), 0);
  assert_int_equal(error_of(p, true, start, 32, writable), 0);
  assert_pattern(buffer + 32, 32, 1);
  CLOSE(*mr);
  assert_int_equal(error_of(p, true, start, 32, writable), FI_EACCES);
}

TEST(a_device_key_grants_exactly_the_rights_asked_for) { check_rights(DEVICE_KEYS); }

TEST(a_requested_key_grants_exactly_the_rights_asked_for) { check_rights(OWN_KEYS); }

static long wait_for_two(void* counter) { return fi_cntr_wait(counter, 2, -1); }

TEST(waiting_on_a_regions_counter_drives_the_endpoints) {
  const struct pair p = open_pair(OWN_KEYS);
  struct fid_cntr* counter = *extra_counter(p.b, FI_WAIT_NONE);
  assert_ok(fi_mr_bind(*keyed(p.b, blank(8), 8, kRemote, 1), &counter->fid, FI_REMOTE_WRITE));
  keyed(p.b, blank(8), 8, kRemote, 2);
  p.b->asleep = true;
  struct worker* waiter = start_worker(wait_for_two, counter);
  assert_int_equal(error_of(p, true, 0, 8, 1), 0);
  assert_int_equal(error_of(p, true, 0, 8, 2), 0);
  assert_int_equal(error_of(p, false, 0, 8, 1), 0);
  assert_false(has_finished(waiter));
  assert_int_equal(error_of(p, true, 0, 8, 1), 0);
  assert_ok(join_worker(waiter));
}
