#include "model.h"

#include <inttypes.h>

#include "faults.h"

enum {
  kLongest = 40000,  // Past the eager limit that the model sets.
  kLengthening = 7,
  kSlots = 2,
  kWindow = 12,
  kNoticeReceives = 4,
  kIdleSteps = 200,
};

enum kind { kSend, kReceive, kWrite, kNotice, kRead, kFetch, kSpoiled };

/// What one node may change in another's memory.
struct target {
  uint64_t sum;
  char slots[kSlots][kLongest];
};

/// The traffic from one node to another.
struct channel {
  size_t index;
  struct node* from;
  struct node* to;
  fi_addr_t destination;
  const struct region* target;
  const struct region* constants;
  uint64_t sends, receives, additions, outstanding;
  struct slot {
    uint64_t version;
    size_t size;
    bool writing, unannounced;
  } slots[kSlots];
};

/// Freed when it ends, so that a sanitizer sees any later use.
struct operation {
  enum kind kind;
  struct channel* channel;
  uint64_t number;
  uint64_t flags;
  size_t size;
  _Alignas(uint64_t) char bytes[];
};

struct model {
  uint64_t seed, random;
  unsigned spoil_rate;
  bool lengthened;
  size_t node_count, channel_count;
  struct node** nodes;
  struct channel* channels;
  uint64_t pending;  ///< Operations and announcements of writes.
};

static uint64_t below(struct model* model, uint64_t limit) {
  return next_random(&model->random) % limit;
}

static uint64_t pattern_of(const struct channel* channel, uint64_t number) {
  return number << 16 | channel->index;
}

/// A function of the message, so that both ends know it.
static size_t size_of(const struct model* model, const struct channel* channel, uint64_t number) {
  static const size_t kLimits[] = {16, 16, 300, 300, 9000, kLongest, kLongest};
  uint64_t state = model->seed * 7919 + pattern_of(channel, number);
  const size_t limit = kLimits[next_random(&state) % COUNT_OF(kLimits)];
  return limit - next_random(&state) % (limit == kLongest ? kLongest / 2 : limit + 1);
}

static size_t size_of_message(const struct model* model, const struct channel* channel,
                              uint64_t number) {
  const size_t size = size_of(model, channel, number);
  return model->lengthened && size > kLongest * 3 / 4 && size % 2 ? size * kLengthening : size;
}

static struct operation* begin(struct model* model, struct channel* channel, enum kind kind,
                               uint64_t flags, uint64_t number, size_t size) {
  struct operation* operation = calloc(1, sizeof *operation + size);
  if (!operation) FAIL("out of memory");
  *operation = (struct operation){kind, channel, number, flags, size};
  ++model->pending;
  channel->outstanding += kind != kReceive;
  return operation;
}

static uint64_t random_flags(struct model* model) {
  static const uint64_t kLevels[] = {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE,
                                     FI_DELIVERY_COMPLETE};
  const uint64_t level = kLevels[below(model, COUNT_OF(kLevels))];
  return level | (below(model, 40) == 0 ? FI_FENCE : 0);
}

static void start_send(struct model* model, struct channel* channel) {
  const uint64_t number = channel->sends++;
  const size_t size = size_of_message(model, channel, number);
  struct fid_ep* ep = channel->from->ep;
  char small[300];
  if (size <= sizeof small && below(model, 2) == 0) {
    fill_pattern(small, size, pattern_of(channel, number));
    const ssize_t result =
        fi_tinjectdata(ep, small, size, number, channel->destination, channel->index);
    if (result == 0) return;
    assert_returns(result, -FI_EAGAIN);
  }
  struct operation* send = begin(model, channel, kSend, FI_TAGGED | FI_SEND, number, size);
  fill_pattern(send->bytes, size, pattern_of(channel, number));
  const struct iovec parts[] = {{send->bytes, size / 3}, {send->bytes + size / 3, size - size / 3}};
  const struct iovec whole = {send->bytes, size};
  const bool split = below(model, 4) == 0;
  const struct fi_msg_tagged request = {
      split ? parts : &whole, NULL, 1 + split, channel->destination,
      channel->index,         0,    send,      number};
  const uint64_t flags = random_flags(model) | FI_REMOTE_CQ_DATA;
  POST(fi_tsendmsg(ep, &request, flags));
}

static void start_receive(struct model* model, struct channel* channel) {
  const uint64_t number = channel->receives++;
  struct operation* receive =
      begin(model, channel, kReceive, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, number,
            size_of_message(model, channel, number));
  POST(fi_trecv(channel->to->ep, receive->bytes, receive->size, NULL, FI_ADDR_UNSPEC,
                channel->index, 0, receive));
}

static char* slot_bytes(const struct channel* channel, size_t index) {
  return ((struct target*)channel->target->bytes)->slots[index];
}

static void check_slot_is_blank(const struct channel* channel, size_t index) {
  if (!is_blank(slot_bytes(channel, index), kLongest)) FAIL("a write was repeated, or overran");
}

static void post_access(struct operation* operation, struct fi_rma_iov remote, uint64_t data,
                        uint64_t flags) {
  const struct channel* channel = operation->channel;
  const struct iovec local = {operation->bytes, operation->size};
  const struct fi_msg_rma request = {&local,  NULL, 1,         channel->destination,
                                     &remote, 1,    operation, data};
  POST(
      (operation->flags & FI_WRITE ? fi_writemsg : fi_readmsg)(channel->from->ep, &request, flags));
}

/// Its target hears of it from its CQ data, or from a message that follows it.
static void start_write(struct model* model, struct channel* channel) {
  const size_t index = below(model, kSlots);
  struct slot* slot = &channel->slots[index];
  if (slot->writing || slot->unannounced) return start_send(model, channel);
  check_slot_is_blank(channel, index);
  const uint64_t version = next_random(&model->random);
  *slot = (struct slot){version, size_of(model, channel, version), true, true};
  ++model->pending;

  struct operation* write = begin(model, channel, kWrite, FI_RMA | FI_WRITE, index, slot->size);
  fill_pattern(write->bytes, write->size, version);
  const uint64_t offset = slot_bytes(channel, index) - channel->target->bytes;
  const struct fi_rma_iov remote = {channel->target->address + offset, write->size,
                                    channel->target->key};
  const uint64_t data = channel->index * kSlots + index;
  const bool with_data = below(model, 2);
  post_access(write, remote, data, random_flags(model) | (with_data ? FI_REMOTE_CQ_DATA : 0));
  if (with_data) return;
  struct operation* notice = begin(model, channel, kNotice, FI_MSG | FI_SEND, 0, 0);
  POST(fi_senddata(channel->from->ep, NULL, 0, NULL, data, channel->destination, notice));
}

static void start_read(struct model* model, struct channel* channel) {
  const size_t size = size_of(model, channel, next_random(&model->random));
  const uint64_t offset = below(model, kLongest - size + 1);
  post_access(
      begin(model, channel, kRead, FI_RMA | FI_READ, offset, size),
      (struct fi_rma_iov){channel->constants->address + offset, size, channel->constants->key}, 0,
      0);
}

static void post_fetch(struct operation* fetch, uint64_t key) {
  static const uint64_t kOne = 1;
  const struct channel* channel = fetch->channel;
  POST(fi_fetch_atomic(channel->from->ep, &kOne, 1, NULL, fetch->bytes, NULL, channel->destination,
                       channel->target->address, key, FI_UINT64, FI_SUM, fetch));
}

static void start_addition(struct model* model, struct channel* channel) {
  const uint64_t before = channel->additions++;
  if (below(model, 2) == 0) {
    const ssize_t result =
        fi_inject_atomic(channel->from->ep, &(uint64_t){1}, 1, channel->destination,
                         channel->target->address, channel->target->key, FI_UINT64, FI_SUM);
    if (result == 0) return;
    assert_returns(result, -FI_EAGAIN);
  }
  post_fetch(begin(model, channel, kFetch, FI_ATOMIC | FI_READ, before, sizeof(uint64_t)),
             channel->target->key);
}

/// The constants may only be read, so a read goes past their end.
static void start_spoiled(struct model* model, struct channel* channel) {
  static const uint64_t kFlags[] = {FI_RMA | FI_WRITE, FI_RMA | FI_READ, FI_ATOMIC | FI_READ};
  const uint64_t flags = kFlags[below(model, COUNT_OF(kFlags))];
  const size_t size = sizeof(uint64_t) + below(model, 2) * 20000;
  struct operation* spoiled = begin(model, channel, kSpoiled, flags, 0, size);
  fill_pattern(spoiled->bytes, size, 0);
  const uint64_t key = channel->constants->key;
  if (flags & FI_ATOMIC) return post_fetch(spoiled, key);
  const uint64_t address = channel->constants->address + (flags & FI_READ ? kLongest - 4 : 0);
  post_access(spoiled, (struct fi_rma_iov){address, size, key}, 0, 0);
}

static void start_any(struct model* model, struct channel* channel) {
  static void (*const kStarts[])(struct model*, struct channel*) = {
      start_send, start_send, start_send, start_write, start_read, start_addition};
  if (model->spoil_rate && below(model, model->spoil_rate) == 0) {
    return start_spoiled(model, channel);
  }
  kStarts[below(model, COUNT_OF(kStarts))](model, channel);
}

/// The target takes the bytes and reuses the memory.
static void hear_of_write(struct model* model, uint64_t data) {
  assert_in_range(data, 0, model->channel_count * kSlots - 1);
  struct channel* channel = &model->channels[data / kSlots];
  struct slot* slot = &channel->slots[data % kSlots];
  if (!slot->unannounced) FAIL("a write was announced twice");
  assert_pattern(slot_bytes(channel, data % kSlots), slot->size, slot->version);
  memset(slot_bytes(channel, data % kSlots), 0, slot->size);
  slot->unannounced = false;
  --model->pending;
}

static void post_notice_receive(struct node* node) {
  POST(fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
}

static void check_outcome(struct operation* operation, const struct completion* completion) {
  struct channel* channel = operation->channel;
  if (completion->err != (operation->kind == kSpoiled ? FI_EACCES : 0)) {
    FAIL("an operation of kind %d and %zu bytes ended with: %s (%d)", operation->kind,
         operation->size, fi_strerror(completion->err), completion->prov_errno);
  }
  assert_int_equal(completion->flags, operation->flags);
  if (operation->kind == kReceive) {
    if (completion->data != operation->number) {
      FAIL("message %" PRIu64 " came in place of %" PRIu64, completion->data, operation->number);
    }
    assert_int_equal(completion->len, operation->size);
    assert_pattern(operation->bytes, operation->size, pattern_of(channel, operation->number));
  } else if (operation->kind == kWrite) {
    channel->slots[operation->number].writing = false;
  } else if (operation->kind == kRead) {
    assert_ok(
        memcmp(operation->bytes, channel->constants->bytes + operation->number, operation->size));
  } else if (operation->kind == kFetch) {
    assert_memory_equal(operation->bytes, &operation->number, sizeof(uint64_t));
  }
}

static bool take_completion(struct model* model, struct node* node, struct fid_cq* cq) {
  struct completion completion;
  if (!poll_completion(cq, &completion)) return false;
  struct operation* operation = completion.context;
  if (!operation) {
    if (completion.err) FAIL("an inject or a notice failed with %d", completion.prov_errno);
    hear_of_write(model, completion.data);
    if (completion.flags & FI_RECV) post_notice_receive(node);
    return true;
  }
  check_outcome(operation, &completion);
  --model->pending;
  operation->channel->outstanding -= operation->kind != kReceive;
  explicit_bzero(operation, sizeof *operation + operation->size);
  free(operation);
  return true;
}

static bool poll_random_node(struct model* model) {
  struct node* node = model->nodes[below(model, model->node_count)];
  bool moved = false;
  for (uint64_t left = 1 + below(model, 6); left > 0; --left) {
    if (!take_completion(model, node, left % 2 ? node->tx_cq : node->rx_cq)) continue;
    moved = true;
  }
  return moved;
}

/// Fails the test if nothing moves for too long.
struct watch {
  struct deadline deadline;
  size_t idle_steps;
};

static void note_step(struct watch* watch, bool moved) {
  watch->idle_steps = moved ? 0 : watch->idle_steps + 1;
  if (watch->idle_steps == kIdleSteps) watch->deadline = DEADLINE("any operation to end");
  if (watch->idle_steps >= kIdleSteps) keep_waiting(&watch->deadline);
}

void run_model(struct model* model, size_t operations) {
  struct watch watch = {0};
  while (operations > 0) {
    struct channel* channel = &model->channels[below(model, model->channel_count)];
    const uint64_t choice = below(model, 8);
    bool moved = true;
    if (choice < 3 && channel->outstanding < kWindow) {
      start_any(model, channel);
      --operations;
    } else if (choice < 5 && channel->receives < channel->sends + below(model, 8) / 6) {
      start_receive(model, channel);
    } else {
      moved = poll_random_node(model);
    }
    note_step(&watch, moved);
  }
}

void send_all_to_all(struct model* model) {
  for (size_t i = 0; i < model->channel_count; ++i) start_send(model, &model->channels[i]);
}

void settle_model(struct model* model) {
  for (size_t i = 0; i < model->channel_count; ++i) {
    struct channel* channel = &model->channels[i];
    while (channel->sends < channel->receives) start_send(model, channel);
    while (channel->receives < channel->sends) start_receive(model, channel);
    // It follows any injected addition, and sees the total.
    if (channel->additions == 0) continue;
    post_fetch(
        begin(model, channel, kFetch, FI_ATOMIC | FI_READ, channel->additions++, sizeof(uint64_t)),
        channel->target->key);
  }
  for (struct watch watch = {0}; model->pending > 0;) note_step(&watch, poll_random_node(model));

  for (size_t i = 0; i < model->channel_count; ++i) {
    const struct channel* channel = &model->channels[i];
    assert_int_equal(((struct target*)channel->target->bytes)->sum, channel->additions);
    for (size_t slot = 0; slot < kSlots; ++slot) check_slot_is_blank(channel, slot);
  }
  for (size_t i = 0; i < model->node_count; ++i) {
    struct node* node = model->nodes[i];
    assert_false(take_completion(model, node, node->tx_cq));
    assert_false(take_completion(model, node, node->rx_cq));
    for (struct event event; poll_event(node->eq, &event);) {
      assert_true(event.type == FI_NOTIFY && statistics_of(node).rail_count > 1);
    }
  }
}

void calm_model(struct model* model) {
  if (on_softnic()) clear_faults();
  model->spoil_rate = 0;
  send_all_to_all(model);
  settle_model(model);
}

static struct options for_model(struct options options) {
  set_variable("FI_WEFT_EAGER_LIMIT", "32k");
  options.caps |= FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_FENCE;
  options.order |= FI_ORDER_SAS | FI_ORDER_SAW | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW |
                   FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
  return options;
}

/// Two nodes are a pair. Any more are a group.
static struct model* model_on(struct node** nodes, size_t node_count, uint64_t seed) {
  struct model* model = blank(sizeof *model);
  *model = (struct model){.seed = seed, .random = seed, .node_count = node_count, .nodes = nodes};
  model->channels = blank(node_count * node_count * sizeof *model->channels);
  for (size_t to = 0; to < node_count; ++to) {
    struct node* node = model->nodes[to];
    const struct region* constants =
        register_memory(node, patterned(kLongest, to), kLongest, FI_REMOTE_READ);
    for (int i = 0; i < kNoticeReceives; ++i) post_notice_receive(node);
    for (size_t from = 0; from < node_count; ++from) {
      // Among three or four nodes, the first also talks to itself.
      if (from == to && (from > 0 || node_count < 3 || node_count > 4)) continue;
      const size_t index = model->channel_count++;
      model->channels[index] =
          (struct channel){.index = index,
                           .from = model->nodes[from],
                           .to = node,
                           .destination = node_count == 2 ? nodes[from]->peer : to,
                           .target = expose(node, sizeof(struct target)),
                           .constants = constants};
    }
  }
  return model;
}

struct model* open_unlike_model(struct options a, struct options b, uint64_t seed) {
  const struct pair pair = open_unlike_pair(for_model(a), for_model(b));
  struct node** nodes = blank(2 * sizeof(struct node*));
  nodes[0] = pair.a;
  nodes[1] = pair.b;
  return model_on(nodes, 2, seed);
}

struct model* open_model(size_t node_count, struct options options, uint64_t seed) {
  if (node_count == 2) return open_unlike_model(options, options, seed);
  return model_on(open_group(node_count, for_model(options)), node_count, seed);
}

void lengthen_messages(struct model* model) { model->lengthened = true; }

struct node* model_node(const struct model* model, size_t index) { return model->nodes[index]; }

void spoil_keys(struct model* model, unsigned rate) { model->spoil_rate = rate; }
