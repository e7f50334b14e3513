#include "ucx_pair.h"

#include <stdlib.h>

static ucp_worker_h open_worker(ucp_context_h context, ucs_thread_mode_t thread_mode) {
  const ucp_worker_params_t parameters = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                          .thread_mode = thread_mode};
  ucp_worker_h worker = NULL;
  MUST(ucp_worker_create(context, &parameters, &worker));
  ucp_worker_attr_t granted = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
  MUST(ucp_worker_query(worker, &granted));
  if (granted.thread_mode != thread_mode) {
    fail("UCX doesn't grant the thread mode, so other locks would be measured");
  }
  return worker;
}

struct ucx_pair open_ucx_pair(uint64_t features, ucs_thread_mode_t thread_mode) {
  struct ucx_pair pair = {0};
  const ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
  MUST(ucp_init(&wanted, NULL, &pair.context));
  pair.initiator = open_worker(pair.context, thread_mode);
  pair.target = open_worker(pair.context, thread_mode);

  ucp_address_t* address = NULL;
  size_t length = 0;
  MUST(ucp_worker_get_address(pair.target, &address, &length));
  const ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                .address = address};
  MUST(ucp_ep_create(pair.initiator, &peer, &pair.endpoint));
  return pair;
}

ucp_rkey_h expose_word(const struct ucx_pair* pair, void* word) {
  const ucp_mem_map_params_t range = {
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
      .address = word,
      .length = sizeof(uint64_t)};
  ucp_mem_h region = NULL;
  MUST(ucp_mem_map(pair->context, &range, &region));
  void* packed = NULL;
  size_t length = 0;
  MUST(ucp_rkey_pack(pair->context, region, &packed, &length));
  ucp_rkey_h key = NULL;
  MUST(ucp_ep_rkey_unpack(pair->endpoint, packed, &key));
  return key;
}

ucp_request_param_t with_own_request(const struct ucx_pair* pair) {
  ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
  MUST(ucp_context_query(pair->context, &attributes));
  char* memory = calloc(1, attributes.request_size);
  if (memory == NULL) fail("out of memory");
  // UCX's part of a request lies before the address that stands for it.
  return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST,
                               .request = memory + attributes.request_size};
}
