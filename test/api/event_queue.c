// The EQ: reading, peeking, writing, errors, and waiting.
#include "support.h"

static struct fid_eq* writable_eq(struct node* node, enum fi_wait_obj wait) {
  return *extra_eq(node, (struct fi_eq_attr){.size = 4, .flags = FI_WRITE, .wait_obj = wait});
}

static void write_number(struct fid_eq* eq, uint64_t number) {
  const struct fi_eq_entry entry = {.data = number};
  assert_returns(fi_eq_write(eq, FI_NOTIFY, &entry, sizeof entry, 0), sizeof entry);
}

static uint64_t read_number(struct fid_eq* eq, uint64_t flags) {
  struct fi_eq_entry entry = {0};
  uint32_t type = FI_SHUTDOWN;
  assert_returns(fi_eq_read(eq, &type, &entry, sizeof entry, flags), sizeof entry);
  assert_int_equal(type, FI_NOTIFY);
  return entry.data;
}

static long try_read(struct fid_eq* eq) {
  return fi_eq_read(eq, &(uint32_t){0}, &(struct fi_eq_entry){0}, sizeof(struct fi_eq_entry), 0);
}

static long read_within(struct fid_eq* eq, int timeout) {
  struct fi_eq_entry entry = {0};
  const long result = fi_eq_sread(eq, &(uint32_t){0}, &entry, sizeof entry, timeout, 0);
  return result < 0 ? result : (long)entry.data;
}

static long read_blocking(void* eq) { return read_within(eq, -1); }

/// An asynchronous AV, whose failed insertions are a source of error entries.
static struct fid_av** failing_av(struct node* node, struct fid_eq* eq) {
  struct fid_av** av = extra_av(node, &(struct fi_av_attr){.flags = FI_EVENT});
  assert_ok((*av)->fid.ops->bind(&(*av)->fid, &eq->fid, 0));
  return av;
}

static void fail_insertion(struct fid_av* av) {
  assert_ok(fi_av_insert(av, &(struct sockaddr_in6){0}, 1, NULL, 0, context_of(7)));
}

TEST(events_come_in_order_however_many_wait) {
  struct fid_eq* eq = writable_eq(open_resources(OPTIONS()), FI_WAIT_NONE);
  assert_returns(try_read(eq), -FI_EAGAIN);
  for (uint64_t i = 0; i < 1000; ++i) write_number(eq, i);
  for (uint64_t i = 0; i < 1000; ++i) assert_int_equal(read_number(eq, 0), i);
  assert_returns(try_read(eq), -FI_EAGAIN);
}

TEST(peeking_and_a_short_buffer_leave_the_event) {
  struct fid_eq* eq = writable_eq(open_resources(OPTIONS()), FI_WAIT_NONE);
  write_number(eq, 5);
  assert_int_equal(read_number(eq, FI_PEEK), 5);
  assert_returns(fi_eq_read(eq, &(uint32_t){0}, blank(8), 8, 0), -FI_ETOOSMALL);
  assert_returns(fi_eq_read(eq, &(uint32_t){0}, blank(64), 64, FI_SEND), -FI_EBADFLAGS);
  assert_int_equal(read_number(eq, 0), 5);
  assert_returns(try_read(eq), -FI_EAGAIN);
}

TEST(a_written_event_may_have_any_length) {
  struct fid_eq* eq = writable_eq(open_resources(OPTIONS()), FI_WAIT_NONE);
  assert_returns(fi_eq_write(eq, 77, patterned(5000, 1), 5000, 0), 5000);
  uint32_t type = 0;
  void* buffer = blank(6000);
  assert_returns(fi_eq_read(eq, &type, buffer, 6000, 0), 5000);
  assert_int_equal(type, 77);
  assert_pattern(buffer, 5000, 1);
}

TEST(what_the_attributes_did_not_ask_for_is_refused) {
  struct node* node = open_resources(OPTIONS());
  struct fid_eq* eq = *extra_eq(node, (struct fi_eq_attr){0});
  assert_returns(fi_eq_write(eq, FI_NOTIFY, blank(24), 24, 0), -FI_EINVAL);
  assert_returns(read_within(eq, -1), -FI_EINVAL);
  assert_returns(fi_control(&eq->fid, FI_GETWAIT, &(int){0}), -FI_ENODATA);
  assert_returns(fi_trywait(node->fabric, &(struct fid*){&eq->fid}, 1), -FI_EINVAL);
  struct fi_eq_attr unknown = {.flags = FI_TAGGED};
  assert_returns(fi_eq_open(node->fabric, &unknown, closed_at_end(), NULL), -FI_EBADFLAGS);
}

TEST(an_error_keeps_its_place_and_has_words) {
  struct node* node = open_resources(OPTIONS());
  struct fid_eq* eq = writable_eq(node, FI_WAIT_UNSPEC);
  struct fid_av* av = *failing_av(node, eq);
  write_number(eq, 1);
  fail_insertion(av);
  struct fi_eq_err_entry error = {0};
  assert_returns(fi_eq_readerr(eq, &error, 0), -FI_EAGAIN);
  assert_int_equal(read_number(eq, 0), 1);
  assert_returns(try_read(eq), -FI_EAVAIL);
  assert_returns(read_within(eq, -1), -FI_EAVAIL);

  assert_returns(fi_eq_readerr(eq, &error, FI_PEEK), sizeof error);
  assert_int_equal(error.err_data_size, sizeof(struct fi_weft_error_data));
  assert_non_null(error.err_data);
  char own[64];
  error = (struct fi_eq_err_entry){.err_data = own, .err_data_size = sizeof own};
  assert_returns(fi_eq_readerr(eq, &error, 0), sizeof error);
  assert_ptr_equal(error.fid, &av->fid);
  assert_ptr_equal(error.context, context_of(7));
  assert_int_equal(error.err, FI_EINVAL);
  assert_ptr_equal(error.err_data, own);
  assert_int_equal(error.err_data_size, sizeof(struct fi_weft_error_data));

  char words[12];
  assert_ptr_equal(fi_eq_strerror(eq, error.prov_errno, own, words, sizeof words), words);
  assert_string_equal(words, "an argument");
  assert_non_null(strstr(fi_eq_strerror(eq, error.prov_errno, NULL, NULL, 0), "was refused"));
  assert_returns(try_read(eq), sizeof(struct fi_eq_entry));
}

TEST(closing_an_object_withdraws_only_its_events) {
  struct node* node = open_resources(OPTIONS());
  struct fid_eq* eq = writable_eq(node, FI_WAIT_FD);
  struct fid_av** av = failing_av(node, eq);
  write_number(eq, 1);
  fail_insertion(*av);
  write_number(eq, 2);
  CLOSE(*av);
  assert_int_equal(read_number(eq, 0), 1);
  assert_int_equal(read_number(eq, 0), 2);
  assert_returns(try_read(eq), -FI_EAGAIN);
}

TEST(a_blocking_read_times_out_or_is_woken) {
  struct node* node = open_resources(OPTIONS());
  const enum fi_wait_obj kinds[] = {FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD};
  for (size_t i = 0; i < COUNT_OF(kinds); ++i) {
    struct fid_eq* eq = writable_eq(node, kinds[i]);
    assert_returns(read_within(eq, 0), -FI_EAGAIN);
    const int64_t start = now_ms();
    assert_returns(read_within(eq, 10), -FI_EAGAIN);
    assert_true(now_ms() - start >= 10);

    struct worker* first = start_worker(read_blocking, eq);
    struct worker* second = start_worker(read_blocking, eq);
    await_sleep(first);
    await_sleep(second);
    write_number(eq, 1);
    write_number(eq, 2);
    assert_int_equal(join_worker(first) + join_worker(second), 3);
  }
}

TEST(the_descriptor_is_readable_just_while_there_are_events) {
  struct node* node = open_resources(OPTIONS());
  struct fid_eq* eq = writable_eq(node, FI_WAIT_FD);
  enum fi_wait_obj kind = FI_WAIT_NONE;
  assert_ok(fi_control(&eq->fid, FI_GETWAITOBJ, &kind));
  assert_int_equal(kind, FI_WAIT_FD);
  const int descriptor = wait_descriptor(&eq->fid);
  struct fid* fid = &eq->fid;
  for (int round = 0; round < 2; ++round) {
    assert_ok(fi_trywait(node->fabric, &fid, 1));
    assert_false(is_readable(descriptor));
    write_number(eq, 1);
    write_number(eq, 2);
    read_number(eq, 0);
    assert_returns(fi_trywait(node->fabric, &fid, 1), -FI_EAGAIN);
    assert_true(is_readable(descriptor));
    read_number(eq, 0);
    assert_false(is_readable(descriptor));
  }
}
