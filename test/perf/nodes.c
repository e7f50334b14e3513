#include "nodes.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_ext_weft.h>
#include <rdma/fi_tagged.h>
#include <stdlib.h>
#include <string.h>

enum { kLongestName = 128, kConnectTimeoutMs = 60000 };

static const uint64_t kGreetingTag = 0x7fffffff;

struct fi_info* tagged_hints(void) {
  struct fi_info* hints = fi_allocinfo();
  if (hints == NULL) fail("out of memory");
  hints->caps = FI_TAGGED;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;  // Or rxm keeps its locks.
  hints->domain_attr->mr_mode = FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
  hints->tx_attr->msg_order = FI_ORDER_SAS;
  hints->rx_attr->msg_order = FI_ORDER_SAS;
  return hints;
}

struct network open_network(const struct options* options, struct fi_info* hints) {
  struct network network = {.bind_flags = FI_TRANSMIT | FI_RECV};
  const enum fi_threading threading = hints->domain_attr->threading;
  hints->fabric_attr->prov_name = strdup(options->provider);
  // libfabric's shm has no device, and would name its endpoints after the address.
  const char* address = strcmp(options->provider, "shm") == 0 ? NULL : options->address;
  const uint64_t flags = address != NULL ? FI_SOURCE : 0;
  MUST(fi_getinfo(FI_VERSION(1, 17), address, NULL, flags, hints, &network.info));
  fi_freeinfo(hints);

  // libfabric may answer with a layered provider, and then the figure would be someone else's.
  const char* found = network.info->fabric_attr->prov_name;
  if (strcmp(found, options->provider) != 0) fail("asked for %s, got %s", options->provider, found);
  if (network.info->domain_attr->threading != threading) {
    fail("%s doesn't grant %s, so other locks would be measured", found,
         fi_tostr(&threading, FI_TYPE_THREADING));
  }

  MUST(fi_fabric(network.info->fabric_attr, &network.fabric, NULL));
  MUST(fi_domain(network.fabric, network.info, &network.domain, NULL));
  if (network.info->ep_attr->type == FI_EP_RDM) {
    struct fi_av_attr attributes = {.type = network.info->domain_attr->av_type};
    MUST(fi_av_open(network.domain, &attributes, &network.av, NULL));
  }
  return network;
}

static struct node open_node(const struct network* network, struct fi_info* info,
                             struct fid* av_or_eq) {
  struct node node = {.address = FI_ADDR_UNSPEC};
  struct fi_cq_attr attributes = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_NONE};
  if (info->ep_attr->type == FI_EP_MSG) attributes.format = FI_CQ_FORMAT_DATA;
  MUST(fi_cq_open(network->domain, &attributes, &node.cq, NULL));
  MUST(fi_endpoint(network->domain, info, &node.endpoint, NULL));
  MUST(fi_ep_bind(node.endpoint, av_or_eq, 0));
  MUST(fi_ep_bind(node.endpoint, &node.cq->fid, network->bind_flags));
  MUST(fi_enable(node.endpoint));
  return node;
}

struct node open_rdm_node(const struct network* network) {
  struct node node = open_node(network, network->info, &network->av->fid);
  char name[kLongestName];
  size_t length = sizeof name;
  MUST(fi_getname(&node.endpoint->fid, name, &length));
  if (fi_av_insert(network->av, name, 1, &node.address, 0, NULL) != 1) fail("fi_av_insert failed");
  return node;
}

static struct fi_info* await_event(struct fid_eq* eq, uint32_t expected) {
  struct fi_eq_cm_entry entry;
  uint32_t event = 0;
  MUST(fi_eq_sread(eq, &event, &entry, sizeof entry, kConnectTimeoutMs, 0));
  if (event != expected) fail("expected event %u, got %u", expected, event);
  return entry.info;
}

void open_connected_nodes(const struct network* network, struct node* active,
                          struct node* passive) {
  struct fid_eq* eq = NULL;
  struct fi_eq_attr attributes = {.wait_obj = FI_WAIT_UNSPEC};
  MUST(fi_eq_open(network->fabric, &attributes, &eq, NULL));

  struct fid_pep* listener = NULL;
  MUST(fi_passive_ep(network->fabric, network->info, &listener, NULL));
  MUST(fi_pep_bind(listener, &eq->fid, 0));
  MUST(fi_listen(listener));

  // Upstream verbs resolves the route when the endpoint is opened, so it needs the peer by then.
  struct fi_info* outward = fi_dupinfo(network->info);
  if (outward == NULL) fail("out of memory");
  outward->dest_addrlen = kLongestName;
  outward->dest_addr = calloc(1, kLongestName);
  MUST(fi_getname(&listener->fid, outward->dest_addr, &outward->dest_addrlen));
  *active = open_node(network, outward, &eq->fid);
  MUST(fi_connect(active->endpoint, outward->dest_addr, NULL, 0));

  *passive = open_node(network, await_event(eq, FI_CONNREQ), &eq->fid);
  MUST(fi_accept(passive->endpoint, NULL, 0));
  await_event(eq, FI_CONNECTED);
  await_event(eq, FI_CONNECTED);
}

void fail_read(const struct node* node, ssize_t result) {
  if (result != -FI_EAVAIL) fail("fi_cq_read: %s", fi_strerror((int)-result));
  struct fi_cq_err_entry error = {0};
  MUST(fi_cq_readerr(node->cq, &error, 0));
  fail("an operation failed: %s (%s)", fi_strerror(error.err),
       fi_cq_strerror(node->cq, error.prov_errno, error.err_data, NULL, 0));
}

void drive(const struct node* node) {
  struct fi_cq_tagged_entry entry;
  if (read_cq(node, &entry, 1) != 0) fail("a completion that nobody expected");
}

void inject(const struct node* from, const struct node* to, uint64_t tag) {
  ssize_t result = 0;
  while ((result = fi_tinject(from->endpoint, &tag, sizeof tag, to->address, tag)) == -FI_EAGAIN) {
    drive(from);
    drive(to);
  }
  must("fi_tinject", result);
}

/// A count must come from the lane that FI_WEFT_SHM asks for. Other providers have no such option.
static void check_lane(const struct node* sender) {
  const char* setting = getenv("FI_WEFT_SHM");
  struct fi_weft_statistics counts = {0};
  size_t size = sizeof counts;
  if (setting == NULL || fi_getopt(&sender->endpoint->fid, FI_OPT_ENDPOINT, FI_WEFT_OPT_STATISTICS,
                                   &counts, &size) != 0) {
    return;
  }
  if (strcmp(setting, "0") == 0 && counts.shm_sessions != 0) fail("a pair shares memory");
  if (strcmp(setting, "1") == 0 && counts.shm_sessions != counts.sessions) {
    fail("a pair shares no memory; FI_LOG_LEVEL=info says why");
  }
}

void greet(const struct node* from, const struct node* to) {
  inject(from, to, kGreetingTag);
  uint64_t payload = 0;
  struct fi_context2 context;
  MUST(fi_trecv(to->endpoint, &payload, sizeof payload, NULL, FI_ADDR_UNSPEC, kGreetingTag, 0,
                &context));
  struct fi_cq_tagged_entry entry;
  do {
    drive(from);
  } while (read_cq(to, &entry, 1) == 0);
  if (payload != kGreetingTag) fail("a greeting arrived damaged");
  check_lane(from);
}

struct node open_peer_of(const struct network* network, const struct node* hub) {
  const struct node peer = open_rdm_node(network);
  greet(&peer, hub);
  return peer;
}
