#include "scenarios.h"

#include <arpa/inet.h>
#include <rdma/fi_trigger.h>
#include <unistd.h>

#include "../support/connected.h"
#include "../support/faults.h"
#include "../support/traffic.h"

enum { kRemoteSize = 40000, kOperationLimit = 16 };

/// The support library's nodes treat any error as the test's failure, so these are opened by hand.
struct end {
  struct node node;
  struct fid_mr* mr;
  struct fid_mc* group;
  struct fid_ep* contexts[2];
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

uint64_t ends_broken;

#define TRY(call)                 \
  do {                            \
    if ((call) < 0) return false; \
  } while (0)

static bool open_domain(struct node* node, struct options options) {
  struct fi_info* hints = make_hints(options);
  const int found =
      fi_getinfo(FI_VERSION(1, 17), getenv("WEFT_ADDRESS"), NULL, FI_SOURCE, hints, &node->info);
  fi_freeinfo(hints);
  TRY(found);
  TRY(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
  TRY(fi_eq_open(node->fabric, &(struct fi_eq_attr){0}, &node->eq, NULL));
  TRY(fi_domain(node->fabric, node->info, &node->domain, NULL));
  struct fi_cq_attr attr = {.size = 1, .format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_FD};
  TRY(fi_cq_open(node->domain, &attr, &node->tx_cq, NULL));
  if (options.type != FI_EP_MSG) {
    TRY(fi_av_open(node->domain, &(struct fi_av_attr){.rx_ctx_bits = 1}, &node->av, NULL));
  }
  if (options.counters) {
    TRY(fi_cntr_open(node->domain, &(struct fi_cntr_attr){0}, &node->counters.send, NULL));
    TRY(fi_cntr_open(node->domain, &(struct fi_cntr_attr){0}, &node->counters.read, NULL));
  }
  return true;
}

static bool enable(struct end* end, struct fi_info* info) {
  struct node* node = &end->node;
  TRY(fi_endpoint(node->domain, info, &node->ep, NULL));
  TRY(fi_ep_bind(node->ep, &node->tx_cq->fid, FI_TRANSMIT | FI_RECV));
  TRY(fi_ep_bind(node->ep, &node->eq->fid, 0));
  if (node->av) TRY(fi_ep_bind(node->ep, &node->av->fid, 0));
  if (node->counters.send) TRY(fi_ep_bind(node->ep, &node->counters.send->fid, FI_SEND));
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
    CLOSE(run->ends[i].group);
    CLOSE(run->ends[i].contexts[0]);
    CLOSE(run->ends[i].contexts[1]);
    CLOSE(run->ends[i].node.ep);
    CLOSE(run->ends[i].mr);
    close_node(&run->ends[i].node);
  }
}

static bool run_between_two(struct options options, bool (*body)(struct run*)) {
  struct run* run = blank(sizeof *run);
  defer(close_ends, run);
  struct end* ends = run->ends;
  ends_broken = 0;
  const bool worked = open_domain(&ends[0].node, options) && open_domain(&ends[1].node, options) &&
                      (options.type == FI_EP_MSG ? connect_ends(ends) : introduce(ends)) &&
                      body(run);
  close_ends(run);
  return worked;
}

// ---- The engine

static void break_links(void) {
  enum { kEnds = 2 };
  const uint64_t before = device_counters().faults;
  assert_ok(softnic_find()->set("break", "now"));
  ends_broken = device_counters().faults - before;
  if (ends_broken > kEnds) ends_broken = kEnds;
}

static bool use_every_protocol(struct run* run) {
  if (!pass(run, kInlineSize, true) || !pass(run, kSegmentedSize, true) ||
      !pass(run, kRemoteSize, false) || !access_memory(run)) {
    return false;
  }
  break_links();
  return pass(run, kBufferedSize, false);
}

static const uint64_t kEngineCaps = FI_TAGGED | FI_RMA | FI_ATOMIC;

bool rdm_scenario(void) {
  return run_between_two(OPTIONS(.caps = kEngineCaps), use_every_protocol);
}

bool engine_msg_scenario(void) {
  return run_between_two(OPTIONS(.type = FI_EP_MSG, .caps = kEngineCaps), use_every_protocol);
}

// ---- Untagged messages

/// The receive is left to the close if the send fails, or if a datagram is dropped.
static bool pass_untagged(struct run* run, fi_addr_t destination, uint64_t flags) {
  enum { kSize = 1000 };
  struct end* from = &run->ends[0];
  struct end* to = &run->ends[1];
  struct operation* send = next_operation(run);
  struct operation* receive = next_operation(run);
  fill_pattern(send->bytes, kSize, 1);
  START(receive, to->node.ep,
        fi_recv(to->node.ep, receive->bytes, kSize, fi_mr_desc(to->mr), FI_ADDR_UNSPEC, receive));
  collect(run);
  if (!receive->ep || receive->ended) return false;  // A send would wait for another receive.
  const struct iovec part = {send->bytes, kSize};
  void* descriptor = fi_mr_desc(from->mr);
  const struct fi_msg request = {&part, &descriptor, 1, destination, send};
  START(send, from->node.ep, fi_sendmsg(from->node.ep, &request, flags));
  if (!succeeds(run, send)) return false;
  if (to->node.info->ep_attr->type == FI_EP_DGRAM) {
    for (const int64_t end = now_ms() + 200; !receive->ended; collect(run)) {
      if (now_ms() > end) return false;
    }
  }
  if (!succeeds(run, receive)) return false;
  assert_pattern(receive->bytes, kSize, 1);
  return true;
}

static bool register_and_pass(struct run* run) {
  for (struct end* end = run->ends; end < run->ends + 2; ++end) {
    TRY(fi_mr_reg(end->node.domain, run->operations, 4 * sizeof *run->operations, FI_SEND | FI_RECV,
                  0, 0, 0, &end->mr, NULL));
  }
  return pass_untagged(run, run->ends[0].node.peer, 0);
}

bool direct_scenario(void) { return run_between_two(direct_options(), register_and_pass); }

static bool pass_and_multicast(struct run* run) {
  if (!register_and_pass(run)) return false;
  const struct sockaddr_in group = {.sin_family = AF_INET,
                                    .sin_addr.s_addr = htonl(0xef800000 | (uint32_t)getpid())};
  for (struct end* end = run->ends; end < run->ends + 2; ++end) {
    TRY(fi_join(end->node.ep, &group, 0, &end->group, NULL));
    if (next_event(end->node.eq).err) return false;
  }
  return pass_untagged(run, fi_mc_addr(run->ends[0].group), FI_MULTICAST);
}

bool datagram_scenario(void) {
  return run_between_two(OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG | FI_MULTICAST),
                         pass_and_multicast);
}

// ---- Counters, deferred work and contexts

static bool defer_a_send(struct run* run) {
  struct node* node = &run->ends[0].node;
  struct operation* send = next_operation(run);
  struct fi_op_tagged* request = blank(sizeof *request);
  *request = (struct fi_op_tagged){node->ep, {.addr = node->peer, .context = send}, FI_COMPLETION};
  struct fi_deferred_work* work = blank(sizeof *work);
  *work = (struct fi_deferred_work){.threshold = 1,
                                    .triggering_cntr = node->counters.read,
                                    .completion_cntr = node->counters.read,
                                    .op_type = FI_OP_TSEND,
                                    .op.tagged = request};
  START(send, node->ep, fi_control(&node->domain->fid, FI_QUEUE_WORK, work));
  assert_ok(fi_cntr_add(node->counters.read, 1));
  if (!succeeds(run, send)) return false;
  assert_int_equal(fi_cntr_read(node->counters.send), 1);
  return true;
}

/// The second end becomes a scalable endpoint, and sends to itself.
static bool use_contexts(struct run* run) {
  struct end* end = &run->ends[1];
  struct node* node = &end->node;
  CLOSE(node->ep);
  TRY(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
  TRY(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));
  TRY(fi_tx_context(node->ep, 0, NULL, &end->contexts[0], NULL));
  TRY(fi_rx_context(node->ep, 0, NULL, &end->contexts[1], NULL));
  for (int i = 0; i < 2; ++i) {
    TRY(fi_ep_bind(end->contexts[i], &node->tx_cq->fid, i == 0 ? FI_TRANSMIT : FI_RECV));
    TRY(fi_enable(end->contexts[i]));
  }
  TRY(fi_enable(node->ep));
  TRY(fi_getname(&node->ep->fid, &end->name.address, &end->name.size));
  if (fi_av_insert(node->av, &end->name.address, 1, &node->peer, 0, NULL) != 1) return false;
  struct operation* send = next_operation(run);
  START(send, end->contexts[0], fi_tsend(end->contexts[0], NULL, 0, NULL, node->peer, 0, send));
  return succeeds(run, send);
}

static bool use_other_objects(struct run* run) { return defer_a_send(run) && use_contexts(run); }

bool objects_scenario(void) {
  return run_between_two(OPTIONS(.caps = FI_TAGGED | FI_TRIGGER, .counters = true),
                         use_other_objects);
}
