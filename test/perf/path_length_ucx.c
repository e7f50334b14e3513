// The plain path-length loop over UCX's tag API, for comparison. UCX_TLS chooses the transport.
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#include "meter.h"

static const ucp_tag_t kTag = 42;

static ucp_worker_h sender;
static ucp_worker_h receiver;
static ucp_ep_h endpoint;

static void must(const char* call, ucs_status_t status) {
  if (status != UCS_OK) fail("%s: %s", call, ucs_status_string(status));
}

static ucp_worker_h open_worker(ucp_context_h context) {
  const ucp_worker_params_t parameters = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                          .thread_mode = UCS_THREAD_MODE_SINGLE};
  ucp_worker_h worker = NULL;
  must("ucp_worker_create", ucp_worker_create(context, &parameters, &worker));
  return worker;
}

static void open_pair(void) {
  const ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
  ucp_context_h context = NULL;
  must("ucp_init", ucp_init(&wanted, NULL, &context));
  sender = open_worker(context);
  receiver = open_worker(context);

  ucp_address_t* address = NULL;
  size_t length = 0;
  must("ucp_worker_get_address", ucp_worker_get_address(receiver, &address, &length));
  const ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                .address = address};
  must("ucp_ep_create", ucp_ep_create(sender, &peer, &endpoint));
}

/// Whether the request has ended, in which case it is released. NULL ended when it was made.
static bool ended(ucs_status_ptr_t request) {
  if (request == NULL) return true;
  if (UCS_PTR_IS_ERR(request)) must("posting", UCS_PTR_STATUS(request));
  const ucs_status_t status = ucp_request_check_status(request);
  if (status == UCS_INPROGRESS) return false;
  must("a request", status);
  ucp_request_free(request);
  return true;
}

static void plain(uint64_t sequence) {
  static const ucp_request_param_t kDefaults = {0};
  uint64_t received = ~sequence;
  ucs_status_ptr_t receive =
      ucp_tag_recv_nbx(receiver, &received, sizeof received, kTag, ~(ucp_tag_t)0, &kDefaults);
  ucs_status_ptr_t send = ucp_tag_send_nbx(endpoint, &sequence, sizeof sequence, kTag, &kDefaults);
  while (!ended(send)) {
    ucp_worker_progress(sender);
    ucp_worker_progress(receiver);
  }
  wait_until_landed();
  ucp_worker_progress(receiver);
  while (!ended(receive)) {
    note_late_read();
    ucp_worker_progress(sender);
    wait_until_landed();
    ucp_worker_progress(receiver);
  }
  if (received != sequence) fail("message %lu arrived wrongly", (unsigned long)sequence);
  if (sequence % kSenderReadsEvery == 0) ucp_worker_progress(sender);
}

int main(int argc, char** argv) {
  const struct options options = parse_options(argc, argv);
  if (strcmp(options.loop, "plain") != 0) fail("UCX has only the plain loop");
  open_pair();
  measure(&options, plain);
  _Exit(0);
}
