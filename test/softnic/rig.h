/* What the device's tests share: two connected queue pairs in one process, and ways to wait. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>

#include "../../util/softnic/softnic.h"

enum {
  BUFFER_SIZE = 1 << 20,
  DEPTH = 16,
  INLINE_SIZE = 64,
  SGES = 4,
  HEADER = sizeof(struct ibv_grh), /* Comes before each datagram. */
  ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
               IBV_ACCESS_REMOTE_ATOMIC,
  /* The reasons that RDMA_CM_EVENT_REJECTED gives. */
  NO_LISTENER = 8,
  CONSUMER_REJECT = 28,
};

struct end {
  struct rdma_event_channel* events;
  struct rdma_cm_id* id;
  struct ibv_comp_channel* channel;
  struct ibv_cq* cq; /* For both directions. */
  struct ibv_srq* srq;
  struct ibv_mr* mr;
  uint8_t* buffer;
  struct ibv_qp_cap cap;
  struct ibv_ah* ah; /* For datagrams: with `remote_qp`, where sends go. */
  uint32_t remote_qp;
};

/* Set any options, then call connect_rig() or take the steps one by one. */
struct rig {
  enum rdma_port_space port_space;
  struct sockaddr_storage address; /* The device's; once listening, with the port. */
  struct sockaddr_storage source;  /* Where `a` calls from; unset leaves it to rdma_cm. */
  struct rdma_conn_param parameters;
  uint8_t ack_timeout;   /* For a's queue pair; 0 leaves it to rdma_cm. */
  struct ibv_qp_cap cap; /* What each queue pair asks for. */
  int cq_size;
  bool shared_receives;

  struct ibv_context* context;
  struct ibv_pd* pd;
  struct rdma_cm_id* listener; /* On b's channel. */
  struct end a;                /* Connects. */
  struct end b;                /* Accepts. */
};

/* A copy of an rdma_cm event that has been acknowledged. */
struct event {
  struct rdma_cm_event cm;
  uint8_t data[256];
  size_t size;
};

struct rig* open_rig_at(const char* address);
int open_rig(void** state);
int open_connected_rig(void** state);
int close_rig(void** state);
#define TEST(name) cmocka_unit_test_setup_teardown(name, open_rig, close_rig)
#define CONNECTED_TEST(name) cmocka_unit_test_setup_teardown(name, open_connected_rig, close_rig)

/* Runs the cases that match the first argument, or all. */
#define RUN_TESTS(tests, argc, argv) \
  (cmocka_set_test_filter((argc) > 1 ? (argv)[1] : "*"), cmocka_run_group_tests(tests, NULL, NULL))

/* Skips the test on any other device, which `reason` explains. */
const struct softnic_controls* need_softnic(const char* reason);
void set_fault(const char* name, const char* value);
struct softnic_counters counters(void);

struct sockaddr_storage parse_address(const char* text);
void start_listening(struct rig* rig);
void equip(struct rig* rig, struct end* end);
/* Gives `a` an id, a route to rig->address and a queue pair. */
void find_route(struct rig* rig);
/* Gives `b` the id of the next request, and a queue pair. */
struct event take_request(struct rig* rig);
void connect_rig(struct rig* rig);
/* Gives the end a datagram queue pair that is in the group and sends to it. */
struct sockaddr_storage join_group(struct rig* rig, struct end* end, const char* address);
void drop_id(struct end* end);

double seconds(void);
bool readable(int fd);
void await_readable(int fd);
struct event expect_event(struct rdma_event_channel* events, enum rdma_cm_event_type type);
/* Passes over other asynchronous events. */
struct ibv_async_event expect_async(struct ibv_context* context, enum ibv_event_type type);
struct ibv_wc next_completion(struct ibv_cq* cq);
struct ibv_wc expect(struct end* end, uint64_t id, enum ibv_wc_status status);
void expect_nothing(struct end* end);
/* An empty RDMA write and its completion: by then the device has had its chance to do the rest. */
void round_trip(struct end* from);

struct ibv_sge slice(const struct end* end, size_t offset, uint32_t length);
/* A signalled request. A one-sided one aims at the start of `to`'s buffer. */
struct ibv_send_wr request(enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge* sge,
                           const struct end* to);
int try_post(struct end* from, struct ibv_send_wr wr);
void post(struct end* from, struct ibv_send_wr wr);
void post_send(struct end* from, uint64_t id, uint32_t length);
/* Sets byte `id` of b's buffer to 1, by an RDMA write from a with that id. */
void post_write(struct rig* rig, uint64_t id);
/* Reads the start of b's buffer to the end of a's. */
void post_read(struct rig* rig, uint64_t id, uint32_t length);
int try_receive(struct end* end, uint64_t id, struct ibv_sge* sges, int count);
void post_receive(struct end* end, uint64_t id, size_t offset, uint32_t length);

struct ibv_qp_attr attributes_of(struct ibv_qp* qp);
enum ibv_qp_state state_of(struct ibv_qp* qp);
void await_state(struct ibv_qp* qp, enum ibv_qp_state state);
int move_to(struct ibv_qp* qp, enum ibv_qp_state state);
void fill(uint8_t* bytes, size_t size, unsigned seed);
void assert_filled(const uint8_t* bytes, size_t size, unsigned seed);
void assert_zero(const uint8_t* bytes, size_t size);

#define assert_ok(call) assert_int_equal((call), 0)
/* For calls that return -1 or NULL. */
#define assert_fails(failed, error) \
  do {                              \
    assert_true(failed);            \
    assert_int_equal(errno, error); \
  } while (0)
