// What both examples need: giving up with a reason, finding weft, and waiting for a completion.
#pragma once

#include <netinet/in.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// libfabric's calls fail with a negative error code.
#define CHECK(call) check(#call, (call))

static inline void check(const char* what, ssize_t result) {
  if (result >= 0) return;
  fprintf(stderr, "%s: %s\n", what, fi_strerror((int)-result));
  exit(1);
}

// A server is given only its own address, and takes any port. A client is given the server's port
// too. Frees the hints.
static inline struct fi_info* find_weft(struct fi_info* hints, int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    fprintf(stderr, "Server: %s ADDRESS\nClient: %s ADDRESS PORT\n", argv[0], argv[0]);
    exit(2);
  }
  hints->fabric_attr->prov_name = strdup("weft");
  const char* port = argc == 3 ? argv[2] : NULL;
  struct fi_info* info = NULL;
  check("fi_getinfo failed, and weft-info may say why",
        fi_getinfo(FI_VERSION(1, 17), argv[1], port, port ? 0 : FI_SOURCE, hints, &info));
  fi_freeinfo(hints);
  return info;
}

// weft's addresses are socket addresses. IPv4 and IPv6 have the port in the same place.
static inline void print_port(struct fid* listener) {
  struct sockaddr_in6 name;
  size_t length = sizeof name;
  CHECK(fi_getname(listener, &name, &length));
  printf("listening on port %u\n", ntohs(name.sin6_port));
  fflush(stdout);
}

static inline struct fid_cq* open_cq(struct fid_domain* domain) {
  struct fi_cq_attr attributes = {.format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_UNSPEC};
  struct fid_cq* cq = NULL;
  CHECK(fi_cq_open(domain, &attributes, &cq, NULL));
  return cq;
}

// Sleeps until an operation ends.
static inline void await_completion(struct fid_cq* cq) {
  struct fi_cq_msg_entry entry;
  const ssize_t result = fi_cq_sread(cq, &entry, 1, NULL, -1);
  if (result == -FI_EAVAIL) {
    struct fi_cq_err_entry error = {0};
    CHECK(fi_cq_readerr(cq, &error, 0));
    check(fi_cq_strerror(cq, error.prov_errno, error.err_data, NULL, 0), -error.err);
  }
  check("fi_cq_sread", result);
}
