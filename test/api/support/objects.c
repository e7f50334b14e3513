#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "../support.h"

static void close_handle(void* place) {
  struct fid* fid = *(struct fid**)place;
  if (fid) assert_ok(fi_close(fid));
}

void* closed_at_end(void) {
  void* place = blank(sizeof(struct fid*));
  defer(close_handle, place);
  return place;
}

struct fid_eq** extra_eq(struct node* node, struct fi_eq_attr attr) {
  struct fid_eq** eq = closed_at_end();
  assert_ok(fi_eq_open(node->fabric, &attr, eq, NULL));
  return eq;
}

struct fid_cntr** extra_counter(struct node* node, enum fi_wait_obj wait) {
  struct fid_cntr** counter = closed_at_end();
  assert_ok(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = wait}, counter, NULL));
  return counter;
}

struct fid_av** extra_av(struct node* node, struct fi_av_attr* attr) {
  struct fid_av** av = closed_at_end();
  assert_ok(fi_av_open(node->domain, attr, av, NULL));
  return av;
}

struct fid_domain* domain_of_version(struct node* node, uint32_t version) {
  struct fi_fabric_attr attr = *node->info->fabric_attr;
  attr.api_version = version;
  struct fid_fabric** fabric = closed_at_end();
  assert_ok(fi_fabric(&attr, fabric, NULL));
  struct fid_domain** domain = closed_at_end();
  assert_ok(fi_domain(*fabric, node->info, domain, NULL));
  return *domain;
}

struct sockaddr_in example_address(uint32_t host, uint16_t port) {
  return (struct sockaddr_in){
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(0xc0000200 + host)}};
}

int wait_descriptor(struct fid* fid) {
  int descriptor = -1;
  assert_ok(fi_control(fid, FI_GETWAIT, &descriptor));
  return descriptor;
}

bool is_readable(int descriptor) {
  return poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, 0) == 1;
}

void prepare_to_sleep(struct node* node, struct fid* fid) {
  POST(fi_trywait(node->fabric, &fid, 1));
}

struct worker {
  long (*body)(void*);
  void* argument;
  pthread_t thread;
  atomic_int id;
  atomic_bool finished;
  long result;
};

static void* run_worker(void* argument) {
  struct worker* worker = argument;
  worker->id = gettid();
  worker->result = worker->body(worker->argument);
  worker->finished = true;
  return NULL;
}

struct worker* start_worker(long (*body)(void*), void* argument) {
  struct worker* worker = blank(sizeof *worker);
  worker->body = body;
  worker->argument = argument;
  assert_ok(pthread_create(&worker->thread, NULL, run_worker, worker));
  AWAIT(worker->id != 0);
  return worker;
}

/// What follows `field` on its line of the thread's status, until the next call.
static const char* status_of(const struct worker* worker, const char* field) {
  static char line[256];
  (void)snprintf(line, sizeof line, "/proc/self/task/%d/status", worker->id);
  FILE* status = fopen(line, "r");
  if (!status) FAIL("the thread has returned, with %ld", worker->result);
  bool found = false;
  while (!found && fgets(line, sizeof line, status)) found = strstr(line, field) == line;
  (void)fclose(status);
  if (!found) FAIL("the thread's status has no %s", field);
  return line + strlen(field);
}

void await_sleep(const struct worker* worker) { AWAIT(*status_of(worker, "State:\t") == 'S'); }

bool has_finished(const struct worker* worker) { return worker->finished; }

long sleeps_of(const struct worker* worker) {
  return strtol(status_of(worker, "voluntary_ctxt_switches:"), NULL, 10);
}

pthread_t thread_of(const struct worker* worker) { return worker->thread; }

long join_worker(struct worker* worker) {
  AWAIT(worker->finished);
  assert_ok(pthread_join(worker->thread, NULL));
  return worker->result;
}
