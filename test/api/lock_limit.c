// An ordinary user's limit on locked memory bounds what weft pins, and not what it can carry.
#include <sys/wait.h>

#include "support.h"

static const size_t kOrdinaryLimit = 8 * MIB;
static const uint64_t kCaps = FI_MSG | FI_RMA;

static size_t large_size(void) { return scaled(12 * MIB, 1024 * MIB); }

/// A large transfer may outlast a deadline under emulation, but the test's own time limit holds.
static void expect_slow_completion(struct fid_cq* cq) {
  struct completion completion;
  while (!poll_completion(cq, &completion)) drive_for(5);
  assert_int_equal(completion.prov_errno, 0);
}

static void send_pattern(struct node* node, char* buffer, size_t size, uint64_t seed) {
  fill_pattern(buffer, size, seed);
  POST(fi_send(node->ep, buffer, size, NULL, node->peer, NULL));
  expect_slow_completion(node->tx_cq);
}

static void receive_pattern(struct node* node, char* buffer, size_t size, uint64_t seed) {
  POST(fi_recv(node->ep, buffer, size, NULL, FI_ADDR_UNSPEC, NULL));
  expect_slow_completion(node->rx_cq);
  assert_pattern(buffer, size, seed);
}

static struct node* open_toward(struct process* other) {
  struct node* node = open_node(OPTIONS(.caps = kCaps));
  meet(other, node);
  return node;
}

static void answer_under_the_limit(struct process* parent) {
  limit_locked_memory(kOrdinaryLimit);
  struct node* node = open_toward(parent);
  char* buffer = blank(large_size());
  receive_pattern(node, buffer, large_size(), 1);
  send_pattern(node, buffer, large_size(), 2);
}

static void ask(struct process* child) {
  struct node* node = open_toward(child);
  char* buffer = blank(large_size());
  send_pattern(node, buffer, large_size(), 1);
  receive_pattern(node, buffer, large_size(), 2);
  join_child(child);
}

static void ask_under_the_limit(struct process* parent) {
  (void)parent;
  limit_locked_memory(kOrdinaryLimit);
  ask(start_child(answer_under_the_limit));
}

TEST(a_message_larger_than_both_sides_limit_arrives) {
  require_lock_limit(kOrdinaryLimit);
  struct process* child = start_child(ask_under_the_limit);
  int status = 0;
  assert_returns(waitpid(child->id, &status, 0), child->id);
  child->id = 0;
  assert_int_equal(status, 0);
}

TEST(a_message_larger_than_one_sides_limit_arrives_either_way) {
  require_lock_limit(kOrdinaryLimit);
  ask(start_child(answer_under_the_limit));
}

enum { kMessages = 12 };

/// Each fits under the limit, and together they don't.
static void exchange_many(struct process* other) {
  limit_locked_memory(kOrdinaryLimit);
  struct node* node = open_toward(other);
  char* received = blank(kMessages * MIB);
  for (size_t i = 0; i < kMessages; ++i) {
    POST(fi_send(node->ep, patterned(MIB, i), MIB, NULL, node->peer, NULL));
  }
  for (size_t i = 0; i < kMessages; ++i) {
    POST(fi_recv(node->ep, received + i * MIB, MIB, NULL, FI_ADDR_UNSPEC, NULL));
  }
  expect_completions(node->rx_cq, kMessages);
  expect_completions(node->tx_cq, kMessages);
  for (size_t i = 0; i < kMessages; ++i) assert_pattern(received + i * MIB, MIB, i);
}

static void exchange_many_with_a_child(struct process* parent) {
  (void)parent;
  struct process* child = start_child(exchange_many);
  exchange_many(child);
  join_child(child);
}

TEST(messages_that_together_exceed_the_limit_arrive) {
  require_lock_limit(kOrdinaryLimit);
  join_child(start_child(exchange_many_with_a_child));
}

static const size_t kRegionSize = 4 * MIB;

static void access_under_the_limit(struct process* parent) {
  limit_locked_memory(kOrdinaryLimit);
  struct node* node = open_toward(parent);
  struct region far;
  hear(parent, far);
  register_memory(node, blank(kRegionSize), kRegionSize, FI_REMOTE_READ);  // Leaves too little.
  char* buffer = patterned(far.size, 1);
  POST(fi_write(node->ep, buffer, far.size, NULL, node->peer, far.address, far.key, NULL));
  expect_completion(node->tx_cq, NULL);
  memset(buffer, 0, far.size);
  POST(fi_read(node->ep, buffer, far.size, NULL, node->peer, far.address, far.key, NULL));
  expect_completion(node->tx_cq, NULL);
  assert_pattern(buffer, far.size, 1);
}

TEST(rma_works_from_a_buffer_that_cannot_be_pinned) {
  require_lock_limit(kOrdinaryLimit);
  struct process* child = start_child(access_under_the_limit);
  struct region* region = expose(open_toward(child), kRegionSize);
  tell(child, *region);
  join_child(child);
  assert_pattern(region->bytes, kRegionSize, 1);
}

static void register_after_sending(struct process* parent) {
  limit_locked_memory(kOrdinaryLimit);
  struct node* node = open_toward(parent);
  send_pattern(node, blank(3 * MIB), 3 * MIB, 1);
  register_memory(node, blank(kRegionSize), kRegionSize, FI_REMOTE_READ);

  capture_log();
  struct fid_mr* refused = NULL;
  assert_returns(fi_mr_reg(node->domain, blank(kRegionSize), kRegionSize, FI_REMOTE_READ, 0, 0, 0,
                           &refused, NULL),
                 -FI_ENOMEM);
  expect_logged("4096 KiB more: the limit on locked memory (ulimit -l) is 8192 KiB");
}

TEST(the_cache_gives_way_to_a_region_and_a_region_too_many_names_the_limit) {
  require_lock_limit(kOrdinaryLimit);
  struct process* child = start_child(register_after_sending);
  receive_pattern(open_toward(child), blank(3 * MIB), 3 * MIB, 1);
  join_child(child);
}

static void start_under_a_tiny_limit(struct process* parent) {
  limit_locked_memory(64 * KIB);
  capture_log();
  struct node* node = open_resources(OPTIONS(.caps = kCaps));
  int result = fi_endpoint(node->domain, node->info, &node->ep, NULL);
  if (result == 0) {
    bind_resources(node, node->ep);
    result = fi_enable(node->ep);
  }
  tell(parent, result);
  if (result == 0) {
    meet(parent, node);
    finish_streams(open_stream(node, 40), NULL);
  } else {
    assert_returns(result, -FI_ENOMEM);
    expect_logged("KiB more: the limit on locked memory (ulimit -l) is 64 KiB");
  }
}

TEST(a_limit_of_64_kib_works_or_is_named_with_what_is_needed) {
  require_lock_limit(64 * KIB);
  struct process* child = start_child(start_under_a_tiny_limit);
  int result = 0;
  hear(child, result);
  if (result == 0) finish_streams(open_stream(open_toward(child), 40), NULL);
  join_child(child);
}
