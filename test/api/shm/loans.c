// Eager messages that the receiver reads in the sender's own memory. A loan stays in place until
// its sender makes progress, so a sender that is asleep holds it there.
#include <sys/mman.h>
#include <unistd.h>

#include "../../seccomp.h"
#include "local.h"

enum { kLentSize = 64 * KIB };

static uint64_t bytes_copied_once(const struct node* node) {
  return statistics_of(node).shm_single_copy.bytes;
}

static struct pair open_lending_pair(struct options options) {
  if (!can_read_memory_of(&(struct process){.id = getpid()}))
    skip_because("needs process_vm_readv");
  return open_local_pair(options);
}

/// The sender stays asleep.
static struct message* lend(struct node* node, uint64_t tag) {
  node->asleep = true;
  return post_send(node, node->peer, tag, kLentSize);
}

LOCAL_TEST(a_receiver_that_polls_takes_one_copy) {
  const struct pair pair = open_lending_pair(OPTIONS(.counters = true));
  const uint64_t sent = fi_cntr_read(pair.a->counters.send);
  const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kLentSize);
  const struct message* send = lend(pair.a, 1);
  expect_received(receive);
  assert_int_equal(bytes_copied_once(pair.b), kLentSize);
  expect_sent(send);
  expect_count(pair.a->counters.send, sent + 1);
}

LOCAL_TEST(a_send_completes_without_its_receiver_and_its_buffer_is_then_free) {
  const struct pair pair = open_lending_pair(OPTIONS());
  const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kLentSize);
  pair.b->asleep = true;
  const struct message* send = lend(pair.a, 1);
  expect_sent(send);
  memset(send->bytes, 0, send->size);
  expect_received(receive);
  assert_int_equal(bytes_copied_once(pair.b), 0);
}

static long read_one_entry(void* cq) {
  struct fi_cq_tagged_entry entry;
  return fi_cq_sread(cq, &entry, 1, NULL, 60000);
}

LOCAL_TEST(it_completes_for_a_thread_that_was_asleep_before_it_was_posted) {
  const struct pair pair =
      open_lending_pair(OPTIONS(.threading = FI_THREAD_SAFE, .wait = FI_WAIT_FD));
  pair.a->asleep = pair.b->asleep = true;
  struct worker* reader = start_worker(read_one_entry, pair.a->tx_cq);
  await_sleep(reader);
  drive_for(600);  // Until no tick is left that would wake it.
  lend(pair.a, 1);
  AWAIT(has_finished(reader));
  assert_int_equal(join_worker(reader), 1);
}

LOCAL_TEST(delivery_complete_waits_for_the_receiver) {
  const struct pair pair = open_lending_pair(OPTIONS());
  const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kLentSize);
  pair.b->asleep = true;
  const struct message* send =
      post_send_with(pair.a, pair.a->peer, 1, kLentSize, FI_COMPLETION | FI_DELIVERY_COMPLETE);
  expect_no_completion(pair.a->tx_cq);
  expect_received(receive);
  expect_sent(send);
}

// ---- Landings, each for a loan in place and for one that has moved

static void lend_and_maybe_move(struct pair pair, bool moves) {
  pair.b->asleep = true;
  const struct message* send = lend(pair.a, 1);
  if (moves) expect_sent(send);
  pair.b->asleep = false;
}

LOCAL_TEST(a_short_receive_is_truncated_and_nothing_beyond_it_is_written) {
  const size_t rooms[] = {0, 100, 16 * KIB + 1, kLentSize - 1};
  for (size_t i = 0; i < 2 * COUNT_OF(rooms); ++i) {
    const struct pair pair = open_lending_pair(OPTIONS());
    const size_t room = rooms[i / 2];
    char* bytes = blank(kLentSize);
    POST(fi_trecv(pair.b->ep, bytes, room, NULL, FI_ADDR_UNSPEC, 1, 0, bytes));
    lend_and_maybe_move(pair, i % 2);
    assert_int_equal(expect_error(pair.b->rx_cq, bytes, FI_ETRUNC).olen, kLentSize - room);
    assert_pattern(bytes, room, 1);
    assert_blank(bytes + room, kLentSize - room);
    clean_up();
  }
}

LOCAL_TEST(pieces_of_a_send_land_in_unlike_pieces_of_a_receive) {
  for (int moves = 0; moves < 2; ++moves) {
    const struct pair pair = open_lending_pair(OPTIONS());
    char* source = patterned(kLentSize, 1);
    const struct iovec from[] = {{source, 7}, {source + 7, 40000}, {source + 40007, 25529}};
    const struct iovec to[] = {{blank(20001), 20001}, {blank(3), 3}, {blank(45532), 45532}};
    POST(fi_trecvv(pair.b->ep, to, NULL, COUNT_OF(to), FI_ADDR_UNSPEC, 1, 0, NULL));
    pair.a->asleep = pair.b->asleep = true;
    POST(fi_tsendv(pair.a->ep, from, NULL, COUNT_OF(from), pair.a->peer, 1, NULL));
    if (moves) expect_completion(pair.a->tx_cq, NULL);
    assert_int_equal(expect_completion(pair.b->rx_cq, NULL).len, kLentSize);
    assert_int_equal(bytes_copied_once(pair.b), moves ? 0 : kLentSize);
    for (size_t i = 0; i < COUNT_OF(to); source += to[i++].iov_len)
      assert_memory_equal(to[i].iov_base, source, to[i].iov_len);
    clean_up();
  }
}

LOCAL_TEST(an_unexpected_message_is_kept_for_a_later_receive) {
  for (int moves = 0; moves < 2; ++moves) {
    const struct pair pair = open_lending_pair(OPTIONS());
    lend_and_maybe_move(pair, moves);
    await_unmatched(pair.b, 1);
    expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 1, kLentSize));
    assert_int_equal(bytes_copied_once(pair.b), moves ? 0 : kLentSize);
    clean_up();
  }
}

// ---- Memory that can't be read

/// The processor reads such pages, but process_vm_readv doesn't.
static char* write_only_pattern(size_t size, uint64_t tag) {
  char* bytes = map_pages(size);
  fill_pattern(bytes, size, tag);
  assert_int_equal(mprotect(bytes, size, PROT_WRITE), 0);
  return bytes;
}

LOCAL_TEST(an_unreadable_source_is_delivered_even_to_a_receive_that_comes_halfway) {
  const struct pair pair = open_lending_pair(OPTIONS());
  pair.a->asleep = true;
  POST(fi_tsend(pair.a->ep, write_only_pattern(kLentSize, 1), kLentSize, NULL, pair.a->peer, 1,
                NULL));
  await_unmatched(pair.b, 1);
  const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kLentSize);
  expect_completion(pair.a->tx_cq, NULL);
  expect_received(receive);

  const uint64_t before = bytes_copied_once(pair.b);
  lend(pair.a, 2);
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, 2, kLentSize));
  assert_int_equal(bytes_copied_once(pair.b) - before, kLentSize);
}

static void forbid_reading_once_connected(struct process* parent __attribute__((unused))) {
  const struct pair pair = open_local_pair(OPTIONS());
  assert_int_equal(deny_system_call(SYS_process_vm_readv), 0);
  for (uint64_t tag = 0; tag < 3; ++tag) {
    const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, tag, kLentSize);
    const struct message* send = lend(pair.a, tag);
    drive_all();
    expect_sent(send);
    expect_received(receive);
  }
  assert_int_equal(bytes_copied_once(pair.b), 0);
}

LOCAL_TEST(a_filter_that_comes_after_connecting_loses_no_message) {
  join_child(start_child(forbid_reading_once_connected));
}

// ---- Senders that go

/// For a child. Its parent makes no progress from here on, nor does it unless it reads a CQ.
static struct node* join_parent(struct process* parent) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  meet(parent, node);
  exchange_each_protocol(node);
  node->asleep = true;
  synchronize(parent);
  synchronize(parent);
  return node;
}

/// The child starts its part at the next synchronize().
static struct process* start_lender(struct node* node, void (*body)(struct process*)) {
  struct process* child = start_child(body);
  meet(child, node);
  exchange_each_protocol(node);
  synchronize(child);
  if (!can_read_memory_of(child)) skip_because("needs to read another process's memory");
  node->asleep = true;
  return child;
}

static void await_kill(struct process* parent) {
  synchronize(parent);
  for (;;) pause();
}

static void let_act_and_kill(struct process* child) {
  synchronize(child);
  synchronize(child);
  kill_child(child);
}

static void lend_and_wait(struct process* parent) {
  lend(join_parent(parent), 1);
  await_kill(parent);
}

LOCAL_TEST(the_loan_of_a_killed_sender_fails_its_receive_once) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  struct process* child = start_lender(node, lend_and_wait);
  const struct message* receive = post_receive(node, FI_ADDR_UNSPEC, 1, kLentSize);
  let_act_and_kill(child);
  expect_failure(node->rx_cq, receive);
  expect_no_completion(node->rx_cq);
}

static void inject_behind_a_loan(struct process* parent) {
  struct node* node = join_parent(parent);
  lend(node, 1);
  assert_ok(fi_tinject(node->ep, patterned(kInlineSize, 2), kInlineSize, node->peer, 2));
  await_kill(parent);
}

LOCAL_TEST(a_message_behind_a_loan_outlives_its_sender) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  struct process* child = start_lender(node, inject_behind_a_loan);
  const struct message* lent = post_receive(node, FI_ADDR_UNSPEC, 1, kLentSize);
  const struct message* later = post_receive(node, FI_ADDR_UNSPEC, 2, kInlineSize);
  let_act_and_kill(child);
  expect_received(lent);
  expect_received(later);
}

static void stream_behind_a_loan(struct process* parent) {
  struct node* node = join_parent(parent);
  POST(fi_tsend(node->ep, write_only_pattern(kRendezvousSize, 2), kRendezvousSize, NULL, node->peer,
                2, NULL));
  synchronize(parent);
  synchronize(parent);
  lend(node, 1);
  struct completion completion;
  do completion = next_completion(node->tx_cq);
  while (completion.context != NULL);
  assert_int_equal(completion.err, 0);
  await_kill(parent);
}

LOCAL_TEST(so_does_a_rendezvous_whose_data_went_through_the_ring_behind_one) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  struct process* child = start_lender(node, stream_behind_a_loan);
  synchronize(child);
  synchronize(child);
  await_unmatched(node, 2);
  const struct message* receive = post_receive(node, FI_ADDR_UNSPEC, 2, kRendezvousSize);
  expect_no_completion(node->rx_cq);
  node->asleep = false;
  drive_for(20);  // It asks for the data.
  node->asleep = true;
  let_act_and_kill(child);
  expect_received(receive);
}

static void exit_with_a_lent_buffer_unmapped(struct process* parent) {
  struct node* node = join_parent(parent);
  char* bytes = map_pages(kLentSize);
  POST(fi_tsend(node->ep, bytes, kLentSize, NULL, node->peer, 1, NULL));
  assert_int_equal(munmap(bytes, kLentSize), 0);
  exit(0);  // NOLINT(concurrency-mt-unsafe): the exit handler is what is tested.
}

LOCAL_TEST(exit_does_not_touch_a_lent_buffer) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  struct process* child = start_lender(node, exit_with_a_lent_buffer_unmapped);
  const struct message* receive = post_receive(node, FI_ADDR_UNSPEC, 1, kLentSize);
  synchronize(child);
  join_child(child);
  expect_failure(node->rx_cq, receive);
  expect_no_completion(node->rx_cq);
}

LOCAL_TEST(the_loan_of_a_closed_endpoint_is_not_read_from_its_reused_buffer) {
  const struct pair pair = open_lending_pair(OPTIONS());
  const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kLentSize);
  const struct message* send = lend(pair.a, 1);
  CLOSE(pair.a->ep);
  memset(send->bytes, 0, send->size);
  const struct completion completion = next_completion(pair.b->rx_cq);
  assert_ptr_equal(completion.context, receive);
  if (completion.err == 0) assert_pattern(receive->bytes, kLentSize, 1);
}

// ---- Rubbish

LOCAL_TEST(rubbish_in_a_loan_ends_the_pair_with_a_reason) {
  // Offsets from the loan's address.
  const struct {
    size_t offset;
    uint32_t value;
    const char* reason;
  } damages[] = {
      {8, 1, "fits neither"},            // Too few buffers.
      {16, UINT32_MAX, "fits neither"},  // A length beyond any loan,
      {16, kLentSize, "fits neither"},   // and one beyond its message.
      {24, 2, "has been overwritten"},   // The state.
      {24, 0xBAD, "has been overwritten"},
  };
  for (size_t i = 0; i < COUNT_OF(damages); ++i) {
    const struct pair pair = open_lending_pair(OPTIONS());
    struct mapping memory;
    assert_int_equal(find_mappings("weft-pair", &memory, 1), 2);
    capture_log();
    const struct message* receive = post_receive(pair.b, FI_ADDR_UNSPEC, 1, kLentSize);
    pair.a->asleep = true;
    const struct message* send = post_send(pair.a, pair.a->peer, 1, kLentSize - 1);
    char* loan = memmem(memory.bytes, memory.size, (const void*)&send->bytes, sizeof send->bytes);
    assert_non_null(loan);
    memcpy(loan + damages[i].offset, &damages[i].value, sizeof damages[i].value);
    assert_int_equal(expect_failure(pair.b->rx_cq, receive).prov_errno, FI_WEFT_E_MALFORMED);
    assert_int_equal(times_logged(damages[i].reason), 1);
    clean_up();
  }
}
