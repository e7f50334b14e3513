// One endpoint with a peer on each lane: one matcher, one memory and one set of counters serve
// both.
#include <rdma/fi_trigger.h>

#include "local.h"

enum { kLocal, kRemote, kLanes };

/// The hub knows each peer by its index.
struct star {
  struct node* hub;
  struct node* peers[kLanes];
};

static struct star open_star(struct options options) {
  struct star star = {open_node(options), {open_node(options)}};
  star.peers[kRemote] = open_remote_node(options);
  for (size_t i = 0; i < kLanes; ++i) assert_int_equal(link_to_hub(star.hub, star.peers[i]), i);
  assert_sessions(star.hub, 1, 1);
  return star;
}

static struct message* send_to_hub(const struct star* star, size_t lane, uint64_t tag,
                                   size_t size) {
  return post_send(star->peers[lane], star->peers[lane]->peer, tag, size);
}

LOCAL_TEST(wildcard_receives_are_taken_in_order_by_either_lane) {
  const struct star star = open_star(OPTIONS(.caps = EVERY_CAPABILITY));
  FOR_EACH_PROTOCOL(size) {
    const size_t lanes[] = {kLocal, kRemote, kRemote, kLocal};
    const struct message* receives[COUNT_OF(lanes)];
    for (size_t i = 0; i < COUNT_OF(lanes); ++i)
      receives[i] = post_receive(star.hub, FI_ADDR_UNSPEC, 1, size);
    for (size_t i = 0; i < COUNT_OF(lanes); ++i) {
      const struct message* send = send_to_hub(&star, lanes[i], 1, size);
      assert_int_equal(expect_received(receives[i]).source, lanes[i]);
      expect_sent(send);
    }
  }
}

LOCAL_TEST(unmatched_messages_of_both_lanes_are_taken_in_the_order_of_their_arrival) {
  const struct star star = open_star(OPTIONS(.caps = EVERY_CAPABILITY));
  enum { kCount = 16 };
  for (size_t tag = 0; tag < kCount; ++tag) {
    send_to_hub(&star, tag % kLanes, tag, kSizeOfEachProtocol[tag / kLanes % 4]);
    await_unmatched(star.hub, tag);
  }
  for (size_t tag = 0; tag < kCount; ++tag) {
    char* bytes = blank(kRendezvousSize);
    POST(fi_trecv(star.hub->ep, bytes, kRendezvousSize, NULL, FI_ADDR_UNSPEC, 0, ~0ULL, bytes));
    const struct completion got = expect_completion(star.hub->rx_cq, bytes);
    assert_int_equal(got.tag, tag);
    assert_int_equal(got.source, tag % kLanes);
    assert_pattern(bytes, got.len, tag);
  }
}

LOCAL_TEST(a_directed_receive_passes_over_the_other_lanes_message) {
  const struct star star = open_star(OPTIONS(.caps = EVERY_CAPABILITY));
  for (size_t lane = 0; lane < kLanes; ++lane) {
    const struct message* directed = post_receive(star.hub, lane, 1, kInlineSize);
    expect_sent(send_to_hub(&star, !lane, 1, kInlineSize));
    await_unmatched(star.hub, 1);
    expect_sent(send_to_hub(&star, lane, 1, kInlineSize));
    assert_int_equal(expect_received(directed).source, lane);
    const struct message* any = post_receive(star.hub, FI_ADDR_UNSPEC, 1, kInlineSize);
    assert_int_equal(expect_received(any).source, !lane);
  }
}

LOCAL_TEST(a_claimed_message_waits_while_the_other_lanes_is_received) {
  const struct star star = open_star(OPTIONS(.caps = EVERY_CAPABILITY));
  for (size_t lane = 0; lane < kLanes; ++lane) {
    FOR_EACH_PROTOCOL(size) {
      const struct message* first = send_to_hub(&star, lane, 1, size);
      await_unmatched(star.hub, 1);
      const struct message* second = send_to_hub(&star, !lane, 1, size);
      AWAIT(peek(star.hub, !lane, 1, 0, NULL).err == 0);
      struct fi_context claim;
      assert_int_equal(peek(star.hub, FI_ADDR_UNSPEC, 1, FI_CLAIM, &claim).source, lane);
      const struct message* any = post_receive(star.hub, FI_ADDR_UNSPEC, 1, size);
      assert_int_equal(expect_received(any).source, !lane);

      const struct iovec part = {blank(size), size};
      POST(fi_trecvmsg(star.hub->ep, &(struct fi_msg_tagged){&part, NULL, 1, .context = &claim},
                       FI_CLAIM));
      assert_int_equal(expect_completion(star.hub->rx_cq, &claim).source, lane);
      assert_pattern(part.iov_base, size, 1);
      expect_sent(first);
      expect_sent(second);
    }
  }
}

LOCAL_TEST(what_is_cancelled_matches_nothing_on_either_lane) {
  const struct star star = open_star(OPTIONS(.caps = EVERY_CAPABILITY));
  for (size_t lane = 0; lane < kLanes; ++lane) {
    struct message* receive = post_receive(star.hub, FI_ADDR_UNSPEC, 1, kRendezvousSize);
    assert_ok(fi_cancel(&star.hub->ep->fid, receive));
    expect_error(star.hub->rx_cq, receive, FI_ECANCELED);
    struct message* send = send_to_hub(&star, lane, 1, kRendezvousSize);
    await_unmatched(star.hub, 1);
    const struct message* other = send_to_hub(&star, !lane, 1, kRendezvousSize);
    assert_ok(fi_cancel(&send->node->ep->fid, send));
    expect_error(send->node->tx_cq, send, FI_ECANCELED);

    const struct message* any = post_receive(star.hub, FI_ADDR_UNSPEC, 1, kRendezvousSize);
    assert_int_equal(expect_received(any).source, !lane);
    expect_sent(other);
    assert_blank(receive->bytes, receive->size);
  }
}

static size_t additions(void) { return scaled(500, 20000); }

/// Tells its parent the sum of the values that it fetched.
static void add_ones(struct process* parent) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  meet(parent, node);
  struct region region;
  hear(parent, region);
  const uint64_t one = 1;
  uint64_t sum = 0;
  for (size_t i = 0; i < additions(); ++i) {
    uint64_t old = 0;
    POST(fetch_and_add(node, &one, &old, &region, &old));
    expect_completion(node->tx_cq, &old);
    sum += old;
  }
  assert_int_equal(statistics_of(node).shm_one_sided.messages,
                   getenv("FI_WEFT_SHM") ? 0 : additions());
  tell(parent, sum);
}

LOCAL_TEST(atomics_from_both_lanes_on_one_location_stay_atomic) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  const struct region* region = expose(node, sizeof(uint64_t));
  struct process* adders[2 * kLanes];
  for (size_t i = 0; i < COUNT_OF(adders); ++i) {
    set_variable("FI_WEFT_SHM", i % kLanes == kRemote ? "0" : NULL);
    meet(adders[i] = start_child(add_ones), node);
  }
  for (size_t i = 0; i < COUNT_OF(adders); ++i) tell(adders[i], *region);
  const uint64_t total = COUNT_OF(adders) * additions();
  const _Atomic uint64_t* value = (const _Atomic uint64_t*)region->bytes;
  for (uint64_t seen = 0; seen < total; seen = *value) AWAIT(*value > seen);
  uint64_t fetched = 0;
  for (size_t i = 0; i < COUNT_OF(adders); ++i) {
    uint64_t sum = 0;
    hear(adders[i], sum);
    fetched += sum;
    join_child(adders[i]);
  }
  assert_int_equal(*value, total);
  assert_int_equal(fetched, total * (total - 1) / 2);
}

LOCAL_TEST(messages_of_both_lanes_count_toward_a_trigger_that_sends_cq_data_on_both) {
  const struct star star = open_star(OPTIONS(.caps = FI_TAGGED | FI_TRIGGER, .counters = true));
  struct fid_cntr* received = star.hub->counters.recv;
  struct fi_triggered_context triggers[kLanes];
  const struct message* receives[kLanes];
  const struct iovec part = {patterned(kBufferedSize, 2), kBufferedSize};
  for (size_t lane = 0; lane < kLanes; ++lane) {
    triggers[lane] = (struct fi_triggered_context){
        .event_type = FI_TRIGGER_THRESHOLD,
        .trigger.threshold = {received, fi_cntr_read(received) + kLanes}};
    const struct fi_msg_tagged request = {&part, NULL, 1, lane, 2, 0, &triggers[lane], 70 + lane};
    POST(fi_tsendmsg(star.hub->ep, &request, FI_TRIGGER | FI_REMOTE_CQ_DATA));
    receives[lane] = post_receive(star.peers[lane], FI_ADDR_UNSPEC, 2, kBufferedSize);
  }
  const uint64_t sent = fi_cntr_read(star.hub->counters.send);
  pass_message(star.peers[kRemote], star.hub, kInlineSize);
  expect_no_completion(star.peers[kLocal]->rx_cq);
  pass_message(star.peers[kLocal], star.hub, kInlineSize);
  for (size_t lane = 0; lane < kLanes; ++lane) {
    const struct completion got = expect_completion(star.peers[lane]->rx_cq, receives[lane]);
    assert_true(got.flags & FI_REMOTE_CQ_DATA);
    assert_int_equal(got.data, 70 + lane);
    assert_pattern(receives[lane]->bytes, kBufferedSize, 2);
  }
  expect_count(star.hub->counters.send, sent + kLanes);
}
