// The port goes down, or the device is removed, while every kind of operation is in flight.
#include "../../util/softnic/softnic.h"
#include "support.h"

/// One fault, on each device that can have it.
struct fault {
  const char* setting;
  const char* value;
  const char* command;
};

static const struct fault kPortDown = {
    "port", "down", "sysctl -qw net.ipv6.conf.eth0.keep_addr_on_down=1 && ip link set eth0 down"};
// Linux finishes removing Soft-RoCE only when the last process has let go of it.
static const struct fault kRemoval = {"removed", "1", "rdma link delete rxe0 &"};

/// Each case has a process of its own, as librdmacm never forgets a device.
static void run_in_child(void (*body)(struct process*)) {
  if (!on_softnic() && !getenv("WEFT_GUEST")) skip_because("would take this machine's device down");
  set_variable("FI_WEFT_PEER_TIMEOUT", on_softnic() ? "1" : "3");
  struct process* child = start_child(body);
  synchronize(child);
  join_child(child);
}

static void cause(const struct fault* fault, struct process* parent) {
  synchronize(parent);
  if (on_softnic()) {
    assert_ok(softnic_find()->set(fault->setting, fault->value));
  } else {
    assert_int_equal(system(fault->command), 0);
  }
}

/// Keeps a write, a read and an atomic in flight.
struct accesses {
  struct node* node;
  struct region* near;
  struct region* far;
  size_t outstanding;
  size_t succeeded;
  bool failed;
};

static long post_access(const struct accesses* accesses, size_t kind) {
  struct fid_ep* ep = accesses->node->ep;
  const fi_addr_t peer = accesses->node->peer;
  const struct region* near = accesses->near;
  const struct region* far = accesses->far;
  if (kind == 2 && (accesses->node->info->caps & FI_ATOMIC)) {
    return fi_atomic(ep, near->bytes, 1, near->desc, peer, far->address, far->key, FI_UINT64,
                     FI_SUM, NULL);
  }
  return kind == 0
             ? fi_write(ep, near->bytes, near->size, near->desc, peer, far->address, far->key, NULL)
             : fi_read(ep, near->bytes, near->size, near->desc, peer, far->address, far->key, NULL);
}

/// True once one has failed, and all have ended.
static bool advance_accesses(struct accesses* accesses) {
  for (struct completion completion; poll_completion(accesses->node->tx_cq, &completion);) {
    assert_true(accesses->outstanding-- > 0);
    accesses->succeeded += completion.err == 0;
    accesses->failed |= completion.err != 0;
  }
  while (!accesses->failed && accesses->outstanding < 3) {
    const long result = post_access(accesses, (accesses->succeeded + accesses->outstanding) % 3);
    if (result == -FI_EAGAIN) break;
    accesses->outstanding += result == 0;
    accesses->failed = result != 0;
  }
  return accesses->failed && accesses->outstanding == 0;
}

static struct accesses start_accesses(struct options options) {
  const struct pair pair = open_pair(options);
  struct accesses accesses = {pair.a, expose(pair.a, 64 * KIB), expose(pair.b, 64 * KIB)};
  AWAIT(advance_accesses(&accesses) || accesses.succeeded >= 9);
  assert_false(accesses.failed);
  return accesses;
}

/// True once a send has failed, and all have ended.
static bool advance_to_failure(struct stream* stream) {
  stream->may_fail = true;
  if (stream->sends.failed > 0) stream->length = 0;
  advance_stream(stream);
  return stream->sends.failed > 0 && outstanding(&stream->sends) == 0;
}

static void lose_under_load(const struct fault* fault, struct process* parent) {
  struct accesses engine = start_accesses(OPTIONS(.caps = FI_RMA | FI_ATOMIC));
  struct accesses direct =
      start_accesses(OPTIONS(.type = FI_EP_MSG, .caps = FI_MSG | FI_RMA, .mr_mode = FI_MR_LOCAL));
  assert_int_equal(direct.node->info->ep_attr->protocol,
                   on_iwarp() ? FI_WEFT_PROTO_ENGINE : FI_PROTO_RDMA_CM_IB_RC);
  const struct pair pair = open_pair(OPTIONS());
  struct stream* a = open_stream(pair.a, SIZE_MAX);
  struct stream* b = open_stream(pair.b, SIZE_MAX);
  run_streams(a, b, 20);

  cause(fault, parent);
  AWAIT(advance_accesses(&engine) + advance_accesses(&direct) + advance_to_failure(a) +
            advance_to_failure(b) ==
        4);
  if (fault == &kRemoval) {
    // An error entry and FI_SHUTDOWN. The flush may show before the removal does.
    if (next_event(direct.node->eq).err == 0) {
      expect_event_error(direct.node->eq);
    } else {
      expect_event(direct.node->eq, FI_SHUTDOWN);
    }
  } else {
    expect_event(direct.node->eq, FI_SHUTDOWN);
  }
  struct event event = expect_event_error(pair.a->eq);
  // A local peer that hears of the removal first hangs up, and gets an entry of its own.
  if (is_shared_memory_run() && event.prov_errno == FI_WEFT_E_NO_LISTENER) {
    assert_int_equal(event.error_datum, pair.a->peer);
    event = expect_event_error(pair.a->eq);
  }
  print_message("%s\n", fi_eq_strerror(pair.a->eq, event.prov_errno, NULL, NULL, 0));
  expect_no_event(pair.a->eq);
  expect_no_completion(engine.node->tx_cq);
  // The clean-up that follows checks every close.
}

static void lose_the_port(struct process* parent) { lose_under_load(&kPortDown, parent); }

TEST(a_port_that_goes_down_fails_every_operation_and_every_close_returns) {
  require_device_lane("messages pass while the port is down");
  run_in_child(lose_the_port);
}

static void lose_the_device(struct process* parent) { lose_under_load(&kRemoval, parent); }

TEST(a_device_that_is_removed_fails_every_operation_and_every_close_returns) {
  run_in_child(lose_the_device);
}
