// A key grants exactly what was asked for, and an operation that oversteps it fails alone.
#include "../support/faults.h"
#include "../support/model.h"
#include "../support/traffic.h"

enum access { kWrite, kRead, kAdd, kFetchAndAdd, kFetch };

static const uint64_t kFlagsOf[] = {[kWrite] = FI_RMA | FI_WRITE,
                                    [kRead] = FI_RMA | FI_READ,
                                    [kAdd] = FI_ATOMIC | FI_WRITE,
                                    [kFetchAndAdd] = FI_ATOMIC | FI_READ,
                                    [kFetch] = FI_ATOMIC | FI_READ};

static struct completion attempt(struct node* node, enum access access, struct region region,
                                 char* bytes, size_t size) {
  static const uint64_t kOne = 1;
  if (access == kWrite || access == kRead) {
    POST((access == kWrite ? write_with : read_with)(node, bytes, size, &region, bytes, 0));
  } else if (access == kAdd) {
    POST(fi_atomic(node->ep, &kOne, 1, NULL, node->peer, region.address, region.key, FI_UINT64,
                   FI_SUM, bytes));
  } else {
    POST(fi_fetch_atomic(node->ep, &kOne, 1, NULL, bytes, NULL, node->peer, region.address,
                         region.key, FI_UINT64, access == kFetch ? FI_ATOMIC_READ : FI_SUM, bytes));
  }
  const struct completion completion = next_completion(node->tx_cq);
  assert_ptr_equal(completion.context, bytes);
  assert_int_equal(completion.flags, kFlagsOf[access]);
  return completion;
}

static void expect_denied(struct pair pair, enum access access, struct region region, size_t size) {
  char* bytes = patterned(size, 1);
  assert_int_equal(attempt(pair.a, access, region, bytes, size).err, FI_EACCES);
  assert_pattern(bytes, size, 1);
}

static void expect_granted(struct pair pair, enum access access, struct region region) {
  assert_int_equal(attempt(pair.a, access, region, blank(8), 8).err, 0);
}

static void expect_all_denied(struct pair pair, struct region region) {
  for (enum access access = kWrite; access <= kFetch; ++access) {
    expect_denied(pair, access, region, 8);
  }
}

/// Defines a case for RMA that the device does, and one for RMA that travels as messages.
#define KEY_TEST(name)                                             \
  static void name(struct pair pair);                              \
  TEST(name##_by_device) { name(open_keyed_pair(0)); }             \
  TEST(name##_by_message) { name(open_keyed_pair(FI_RMA_EVENT)); } \
  static void name(struct pair pair)

static struct pair open_keyed_pair(uint64_t caps) {
  return open_pair(
      OPTIONS(.caps = FI_TAGGED | FI_RMA | FI_ATOMIC | caps, .tx_flags = FI_DELIVERY_COMPLETE));
}

KEY_TEST(a_closed_key_grants_nothing) {
  struct region* region = expose(pair.b, 64);
  expect_granted(pair, kWrite, *region);
  CLOSE(region->mr);
  expect_all_denied(pair, *region);
  assert_blank(region->bytes, region->size);
  pass_message(pair.a, pair.b, kInlineSize);
}

KEY_TEST(a_key_that_never_existed_grants_nothing) {
  const struct region* region = expose(pair.b, 64);
  struct region forged = *region;
  forged.key ^= 0x5a5a00;
  expect_all_denied(pair, forged);
  assert_blank(region->bytes, region->size);
}

KEY_TEST(a_key_grants_only_the_rights_that_were_asked_for) {
  const struct region* readable = register_memory(pair.b, blank(8), 8, FI_REMOTE_READ);
  expect_granted(pair, kRead, *readable);
  expect_granted(pair, kFetch, *readable);
  expect_denied(pair, kWrite, *readable, 8);
  expect_denied(pair, kAdd, *readable, 8);
  expect_denied(pair, kFetchAndAdd, *readable, 8);
  assert_blank(readable->bytes, 8);

  const struct region* writable = register_memory(pair.b, blank(8), 8, FI_REMOTE_WRITE);
  expect_denied(pair, kRead, *writable, 8);
  expect_denied(pair, kFetch, *writable, 8);
  expect_denied(pair, kFetchAndAdd, *writable, 8);
  assert_blank(writable->bytes, 8);
  expect_granted(pair, kWrite, *writable);
  expect_granted(pair, kAdd, *writable);

  const struct region* local =
      register_memory(pair.b, blank(8), 8, FI_SEND | FI_RECV | FI_READ | FI_WRITE);
  expect_all_denied(pair, *local);
  assert_blank(local->bytes, 8);
}

KEY_TEST(an_access_out_of_bounds_changes_nothing) {
  enum { kSize = kSegmentedSize, kMargin = 64 };
  char* bytes = blank(kSize + 2 * kMargin);
  const struct region* region =
      register_memory(pair.b, bytes + kMargin, kSize, FI_REMOTE_READ | FI_REMOTE_WRITE);
  const uint64_t addresses[] = {region->address - 8, region->address + kSize, UINT64_MAX - 7};
  for (size_t i = 0; i < COUNT_OF(addresses); ++i) {
    expect_all_denied(pair, (struct region){.address = addresses[i], .key = region->key});
  }
  expect_denied(pair, kWrite, *region, kSize + 1);
  expect_denied(pair, kRead, *region, kSize + 1);
  assert_blank(bytes, kSize + 2 * kMargin);
}

KEY_TEST(a_bad_inject_is_reported_without_a_context) {
  const struct region* region = register_memory(pair.b, blank(8), 8, FI_REMOTE_READ);
  POST(fi_inject_writedata(pair.a->ep, "text", 4, 1, pair.a->peer, region->address, region->key));
  assert_int_equal(expect_error(pair.a->tx_cq, NULL, FI_EACCES).flags, FI_RMA | FI_WRITE);
  pass_message(pair.a, pair.b, kInlineSize);
  expect_no_completion(pair.b->rx_cq);
}

TEST(a_key_of_another_domain_grants_nothing) {
  const struct pair pair = open_keyed_pair(0);
  const struct region* region = expose(pair.a, 8);
  expect_all_denied(pair, *region);
  assert_blank(region->bytes, 8);
}

// On iWARP both ends then try their writes out, and each sees the link end under its own.
TEST(a_write_is_not_blamed_for_the_bad_key_of_one_that_crosses_it) {
  require_softnic();
  const struct pair pair = open_keyed_pair(0);
  const struct region* good = expose(pair.b, 8);
  struct region bad = *expose(pair.a, 8);
  bad.key ^= 1 << 30;
  void* bytes = patterned(8, 1);
  set_fault("send_delay", "300");
  for (int round = 0; round < 30; ++round) {
    POST(write_with(pair.b, bytes, 8, &bad, context_of(0), FI_COMPLETION));
    POST(write_with(pair.a, bytes, 8, good, context_of(1), FI_COMPLETION));
    expect_error(pair.b->tx_cq, context_of(0), FI_EACCES);
    expect_completion(pair.a->tx_cq, context_of(1));
  }
}

static void spoil_traffic(struct options options) {
  struct model* model = open_model(2, options, 3);
  spoil_keys(model, 25);
  run_model(model, on_softnic() ? 2000 : 300);
  settle_model(model);
  calm_model(model);
}

ENGINE_TEST(a_bad_key_amid_good_traffic_in_both_directions_fails_alone) {
  spoil_traffic(OPTIONS(.type = type));
}

TEST(a_bad_key_fails_alone_when_rma_travels_as_messages) {
  spoil_traffic(OPTIONS(.caps = FI_RMA_EVENT));
}
