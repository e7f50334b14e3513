// Reads and writes, both by the device and, toward a target with FI_RMA_EVENT, as messages.
#include "../support/faults.h"
#include "../support/traffic.h"

enum { kData = 0x7badcafe, kMargin = 24 };

#define RMA_TEST(name)                                                                   \
  static void name(struct options options);                                              \
  TEST(name##_on_rdm) { name(OPTIONS(.caps = FI_TAGGED | FI_RMA)); }                     \
  TEST(name##_on_msg) { name(OPTIONS(.type = FI_EP_MSG, .caps = FI_TAGGED | FI_RMA)); }  \
  TEST(name##_as_messages) { name(OPTIONS(.caps = FI_TAGGED | FI_RMA | FI_RMA_EVENT)); } \
  static void name(struct options options)

enum call { kPlain, kVector, kMessage, kWithData, kMessageWithData, kInject, kInjectWithData };

static ssize_t write_by(enum call call, struct node* node, struct iovec local,
                        struct fi_rma_iov remote) {
  struct fid_ep* ep = node->ep;
  void* bytes = local.iov_base;
  const size_t size = local.iov_len;
  const struct fi_msg_rma request = {&local, NULL, 1, node->peer, &remote, 1, bytes, kData};
  switch (call) {
    case kPlain:
      return fi_write(ep, bytes, size, NULL, node->peer, remote.addr, remote.key, bytes);
    case kVector:
      return fi_writev(ep, &local, NULL, 1, node->peer, remote.addr, remote.key, bytes);
    case kMessage:
      return fi_writemsg(ep, &request, 0);
    case kWithData:
      return fi_writedata(ep, bytes, size, NULL, kData, node->peer, remote.addr, remote.key, bytes);
    case kMessageWithData:
      return fi_writemsg(ep, &request, FI_REMOTE_CQ_DATA);
    case kInject:
      return fi_inject_write(ep, bytes, size, node->peer, remote.addr, remote.key);
    default:
      return fi_inject_writedata(ep, bytes, size, kData, node->peer, remote.addr, remote.key);
  }
}

static ssize_t read_by(enum call call, struct node* node, struct iovec local,
                       struct fi_rma_iov remote) {
  struct fid_ep* ep = node->ep;
  void* bytes = local.iov_base;
  if (call == kPlain) {
    return fi_read(ep, bytes, local.iov_len, NULL, node->peer, remote.addr, remote.key, bytes);
  }
  if (call == kVector) {
    return fi_readv(ep, &local, NULL, 1, node->peer, remote.addr, remote.key, bytes);
  }
  return fi_readmsg(ep, &(struct fi_msg_rma){&local, NULL, 1, node->peer, &remote, 1, bytes}, 0);
}

static void check_write(struct pair pair, const struct region* region, enum call call,
                        size_t size) {
  memset(region->bytes, 0, region->size);
  const struct iovec local = {patterned(size, call), size};
  POST(write_by(call, pair.a, local,
                (struct fi_rma_iov){region->address + kMargin, size, region->key}));
  if (call < kInject) {
    assert_int_equal(expect_completion(pair.a->tx_cq, local.iov_base).flags, FI_RMA | FI_WRITE);
  }
  memset(local.iov_base, 0, size);

  if (call == kWithData || call == kMessageWithData || call == kInjectWithData) {
    const struct completion got = expect_completion(pair.b->rx_cq, NULL);
    assert_int_equal(got.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    assert_int_equal(got.data, kData);
  } else {
    pass_message(pair.a, pair.b, kInlineSize);  // Sends are ordered after writes.
  }
  assert_blank(region->bytes, kMargin);
  assert_pattern(region->bytes + kMargin, size, call);
  assert_blank(region->bytes + kMargin + size, kMargin);
}

RMA_TEST(every_write_call_changes_exactly_its_bytes) {
  options.order = FI_ORDER_SAW;
  const struct pair pair = open_pair(options);
  const struct region* region = expose(pair.b, kRendezvousSize + 2 * kMargin);
  const size_t inject_size = pair.a->info->tx_attr->inject_size;
  const size_t sizes[] = {0, 1, inject_size, 8 * KIB, 8 * KIB + 1, kRendezvousSize};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    const enum call last = sizes[i] <= inject_size ? kInjectWithData : kMessageWithData;
    for (enum call call = kPlain; call <= last; ++call) check_write(pair, region, call, sizes[i]);
  }
  expect_no_completion(pair.a->tx_cq);
  expect_no_completion(pair.b->rx_cq);
}

RMA_TEST(every_read_call_fetches_exactly_its_bytes) {
  const struct pair pair = open_pair(options);
  const struct region* region = expose(pair.b, kRendezvousSize + kMargin);
  fill_pattern(region->bytes + kMargin, kRendezvousSize, 1);
  const size_t sizes[] = {0, 1, 8 * KIB, 8 * KIB + 1, kSegmentedSize, kRendezvousSize};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    for (enum call call = kPlain; call <= kMessage; ++call) {
      char* bytes = blank(sizes[i] + kMargin);
      POST(read_by(call, pair.a, (struct iovec){bytes, sizes[i]},
                   (struct fi_rma_iov){region->address + kMargin, sizes[i], region->key}));
      assert_int_equal(expect_completion(pair.a->tx_cq, bytes).flags, FI_RMA | FI_READ);
      assert_pattern(bytes, sizes[i], 1);
      assert_blank(bytes + sizes[i], kMargin);
    }
  }
  expect_no_completion(pair.b->rx_cq);
}

/// Uneven parts that lie one after the other.
static size_t part_length(size_t size, size_t index, size_t count) {
  return size * (index + 1) * (index + 1) / (count * count) -
         size * index * index / (count * count);
}

static void check_shape(struct pair pair, size_t size, size_t locals, size_t remotes) {
  char* bytes = patterned(size, size + locals);
  struct iovec* local = blank(locals * sizeof *local);
  struct fi_rma_iov* remote = blank(remotes * sizeof *remote);
  struct region** regions = blank(remotes * sizeof(struct region*));
  for (size_t i = 0, offset = 0; i < locals; offset += local[i++].iov_len) {
    local[i] = (struct iovec){bytes + offset, part_length(size, locals - 1 - i, locals)};
  }
  for (size_t i = 0; i < remotes; ++i) {
    const size_t length = part_length(size, i, remotes);
    regions[i] = expose(pair.b, length + 1);
    remote[i] = (struct fi_rma_iov){regions[i]->address, length, regions[i]->key};
  }
  const struct fi_msg_rma request = {local, NULL, locals, pair.a->peer, remote, remotes, bytes};

  POST(fi_writemsg(pair.a->ep, &request, FI_REMOTE_CQ_DATA));
  expect_completion(pair.b->rx_cq, NULL);
  for (size_t i = 0, offset = 0; i < remotes; offset += remote[i++].len) {
    assert_ok(memcmp(regions[i]->bytes, bytes + offset, remote[i].len));
    assert_blank(regions[i]->bytes + remote[i].len, 1);
  }
  expect_completion(pair.a->tx_cq, bytes);

  memset(bytes, 0, size);
  POST(fi_readmsg(pair.a->ep, &request, 0));
  expect_completion(pair.a->tx_cq, bytes);
  assert_pattern(bytes, size, size + locals);
}

RMA_TEST(a_short_write_to_two_regions_completes_on_a_quiet_link) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "3600s");  // So that no probe of an idle link helps it.
  check_shape(open_linked_pair(options), 16, 1, 2);
}

RMA_TEST(local_and_remote_vectors_may_have_different_shapes) {
  const struct pair pair = open_pair(options);
  const struct fi_tx_attr* limits = pair.a->info->tx_attr;
  FOR_EACH_PROTOCOL(size) {
    check_shape(pair, size, limits->iov_limit, 1);
    check_shape(pair, size, 1, limits->rma_iov_limit);
    check_shape(pair, size, limits->iov_limit - 1, limits->rma_iov_limit);
  }
  expect_no_completion(pair.b->rx_cq);
}

static void write_and_read_back(struct pair pair, size_t size) {
  const struct region* region = expose(pair.b, size);
  char* bytes = patterned(size, 1);
  POST(write_with(pair.a, bytes, size, region, bytes, FI_DELIVERY_COMPLETE));
  expect_completion(pair.a->tx_cq, bytes);
  assert_pattern(region->bytes, size, 1);
  fill_pattern(region->bytes, size, 2);
  POST(read_with(pair.a, bytes, size, region, bytes, 0));
  expect_completion(pair.a->tx_cq, bytes);
  assert_pattern(bytes, size, 2);
}

RMA_TEST(a_write_that_is_delivery_complete_has_landed) {
  const struct pair pair = open_pair(options);
  FOR_EACH_PROTOCOL(size) write_and_read_back(pair, size);
}

TEST(a_transfer_may_be_longer_than_the_device_allows) {
  if (on_softnic()) set_fault("max_msg_sz", "%zu", 8 * MIB);  // As on Soft-RoCE.
  write_and_read_back(open_pair(OPTIONS(.caps = FI_RMA)), 8 * MIB + 1);
}

TEST(rma_never_waits_for_the_targets_application) {
  const struct pair pair = open_pair(OPTIONS(.caps = FI_RMA));
  pair.b->asleep = true;
  FOR_EACH_PROTOCOL(size) write_and_read_back(pair, size);
}

RMA_TEST(registered_local_buffers_may_be_passed_with_their_descriptors) {
  const struct pair pair = open_pair(options);
  FOR_EACH_PROTOCOL(size) {
    const struct region* remote = expose(pair.b, size);
    const struct region* source = register_memory(pair.a, patterned(size, 1), size, FI_WRITE);
    const struct region* target = register_memory(pair.a, blank(size), size, FI_READ);
    POST(fi_write(pair.a->ep, source->bytes, size, source->desc, pair.a->peer, remote->address,
                  remote->key, NULL));
    expect_completion(pair.a->tx_cq, NULL);
    POST(fi_read(pair.a->ep, target->bytes, size, target->desc, pair.a->peer, remote->address,
                 remote->key, NULL));
    expect_completion(pair.a->tx_cq, NULL);
    assert_pattern(target->bytes, size, 1);
  }
}

RMA_TEST(reads_and_writes_are_ordered_after_writes) {
  enum { kRounds = 12 };
  options.order = FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW;
  const struct pair pair = open_pair(options);
  const struct region* region = expose(pair.b, kRendezvousSize);
  for (size_t round = 0; round < kRounds; ++round) {
    const size_t size = kSizeOfEachProtocol[round % 4];
    char* seen = blank(size);
    POST(write_with(pair.a, patterned(kRendezvousSize, 99), kRendezvousSize, region, NULL, 0));
    POST(write_with(pair.a, patterned(size, round), size, region, NULL, 0));
    POST(read_with(pair.a, seen, size, region, NULL, 0));
    expect_completions(pair.a->tx_cq, 3);
    assert_pattern(seen, size, round);
  }
}

RMA_TEST(a_fence_keeps_a_write_from_overtaking_a_read) {
  options.caps |= FI_FENCE;
  const struct pair pair = open_pair(options);
  FOR_EACH_PROTOCOL(size) {
    const struct region* region = expose(pair.b, size);
    fill_pattern(region->bytes, size, 1);
    char* seen = blank(size);
    POST(read_with(pair.a, seen, size, region, context_of(0), 0));
    POST(write_with(pair.a, patterned(size, 2), size, region, context_of(1),
                    FI_FENCE | FI_DELIVERY_COMPLETE));
    expect_completion(pair.a->tx_cq, context_of(0));
    expect_completion(pair.a->tx_cq, context_of(1));
    assert_pattern(seen, size, 1);
    assert_pattern(region->bytes, size, 2);
  }
}

RMA_TEST(counters_count_each_operation_once_at_its_level) {
  options.counters = options.selective = true;
  options.tx_flags = FI_DELIVERY_COMPLETE;
  const struct pair pair = open_pair(options);
  const struct region* region = expose(pair.b, kRendezvousSize);
  uint64_t rounds = 0;
  FOR_EACH_PROTOCOL(size) {
    POST(fi_inject_write(pair.a->ep, patterned(8, size), 8, pair.a->peer, region->address,
                         region->key));
    expect_count(pair.a->counters.write, 2 * rounds + 1);
    assert_pattern(region->bytes, 8, size);
    POST(write_with(pair.a, patterned(size, 1), size, region, NULL, FI_DELIVERY_COMPLETE));
    expect_count(pair.a->counters.write, 2 * ++rounds);
    char* seen = blank(size);
    POST(read_with(pair.a, seen, size, region, NULL, 0));
    expect_count(pair.a->counters.read, rounds);
    assert_pattern(seen, size, 1);
  }
  if (options.caps & FI_RMA_EVENT) {
    expect_count(pair.b->counters.remote_write, 2 * rounds);
    expect_count(pair.b->counters.remote_read, rounds);
  }
  expect_no_completion(pair.a->tx_cq);
  assert_int_equal(fi_cntr_read(pair.a->counters.send) + fi_cntr_read(pair.b->counters.recv), 0);

  const struct fi_weft_statistics statistics = statistics_of(pair.a);
  const size_t bytes = kInlineSize + kBufferedSize + kSegmentedSize + kRendezvousSize;
  assert_int_equal(statistics.written.messages, 2 * rounds);
  assert_int_equal(statistics.written.bytes, bytes + 8 * rounds);
  assert_int_equal(statistics.read.messages, rounds);
  assert_int_equal(statistics.read.bytes, bytes);
}

static void ask_for_no_mr_mode(struct fi_info* hints) { hints->domain_attr->mr_mode = 0; }

TEST(with_rma_events_the_application_chooses_keys_and_uses_offsets) {
  const struct pair pair = open_pair(
      OPTIONS(.caps = FI_RMA | FI_RMA_EVENT, .adjust = ask_for_no_mr_mode, .counters = true));
  assert_int_equal(pair.b->info->domain_attr->mr_mode, 0);
  struct region* region = expose(pair.b, 64);
  assert_ok(fi_close(&region->mr->fid));
  assert_ok(
      fi_mr_reg(pair.b->domain, region->bytes, 64, FI_REMOTE_WRITE, 0, 4711, 0, &region->mr, NULL));
  POST(fi_inject_write(pair.a->ep, "text", 5, pair.a->peer, 10, 4711));
  expect_count(pair.b->counters.remote_write, 1);
  assert_string_equal(region->bytes + 10, "text");
}

TEST(a_regions_counter_counts_the_writes_that_have_landed_in_it) {
  const struct pair pair = open_pair(
      OPTIONS(.caps = FI_RMA | FI_RMA_EVENT, .mr_mode = FI_MR_RMA_EVENT, .counters = true));
  struct fid_cntr* counter = pair.b->counters.send;  // Otherwise idle.
  const struct region* counted = expose(pair.b, kRendezvousSize);
  const struct region* other = expose(pair.b, 8);
  assert_ok(fi_mr_bind(counted->mr, &counter->fid, FI_REMOTE_WRITE));
  assert_ok(fi_mr_enable(counted->mr));
  uint64_t count = 0;
  FOR_EACH_PROTOCOL(size) {
    POST(write_with(pair.a, blank(8), 8, other, NULL, 0));
    POST(write_with(pair.a, patterned(size, size), size, counted, NULL, 0));
    expect_count(counter, ++count);
    assert_pattern(counted->bytes, size, size);
  }
}

TEST(an_initiator_needs_no_rma_events_to_cause_them) {
  const struct pair pair = open_unlike_pair(
      OPTIONS(.caps = FI_RMA), OPTIONS(.caps = FI_RMA | FI_RMA_EVENT, .counters = true));
  write_and_read_back(pair, kRendezvousSize);
  expect_count(pair.b->counters.remote_write, 1);
  expect_count(pair.b->counters.remote_read, 1);
  write_and_read_back((struct pair){pair.b, pair.a}, kRendezvousSize);
}

TEST(vectors_that_do_not_fit_are_refused) {
  const struct pair pair = open_pair(OPTIONS(.caps = FI_RMA));
  const size_t limit = pair.a->info->tx_attr->rma_iov_limit;
  const struct iovec local = {blank(8), 8};
  struct fi_rma_iov* remote = blank((limit + 1) * sizeof *remote);
  struct fi_msg_rma request = {&local, NULL, 1, pair.a->peer, remote, 1};
  remote->len = 7;
  assert_returns(fi_writemsg(pair.a->ep, &request, 0), -FI_EINVAL);
  remote->len = 8;
  request.rma_iov_count = limit + 1;
  assert_returns(fi_readmsg(pair.a->ep, &request, 0), -FI_EINVAL);
  write_and_read_back(pair, 8);
}
