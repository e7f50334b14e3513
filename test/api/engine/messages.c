// Sends and receives: every call, every size, and what their completions say.
#include "../support/faults.h"
#include "../support/traffic.h"

enum { kTag = 0x1234, kData = 0x76543210 };

enum send_call { kSend, kSendv, kSendmsg, kSenddata, kSendmsgData, kInject, kInjectdata };
enum receive_call { kRecv, kRecvv, kRecvmsg };

static ssize_t send_untagged(enum send_call call, struct node* node, struct iovec part) {
  void* bytes = part.iov_base;
  const struct fi_msg request = {&part, NULL, 1, node->peer, bytes, kData};
  switch (call) {
    case kSend:
      return fi_send(node->ep, bytes, part.iov_len, NULL, node->peer, bytes);
    case kSendv:
      return fi_sendv(node->ep, &part, NULL, 1, node->peer, bytes);
    case kSendmsg:
      return fi_sendmsg(node->ep, &request, 0);
    case kSenddata:
      return fi_senddata(node->ep, bytes, part.iov_len, NULL, kData, node->peer, bytes);
    case kSendmsgData:
      return fi_sendmsg(node->ep, &request, FI_REMOTE_CQ_DATA);
    case kInject:
      return fi_inject(node->ep, bytes, part.iov_len, node->peer);
    default:
      return fi_injectdata(node->ep, bytes, part.iov_len, kData, node->peer);
  }
}

static ssize_t send_tagged(enum send_call call, struct node* node, struct iovec part) {
  void* bytes = part.iov_base;
  const struct fi_msg_tagged request = {&part, NULL, 1, node->peer, kTag, 0, bytes, kData};
  switch (call) {
    case kSend:
      return fi_tsend(node->ep, bytes, part.iov_len, NULL, node->peer, kTag, bytes);
    case kSendv:
      return fi_tsendv(node->ep, &part, NULL, 1, node->peer, kTag, bytes);
    case kSendmsg:
      return fi_tsendmsg(node->ep, &request, 0);
    case kSenddata:
      return fi_tsenddata(node->ep, bytes, part.iov_len, NULL, kData, node->peer, kTag, bytes);
    case kSendmsgData:
      return fi_tsendmsg(node->ep, &request, FI_REMOTE_CQ_DATA);
    case kInject:
      return fi_tinject(node->ep, bytes, part.iov_len, node->peer, kTag);
    default:
      return fi_tinjectdata(node->ep, bytes, part.iov_len, kData, node->peer, kTag);
  }
}

static ssize_t receive_untagged(enum receive_call call, struct node* node, struct iovec part) {
  void* bytes = part.iov_base;
  const fi_addr_t any = FI_ADDR_UNSPEC;
  if (call == kRecv) return fi_recv(node->ep, bytes, part.iov_len, NULL, any, bytes);
  if (call == kRecvv) return fi_recvv(node->ep, &part, NULL, 1, any, bytes);
  return fi_recvmsg(node->ep, &(struct fi_msg){&part, NULL, 1, any, bytes}, 0);
}

static ssize_t receive_tagged(enum receive_call call, struct node* node, struct iovec part) {
  void* bytes = part.iov_base;
  const fi_addr_t any = FI_ADDR_UNSPEC;
  if (call == kRecv) return fi_trecv(node->ep, bytes, part.iov_len, NULL, any, kTag, 0, bytes);
  if (call == kRecvv) return fi_trecvv(node->ep, &part, NULL, 1, any, kTag, 0, bytes);
  return fi_trecvmsg(node->ep, &(struct fi_msg_tagged){&part, NULL, 1, any, kTag, 0, bytes}, 0);
}

static void check_calls(struct pair pair, uint64_t kind, enum send_call send,
                        enum receive_call receive, size_t size) {
  enum { kSlack = 16 };
  const struct iovec source = {patterned(size, send), size};
  const struct iovec target = {blank(size + kSlack), size + kSlack};
  POST((kind == FI_TAGGED ? receive_tagged : receive_untagged)(receive, pair.b, target));
  POST((kind == FI_TAGGED ? send_tagged : send_untagged)(send, pair.a, source));
  if (send >= kInject) memset(source.iov_base, 0, size);

  const struct completion got = expect_completion(pair.b->rx_cq, target.iov_base);
  const bool has_data = send == kSenddata || send == kSendmsgData || send == kInjectdata;
  assert_int_equal(got.flags, kind | FI_RECV | (has_data ? FI_REMOTE_CQ_DATA : 0));
  assert_int_equal(got.len, size);
  if (has_data) assert_int_equal(got.data, kData);
  if (kind == FI_TAGGED) assert_int_equal(got.tag, kTag);
  assert_pattern(target.iov_base, size, send);
  assert_blank((char*)target.iov_base + size, kSlack);
  if (send >= kInject) return;
  assert_int_equal(expect_completion(pair.a->tx_cq, source.iov_base).flags, kind | FI_SEND);
}

ENGINE_TEST(every_send_call_meets_every_receive_call) {
  const struct pair pair = open_pair(OPTIONS(.type = type));
  const size_t inject_size = pair.a->info->tx_attr->inject_size;
  const size_t sizes[] = {0, kInlineSize, inject_size, kSegmentedSize, kRendezvousSize};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {
    const enum send_call last = sizes[i] <= inject_size ? kInjectdata : kSendmsgData;
    for (enum send_call send = kSend; send <= last; ++send) {
      for (enum receive_call receive = kRecv; receive <= kRecvmsg; ++receive) {
        check_calls(pair, FI_MSG, send, receive, sizes[i]);
        check_calls(pair, FI_TAGGED, send, receive, sizes[i]);
      }
    }
  }
  expect_no_completion(pair.a->tx_cq);
  expect_no_completion(pair.b->rx_cq);
}

static void pass_early_message(struct pair pair, size_t size) {
  const struct message* send = post_send(pair.a, pair.a->peer, size, size);
  await_unmatched(pair.b, size);
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, size, size));
  expect_sent(send);
}

static void pass_sizes(struct pair pair, size_t first, size_t last) {
  for (size_t size = first; size <= last; ++size) {
    pass_message(pair.a, pair.b, size);
    pass_early_message(pair, size);
  }
}

TEST(every_size_around_the_inline_limit_arrives_intact) {
  pass_sizes(open_pair(OPTIONS()), 0, 520);
}

ENGINE_TEST(sizes_around_the_buffer_and_eager_limits_arrive_intact) {
  const struct pair pair = open_pair(OPTIONS(.type = type));
  pass_sizes(pair, 8 * KIB - 33, 8 * KIB + 1);
  pass_sizes(pair, 16 * KIB - 1, 16 * KIB + 1);
  pass_sizes(pair, 128 * KIB - 1, 128 * KIB + 1);
}

TEST(a_message_may_be_longer_than_the_device_allows) {
  if (on_softnic()) set_fault("max_msg_sz", "%zu", 8 * MIB);  // As on Soft-RoCE.
  const struct pair pair = open_pair(OPTIONS());
  pass_message(pair.a, pair.b, 8 * MIB);
  pass_early_message(pair, 8 * MIB + 1);
}

/// Cuts a buffer into uneven parts, of which the second is empty, and reverses their order in it.
static void scatter(struct iovec* parts, size_t count, char* bytes, size_t size) {
  for (size_t i = 0; i < count; ++i) {
    const size_t length = i + 1 == count ? size : i == 1 ? 0 : size / (count + i);
    size -= length;
    parts[i] = (struct iovec){bytes + size, length};
  }
}

static char* gather(const struct iovec* parts, size_t count, size_t size) {
  char* bytes = blank(size);
  char* next = bytes;
  for (size_t i = 0; i < count; ++i) next = mempcpy(next, parts[i].iov_base, parts[i].iov_len);
  return bytes;
}

static void pass_vector(struct pair pair, size_t size, size_t sources, size_t targets, bool early) {
  struct iovec* source = blank(sources * sizeof *source);
  struct iovec* target = blank(targets * sizeof *target);
  struct iovec* passed = blank((sources + targets) * sizeof *passed);
  scatter(source, sources, patterned(size, sources), size);
  scatter(target, targets, blank(size), size);

  // Without FI_ASYNC_IOV, the arrays are the caller's again at once.
  memcpy(passed, source, sources * sizeof *source);
  memcpy(passed + sources, target, targets * sizeof *target);
  POST(fi_tsendv(pair.a->ep, passed, NULL, sources, pair.a->peer, kTag, source));
  memset(passed, 0, sources * sizeof *passed);
  if (early) await_unmatched(pair.b, kTag);
  POST(fi_trecvv(pair.b->ep, passed + sources, NULL, targets, FI_ADDR_UNSPEC, kTag, 0, target));
  memset(passed + sources, 0, targets * sizeof *passed);

  assert_int_equal(expect_completion(pair.b->rx_cq, target).len, size);
  expect_completion(pair.a->tx_cq, source);
  assert_ok(memcmp(gather(source, sources, size), gather(target, targets, size), size));
}

ENGINE_TEST(vectors_of_different_shapes_are_gathered_and_scattered) {
  const struct pair pair = open_pair(OPTIONS(.type = type));
  assert_true(pair.a->info->tx_attr->iov_limit >= 4);
  FOR_EACH_PROTOCOL(size) {
    for (size_t sources = 1; sources <= pair.a->info->tx_attr->iov_limit; ++sources) {
      for (size_t targets = 1; targets <= pair.b->info->rx_attr->iov_limit; ++targets) {
        pass_vector(pair, size, sources, targets, (sources + targets) % 2);
      }
    }
  }
}

TEST(an_empty_message_needs_no_buffer) {
  const struct pair pair = open_pair(OPTIONS());
  POST(fi_trecvv(pair.b->ep, NULL, NULL, 0, FI_ADDR_UNSPEC, kTag, 0, context_of(0)));
  POST(fi_recv(pair.b->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(1)));
  POST(fi_tsendmsg(pair.a->ep, &(struct fi_msg_tagged){.addr = pair.a->peer, .tag = kTag}, 0));
  POST(fi_inject(pair.a->ep, NULL, 0, pair.a->peer));
  assert_int_equal(expect_completion(pair.b->rx_cq, context_of(0)).len, 0);
  assert_int_equal(expect_completion(pair.b->rx_cq, context_of(1)).len, 0);
  expect_completion(pair.a->tx_cq, NULL);
}

TEST(registered_buffers_may_be_passed_with_their_descriptors) {
  const struct pair pair = open_pair(OPTIONS());
  FOR_EACH_PROTOCOL(size) {
    const struct region* source = register_memory(pair.a, patterned(size, 1), size, FI_SEND);
    const struct region* target = register_memory(pair.b, blank(size), size, FI_RECV);
    POST(fi_recv(pair.b->ep, target->bytes, size, target->desc, FI_ADDR_UNSPEC, NULL));
    POST(fi_send(pair.a->ep, source->bytes, size, source->desc, pair.a->peer, NULL));
    expect_completion(pair.b->rx_cq, NULL);
    expect_completion(pair.a->tx_cq, NULL);
    assert_pattern(target->bytes, size, 1);
  }
}

TEST(a_send_with_the_inject_flag_gives_its_buffer_back_at_once) {
  const struct pair pair = open_pair(OPTIONS());
  const size_t sizes[] = {pair.a->info->tx_attr->inject_size, kInlineSize};
  for (size_t i = 0; i < COUNT_OF(sizes); ++i) {  // The first has no link yet.
    const struct message* send = post_send_with(pair.a, pair.a->peer, i, sizes[i], FI_INJECT);
    memset(send->bytes, 0, send->size);
    expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, i, sizes[i]));
    expect_sent(send);
  }
}

ENGINE_TEST(a_truncated_receive_keeps_the_start_and_reports_the_rest) {
  const struct pair pair = open_pair(OPTIONS(.type = type));
  FOR_EACH_PROTOCOL(size) {
    const size_t rooms[] = {0, 1, size / 2, size - 1};
    for (size_t i = 0; i < 2 * COUNT_OF(rooms); ++i) {
      const size_t room = rooms[i / 2];
      char* target = blank(size);
      POST(fi_tsenddata(pair.a->ep, patterned(size, i), size, NULL, kData, pair.a->peer, kTag,
                        NULL));
      if (i % 2) await_unmatched(pair.b, kTag);
      POST(fi_trecv(pair.b->ep, target, room, NULL, FI_ADDR_UNSPEC, 0, ~0ULL, target));

      const struct completion got = expect_error(pair.b->rx_cq, target, FI_ETRUNC);
      assert_int_equal(got.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
      assert_int_equal(got.len, room);
      assert_int_equal(got.olen, size - room);
      assert_int_equal(got.tag, kTag);
      assert_int_equal(got.data, kData);
      assert_pattern(target, room, i);
      assert_blank(target + room, size - room);
      expect_completion(pair.a->tx_cq, NULL);
    }
  }
}

TEST(input_past_a_limit_is_refused_and_harms_nothing) {
  const struct pair pair = open_linked_pair(OPTIONS());
  struct fid_ep* ep = pair.a->ep;
  const fi_addr_t peer = pair.a->peer;
  const struct fi_tx_attr* limits = pair.a->info->tx_attr;
  const size_t too_many = limits->iov_limit + pair.a->info->rx_attr->iov_limit;
  struct iovec* parts = blank(too_many * sizeof *parts);
  parts[0] = (struct iovec){blank(limits->inject_size + 1), limits->inject_size + 1};
  const struct fi_msg request = {parts, NULL, 1, peer};

  assert_returns(fi_inject(ep, parts->iov_base, parts->iov_len, peer), -FI_EMSGSIZE);
  assert_returns(fi_sendmsg(ep, &request, FI_INJECT), -FI_EMSGSIZE);
  assert_returns(fi_sendv(ep, parts, NULL, too_many, peer, NULL), -FI_EINVAL);
  assert_returns(fi_recvv(ep, parts, NULL, too_many, peer, NULL), -FI_EINVAL);
  assert_returns(fi_sendmsg(ep, &request, FI_COMMIT_COMPLETE), -FI_EBADFLAGS);
  assert_returns(fi_send(ep, parts->iov_base, 1, NULL, peer + 1, NULL), -FI_EINVAL);
  assert_returns(fi_send(ep, parts->iov_base, 1, NULL, FI_ADDR_UNSPEC, NULL), -FI_EINVAL);
  pass_message(pair.a, pair.b, kInlineSize);
  expect_no_completion(pair.a->tx_cq);
}

TEST(an_endpoint_that_is_not_enabled_refuses_transfers) {
  struct node* node = open_node(OPTIONS(.disabled = true));
  const fi_addr_t peer = insert_node(node, open_node(OPTIONS()));
  assert_returns(fi_send(node->ep, "", 1, NULL, peer, NULL), -FI_EOPBADSTATE);
  assert_returns(fi_tinject(node->ep, "", 1, peer, kTag), -FI_EOPBADSTATE);
}

TEST(sends_that_promise_more_leave_with_the_last) {
  enum { kCount = 300 };
  const struct pair pair = open_linked_pair(OPTIONS());
  struct message* receives[kCount];
  for (size_t i = 0; i < kCount; ++i) {
    receives[i] = post_receive(pair.b, FI_ADDR_UNSPEC, i, kSizeOfEachProtocol[i % 3]);
    post_send_with(pair.a, pair.a->peer, i, receives[i]->size, i + 1 < kCount ? FI_MORE : 0);
  }
  for (size_t i = 0; i < kCount; ++i) expect_received(receives[i]);
  expect_completions(pair.a->tx_cq, kCount);
}

TEST(statistics_count_messages_and_bytes_by_protocol) {
  const struct pair pair = open_pair(OPTIONS());
  pass_message(pair.a, pair.b, kInlineSize);
  const struct fi_weft_statistics before = statistics_of(pair.a);
  FOR_EACH_PROTOCOL(size) pass_early_message(pair, size);

  const struct fi_weft_statistics sender = statistics_of(pair.a);
  const uint64_t inlined = has_inline_data() ? 1 : 0;
  assert_int_equal(sender.sent_inline.messages - before.sent_inline.messages, inlined);
  assert_int_equal(sender.sent_inline.bytes - before.sent_inline.bytes, inlined * kInlineSize);
  assert_int_equal(sender.sent_buffered.messages - before.sent_buffered.messages, 3 - inlined);
  assert_int_equal(sender.sent_buffered.bytes - before.sent_buffered.bytes,
                   (1 - inlined) * kInlineSize + kBufferedSize + kSegmentedSize);
  assert_int_equal(sender.sent_rendezvous.messages, 1);
  assert_int_equal(sender.sent_rendezvous.bytes, kRendezvousSize);
  assert_int_equal(sender.sessions, 1);
  assert_int_equal(sender.reconnects + sender.replays, 0);
  assert_int_equal(statistics_of(pair.b).unmatched_peak, 1);
  assert_in_range(statistics_of(pair.b).unmatched_bytes_peak, kSegmentedSize, kSegmentedSize + 256);
}

TEST(statistics_fill_no_more_than_the_caller_has_room_for) {
  const struct pair pair = open_linked_pair(OPTIONS());
  struct fi_weft_statistics statistics = {.sessions = 77};
  size_t size = offsetof(struct fi_weft_statistics, sessions);
  assert_ok(
      fi_getopt(&pair.a->ep->fid, FI_OPT_ENDPOINT, FI_WEFT_OPT_STATISTICS, &statistics, &size));
  assert_int_equal(size, offsetof(struct fi_weft_statistics, sessions));
  assert_int_equal(statistics.sent_inline.messages + statistics.sent_buffered.messages, 1);
  assert_int_equal(statistics.sessions, 77);
}

TEST(statistics_are_logged_at_close_on_request) {
  set_variable("FI_WEFT_STATS", "yes");
  capture_log();
  const struct pair pair = open_linked_pair(OPTIONS());
  forget_log();
  CLOSE(pair.a->ep);
  assert_true(times_logged("rendezvous") > 0);
}
