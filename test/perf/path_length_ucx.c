// The basket's loops over UCX, for comparison. Each has the name of its libfabric twin in
// path_length.c or transfers.c, and polls as that one does.
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "meter.h"
#include "payload.h"
#include "ucx_pair.h"

static const ucp_tag_t kTag = 42;
static const ucp_tag_t kWholeTag = ~(ucp_tag_t)0;

static struct ucx_pair pair;
static struct payload payload;
static ucp_request_param_t initiating;
static ucp_request_param_t receiving;
static ucp_request_param_t flushing;
static ucp_request_param_t fetching;

static uint64_t local_word;
static uint64_t remote_word;
static ucp_rkey_h remote_key;

// Steps that the loops share.

/// Whether the request has ended. NULL ended when it was made.
static bool ended(ucs_status_ptr_t request) {
  if (request == NULL) return true;
  if (UCS_PTR_IS_ERR(request)) must("posting", UCS_PTR_STATUS(request));
  const ucs_status_t status = ucp_request_check_status(request);
  if (status == UCS_INPROGRESS) return false;
  must("a request", status);
  return true;
}

/// Polls the side that waits, and the other only when that brings nothing. The request is looked at
/// only after a poll that did something.
static void poll_until_ended(ucs_status_ptr_t request, ucp_worker_h waiting, ucp_worker_h other) {
  do {
    wait_until_landed();
    while (ucp_worker_progress(waiting) == 0) {
      ucp_worker_progress(other);
      wait_until_landed();
    }
  } while (!ended(request));
}

/// Waits for what the initiator has just posted.
static void await_posted(ucs_status_ptr_t request) {
  if (request == NULL) return;
  if (UCS_PTR_IS_ERR(request)) must("posting", UCS_PTR_STATUS(request));
  poll_until_ended(request, pair.initiator, pair.target);
}

static ucs_status_ptr_t post_receive(ucp_tag_t tag) {
  return ucp_tag_recv_nbx(pair.target, payload.received, payload.size, tag, kWholeTag, &receiving);
}

static ucs_status_ptr_t post_send(uint64_t sequence, ucp_tag_t tag) {
  stamp_payload(&payload, sequence);
  return ucp_tag_send_nbx(pair.endpoint, payload.sent, payload.size, tag, &initiating);
}

static void finish_message(uint64_t sequence, ucs_status_ptr_t receive) {
  while (!ended(receive)) {
    note_late_read();
    ucp_worker_progress(pair.initiator);
    wait_until_landed();
    ucp_worker_progress(pair.target);
  }
  check_payload(&payload, sequence);
  if (sequence % kSenderReadsEvery == 0) ucp_worker_progress(pair.initiator);
}

// One operation of each loop.

static void plain(uint64_t sequence) {
  ucs_status_ptr_t receive = post_receive(kTag);
  await_posted(post_send(sequence, kTag));
  wait_until_landed();
  ucp_worker_progress(pair.target);
  finish_message(sequence, receive);
}

static void unmatched_by_tag(uint64_t sequence) {
  await_posted(post_send(sequence, sequence));
  wait_until_landed();
  ucp_worker_progress(pair.target);
  finish_message(sequence, post_receive(sequence));
}

static void send_message(uint64_t sequence) {
  ucs_status_ptr_t receive = post_receive(kTag);
  ucs_status_ptr_t send = post_send(sequence, kTag);
  poll_until_ended(receive, pair.target, pair.initiator);
  if (!ended(send)) await_posted(send);
  check_payload(&payload, sequence);
  // A send that ends at once leaves the device's completions unread, until the queue is full.
  if (send == NULL && sequence % kSenderReadsEvery == 0) ucp_worker_progress(pair.initiator);
}

// A put ends once its buffer is free. Only a flush says that the word has arrived, and the
// endpoint's is cheaper than the worker's.
static void write_word(uint64_t sequence) {
  local_word = sequence;
  await_posted(ucp_put_nbx(pair.endpoint, &local_word, sizeof local_word, (uintptr_t)&remote_word,
                           remote_key, &initiating));
  await_posted(ucp_ep_flush_nbx(pair.endpoint, &flushing));
  check_word(remote_word, sequence);
}

static void read_word(uint64_t sequence) {
  remote_word = sequence;
  await_posted(ucp_get_nbx(pair.endpoint, &local_word, sizeof local_word, (uintptr_t)&remote_word,
                           remote_key, &initiating));
  check_word(local_word, sequence);
}

static void fetch_and_add(uint64_t sequence) {
  const uint64_t one = 1;
  await_posted(ucp_atomic_op_nbx(pair.endpoint, UCP_ATOMIC_OP_ADD, &one, 1, (uintptr_t)&remote_word,
                                 remote_key, &fetching));
  check_word(local_word, sequence);
}

// Setting each loop up.

static const struct loop {
  const char* name;  // One that ends in a hyphen is followed by a size.
  step_function* step;
  uint64_t features;
  ucs_thread_mode_t thread_mode;
} kLoops[] = {
    {"plain", plain, UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE},
    {"thread-safe", plain, UCP_FEATURE_TAG, UCS_THREAD_MODE_MULTI},
    {"unmatched-by-tag", unmatched_by_tag, UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE},
    {"send-", send_message, UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE},
    {"write", write_word, UCP_FEATURE_RMA, UCS_THREAD_MODE_SINGLE},
    {"read", read_word, UCP_FEATURE_RMA, UCS_THREAD_MODE_SINGLE},
    {"fetch-add", fetch_and_add, UCP_FEATURE_AMO64, UCS_THREAD_MODE_SINGLE},
};

static void open_loop(const struct loop* loop, size_t size) {
  pair = open_ucx_pair(loop->features, loop->thread_mode);
  payload = make_payload(size);
  if (loop->features != UCP_FEATURE_TAG) remote_key = expose_word(&pair, &remote_word);
  initiating = with_own_request(&pair);
  receiving = with_own_request(&pair);
  flushing = with_own_request(&pair);
  fetching = with_own_request(&pair);
  fetching.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
  fetching.datatype = ucp_dt_make_contig(sizeof local_word);
  fetching.reply_buffer = &local_word;
}

int main(int argc, char** argv) {
  const struct options options = parse_options(argc, argv);
  const size_t size = size_in_name(options.loop, "send-");
  const char* name = size != 0 ? "send-" : options.loop;
  for (size_t i = 0; i < sizeof kLoops / sizeof *kLoops; ++i) {
    if (strcmp(kLoops[i].name, name) != 0) continue;
    open_loop(&kLoops[i], size != 0 ? size : sizeof(uint64_t));
    measure(&options, kLoops[i].step);
    _Exit(0);
  }
  fail("UCX has no loop named '%s'", options.loop);
}
