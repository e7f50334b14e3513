// Two UCX workers that talk to each other within one process. UCX_TLS chooses the transport.
// Everything here lives until the process exits, and any failure ends the process.
#pragma once

#include <ucp/api/ucp.h>

#include "meter.h"

struct ucx_pair {
  ucp_context_h context;
  ucp_worker_h initiator;
  ucp_worker_h target;
  ucp_ep_h endpoint;  // From the initiator to the target.
};

/// Fails, naming the call, unless it returns UCS_OK.
#define MUST(call) must(#call, (call))
static inline void must(const char* call, ucs_status_t status) {
  if (status != UCS_OK) fail("%s: %s", call, ucs_status_string(status));
}

struct ucx_pair open_ucx_pair(uint64_t features, ucs_thread_mode_t thread_mode);

/// Registers a word of the target's, and returns the initiator's key to it.
ucp_rkey_h expose_word(const struct ucx_pair* pair, void* word);

/// Parameters that bring their own request, as a libfabric call brings its context. UCX then takes
/// none from its pool, and none has to be freed. They serve one operation at a time.
ucp_request_param_t with_own_request(const struct ucx_pair* pair);
