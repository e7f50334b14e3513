// A traffic class reaches rdma_cm as a type of service. The program stands in front of librdmacm to
// see that, since no software device has classes.
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>

#include "support.h"

static uint32_t wanted_class;
static atomic_int type_of_service;

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int rdma_set_option(struct rdma_cm_id* id, int level, int name, void* value, size_t size) {
  if (name == RDMA_OPTION_ID_TOS) type_of_service = *(uint8_t*)value;
  return ((__typeof__(&rdma_set_option))dlsym(RTLD_NEXT, __func__))(id, level, name, value, size);
}

static void ask_for_class(struct fi_info* hints) { hints->tx_attr->tclass = wanted_class; }

static int service_of(enum fi_ep_type type, uint32_t traffic_class) {
  wanted_class = traffic_class;
  const int mr_mode = type == FI_EP_MSG ? FI_MR_LOCAL : 0;
  type_of_service = -1;
  const struct pair pair =
      open_pair(OPTIONS(.type = type, .caps = FI_MSG, .mr_mode = mr_mode, .adjust = ask_for_class));
  if (type != FI_EP_MSG) {  // These call their peer only now.
    type_of_service = -1;
    POST(fi_inject(pair.a->ep, NULL, 0, pair.a->peer));
  }
  return type_of_service;
}

TEST(each_kind_of_endpoint_calls_with_its_code_point) {
  const enum fi_ep_type types[] = {FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM};
  for (size_t i = 0; i < COUNT_OF(types); ++i) {
    assert_int_equal(service_of(types[i], FI_TC_UNSPEC), -1);
    assert_int_equal(service_of(types[i], fi_tc_dscp_set(26)), 26 << 2);
    assert_int_equal(service_of(types[i], FI_TC_BULK_DATA), 10 << 2);
  }
}
