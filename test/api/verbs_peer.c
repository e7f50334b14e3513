// A plain MSG endpoint talks with one of libfabric's own verbs provider, each way round.
#include "support.h"
#include "support/connected.h"

enum { kSize = 8192, kGreeting = 55, kData = 0x01020304 };

struct window {
  uint64_t address;
  uint64_t key;
};

static struct options options_for(bool is_verbs) {
  if (is_verbs) set_variable("FI_PROVIDER", "verbs");
  struct fi_info* info = get_info(direct_options());
  assert_string_equal(info->fabric_attr->prov_name, is_verbs ? "verbs" : "weft");
  fi_freeinfo(info);
  struct options options = direct_options();
  options.cq_format = FI_CQ_FORMAT_DATA;  // The richest that verbs has.
  return options;
}

/// Returns its CQ data. expect_completion() needs fi_cq_readfrom, which verbs lacks.
static uint64_t take_entry(struct fid_cq* cq, size_t number) {
  struct fi_cq_data_entry entry;
  assert_returns(RETRY(fi_cq_read(cq, &entry, 1)), 1);
  assert_ptr_equal(entry.op_context, context_of(number));
  return entry.data;
}

/// Both ends do the same: send, write with CQ data, and read back.
static void trade(struct node* node, struct process* other) {
  const uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
  struct region* out = register_memory(node, patterned(kSize, 1), kSize, access);
  struct region* in = register_memory(node, blank(kSize), kSize, access);
  struct region* own = expose(node, kSize);
  struct window window = {own->address, own->key};
  for (size_t i = 0; i < 2; ++i)
    POST(fi_recv(node->ep, in->bytes, kSize, in->desc, 0, context_of(i)));
  tell(other, window);
  hear(other, window);

  POST(fi_senddata(node->ep, out->bytes, kSize, out->desc, kData, 0, context_of(0)));
  POST(fi_writedata(node->ep, out->bytes, kSize, out->desc, kData + 1, 0, window.address,
                    window.key, context_of(1)));
  for (size_t i = 0; i < 2; ++i) {
    assert_int_equal(take_entry(node->rx_cq, i), kData + i);
    take_entry(node->tx_cq, i);
  }
  assert_pattern(in->bytes, kSize, 1);
  assert_pattern(own->bytes, kSize, 1);

  memset(in->bytes, 0, kSize);
  POST(fi_read(node->ep, in->bytes, kSize, in->desc, 0, window.address, window.key, context_of(2)));
  take_entry(node->tx_cq, 2);
  assert_pattern(in->bytes, kSize, 1);
  synchronize(other);
}

static void assert_greeting(struct event event, uint64_t seed) {
  assert_int_equal(event.size, kGreeting);
  assert_pattern(event.data, kGreeting, seed);
}

static void serve(struct options options, struct process* other) {
  struct node* node = open_listener(options);
  const struct name name = name_of(node);
  tell(other, name);
  struct event request = expect_event(node->eq, FI_CONNREQ);
  assert_ok(fi_reject(node->pep, request.info->handle, patterned(kGreeting, 1), kGreeting));

  request = expect_event(node->eq, FI_CONNREQ);
  assert_greeting(request, 2);
  open_endpoint(node, request.info);
  assert_ok(fi_accept(node->ep, patterned(kGreeting, 3), kGreeting));
  expect_event(node->eq, FI_CONNECTED);
  trade(node, other);
  expect_event(node->eq, FI_SHUTDOWN);
}

static void call(struct options options, struct process* other) {
  struct name name;
  hear(other, name);
  // Both addresses go in the hints: with FI_SOURCE, verbs drops the destination.
  struct name own = name;
  ((struct sockaddr_in*)&own.address)->sin_port = 0;
  options.name = &own;
  const struct event rejection = expect_event_error(open_caller(options, &name, NULL, 0)->eq);
  assert_int_equal(rejection.err, FI_ECONNREFUSED);
  assert_greeting(rejection, 1);

  struct node* node = open_caller(options, &name, patterned(kGreeting, 2), kGreeting);
  assert_greeting(expect_event(node->eq, FI_CONNECTED), 3);
  trade(node, other);
  assert_ok(fi_shutdown(node->ep, 0));
}

static void serve_with_verbs(struct process* parent) { serve(options_for(true), parent); }
static void call_with_verbs(struct process* parent) { call(options_for(true), parent); }

TEST(weft_calls_verbs) {
  // For the child alone: the verbs provider never destroys the id of a request that it rejects.
  set_variable("LSAN_OPTIONS", "detect_leaks=0");
  struct process* child = start_child(serve_with_verbs);
  call(options_for(false), child);
  join_child(child);
}

TEST(verbs_calls_weft) {
  struct process* child = start_child(call_with_verbs);
  serve(options_for(false), child);
  join_child(child);
}
