// Each call that weft makes to verbs, rdma_cm or the allocator fails in turn, from fi_getinfo to
// the last fi_close. Every step must then work or give an error, every operation that was accepted
// must end once, and nothing may leak.
#include "../support/faults.h"
#include "../support/traffic.h"
#include "allocations.h"

enum { kRemoteSize = 40000, kOperationLimit = 16 };

/// The support library's nodes treat any error as the test's failure, so these are opened by hand.
struct end {
  struct node node;
  struct fid_mr* mr;
  struct name name;
};

struct operation {
  struct fid_ep* ep;  ///< Null unless it was accepted.
  bool ended;
  int err;
  char bytes[kRemoteSize];
};

struct run {
  struct end ends[2];
  struct operation operations[kOperationLimit];
  size_t operation_count;
  uint64_t remote[kRemoteSize / sizeof(uint64_t)];
};

#define TRY(call)                 \
  do {                            \
    if ((call) < 0) return false; \
  } while (0)

static bool open_domain(struct node* node, enum fi_ep_type type) {
  struct fi_info* hints = make_hints(OPTIONS(.type = type, .caps = FI_TAGGED | FI_RMA | FI_ATOMIC));
  const int found =
      fi_getinfo(FI_VERSION(1, 17), getenv("WEFT_ADDRESS"), NULL, FI_SOURCE, hints, &node->info);
  fi_freeinfo(hints);
  TRY(found);
  TRY(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
  TRY(fi_eq_open(node->fabric, &(struct fi_eq_attr){0}, &node->eq, NULL));
  TRY(fi_domain(node->fabric, node->info, &node->domain, NULL));
  struct fi_cq_attr attr = {.size = 1, .format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD};
  TRY(fi_cq_open(node->domain, &attr, &node->tx_cq, NULL));
  if (type == FI_EP_RDM) TRY(fi_av_open(node->domain, &(struct fi_av_attr){0}, &node->av, NULL));
  return true;
}

static bool enable(struct end* end, struct fi_info* info) {
  struct node* node = &end->node;
  TRY(fi_endpoint(node->domain, info, &node->ep, NULL));
  TRY(fi_ep_bind(node->ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV));
  TRY(fi_ep_bind(node->ep, &node->eq->fid, 0));
  if (node->av) TRY(fi_ep_bind(node->ep, &node->av->fid, 0));
  TRY(fi_enable(node->ep));
  end->name.size = sizeof end->name.address;
  TRY(fi_getname(&node->ep->fid, &end->name.address, &end->name.size));
  return true;
}

static bool introduce(struct end* ends) {
  for (int i = 0; i < 2; ++i) {
    if (!enable(&ends[i], ends[i].node.info)) return false;
  }
  for (int i = 0; i < 2; ++i) {
    struct node* node = &ends[i].node;
    if (fi_av_insert(node->av, &ends[1 - i].name.address, 1, &node->peer, 0, NULL) != 1) {
      return false;
    }
  }
  return true;
}

static bool connect_ends(struct end* ends) {
  struct node* caller = &ends[0].node;
  struct node* listener = &ends[1].node;
  TRY(fi_passive_ep(listener->fabric, listener->info, &listener->pep, NULL));
  TRY(fi_pep_bind(listener->pep, &listener->eq->fid, 0));
  TRY(fi_listen(listener->pep));
  const struct name name = name_of(listener);
  if (!enable(&ends[0], caller->info)) return false;
  TRY(fi_connect(caller->ep, &name.address, NULL, 0));

  struct event event;
  AWAIT(poll_event(listener->eq, &event) || poll_event(caller->eq, &event));
  if (event.err || !enable(&ends[1], event.info)) return false;
  TRY(fi_accept(listener->ep, NULL, 0));
  return next_event(caller->eq).type == FI_CONNECTED &&
         next_event(listener->eq).type == FI_CONNECTED;
}

static void collect(struct run* run) {
  for (int i = 0; i < 2; ++i) {
    for (struct completion completion; poll_completion(run->ends[i].node.tx_cq, &completion);) {
      struct operation* operation = completion.context;
      if (!operation) continue;  // The CQ itself had no memory.
      assert_non_null(operation->ep);
      assert_false(operation->ended);
      operation->ended = true;
      operation->err = completion.err;
    }
  }
}

static struct operation* next_operation(struct run* run) {
  assert_true(run->operation_count < kOperationLimit);
  return &run->operations[run->operation_count++];
}

static bool succeeds(struct run* run, const struct operation* operation) {
  AWAIT((collect(run), !operation->ep || operation->ended));
  return operation->ep && operation->err == 0;
}

#define START(operation, endpoint, call) ((operation)->ep = RETRY(call) == 0 ? (endpoint) : NULL)

static bool pass(struct run* run, size_t size, bool early) {
  struct node* from = &run->ends[0].node;
  struct fid_ep* to = run->ends[1].node.ep;
  struct operation* send = next_operation(run);
  struct operation* receive = next_operation(run);
  const uint64_t tag = run->operation_count;
  fill_pattern(send->bytes, size, tag);
  const struct iovec part = {send->bytes, size};
  const struct fi_msg_tagged request = {&part, NULL, 1, from->peer, tag, 0, send};
  START(send, from->ep, fi_tsendmsg(from->ep, &request, FI_DELIVERY_COMPLETE));
  if (early) succeeds(run, send);
  START(receive, to, fi_trecv(to, receive->bytes, size, NULL, FI_ADDR_UNSPEC, tag, 0, receive));
  if (!receive->ep) fi_cancel(&from->ep->fid, send);
  const bool sent = succeeds(run, send);
  if (!sent) fi_cancel(&to->fid, receive);
  if (!succeeds(run, receive)) {
    if (sent && receive->ep && size <= kSegmentedSize) FAIL("a delivered message was lost");
    return false;
  }
  assert_pattern(receive->bytes, size, tag);
  return sent;
}

static bool access_memory(struct run* run) {
  struct node* from = &run->ends[0].node;
  struct end* target = &run->ends[1];
  TRY(fi_mr_reg(target->node.domain, run->remote, kRemoteSize, FI_REMOTE_READ | FI_REMOTE_WRITE, 0,
                0, 0, &target->mr, NULL));
  const struct region region = {.address = (uintptr_t)run->remote, .key = fi_mr_key(target->mr)};
  const uint64_t one = 1;
  struct operation* add = next_operation(run);
  START(add, from->ep, fetch_and_add(from, &one, (uint64_t*)add->bytes, &region, add));
  if (!succeeds(run, add)) return false;
  assert_int_equal(run->remote[0], 1);

  struct operation* write = next_operation(run);
  fill_pattern(write->bytes, kRemoteSize, 1);
  START(write, from->ep,
        write_with(from, write->bytes, kRemoteSize, &region, write, FI_DELIVERY_COMPLETE));
  if (!succeeds(run, write)) return false;
  struct operation* read = next_operation(run);
  START(read, from->ep, read_with(from, read->bytes, kRemoteSize, &region, read, 0));
  if (!succeeds(run, read)) return false;
  assert_pattern(read->bytes, kRemoteSize, 1);
  return true;
}

static void close_ends(void* argument) {
  struct run* run = argument;
  for (int i = 0; i < 2; ++i) {
    CLOSE(run->ends[i].mr);
    close_node(&run->ends[i].node);
  }
}

/// softnic counts each end of a link that it breaks as a fault, like a call that it fails.
static uint64_t ends_broken;

static void break_links(void) {
  enum { kEnds = 2 };
  const uint64_t before = device_counters().faults;
  assert_ok(softnic_find()->set("break", "now"));
  ends_broken = device_counters().faults - before;
  if (ends_broken > kEnds) ends_broken = kEnds;
}

/// True if everything worked.
static bool run_scenario(enum fi_ep_type type) {
  struct run* run = blank(sizeof *run);
  defer(close_ends, run);
  struct end* ends = run->ends;
  ends_broken = 0;
  bool worked = open_domain(&ends[0].node, type) && open_domain(&ends[1].node, type) &&
                (type == FI_EP_RDM ? introduce(ends) : connect_ends(ends)) &&
                pass(run, kInlineSize, true) && pass(run, kSegmentedSize, true) &&
                pass(run, kRemoteSize, false) && access_memory(run);
  if (worked) {
    break_links();
    worked = pass(run, kBufferedSize, false);
  }
  close_ends(run);
  return worked;
}

static void prepare(enum fi_ep_type type) {
  require_softnic();
  watch_allocations();
  // So that nothing that waits for a timeout takes long. It outlasts clean_up().
  setenv("FI_WEFT_PEER_TIMEOUT", "500ms", 1);
  setenv("FI_WEFT_RECEIVE_QUEUE", "16", 1);
  AWAIT(run_scenario(type));  // Also starts what a process keeps for good.
  clean_up();
}

static void run_and_check_for_leaks(enum fi_ep_type type) {
  const size_t descriptors = open_descriptors();
  run_scenario(type);
  assert_int_equal(device_counters().registered_bytes, 0);
  assert_int_equal(device_counters().queue_pairs, 0);
  assert_int_equal(open_descriptors(), descriptors);
}

ENGINE_TEST(any_one_verbs_call_may_fail) {
  static const char* const kCalls[] = {"rdma_get_devices",   "rdma_create_event_channel",
                                       "rdma_create_id",     "rdma_bind_addr",
                                       "rdma_listen",        "rdma_resolve_addr",
                                       "rdma_resolve_route", "rdma_set_option",
                                       "rdma_create_qp",     "rdma_connect",
                                       "rdma_accept",        "rdma_disconnect",
                                       "rdma_get_cm_event",  "ibv_query_device",
                                       "ibv_query_port",     "ibv_query_gid",
                                       "ibv_alloc_pd",       "ibv_create_comp_channel",
                                       "ibv_create_cq",      "ibv_create_srq",
                                       "ibv_create_qp",      "ibv_modify_qp",
                                       "ibv_reg_mr",         "ibv_post_send",
                                       "ibv_post_srq_recv",  "ibv_req_notify_cq",
                                       "ibv_poll_cq"};
  enum { kPollsSwept = 30 };  // How often it polls depends on timing, and has no end.
  prepare(type);
  for (size_t i = 0; i < COUNT_OF(kCalls); ++i) {
    int call = 0;
    for (bool struck = true; struck && (call < kPollsSwept || i + 1 < COUNT_OF(kCalls));) {
      if (getenv("FI_LOG_LEVEL")) print_message("%s:%d\n", kCalls[i], call + 1);
      set_fault("fail", "%s:%d", kCalls[i], ++call);
      run_and_check_for_leaks(type);
      struck = device_counters().faults > ends_broken;
      clean_up();
    }
    print_message("%s: %d calls\n", kCalls[i], call - 1);
  }
}

ENGINE_TEST(any_one_allocation_may_fail) {
  prepare(type);
  int64_t number = 0;
  do {
    if (getenv("FI_LOG_LEVEL")) print_message("allocation %d\n", (int)number + 1);
    fail_allocation(++number);
    run_and_check_for_leaks(type);
    clean_up();
  } while (allocation_has_failed());
  fail_allocation(0);
  print_message("%d allocations\n", (int)number - 1);
  assert_true(number > 20);
}
