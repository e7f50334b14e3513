// The CQ: formats, growth, errors and their data, through an endpoint that sends to itself.
#include "support.h"

static struct node* open_loop(struct options options) {
  struct node* node = open_node(options);
  node->peer = insert_node(node, node);
  return node;
}

static void post_receive(struct node* node, size_t number) {
  POST(fi_trecv(node->ep, blank(8), 8, NULL, FI_ADDR_UNSPEC, number, 0, context_of(number)));
}

/// Returns when the receive has completed, and leaves its entry in the CQ.
static void deliver(struct node* node, size_t number, size_t size) {
  struct fid_cntr* counter = node->counters.recv;
  const uint64_t before = fi_cntr_read(counter) + fi_cntr_readerr(counter);
  post_receive(node, number);
  POST(fi_tinjectdata(node->ep, patterned(size, 1), size, 99, node->peer, number));
  AWAIT(fi_cntr_read(counter) + fi_cntr_readerr(counter) > before);
}

TEST(each_format_fills_its_own_fields_and_nothing_more) {
  const struct {
    enum fi_cq_format format;
    size_t size;
  } formats[] = {{FI_CQ_FORMAT_CONTEXT, sizeof(struct fi_cq_entry)},
                 {FI_CQ_FORMAT_MSG, sizeof(struct fi_cq_msg_entry)},
                 {FI_CQ_FORMAT_DATA, sizeof(struct fi_cq_data_entry)},
                 {FI_CQ_FORMAT_TAGGED, sizeof(struct fi_cq_tagged_entry)}};
  for (size_t i = 0; i < COUNT_OF(formats); ++i) {
    const size_t size = formats[i].size;
    struct node* node = open_loop(OPTIONS(.cq_format = formats[i].format, .counters = true));
    // One entry waits in the CQ, and the other arrives during a read.
    deliver(node, 0, 5);
    post_receive(node, 1);
    POST(fi_tinjectdata(node->ep, patterned(5, 1), 5, 99, node->peer, 1));
    node->asleep = true;
    char* entries = blank(4 * size);
    for (size_t read = 0; read < 2;) {
      const long count = RETRY(fi_cq_read(node->rx_cq, entries + read * size, 3 - read));
      assert_in_range(count, 1, 2);
      read += count;
    }
    for (size_t number = 0; number < 2; ++number) {
      struct fi_cq_tagged_entry entry = {0};
      memcpy(&entry, entries + number * size, size);
      const struct fi_cq_tagged_entry expected = {
          context_of(number), FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 5, entry.buf, 99, number};
      assert_memory_equal(&entry, &expected, size);
    }
    assert_blank(entries + 2 * size, 2 * size);
  }
}

TEST(an_unspecified_format_is_settled_and_an_unknown_one_refused) {
  struct node* node = open_resources(OPTIONS());
  struct fi_cq_attr attr = {.size = SIZE_MAX};
  assert_ok(fi_cq_open(node->domain, &attr, closed_at_end(), NULL));
  assert_int_equal(attr.format, FI_CQ_FORMAT_CONTEXT);
  attr.format = FI_CQ_FORMAT_TAGGED + 1;
  assert_returns(fi_cq_open(node->domain, &attr, closed_at_end(), NULL), -FI_ENOSYS);
  attr = (struct fi_cq_attr){.flags = FI_PEER};
  assert_returns(fi_cq_open(node->domain, &attr, closed_at_end(), NULL), -FI_EBADFLAGS);
}

TEST(a_small_cq_grows_and_keeps_the_order) {
  enum { kCount = 700 };
  struct node* node = open_loop(OPTIONS(.cq_size = 2, .counters = true));
  size_t read = 0;
  for (size_t i = 0; i < kCount; ++i) {
    deliver(node, i, 8);
    if (i % 3 == 1) expect_completion(node->rx_cq, context_of(read++));
  }
  while (read < kCount) expect_completion(node->rx_cq, context_of(read++));
  assert_returns(fi_cq_read(node->rx_cq, blank(48), 1), -FI_EAGAIN);
}

TEST(an_error_comes_between_the_completions_around_it) {
  struct node* node = open_loop(OPTIONS(.counters = true));
  deliver(node, 0, 8);
  deliver(node, 1, 11);
  deliver(node, 2, 8);
  struct fi_cq_tagged_entry entries[4];
  struct fi_cq_err_entry error = {0};
  assert_returns(fi_cq_read(node->rx_cq, NULL, 0), 0);
  assert_returns(fi_cq_readerr(node->rx_cq, &error, 0), -FI_EAGAIN);
  assert_returns(fi_cq_read(node->rx_cq, entries, 4), 1);
  assert_returns(fi_cq_read(node->rx_cq, entries, 4), -FI_EAVAIL);
  assert_returns(fi_cq_readerr(node->rx_cq, &error, 0), 1);
  assert_ptr_equal(error.op_context, context_of(1));
  assert_int_equal(error.err, FI_ETRUNC);
  assert_int_equal(error.olen, 3);
  assert_non_null(
      strstr(fi_cq_strerror(node->rx_cq, error.prov_errno, error.err_data, NULL, 0), "longer"));
  assert_returns(fi_cq_read(node->rx_cq, entries, 4), 1);
  assert_ptr_equal(entries[0].op_context, context_of(2));
}

TEST(readfrom_gives_a_source_for_each_entry) {
  struct node* node = open_node(OPTIONS(.caps = FI_TAGGED | FI_SOURCE, .counters = true));
  insert_node(node, open_node(OPTIONS()));
  node->peer = insert_node(node, node);
  deliver(node, 0, 8);
  deliver(node, 1, 8);
  fi_addr_t sources[3] = {9, 9, 9};
  assert_returns(fi_cq_readfrom(node->rx_cq, blank(3 * 48), 3, sources), 2);
  assert_memory_equal(sources, ((fi_addr_t[]){1, 1, 9}), sizeof sources);
}

/// An error entry of any version, with room after it.
union error_entry {
  struct fi_cq_err_entry entry;
  uint64_t words[12];
};
enum { kSizeWord = offsetof(struct fi_cq_err_entry, err_data_size) / 8, kUntouched = 0x5a5a };

/// An address where nothing listens any more.
static struct name vacant_name(void) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "100ms");
  struct node* gone = open_node(OPTIONS());
  const struct name name = name_of(gone);
  close_node(gone);
  return name;
}

/// Reads the error of a send to nobody as an application of that version.
static union error_entry read_error_as(uint32_t version, void* data, size_t size) {
  const struct name nobody = vacant_name();
  struct node* node = open_resources(OPTIONS());
  struct fid_domain* domain = domain_of_version(node, version);
  struct fid_cq** cq = closed_at_end();
  struct fid_av** av = closed_at_end();
  struct fid_ep** ep = closed_at_end();
  assert_ok(fi_cq_open(domain, &(struct fi_cq_attr){0}, cq, NULL));
  assert_ok(fi_av_open(domain, &(struct fi_av_attr){0}, av, NULL));
  assert_ok(fi_endpoint(domain, node->info, ep, NULL));
  assert_ok(fi_ep_bind(*ep, &(*cq)->fid, FI_TRANSMIT | FI_RECV));
  assert_ok(fi_ep_bind(*ep, &(*av)->fid, 0));
  assert_ok(fi_enable(*ep));
  assert_returns(fi_av_insert(*av, &nobody.address, 1, NULL, 0, NULL), 1);
  POST(fi_send(*ep, NULL, 0, NULL, 0, context_of(0)));
  AWAIT(fi_cq_read(*cq, blank(8), 1) == -FI_EAVAIL);

  union error_entry error = {.entry = {.err_data = data, .err_data_size = size}};
  error.words[kSizeWord + 1] = kUntouched;
  assert_returns((*cq)->ops->readerr(*cq, &error.entry, 0), 1);
  assert_ptr_equal(error.entry.op_context, context_of(0));
  return error;
}

TEST(an_error_entry_is_written_as_far_as_the_api_version_has_it) {
  char* own = patterned(8, 1);
  union error_entry error = read_error_as(FI_VERSION(1, 4), own, kUntouched);
  assert_ptr_not_equal(error.entry.err_data, own);
  assert_int_equal(error.words[kSizeWord], kUntouched);
  assert_pattern(own, 8, 1);

  error = read_error_as(FI_VERSION(1, 17), own, 0);
  assert_ptr_not_equal(error.entry.err_data, own);
  assert_int_equal(error.entry.err_data_size, sizeof(struct fi_weft_error_data));
  assert_int_equal(error.words[kSizeWord + 1], kUntouched);

  error = read_error_as(FI_VERSION(1, 20), own, 2);
  assert_ptr_equal(error.entry.err_data, own);
  assert_int_equal(error.entry.err_data_size, 2);
  assert_true(own[1] == 0 && own[2] != 0);
  assert_int_equal(error.words[kSizeWord + 1], FI_ADDR_NOTAVAIL);
}

static void read_next_error(struct fid_cq* cq, struct fi_cq_err_entry* entry) {
  struct fi_cq_tagged_entry unused;
  AWAIT(fi_cq_read(cq, &unused, 1) == -FI_EAVAIL);
  assert_returns(fi_cq_readerr(cq, entry, 0), 1);
}

static void cancel_a_receive(struct node* node) {
  POST(fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(0)));
  assert_ok(fi_cancel(&node->ep->fid, context_of(0)));
}

static void read_into_stray_entry(struct node* node, int err, const char* words) {
  struct fi_cq_err_entry entry;
  memset(&entry, 0x5a, sizeof entry);
  read_next_error(node->rx_cq, &entry);
  assert_int_equal(entry.err, err);
  assert_int_equal(entry.err_data_size, 0);
  const char* text = fi_cq_strerror(node->rx_cq, entry.prov_errno, entry.err_data, NULL, 0);
  assert_non_null(strstr(text, words));
}

TEST(an_expected_outcome_never_follows_the_err_data_of_an_uninitialised_entry) {
  struct node* node = open_loop(OPTIONS(.counters = true));
  const struct fi_msg_tagged wanted = {.addr = FI_ADDR_UNSPEC, .context = context_of(0)};
  POST(fi_trecvmsg(node->ep, &wanted, FI_PEEK | FI_COMPLETION));
  read_into_stray_entry(node, FI_ENOMSG, "no message");
  cancel_a_receive(node);
  read_into_stray_entry(node, FI_ECANCELED, "canceled");
  deliver(node, 1, 11);
  read_into_stray_entry(node, FI_ETRUNC, "longer");
}

TEST(an_entry_that_is_used_again_gets_the_whole_data_of_a_later_error) {
  struct node* node = open_node(OPTIONS(.caps = FI_MSG | FI_SOURCE | FI_SOURCE_ERR));
  struct node* stranger = open_node(OPTIONS());
  const fi_addr_t receiver = insert_node(stranger, node);
  const struct name sender = name_of(stranger);
  char* own = patterned(64, 1);
  enum { kNoBuffer, kBufferSetOnce, kSizeSetEachTime, kHabits };
  for (int habit = 0; habit < kHabits; ++habit) {
    struct fi_cq_err_entry entry = {0};
    if (habit != kNoBuffer) entry = (struct fi_cq_err_entry){.err_data = own, .err_data_size = 64};
    cancel_a_receive(node);
    read_next_error(node->rx_cq, &entry);
    assert_pattern(own, 64, 1);

    if (habit == kSizeSetEachTime) entry.err_data_size = 64;
    POST(fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(1)));
    POST(fi_inject(stranger->ep, NULL, 0, receiver));
    read_next_error(node->rx_cq, &entry);
    assert_int_equal(entry.err_data_size, sender.size);
    assert_memory_equal(entry.err_data, &sender.address, sender.size);
    if (habit == kSizeSetEachTime) assert_ptr_equal(entry.err_data, own);
  }
}

TEST(completions_outlive_their_endpoint) {
  struct node* node = open_loop(OPTIONS(.counters = true));
  deliver(node, 0, 8);
  CLOSE(node->ep);
  expect_completion(node->rx_cq, context_of(0));
}
