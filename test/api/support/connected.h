// For cases about MSG endpoints, which come in two protocols.
#pragma once

#include <netinet/in.h>

#include "node.h"

static inline void ask_for_direct(struct fi_info* hints) {
  hints->mode |= FI_RX_CQ_DATA;
  hints->ep_attr->protocol = FI_PROTO_RDMA_CM_IB_RC;
}

static inline void ask_for_engine(struct fi_info* hints) {
  hints->ep_attr->protocol = FI_WEFT_PROTO_ENGINE;
}

static inline struct options direct_options(void) {
  return OPTIONS(.type = FI_EP_MSG, .caps = FI_MSG | FI_RMA, .mr_mode = FI_MR_LOCAL,
                 .adjust = ask_for_direct);
}

static inline struct options engine_options(void) {
  return OPTIONS(.type = FI_EP_MSG, .caps = FI_MSG | FI_RMA, .adjust = ask_for_engine);
}

/// Defines a case for each protocol. The body has `options`.
#define MSG_TEST(name)                            \
  static void name(struct options options);       \
  TEST(direct_##name) {                           \
    require_plain_connections();                  \
    name(direct_options());                       \
  }                                               \
  TEST(engine_##name) { name(engine_options()); } \
  static void name(struct options options)

static inline uint16_t port_of(const struct name* name) {
  // The port is at the same place in both families.
  return ntohs(((const struct sockaddr_in*)&name->address)->sin_port);
}

static inline void assert_same_name(struct name a, struct name b) {
  assert_int_equal(a.size, b.size);
  assert_memory_equal(&a.address, &b.address, a.size);
}

static inline size_t connection_data_limit(struct fid* fid) {
  size_t limit = 0;
  size_t size = sizeof limit;
  assert_ok(fi_getopt(fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &limit, &size));
  assert_int_equal(size, sizeof limit);
  return limit;
}
