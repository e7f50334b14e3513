// exit() with operations unfinished, and closes that run side by side.
#include <rdma/fi_trigger.h>
#include <sched.h>
#include <sys/mman.h>

#include "../support/connected.h"
#include "../support/faults.h"
#include "../support/traffic.h"

enum { kEagerSize = 128 * 1024, kBouncedSize = 8 * 1024, kLastTag = 1 << 20 };

static const struct options kEverything = {.caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC};

/// Whoever touches the pages from now on crashes, and no later mapping can take their place.
static void take_away(void* pages, size_t size) { assert_ok(mprotect(pages, size, PROT_NONE)); }

/// A child's node, linked with its parent's, and the region that the parent exposes.
struct visit {
  struct node* node;
  struct region region;
};

static struct visit visit_parent(struct process* parent, struct options options) {
  set_variable("FI_WEFT_RECEIVE_QUEUE", NULL);  // Only the parent is short of buffers.
  struct visit visit = {open_node(options)};
  meet(parent, visit.node);
  hear(parent, visit.region);
  link_for_rma(visit.node, &visit.region);
  expect_sent(post_send(visit.node, visit.node->peer, kLastTag, kInlineSize));
  visit.node->asleep = true;
  return visit;
}

struct host {
  struct node* node;
  struct process* child;
  const struct region* region;
};

static struct host host_child(void (*body)(struct process*), struct options options) {
  struct host host = {open_node(options), start_child(body)};
  meet(host.child, host.node);
  host.region = expose(host.node, kRendezvousSize);
  tell(host.child, *host.region);
  expect_received(post_receive(host.node, FI_ADDR_UNSPEC, kLastTag, kInlineSize));
  return host;
}

static void fetch_and_exit(struct process* parent) {
  const struct visit visit = visit_parent(parent, kEverything);
  char* pages = map_pages(kBouncedSize);
  POST(read_with(visit.node, pages, kBouncedSize, &visit.region, NULL, 0));
  POST(fetch_and_add(visit.node, &(uint64_t){1}, (uint64_t*)pages, &visit.region, NULL));
  take_away(pages, kBouncedSize);
  synchronize(parent);
  exit(0);
}

TEST(exit_leaves_the_buffers_of_unfinished_reads_and_atomics_alone) {
  for (int as_frames = 0; as_frames < 2; ++as_frames) {
    struct options options = kEverything;
    options.caps |= as_frames ? FI_RMA_EVENT : 0;
    const struct host host = host_child(fetch_and_exit, options);
    AWAIT(*(volatile uint64_t*)host.region->bytes == 1);
    synchronize(host.child);
    join_child(host.child);
  }
}

/// A receive has matched the message, and most of the message has yet to be taken.
static void receive_a_part_and_exit(struct process* parent) {
  const struct visit visit = visit_parent(parent, kEverything);
  size_t size = 0;
  hear(parent, size);
  char* pages = map_pages(size);
  POST(fi_trecv(visit.node->ep, pages, size, NULL, FI_ADDR_UNSPEC, 1, 0, pages));
  AWAIT((fi_cq_read(visit.node->rx_cq, NULL, 0), pages[0] != 0));
  take_away(pages, size);
  synchronize(parent);
  exit(0);
}

TEST(exit_leaves_the_buffer_of_a_half_received_message_alone) {
  set_variable("FI_WEFT_SEND_QUEUE", "2");
  const struct host host = host_child(receive_a_part_and_exit, kEverything);
  const size_t size = kEagerSize;
  // A frame can come before the news that its link is up, and a sleeper wouldn't hear that.
  expect_sent(post_send(host.node, host.node->peer, kLastTag, kInlineSize));
  tell(host.child, size);
  host.node->asleep = true;  // So only the first two segments leave.
  post_send(host.node, host.node->peer, 1, size);
  char token = 0;
  hear(host.child, token);
  host.node->asleep = false;
  drive_for(20);
  tell(host.child, token);
  join_child(host.child);
}

/// Its exit waits for the injects. Behind them wait sends, and writes, whose buffers it has reused.
static void post_behind_a_full_link_and_exit(struct process* parent) {
  struct options options = kEverything;
  options.selective = true;
  options.tx_flags = FI_COMPLETION;
  const struct visit visit = visit_parent(parent, options);
  struct node* node = visit.node;
  synchronize(parent);
  const struct message* offered = post_send(node, node->peer, kLastTag, kRendezvousSize);
  char* written = patterned(kRendezvousSize, 7);
  POST(fi_tinject(node->ep, "", 1, node->peer, kLastTag + 1));
  const size_t count = fill_link(node);
  for (int i = 0; i < 4; ++i) {
    const struct message* send = post_send(node, node->peer, kLastTag, kEagerSize);
    memset(send->bytes, 1, send->size);
  }
  POST(write_with(node, written, kRendezvousSize, &visit.region, NULL, FI_COMPLETION));
  memset(written, 1, kRendezvousSize);
  memset(offered->bytes, 1, offered->size);
  tell(parent, count);
  exit_watched(parent);
}

/// Takes whatever comes with kLastTag until the peer has gone. It must be what was posted.
static void expect_intact_or_nothing(struct node* node) {
  for (;;) {
    struct message* receive = post_receive(node, FI_ADDR_UNSPEC, kLastTag, kRendezvousSize);
    struct completion outcome;
    bool ended = false;
    AWAIT((ended = poll_completion(node->rx_cq, &outcome)) || statistics_of(node).sessions == 0);
    if (!ended) {
      assert_ok(fi_cancel(&node->ep->fid, receive));
      outcome = next_completion(node->rx_cq);
    }
    if (!outcome.err) assert_pattern(receive->bytes, outcome.len, kLastTag);
    if (outcome.prov_errno == FI_WEFT_E_CANCELED) return;
  }
}

static void receive_from_an_exiting_child(void (*body)(struct process*)) {
  const struct host host = host_child(body, kEverything);
  host.node->asleep = true;
  synchronize(host.child);
  size_t count = 0;
  hear(host.child, count);
  // Over shared memory the injects are with the peer already, so the exit need not wait.
  is_shared_memory_run() ? await_end_or_sleep_in_exit(host.child) : await_sleep_in_exit(host.child);
  host.node->asleep = false;
  expect_intact_or_nothing(host.node);
  for (size_t i = 0; i < count; ++i) {
    expect_received(post_receive(host.node, FI_ADDR_UNSPEC, i, kInlineSize));
  }
  join_child(host.child);
  assert_true(is_blank(host.region->bytes, kRendezvousSize) ||
              has_pattern(host.region->bytes, kRendezvousSize, 7));
}

TEST(exit_delivers_its_injects_and_no_byte_that_was_never_sent) {
  require_device_retries();
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  receive_from_an_exiting_child(post_behind_a_full_link_and_exit);
}

/// The link takes the start of its last send, and the rest stays in the buffer.
static void send_a_part_and_exit(struct process* parent) {
  const struct visit visit = visit_parent(parent, kEverything);
  synchronize(parent);
  size_t count = 0;
  for (; count < 10; ++count) {
    POST(fi_tinject(visit.node->ep, patterned(kInlineSize, count), kInlineSize, visit.node->peer,
                    count));
  }
  const struct message* send = post_send(visit.node, visit.node->peer, kLastTag, kEagerSize);
  memset(send->bytes, 1, send->size);
  tell(parent, count);
  exit_watched(parent);
}

TEST(exit_does_not_finish_a_half_sent_message_from_a_reused_buffer) {
  require_device_retries();
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  set_variable("FI_WEFT_SEND_QUEUE", "20");
  receive_from_an_exiting_child(send_a_part_and_exit);
}

/// The device holds a write from its buffer and a read into it, each between two injects.
static void leave_rma_with_the_device_and_exit(struct process* parent) {
  const struct visit visit = visit_parent(parent, kEverything);
  struct node* node = visit.node;
  synchronize(parent);
  char* pages = map_pages(2 * (size_t)kRendezvousSize);
  fill_pattern(pages, kRendezvousSize, 7);
  size_t count = 0;
  for (; count < 12; ++count) {
    if (count == 10) POST(write_with(node, pages, kRendezvousSize, &visit.region, NULL, 0));
    if (count == 11) {
      POST(read_with(node, pages + kRendezvousSize, kRendezvousSize, &visit.region, NULL, 0));
    }
    POST(fi_tinject(node->ep, patterned(kInlineSize, count), kInlineSize, node->peer, count));
  }
  memset(pages, 1, kRendezvousSize);
  tell(parent, count);
  exit_watched(parent);
}

TEST(exit_takes_unfinished_rma_from_the_device_and_delivers_the_injects_behind_it) {
  require_device_retries();
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  receive_from_an_exiting_child(leave_rma_with_the_device_and_exit);
}

/// Its exit waits for injects, beside a trigger, a region and a receive whose memory is gone.
static void leave_other_buffers_and_exit(struct process* parent) {
  struct options options = kEverything;
  options.caps |= FI_TRIGGER;
  options.counters = true;
  const struct visit visit = visit_parent(parent, options);
  struct node* node = visit.node;
  struct node* datagrams = open_node(OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG, .sibling = node));
  datagrams->asleep = true;
  char* pages = map_pages(kBouncedSize);
  tell(parent, *register_memory(node, pages, 8, FI_REMOTE_READ | FI_REMOTE_WRITE));
  POST(fi_recv(datagrams->ep, pages, kInlineSize, NULL, FI_ADDR_UNSPEC, NULL));
  const struct name name = name_of(datagrams);
  tell(parent, name);

  synchronize(parent);
  const size_t count = fill_link(node);
  static struct fi_triggered_context trigger = {.event_type = FI_TRIGGER_THRESHOLD};
  trigger.trigger.threshold = (struct fi_trigger_threshold){node->counters.send, count + 1};
  const struct iovec part = {pages, kBouncedSize};
  const struct fi_msg_tagged request = {&part, NULL, 1, node->peer, kLastTag, 0, &trigger};
  POST(fi_tsendmsg(node->ep, &request, FI_TRIGGER));
  take_away(pages, kBouncedSize);
  exit_watched(parent);
}

TEST(exit_starts_no_trigger_runs_no_atomic_and_fills_no_datagram_receive) {
  require_device_lane("an inject is with the peer at once, so closing does not wait for it");
  require_device_retries();
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  const struct host host = host_child(leave_other_buffers_and_exit, kEverything);
  struct region gone;
  struct name name;
  hear(host.child, gone);
  hear(host.child, name);
  host.node->asleep = true;
  synchronize(host.child);
  await_sleep_in_exit(host.child);

  struct node* datagrams = open_node(OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG));
  POST(fi_send(datagrams->ep, "too late", kInlineSize, NULL, insert_name(datagrams, &name), NULL));
  expect_completion(datagrams->tx_cq, NULL);
  uint64_t old = 0;
  POST(fetch_and_add(host.node, &(uint64_t){1}, &old, &gone, &old));
  drive_for(20);
  host.node->asleep = false;
  expect_error(host.node->tx_cq, &old, FI_ESHUTDOWN);
  join_child(host.child);
}

static void send_behind_an_inject_and_exit(struct process* parent) {
  struct name name;
  hear(parent, name);
  struct node* node = open_caller(direct_options(), &name, NULL, 0);
  expect_event(node->eq, FI_CONNECTED);
  const struct region* out =
      register_memory(node, patterned(kBufferedSize, 1), kBufferedSize, FI_SEND);
  POST(fi_inject(node->ep, patterned(kInlineSize, 1), kInlineSize, 0));
  POST(fi_send(node->ep, out->bytes, out->size, out->desc, 0, NULL));
  memset(out->bytes, 1, out->size);
  exit_watched(parent);
}

TEST(a_plain_endpoint_sends_nothing_from_a_reused_buffer_at_exit) {
  struct process* child = start_child(send_behind_an_inject_and_exit);
  struct node* node = open_listener(direct_options());
  const struct name name = name_of(node);
  tell(child, name);
  accept_caller(node);
  await_sleep_in_exit(child);
  const struct region* in = register_memory(node, blank(kEagerSize), kEagerSize, FI_RECV);
  for (size_t i = 0; i < 2; ++i) {
    POST(fi_recv(node->ep, in->bytes + i * kBufferedSize, kBufferedSize, in->desc, 0, NULL));
  }
  for (size_t i = 0; i < 2; ++i) {
    const struct completion outcome = next_completion(node->rx_cq);
    if (!outcome.err) assert_pattern(in->bytes + i * kBufferedSize, outcome.len, 1);
  }
  join_child(child);
}

// ---- Closes from several threads

static long close_handle(void* handle) { return fi_close(handle); }

static void ask_for_contexts(struct fi_info* hints) {
  hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = 2;
}

static struct fid_ep* open_context(struct node* node, struct fid_ep* scalable, uint64_t side) {
  struct fid_ep* context = NULL;
  assert_ok(side == FI_SEND ? fi_tx_context(scalable, 0, NULL, &context, NULL)
                            : fi_rx_context(scalable, 0, NULL, &context, NULL));
  assert_ok(fi_ep_bind(context, side == FI_SEND ? &node->tx_cq->fid : &node->rx_cq->fid, side));
  assert_ok(fi_enable(context));
  return context;
}

/// The first close sleeps, as the peer is owed injects, while a second thread closes the other
/// side, and may then open that side again.
static void close_both_contexts(uint64_t first_side, bool reopens) {
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  struct node* peer = open_node(OPTIONS());
  struct node* node =
      open_resources(OPTIONS(.caps = FI_TAGGED | FI_NAMED_RX_CTX, .adjust = ask_for_contexts));
  struct fid_ep** scalable = (struct fid_ep**)closed_at_end();
  assert_ok(fi_scalable_ep(node->domain, node->info, scalable, NULL));
  assert_ok(fi_scalable_ep_bind(*scalable, &node->av->fid, 0));
  assert_ok(fi_enable(*scalable));
  struct fid_ep* transmit = open_context(node, *scalable, FI_SEND);
  struct fid_ep* receive = open_context(node, *scalable, FI_RECV);
  struct node sender = {.ep = transmit, .tx_cq = node->tx_cq, .peer = insert_node(node, peer)};
  expect_sent(post_send(&sender, sender.peer, kLastTag, kInlineSize));
  node->asleep = peer->asleep = true;
  const size_t count = fill_link(&sender);

  struct worker* first = start_worker(close_handle, first_side == FI_SEND ? transmit : receive);
  await_sleep(first);
  struct worker* second = start_worker(close_handle, first_side == FI_SEND ? receive : transmit);
  drive_for(20);
  assert_false(has_finished(first) || has_finished(second));
  peer->asleep = false;
  for (size_t i = 0; i < count; ++i) {
    expect_received(post_receive(peer, FI_ADDR_UNSPEC, i, kInlineSize));
  }
  assert_ok(join_worker(first));
  struct fid_ep* again = reopens ? open_context(node, *scalable, first_side) : NULL;
  assert_ok(join_worker(second));
  CLOSE(again);
  clean_up();
}

TEST(two_threads_may_close_the_two_contexts_of_one_index_at_once) {
  require_device_lane("an inject is with the peer at once, so closing does not wait for it");
  require_device_retries();
  for (int round = 0; round < 8; ++round) close_both_contexts(round & 1 ? FI_SEND : FI_RECV, false);
}

TEST(a_context_may_be_opened_again_while_the_other_side_is_closing) {
  require_device_lane("an inject is with the peer at once, so closing does not wait for it");
  require_device_retries();
  for (int round = 0; round < 8; ++round) close_both_contexts(round & 1 ? FI_SEND : FI_RECV, true);
}

/// Tries until whatever depends on the object has gone.
static long close_when_free(void* handle) {
  int result;
  while ((result = fi_close(handle)) == -FI_EBUSY) sched_yield();
  return result;
}

TEST(every_object_of_a_fabric_may_be_closed_at_once) {
  for (int round = 0; round < 10; ++round) {
    struct options options = kEverything;
    options.counters = true;
    options.progress = round % 2 ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL;
    const struct pair pair = open_linked_pair(options);
    struct node* node = pair.a;
    struct region* region = expose(node, kInlineSize);
    FOR_EACH_PROTOCOL(size) post_send(node, node->peer, 1, size);
    struct fid* handles[] = {&node->fabric->fid,
                             &node->domain->fid,
                             &node->eq->fid,
                             &node->av->fid,
                             &node->tx_cq->fid,
                             &node->rx_cq->fid,
                             &node->counters.send->fid,
                             &node->counters.recv->fid,
                             &node->counters.read->fid,
                             &node->counters.write->fid,
                             &region->mr->fid,
                             &node->ep->fid};
    *node = (struct node){.info = node->info, .next = node->next};
    struct worker* workers[COUNT_OF(handles)];
    for (size_t i = 0; i < COUNT_OF(handles); ++i) {
      workers[i] = start_worker(close_when_free, handles[i]);
    }
    for (size_t i = 0; i < COUNT_OF(handles); ++i) assert_ok(join_worker(workers[i]));
    clean_up();
  }
}
