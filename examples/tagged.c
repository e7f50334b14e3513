// Tagged messages between two RDM endpoints: no connecting, and no buffer to register. The client
// sends two messages, and the server picks them by tag, in the other order.
//
//   cc -o tagged tagged.c -lfabric
//   weft-run ./tagged ADDRESS        the server, which prints its port
//   weft-run ./tagged ADDRESS PORT   the client
#include <rdma/fi_tagged.h>

#include "example.h"

enum { kNameTag = 1, kNumbersTag, kSumTag, kNumbers = 100000 };

static struct fid_av* av;
static struct fid_cq* cq;
static struct fid_ep* endpoint;
static uint64_t numbers[kNumbers];

static fi_addr_t insert(const void* name) {
  fi_addr_t peer = FI_ADDR_UNSPEC;
  if (fi_av_insert(av, name, 1, &peer, 0, NULL) != 1) check("fi_av_insert", -FI_EINVAL);
  return peer;
}

static void start_send(fi_addr_t peer, uint64_t tag, const void* data, size_t size) {
  ssize_t result = 0;
  do {  // Each try also makes progress.
    result = fi_tsend(endpoint, data, size, NULL, peer, tag, NULL);
  } while (result == -FI_EAGAIN);
  check("fi_tsend", result);
}

static void start_receive(uint64_t tag, void* data, size_t size) {
  CHECK(fi_trecv(endpoint, data, size, NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
}

static void serve(void) {
  print_port(&endpoint->fid);
  struct sockaddr_in6 client;
  start_receive(kNameTag, &client, sizeof client);
  await_completion(cq);
  start_receive(kNumbersTag, numbers, sizeof numbers);
  await_completion(cq);

  uint64_t sum = 0;
  for (size_t i = 0; i < kNumbers; ++i) sum += numbers[i];
  start_send(insert(&client), kSumTag, &sum, sizeof sum);
  await_completion(cq);
}

static void ask(fi_addr_t server) {
  struct sockaddr_in6 name;
  size_t length = sizeof name;
  CHECK(fi_getname(&endpoint->fid, &name, &length));
  for (size_t i = 0; i < kNumbers; ++i) numbers[i] = i + 1;

  uint64_t sum = 0;
  start_receive(kSumTag, &sum, sizeof sum);
  start_send(server, kNumbersTag, numbers, sizeof numbers);
  start_send(server, kNameTag, &name, length);
  for (int i = 0; i < 3; ++i) await_completion(cq);
  printf("the sum of 1 to %d is %llu\n", kNumbers, (unsigned long long)sum);
}

int main(int argc, char** argv) {
  struct fi_info* hints = fi_allocinfo();
  hints->ep_attr->type = FI_EP_RDM;
  hints->caps = FI_TAGGED;
  struct fi_info* info = find_weft(hints, argc, argv);

  struct fid_fabric* fabric = NULL;
  struct fid_domain* domain = NULL;
  CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
  CHECK(fi_domain(fabric, info, &domain, NULL));
  CHECK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
  cq = open_cq(domain);
  CHECK(fi_endpoint(domain, info, &endpoint, NULL));
  CHECK(fi_ep_bind(endpoint, &av->fid, 0));
  CHECK(fi_ep_bind(endpoint, &cq->fid, FI_TRANSMIT | FI_RECV));
  CHECK(fi_enable(endpoint));

  if (argc == 2) {
    serve();
  } else {
    ask(insert(info->dest_addr));
  }

  // Closing the endpoint first delivers whatever it has reported as sent.
  CHECK(fi_close(&endpoint->fid));
  CHECK(fi_close(&cq->fid));
  CHECK(fi_close(&av->fid));
  CHECK(fi_close(&domain->fid));
  CHECK(fi_close(&fabric->fid));
  fi_freeinfo(info);
  return 0;
}
