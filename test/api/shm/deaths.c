// Local peers that are killed at any moment, or that leave right after their last send.
#include <signal.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "local.h"

/// Longer than any wait here, so that only the death itself can end an operation.
static void set_endless_timeout(void) { set_variable("FI_WEFT_PEER_TIMEOUT", "600s"); }

static void await_death(struct process* child) {
  int status = 0;
  AWAIT(waitpid(child->id, &status, WNOHANG) == child->id);
  child->id = 0;
  assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

static void expect_peer_down(struct node* node) {
  assert_int_equal(expect_event_error(node->eq).error_datum, node->peer);
  struct event second;
  assert_false(poll_event(node->eq, &second));
}

LOCAL_TEST(a_death_ends_each_operation_once_and_leaves_nothing_behind) {
  set_endless_timeout();
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  struct process* child = start_local_peer(node);
  stop_child(child);
  const uint64_t one = 1;
  size_t count = 0;
  // The last rounds find the ring full.
  for (int round = 0; round < 20; ++round) {
    POST(fetch_and_add(node, &one, blank(sizeof one), &(struct region){0}, context_of(count++)));
    FOR_EACH_PROTOCOL(size) {
      const struct iovec part = {blank(size), size};
      const struct fi_msg_tagged request = {&part, NULL, 1, node->peer, 0, 0, context_of(count++)};
      POST(fi_tsendmsg(node->ep, &request, FI_DELIVERY_COMPLETE));
    }
  }
  expect_no_completion(node->tx_cq);
  kill_child(child);
  assert_int_equal(expect_each_to_end_once(node->tx_cq, count), count);
  expect_peer_down(node);
  AWAIT(count_mappings("weft-pair") == 0);
  assert_int_equal(count_mappings("weft-commons"), 1);
}

// ---- At a random moment

static void die_after_as_long_as_told(struct process* parent) {
  long nanoseconds = 0;
  hear(parent, nanoseconds);
  timer_t timer;
  struct sigevent death = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
  assert_ok(timer_create(CLOCK_MONOTONIC, &death, &timer));
  assert_ok(timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = nanoseconds}, NULL));
}

static void stream_until_death(struct process* parent) {
  struct node* node = open_node(OPTIONS());
  meet(parent, node);
  struct stream* stream = open_stream(node, SIZE_MAX);
  run_streams(stream, NULL, 1);
  die_after_as_long_as_told(parent);
  for (;;) advance_stream(stream);
}

LOCAL_TEST(a_death_at_a_random_moment_spoils_no_message_and_no_other_pair) {
  set_endless_timeout();
  struct node* hub = open_node(OPTIONS());
  struct node* bystander = open_node(OPTIONS());
  const fi_addr_t bystanders = link_to_hub(hub, bystander);
  struct stream* stream = open_stream(hub, 0);
  const struct stream fresh = *stream;
  uint64_t seed = 1;
  for (size_t round = 0; round < scaled(12, 500); ++round) {
    struct process* child = start_child(stream_until_death);
    meet(child, hub);
    *stream = fresh;
    stream->length = SIZE_MAX;
    run_streams(stream, NULL, 2);
    stream->may_fail = true;
    tell(child, (long){1 + (long)(next_random(&seed) % 3000000)});
    struct event event;
    AWAIT((advance_stream(stream), poll_event(hub->eq, &event)));
    assert_int_equal(event.error_datum, hub->peer);
    await_death(child);

    // A receive that nothing is left for stays posted, and what no receive has taken stays too.
    stream->length = 0;
    for (size_t i = 1; i <= kStreamWindow && i <= stream->receives.posted; ++i)
      fi_cancel(&hub->ep->fid, context_of(stream->receives.posted - i));
    AWAIT(
        (advance_stream(stream), !outstanding(&stream->sends) && !outstanding(&stream->receives)));
    FOR_EACH_PROTOCOL(size) pass_message_to(hub, bystanders, bystander, size);
    for (bool is_left = true; is_left;) {
      char* bytes = stream->receives.buffers[0];
      POST(fi_recv(hub->ep, bytes, 1, NULL, FI_ADDR_UNSPEC, bytes));
      fi_cancel(&hub->ep->fid, bytes);
      is_left = next_completion(hub->rx_cq).prov_errno != FI_WEFT_E_CANCELED;
    }
    assert_ok(fi_av_remove(hub->av, &hub->peer, 1, 0));
    close(child->socket);
    child->socket = -1;
  }
  assert_sessions(hub, 1, 0);
  expect_no_event(bystander->eq);
  expect_no_completion(hub->tx_cq);
}

static void call_until_death(struct process* parent) {
  struct node* node = open_node(OPTIONS());
  meet(parent, node);
  die_after_as_long_as_told(parent);
  POST(fi_tinject(node->ep, NULL, 0, node->peer, 0));
  serve_forever();
}

LOCAL_TEST(a_death_while_the_pair_is_made_ends_each_operation_once) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "500ms");  // For those that die before they are called.
  struct node* node = open_node(OPTIONS());
  const char* bytes = blank(kRendezvousSize);
  const size_t count = scaled(8, 200);
  uint64_t seed = 2;
  for (size_t i = 0; i < count; ++i) {
    struct process* child = start_child(call_until_death);
    meet(child, node);
    tell(child, (long){1 + (long)(next_random(&seed) % 400000)});
    POST(fi_tsend(node->ep, bytes, kRendezvousSize, NULL, node->peer, 1, context_of(i)));
    await_death(child);
  }
  assert_int_equal(expect_each_to_end_once(node->tx_cq, count), count);
  AWAIT(statistics_of(node).sessions == 0);
}

// ---- In the middle of a frame

/// Records of one line, of several, and with a buffer.
static const size_t kFrameSizes[] = {8, 200, 600};

/// Both ends call it. A receiver looks at the ring of a busy lane without being rung.
static void become_busy(struct node* node) {
  for (int round = 0; round < 5; ++round) exchange_each_protocol(node);
}

static void send_step_by_step(struct process* parent) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  meet(parent, node);
  become_busy(node);
  const char* payloads[COUNT_OF(kFrameSizes)];
  for (size_t i = 0; i < COUNT_OF(payloads); ++i) payloads[i] = patterned(kFrameSizes[i], i);
  synchronize(parent);
  const bool is_traced = ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0;
  tell(parent, is_traced);
  (void)raise(SIGSTOP);
  for (size_t i = 0; i < COUNT_OF(payloads); ++i)
    assert_ok(fi_tsend(node->ep, payloads[i], kFrameSizes[i], NULL, node->peer, i, NULL));
  for (;;) continue;
}

/// Kills the sender after `limit` instructions, or after its last frame, and returns how many it
/// ran. The receiver looks after each, and so sees what a death there would have left.
static size_t kill_after_instructions(struct node* node, size_t limit) {
  struct process* child = start_child(send_step_by_step);
  meet(child, node);
  become_busy(node);
  synchronize(child);
  bool is_traced = false;
  hear(child, is_traced);
  if (!is_traced) skip_because("the kernel forbids ptrace");
  struct message* receives[COUNT_OF(kFrameSizes)];
  for (size_t i = 0; i < COUNT_OF(receives); ++i)
    receives[i] = post_receive(node, FI_ADDR_UNSPEC, i, kFrameSizes[i]);

  size_t steps = 0;
  size_t received = 0;
  for (struct completion got;; ++steps) {
    assert_returns(waitpid(child->id, NULL, 0), child->id);
    if (poll_completion(node->rx_cq, &got)) {
      assert_ptr_equal(got.context, receives[received]);
      assert_int_equal(got.len, kFrameSizes[received]);
      assert_pattern(receives[received]->bytes, got.len, received);
      ++received;
    }
    if (steps == limit || received == COUNT_OF(receives)) break;
    if (steps == 200000) FAIL("message %zu never came", received);
    assert_ok(ptrace(PTRACE_SINGLESTEP, child->id, NULL, NULL));
  }
  kill_child(child);
  expect_peer_down(node);
  for (size_t i = received; i < COUNT_OF(receives); ++i) {
    fi_cancel(&node->ep->fid, receives[i]);
    // A whole frame may have been waiting for its doorbell.
    if (next_completion(node->rx_cq).err == 0)
      assert_pattern(receives[i]->bytes, kFrameSizes[i], i);
    else
      assert_blank(receives[i]->bytes, kFrameSizes[i]);
  }
  assert_ok(fi_av_remove(node->av, &node->peer, 1, 0));
  return steps;
}

LOCAL_TEST(a_death_at_any_instruction_of_a_send_leaves_whole_frames_only) {
  set_endless_timeout();
  capture_log();
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  const size_t steps = kill_after_instructions(node, SIZE_MAX);
  print_message("the sends take %zu instructions\n", steps);
  uint64_t seed = 3;
  for (size_t round = 0; round < scaled(5, 300); ++round)
    kill_after_instructions(node, next_random(&seed) % steps);
  assert_int_equal(times_logged("ending the session"), 0);
}

static void die_now(int number) {
  (void)number;
  (void)raise(SIGKILL);
}

static void send_from_a_torn_buffer(struct process* parent) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  meet(parent, node);
  exchange_each_protocol(node);
  size_t size = 0;
  hear(parent, size);
  const size_t half = 64 * KIB;
  char* pages = map_pages(2 * half);
  memset(pages, 1, half);
  assert_ok(mprotect(pages + half, half, PROT_NONE));
  (void)signal(SIGSEGV, die_now);
  expect_sent(post_send(node, node->peer, 1, kInlineSize));
  POST(fi_tsend(node->ep, pages + half - size * 3 / 4, size, NULL, node->peer, 2, NULL));
  serve_forever();
}

LOCAL_TEST(a_sender_that_faults_in_the_middle_of_a_frame_delivers_only_what_came_before) {
  set_endless_timeout();
  const size_t sizes[] = {32, 200, kBufferedSize, kSegmentedSize, 80000};
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    struct process* child = start_child(send_from_a_torn_buffer);
    meet(child, node);
    exchange_each_protocol(node);
    const struct message* whole = post_receive(node, FI_ADDR_UNSPEC, 1, kInlineSize);
    struct message* torn = post_receive(node, FI_ADDR_UNSPEC, 2, sizes[i]);
    tell(child, sizes[i]);
    await_death(child);
    expect_received(whole);
    expect_peer_down(node);
    fi_cancel(&node->ep->fid, torn);
    expect_failure(node->rx_cq, torn);
    assert_ok(fi_av_remove(node->av, &node->peer, 1, 0));
  }
}

// ---- Leaving

enum way_out { kClose, kExit, kExitAtOnce };
struct farewell {
  enum way_out way;
  size_t injects;
};

static void send_and_leave(struct process* parent) {
  struct farewell farewell;
  hear(parent, farewell);
  struct node* node = open_node(OPTIONS());
  meet(parent, node);
  const size_t sizes[] = {kInlineSize, kBufferedSize, kSegmentedSize};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i)
    expect_sent(post_send(node, node->peer, 0, sizes[i]));
  for (uint64_t i = 0; i < farewell.injects; ++i)
    POST(fi_tinject(node->ep, &i, sizeof i, node->peer, 1));
  if (farewell.way == kExitAtOnce) _exit(0);
  if (farewell.way == kExit) exit(0);
}

static void receive_from_one_that_leaves(struct farewell farewell, bool polls_meanwhile) {
  struct node* node = open_node(OPTIONS());
  struct process* child = start_child(send_and_leave);
  tell(child, farewell);
  node->asleep = !polls_meanwhile;
  meet(child, node);
  join_child(child);
  node->asleep = false;
  expect_received(post_receive(node, FI_ADDR_UNSPEC, 0, kInlineSize));
  expect_received(post_receive(node, FI_ADDR_UNSPEC, 0, kBufferedSize));
  expect_received(post_receive(node, FI_ADDR_UNSPEC, 0, kSegmentedSize));
  for (uint64_t i = 0; i < farewell.injects; ++i) {
    uint64_t got = UINT64_MAX;
    POST(fi_trecv(node->ep, &got, sizeof got, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
    expect_completion(node->rx_cq, NULL);
    assert_int_equal(got, i);
  }
  clean_up();
}

LOCAL_TEST(what_a_sender_left_in_the_ring_reaches_a_receiver_that_first_polls_afterwards) {
  for (enum way_out way = kClose; way <= kExitAtOnce; ++way)
    receive_from_one_that_leaves((struct farewell){way, 50}, false);
}

LOCAL_TEST(injects_that_the_ring_has_no_room_for_are_delivered_at_close_and_at_exit) {
  receive_from_one_that_leaves((struct farewell){kClose, 5000}, true);
  receive_from_one_that_leaves((struct farewell){kExit, 5000}, true);
}
