// A server and a client on connected (MSG) endpoints. The client asks, and the server answers.
//
//   cc -o msg msg.c -lfabric
//   weft-run ./msg ADDRESS        the server, which prints its port
//   weft-run ./msg ADDRESS PORT   the client
#include <stdbool.h>

#include "example.h"

static struct fi_info* await_event(struct fid_eq* eq, uint32_t expected) {
  struct fi_eq_cm_entry entry;
  uint32_t event = 0;
  const ssize_t result = fi_eq_sread(eq, &event, &entry, sizeof entry, -1, 0);
  if (result == -FI_EAVAIL) {
    struct fi_eq_err_entry error = {0};
    CHECK(fi_eq_readerr(eq, &error, 0));
    check(fi_eq_strerror(eq, error.prov_errno, error.err_data, NULL, 0), -error.err);
  }
  check("fi_eq_sread", result);
  if (event != expected) check("connecting", -FI_ECONNABORTED);
  return entry.info;
}

int main(int argc, char** argv) {
  const bool is_server = argc == 2;

  // Accepting FI_MR_LOCAL (we register our own buffers) lets weft use a bare queue pair.
  struct fi_info* hints = fi_allocinfo();
  hints->ep_attr->type = FI_EP_MSG;
  hints->caps = FI_MSG;
  hints->mode = FI_RX_CQ_DATA;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
  struct fi_info* info = find_weft(hints, argc, argv);

  struct fid_fabric* fabric = NULL;
  struct fid_eq* eq = NULL;
  CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
  CHECK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &eq, NULL));

  // The server's endpoint is made from the connection request.
  struct fid_pep* listener = NULL;
  if (is_server) {
    CHECK(fi_passive_ep(fabric, info, &listener, NULL));
    CHECK(fi_pep_bind(listener, &eq->fid, 0));
    CHECK(fi_listen(listener));
    print_port(&listener->fid);
    fi_freeinfo(info);
    info = await_event(eq, FI_CONNREQ);
  }

  struct fid_domain* domain = NULL;
  struct fid_ep* endpoint = NULL;
  CHECK(fi_domain(fabric, info, &domain, NULL));
  struct fid_cq* cq = open_cq(domain);
  CHECK(fi_endpoint(domain, info, &endpoint, NULL));
  CHECK(fi_ep_bind(endpoint, &eq->fid, 0));
  CHECK(fi_ep_bind(endpoint, &cq->fid, FI_TRANSMIT | FI_RECV));
  CHECK(fi_enable(endpoint));

  struct {
    char in[64], out[64];
  } text = {0};
  struct fid_mr* region = NULL;
  CHECK(fi_mr_reg(domain, &text, sizeof text, FI_SEND | FI_RECV, 0, 0, 0, &region, NULL));

  // Post the receive first: data may follow the connection at once.
  CHECK(fi_recv(endpoint, text.in, sizeof text.in - 1, fi_mr_desc(region), 0, NULL));
  CHECK(is_server ? fi_accept(endpoint, NULL, 0) : fi_connect(endpoint, info->dest_addr, NULL, 0));
  await_event(eq, FI_CONNECTED);

  if (is_server) await_completion(cq);  // The question.
  strcpy(text.out, is_server ? "the threads that cross the warp" : "what is weft?");
  CHECK(fi_send(endpoint, text.out, strlen(text.out), fi_mr_desc(region), 0, NULL));
  await_completion(cq);
  if (!is_server) await_completion(cq);  // The send and the answer end in either order.
  printf("received: %s\n", text.in);

  // The client hangs up, once it has its answer.
  if (is_server) await_event(eq, FI_SHUTDOWN);
  if (!is_server) CHECK(fi_shutdown(endpoint, 0));
  CHECK(fi_close(&endpoint->fid));
  CHECK(fi_close(&region->fid));
  CHECK(fi_close(&cq->fid));
  CHECK(fi_close(&domain->fid));
  if (is_server) CHECK(fi_close(&listener->fid));
  CHECK(fi_close(&eq->fid));
  CHECK(fi_close(&fabric->fid));
  fi_freeinfo(info);
  return 0;
}
