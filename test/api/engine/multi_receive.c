// One buffer for many messages, released once and after its last use.
#include "../support/traffic.h"

static struct pair open_multi_pair(struct options options, size_t minimum) {
  options.caps = FI_MSG | FI_TAGGED | FI_MULTI_RECV;
  const struct pair pair = open_pair(options);
  assert_ok(fi_setopt(&pair.b->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum,
                      sizeof minimum));
  return pair;
}

static char* post_multi(struct node* node, size_t size) {
  const struct iovec part = {blank(size), size};
  const struct fi_msg request = {&part, NULL, 1, FI_ADDR_UNSPEC, part.iov_base};
  POST(fi_recvmsg(node->ep, &request, FI_MULTI_RECV));
  return part.iov_base;
}

/// Its pattern is that of its CQ data.
static void send_numbered(struct node* node, size_t number, size_t size) {
  POST(fi_senddata(node->ep, patterned(size, number), size, NULL, number, node->peer, NULL));
}

/// Reads up to the buffer's release, which may come with its last message. Returns their number.
static size_t drain(struct node* node, const char* buffer, size_t size) {
  for (size_t count = 0;;) {
    const struct completion got = expect_completion(node->rx_cq, buffer);
    if (got.flags != FI_MULTI_RECV) {
      assert_int_equal(got.flags & ~FI_MULTI_RECV, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA);
      assert_in_range((uintptr_t)got.buf, (uintptr_t)buffer, (uintptr_t)buffer + size - got.len);
      assert_pattern(got.buf, got.len, got.data);
      ++count;
    }
    if (got.flags & FI_MULTI_RECV) return count;
  }
}

ENGINE_TEST(messages_fill_a_buffer_and_go_on_to_the_next) {
  FOR_EACH_PROTOCOL(size) {
    const struct pair pair = open_multi_pair(OPTIONS(.type = type), size);
    const char* first = post_multi(pair.b, 3 * size);
    const char* second = post_multi(pair.b, 2 * size);
    for (size_t i = 0; i < 3; ++i) send_numbered(pair.a, i, size);
    assert_int_equal(drain(pair.b, first, 3 * size), 3);
    for (size_t i = 3; i < 5; ++i) send_numbered(pair.a, i, size);
    assert_int_equal(drain(pair.b, second, 2 * size), 2);
    for (size_t i = 0; i < 3; ++i) assert_pattern(first + i * size, size, i);
    expect_completions(pair.a->tx_cq, 5);
    expect_no_completion(pair.b->rx_cq);
  }
}

TEST(a_buffer_takes_the_messages_that_came_before_it) {
  FOR_EACH_PROTOCOL(size) {
    const struct pair pair = open_multi_pair(OPTIONS(), size);
    for (size_t i = 0; i < 5; ++i) send_numbered(pair.a, i, size);
    post_send(pair.a, pair.a->peer, 1, kInlineSize);
    await_unmatched(pair.b, 1);
    assert_int_equal(drain(pair.b, post_multi(pair.b, 3 * size), 3 * size), 3);
    const char* second = post_multi(pair.b, 2 * size);
    assert_int_equal(drain(pair.b, second, 2 * size), 2);
    assert_pattern(second, size, 3);
    expect_completions(pair.a->tx_cq, 6);
  }
}

TEST(a_buffer_is_released_only_when_less_than_the_minimum_is_left) {
  const struct pair pair = open_multi_pair(OPTIONS(), 64);
  const char* buffer = post_multi(pair.b, 128);
  send_numbered(pair.a, 0, 64);
  assert_false(expect_completion(pair.b->rx_cq, buffer).flags & FI_MULTI_RECV);
  expect_no_completion(pair.b->rx_cq);
  send_numbered(pair.a, 1, 8);
  assert_int_equal(drain(pair.b, buffer, 128), 1);
}

TEST(a_release_waits_for_a_slow_message_that_began_before_the_last) {
  const size_t size = kRendezvousSize + kInlineSize;
  const struct pair pair = open_multi_pair(OPTIONS(), kInlineSize);
  const char* buffer = post_multi(pair.b, size);
  send_numbered(pair.a, 0, kRendezvousSize);
  send_numbered(pair.a, 1, kInlineSize);
  assert_int_equal(drain(pair.b, buffer, size), 2);
  expect_no_completion(pair.b->rx_cq);
}

TEST(a_message_too_long_for_what_is_left_releases_the_buffer_and_takes_the_next) {
  const struct pair pair = open_multi_pair(OPTIONS(), 8);
  const char* first = post_multi(pair.b, 96);
  const char* second = post_multi(pair.b, 64);
  for (size_t i = 0; i < 2; ++i) send_numbered(pair.a, i, 64);
  assert_int_equal(drain(pair.b, first, 96), 1);
  assert_int_equal(drain(pair.b, second, 64), 1);
  assert_blank(first + 64, 32);
}

TEST(a_message_too_long_for_a_whole_buffer_is_truncated_and_releases_it) {
  const struct pair pair = open_multi_pair(OPTIONS(), 8);
  const char* buffer = post_multi(pair.b, 32);
  send_numbered(pair.a, 1, 64);
  const struct completion got = expect_error(pair.b->rx_cq, buffer, FI_ETRUNC);
  assert_int_equal(got.len, 32);
  assert_int_equal(got.olen, 32);
  assert_pattern(buffer, 32, 1);
  if (!(got.flags & FI_MULTI_RECV)) assert_int_equal(drain(pair.b, buffer, 32), 0);
  expect_no_completion(pair.b->rx_cq);
}

TEST(a_release_is_reported_even_with_selective_completion) {
  const struct pair pair = open_multi_pair(OPTIONS(.selective = true, .counters = true), 8);
  const char* buffer = post_multi(pair.b, 24);
  for (size_t i = 0; i < 3; ++i) send_numbered(pair.a, i, 8);
  assert_true(expect_completion(pair.b->rx_cq, buffer).flags & FI_MULTI_RECV);
  expect_count(pair.b->counters.recv, 3);
  assert_pattern(buffer + 16, 8, 2);
}

TEST(the_default_flags_make_every_untagged_receive_a_multi_receive) {
  const struct pair pair = open_multi_pair(OPTIONS(.rx_flags = FI_MULTI_RECV), 8);
  char* buffer = blank(16);
  POST(fi_recv(pair.b->ep, buffer, 16, NULL, FI_ADDR_UNSPEC, buffer));
  for (size_t i = 0; i < 2; ++i) send_numbered(pair.a, i, 8);
  assert_int_equal(drain(pair.b, buffer, 16), 2);
  expect_completions(pair.a->tx_cq, 2);
  pass_message(pair.a, pair.b, kInlineSize);
}

TEST(a_partly_used_buffer_can_be_cancelled) {
  const struct pair pair = open_multi_pair(OPTIONS(), 8);
  char* buffer = post_multi(pair.b, 64);
  send_numbered(pair.a, 0, 8);
  expect_completion(pair.b->rx_cq, buffer);
  assert_ok(fi_cancel(&pair.b->ep->fid, buffer));
  assert_true(expect_error(pair.b->rx_cq, buffer, FI_ECANCELED).flags & FI_MULTI_RECV);
  send_numbered(pair.a, 1, 8);
  expect_no_completion(pair.b->rx_cq);
  assert_blank(buffer + 8, 56);
}
