#include "../support.h"

/// Inline, one buffer, several buffers, and rendezvous. Their number is coprime to the window.
static const size_t kSizes[] = {8, 3000, 140000, 60, 20000};
enum { kLargest = 140000 };

static size_t size_of(size_t number) { return kSizes[number % COUNT_OF(kSizes)]; }

struct stream* open_stream(struct node* node, size_t length) {
  struct stream* stream = blank(sizeof *stream);
  *stream = (struct stream){.node = node, .length = length};
  for (size_t slot = 0; slot < kStreamWindow; ++slot) {
    stream->sends.buffers[slot] = blank(kLargest);
    stream->receives.buffers[slot] = blank(kLargest);
  }
  return stream;
}

static void take_completions(struct stream* stream, struct flow* flow, struct fid_cq* cq) {
  for (struct completion completion; poll_completion(cq, &completion);) {
    const size_t number = number_of(completion.context);
    const size_t slot = number % kStreamWindow;
    if (number >= flow->posted || !flow->busy[slot]) FAIL("message %zu ended twice", number);
    flow->busy[slot] = false;
    ++*(completion.err ? &flow->failed : &flow->succeeded);
    if (completion.err && !stream->may_fail) {
      FAIL("message %zu: %s (%d)", number, fi_strerror(completion.err), completion.prov_errno);
    }
    if (completion.err || flow == &stream->sends) continue;
    assert_int_equal(completion.len, size_of(number));
    assert_pattern(flow->buffers[slot], completion.len, number);
  }
}

static long post(struct stream* stream, struct flow* flow, size_t number) {
  const struct node* node = stream->node;
  char* buffer = flow->buffers[number % kStreamWindow];
  if (flow == &stream->receives) {
    return fi_recv(node->ep, buffer, kLargest, NULL, FI_ADDR_UNSPEC, context_of(number));
  }
  fill_pattern(buffer, size_of(number), number);
  return fi_send(node->ep, buffer, size_of(number), NULL, node->peer, context_of(number));
}

static bool advance_flow(struct stream* stream, struct flow* flow, struct fid_cq* cq) {
  take_completions(stream, flow, cq);
  while (flow->posted < stream->length && !flow->busy[flow->posted % kStreamWindow]) {
    const long result = post(stream, flow, flow->posted);
    if (result == -FI_EAGAIN) break;
    if (!stream->may_fail) assert_ok(result);
    flow->busy[flow->posted++ % kStreamWindow] = result == 0;
    if (result == 0) continue;
    ++flow->failed;
    break;
  }
  return flow->succeeded == stream->length;
}

bool advance_stream(struct stream* stream) {
  const bool received = advance_flow(stream, &stream->receives, stream->node->rx_cq);
  return advance_flow(stream, &stream->sends, stream->node->tx_cq) && received;
}

static bool has_received(struct stream* stream, size_t count) {
  if (stream) advance_stream(stream);
  return !stream || stream->receives.succeeded >= count;
}

void run_streams(struct stream* stream, struct stream* other, size_t received) {
  // A deadline for each message, since a whole stream may take long.
  for (size_t next = stream->receives.succeeded; next <= received; ++next) {
    AWAIT(has_received(stream, next) + has_received(other, next) == 2);
  }
}

void finish_streams(struct stream* stream, struct stream* other) {
  run_streams(stream, other, stream->length);
  AWAIT(advance_stream(stream) + (!other || advance_stream(other)) == 2);
}
