#include "device.h"

#include <infiniband/verbs.h>
#include <stdint.h>

#include "harness.h"

static struct ibv_context* open_device(void) {
  struct ibv_device** devices = ibv_get_device_list(NULL);
  struct ibv_context* context = devices && devices[0] ? ibv_open_device(devices[0]) : NULL;
  if (devices) ibv_free_device_list(devices);
  if (!context) FAIL("no RDMA device can be opened");
  return context;
}

bool on_iwarp(void) {
  struct ibv_context* context = open_device();
  const bool is_iwarp = context->device->transport_type == IBV_TRANSPORT_IWARP;
  ibv_close_device(context);
  return is_iwarp;
}

static struct ibv_device_attr attributes(void) {
  struct ibv_context* context = open_device();
  struct ibv_device_attr attr;
  assert_ok(ibv_query_device(context, &attr));
  ibv_close_device(context);
  return attr;
}

static bool on_broadcom(void) { return attributes().vendor_id == 0x14e4; }

bool links_own_their_receives(void) {
  return on_iwarp() || on_broadcom() || attributes().max_srq == 0;
}

size_t endpoint_limit(void) {
  return links_own_their_receives() ? SIZE_MAX : (size_t)attributes().max_srq;
}

void require_unsignalled_requests(void) {
  if (on_broadcom()) skip_because("on Broadcom a plain endpoint signals every request");
}

bool has_inline_data(void) {
  struct ibv_context* context = open_device();
  struct ibv_pd* pd = ibv_alloc_pd(context);
  struct ibv_cq* cq = ibv_create_cq(context, 2, NULL, NULL, 0);
  struct ibv_qp_init_attr attr = {
      .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 32}, .qp_type = IBV_QPT_RC};
  struct ibv_qp* qp = pd && cq ? ibv_create_qp(pd, &attr) : NULL;
  if (!qp) FAIL("the device makes no queue pair");
  ibv_destroy_qp(qp);
  ibv_destroy_cq(cq);
  ibv_dealloc_pd(pd);
  ibv_close_device(context);
  return attr.cap.max_inline_data != 0;
}

void require_datagrams(void) {
  if (on_iwarp()) skip_because("iWARP has no datagrams");
}

void require_plain_connections(void) {
  if (on_iwarp()) skip_because("on iWARP every MSG endpoint is on the engine");
}

void require_device_retries(void) {
  if (on_iwarp()) skip_because("on iWARP no frame is sent before the peer has a buffer for it");
}
