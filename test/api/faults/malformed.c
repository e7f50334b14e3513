// Callers that are not weft, or that break its wire protocol. Each loses its own connection, with a
// logged reason, and the endpoint's other peers notice nothing.
#include "../support/traffic.h"
#include "stranger.h"

enum type {
  kMessage,
  kFirst,
  kSegment,
  kOffer,
  kPull,
  kWithdraw,
  kWrite,
  kRead,
  kAtomic,
  kData,
  kResult,
  kWritten,
  kThrottle,
  kGoodbye,
  kAck,
  kResume,
};
enum { kTagged = 0x10, kHasData = 0x20, kWantsAck = 0x40, kLast = 0x80, kAckShift = 8 };
enum refusal { kVersion = 1, kMismatch, kNoSuchContext, kNoSuchSession };
enum { kTag = 77, kHeaderSize = 16 };

static const struct options kEverything = {.caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC};

/// Each comes from another port, and so begins another session.
static struct bytes hello(void) {
  static uint16_t port;
  struct bytes bytes = {4, {0xF7, 'W', 1, 0}};
  put(&bytes, 0, 2);       // Features
  put(&bytes, ++port, 2);  // Where it listens, which it doesn't
  put(&bytes, 8192, 4);    // Buffer size
  put(&bytes, 0, 4);       // Contexts, and the length of the application's data
  put(&bytes, 1001, 8);    // Incarnation
  put(&bytes, 0, 8);       // The peer's
  put(&bytes, 1, 4);       // Epoch
  return bytes;
}

/// A header, and then 64-bit words.
static struct bytes make_frame(uint32_t control, uint64_t tag, const uint64_t* words,
                               size_t count) {
  struct bytes bytes = {0};
  put(&bytes, control, 4);
  put(&bytes, 0, 4);
  put(&bytes, tag, 8);
  for (size_t i = 0; i < count; ++i) put(&bytes, words[i], 8);
  return bytes;
}
#define FRAME(control, tag, ...)                               \
  make_frame(control, tag, (uint64_t[]){0, ##__VA_ARGS__} + 1, \
             COUNT_OF(((uint64_t[]){0, ##__VA_ARGS__})) - 1)

static struct stranger* open_session(const struct node* node) {
  struct stranger* stranger = call_node(node, hello());
  assert_true(stranger->accepted);
  return stranger;
}

TEST(a_client_written_from_the_specification_is_understood) {
  struct node* node = open_node(kEverything);
  struct stranger* stranger = open_session(node);
  assert_memory_equal(stranger->answer.data, "\xF7W\x01", 3);
  uint64_t value = 0;
  POST(fi_trecv(node->ep, &value, sizeof value, NULL, FI_ADDR_UNSPEC, kTag, 0, &value));
  say(stranger, FRAME(kMessage | kTagged | kWantsAck, kTag, 0x0807060504030201));
  expect_completion(node->rx_cq, &value);
  assert_memory_equal(&value, "\1\2\3\4\5\6\7\10", 8);

  struct bytes answer;
  AWAIT((answer = listen_to(stranger)).data[0] == kAck);
  assert_int_equal(answer.size, kHeaderSize);
  assert_memory_equal(answer.data + 1, "\1\0\0", 3);
}

TEST(a_bad_handshake_is_refused_with_its_reason) {
  static const struct {
    size_t offset, width;
    uint8_t value;
    enum refusal refusal;
  } kFaults[] = {
      {0, 36, 0, kMismatch},       // Nothing at all, as from rping
      {0, 36, 'x', kMismatch},     // Another protocol
      {1, 1, 'X', kMismatch},      // Half the magic
      {2, 1, 2, kVersion},         //
      {3, 1, 3, kMismatch},        // fi_connect
      {3, 1, 200, kMismatch},      // No such role
      {6, 2, 0, kMismatch},        // Port 0
      {8, 4, 0, kMismatch},        // No buffers
      {12, 1, 255, kMismatch},     // No such source context
      {13, 1, 1, kNoSuchContext},  //
      {16, 8, 0, kMismatch},       // No incarnation
      {24, 8, 9, kNoSuchSession},  //
  };
  capture_log();
  const struct pair pair = open_linked_pair(kEverything);
  for (size_t i = 0; i < COUNT_OF(kFaults); ++i) {
    forget_log();
    struct bytes bytes = hello();
    memset(bytes.data + kFaults[i].offset, kFaults[i].value, kFaults[i].width);
    struct stranger* stranger = call_node(pair.b, bytes);
    if (stranger->accepted) FAIL("handshake %zu was accepted", i);
    assert_memory_equal(stranger->answer.data, "\xF7W\x01", 3);
    assert_int_equal(stranger->answer.data[3], kFaults[i].refusal);
    if (kFaults[i].refusal != kNoSuchSession) expect_logged("refused a connection");
    dismiss(stranger);
    pass_message(pair.a, pair.b, kInlineSize);
  }
  assert_int_equal(statistics_of(pair.b).sessions, 1);
  expect_no_event(pair.b->eq);
}

static uint64_t atomic_word(uint64_t family, uint64_t type, uint64_t operation, uint64_t pieces) {
  return family | type << 8 | operation << 16 | pieces << 24;
}

TEST(a_bad_frame_ends_only_its_own_session) {
  capture_log();
  const struct pair pair = open_linked_pair(kEverything);
  const struct region* region = expose(pair.b, 64);
  const uint64_t address = region->address;
  const uint64_t key = region->key;
  const struct bytes first = FRAME(kFirst | kTagged, kTag, 16, 0, 1);
  const struct {
    const char* name;
    struct bytes frames[2];
  } cases[] = {
      {"half a header", {{8}}},
      {"an acknowledgement with a payload", {FRAME(kAck, 0, 1)}},
      {"a segment of nothing", {FRAME(kSegment, 0, 1)}},
      {"a segment too long", {first, FRAME(kSegment, 0, 1, 2)}},
      {"a start within a message", {first, first}},
      {"a start without its extent", {FRAME(kFirst, 0)}},
      {"a start longer than its message", {FRAME(kFirst, 0, 4, 0, 1)}},
      {"a start of a huge message", {FRAME(kFirst, 0, 1ULL << 60, 0, 1)}},
      {"an offer whose pieces are too short", {FRAME(kOffer, 0, 100, 1, 4096, 99, 1)}},
      {"an offer whose pieces overflow",
       {FRAME(kOffer, 0, 0, 1, 0, 1ULL << 63, 1, 0, 1ULL << 63, 1)}},
      {"an offer with half a piece", {FRAME(kOffer, 0, 100, 1, 4096)}},
      {"a withdrawal of no known kind", {{kHeaderSize, {kWithdraw, 0, 0, 0, 3}}}},
      {"a write longer than its piece", {FRAME(kWrite | kLast, 1, address, 4, key, 1)}},
      {"a write without a piece", {FRAME(kWrite | kLast, 1)}},
      {"an atomic with too many pieces", {FRAME(kAtomic, 1, atomic_word(0, FI_UINT64, FI_SUM, 9))}},
      {"an atomic without its operand",
       {FRAME(kAtomic, 1, atomic_word(0, FI_UINT64, FI_SUM, 1), address, 16, key, 1)}},
      {"an atomic of no family",
       {FRAME(kAtomic, 1, atomic_word(9, FI_UINT64, FI_SUM, 1), address, 8, key, 1)}},
  };
  for (size_t i = 0; i < COUNT_OF(cases); ++i) {
    print_message("%s\n", cases[i].name);
    forget_log();
    struct stranger* stranger = open_session(pair.b);
    say(stranger, cases[i].frames[0]);
    if (cases[i].frames[1].size > 0) say(stranger, cases[i].frames[1]);
    AWAIT(was_hung_up_on(stranger));
    expect_logged("wire protocol");
    dismiss(stranger);
    pass_message(pair.a, pair.b, kSegmentedSize);
    if (peek(pair.b, FI_ADDR_UNSPEC, kTag, 0, NULL).err == FI_ENOMSG) continue;
    expect_failure(pair.b->rx_cq, post_receive(pair.b, FI_ADDR_UNSPEC, kTag, 16));
  }
  assert_blank(region->bytes, region->size);
  AWAIT(statistics_of(pair.b).sessions == 1);
}

/// Has the node send one frame and see it complete. Then comes back on a new link, where nothing is
/// in doubt, and says that it has taken `count` frames.
static struct stranger* resume_with_count(struct node* node, uint8_t count) {
  const struct region* region = expose(node, 1000);
  struct bytes greeting = hello();
  struct stranger* first = call_node(node, greeting);
  memcpy(greeting.data + 24, first->answer.data + 16, 8);
  say(first, FRAME(kRead, 1, region->address, region->size, region->key));
  AWAIT(listen_to(first).data[0] == kResult);
  drive_for(on_softnic() ? 20 : 500);

  greeting.data[32] = 9;  // A later epoch
  struct stranger* second = call_node(node, greeting);
  assert_true(second->accepted);
  struct bytes resume = FRAME(kResume, 0);
  resume.data[4] = count;
  say(second, resume);
  return second;
}

TEST(a_resumed_session_goes_on_only_if_the_counts_agree_even_when_nothing_is_in_doubt) {
  set_variable("FI_WEFT_SEND_QUEUE", "2");  // So that every request is signalled.
  capture_log();
  struct node* node = open_node(kEverything);
  say(resume_with_count(node, 1), FRAME(kMessage | kTagged, kTag));
  expect_received(post_receive(node, FI_ADDR_UNSPEC, kTag, 0));
  for (uint8_t count = 0; count <= 2; count += 2) {
    forget_log();
    struct stranger* stranger = resume_with_count(node, count);
    AWAIT(was_hung_up_on(stranger));
    expect_logged("frames, of 1 sent");
  }
}

TEST(frames_about_operations_that_do_not_exist_are_ignored) {
  // Any of these may have crossed a cancellation.
  const struct bytes frames[] = {FRAME(kData, 12345, 1), FRAME(kResult, 0), FRAME(kPull, 1, 8, 1),
                                 FRAME(kWithdraw, 1), FRAME(kAck | 5 << kAckShift, 0)};
  const struct pair pair = open_linked_pair(kEverything);
  const struct message* offer = post_send(pair.b, pair.b->peer, 1, kRendezvousSize);
  struct stranger* stranger = open_session(pair.b);
  for (size_t i = 0; i < COUNT_OF(frames); ++i) say(stranger, frames[i]);
  say(stranger, FRAME(kMessage | kTagged, kTag));
  expect_received(post_receive(pair.b, FI_ADDR_UNSPEC, kTag, 0));
  expect_no_completion(pair.b->tx_cq);
  expect_received(post_receive(pair.a, FI_ADDR_UNSPEC, 1, kRendezvousSize));
  expect_sent(offer);
}

TEST(a_receive_that_a_stranger_leaves_half_filled_fails) {
  struct node* node = open_node(kEverything);
  const struct bytes starts[] = {FRAME(kFirst | kTagged, kTag, 16, 0, 1),
                                 FRAME(kOffer | kTagged, kTag, 16, 1),
                                 FRAME(kOffer | kTagged, kTag, 16, 1, 4096, 16, 0x5a5a5a)};
  for (size_t i = 0; i < COUNT_OF(starts); ++i) {
    struct stranger* stranger = open_session(node);
    say(stranger, starts[i]);
    say(stranger, FRAME(kAck, 0));
    const struct message* receive = post_receive(node, FI_ADDR_UNSPEC, kTag, 16);
    drive_for(20);
    dismiss(stranger);
    fi_cancel(&node->ep->fid, (void*)receive);  // In case it hasn't matched.
    expect_failure(node->rx_cq, receive);
  }
}

TEST(random_frames_harm_neither_memory_nor_other_peers) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "2s");
  const struct pair pair = open_linked_pair(kEverything);
  char* guarded = blank(192);
  const struct region* region =
      register_memory(pair.b, guarded + 64, 64, FI_REMOTE_READ | FI_REMOTE_WRITE);
  uint64_t seed = 1;
  for (size_t round = 0; round < scaled(on_softnic() ? 150 : 20, 2000); ++round) {
    struct stranger* stranger = open_session(pair.b);
    for (int count = 0; count < 3; ++count) {
      // Values that mean something get further than noise.
      const uint64_t values[] = {0,
                                 1,
                                 8,
                                 16,
                                 64,
                                 65,
                                 region->address,
                                 region->address + 60,
                                 region->key,
                                 UINT64_MAX,
                                 atomic_word(round % 3, round % 17, round % 20, 1)};
      uint64_t words[8];
      for (size_t i = 0; i < COUNT_OF(words); ++i) {
        words[i] = values[next_random(&seed) % COUNT_OF(values)];
      }
      const uint32_t control = next_random(&seed) % 256;
      say(stranger, make_frame(control & ~kHasData, words[7], words, next_random(&seed) % 7));
    }
    drive_all();
    drive_all();
    dismiss(stranger);
    for (struct completion noise; poll_completion(pair.b->rx_cq, &noise);)
      assert_null(noise.context);
    pass_message(pair.b, pair.a, kInlineSize);
  }
  assert_blank(guarded, 64);
  assert_blank(guarded + 128, 64);
  AWAIT(statistics_of(pair.b).sessions == 1);
}
