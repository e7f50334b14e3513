// The AV: inserting in every form, removing, looking up, and sharing by name.
#include <arpa/inet.h>
#include <malloc.h>
#include <stdio.h>
#include <unistd.h>

#include "support.h"

static struct node* open_ipv4(void) {
  struct node* node = open_resources(OPTIONS());
  if (node->info->addr_format == FI_SOCKADDR_IN6) skip_because("needs an IPv4 address");
  return node;
}

static fi_addr_t insert_example(struct fid_av* av, uint32_t host, uint16_t port) {
  const struct sockaddr_in address = example_address(host, port);
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  assert_returns(fi_av_insert(av, &address, 1, &index, 0, NULL), 1);
  return index;
}

static long try_lookup(struct fid_av* av, fi_addr_t index) {
  struct sockaddr_in6 address;
  return fi_av_lookup(av, index, &address, &(size_t){sizeof address});
}

/// Valid until the next call.
static const char* text_at(struct fid_av* av, fi_addr_t index) {
  static char text[80];
  struct sockaddr_in6 address;
  assert_ok(fi_av_lookup(av, index, &address, &(size_t){sizeof address}));
  return strstr(fi_av_straddr(av, &address, text, &(size_t){sizeof text}), "//") + 2;
}

TEST(an_address_takes_the_lowest_free_index) {
  struct fid_av* av = open_ipv4()->av;
  for (uint32_t i = 0; i < 6; ++i) assert_int_equal(insert_example(av, i, 7), i);
  assert_ok(fi_av_remove(av, (fi_addr_t[]){4, 1, 3}, 3, 0));
  assert_returns(try_lookup(av, 1), -FI_EINVAL);
  assert_int_equal(insert_example(av, 4, 7), 1);
  assert_int_equal(insert_example(av, 9, 7), 3);
  assert_int_equal(insert_example(av, 10, 7), 4);
  assert_int_equal(insert_example(av, 11, 7), 6);
  assert_string_equal(text_at(av, 1), "192.0.2.4:7");
}

TEST(an_address_inserted_twice_goes_when_removed_twice) {
  struct fid_av* av = open_ipv4()->av;
  fi_addr_t index = insert_example(av, 1, 7);
  assert_int_equal(insert_example(av, 1, 7), index);
  assert_ok(fi_av_remove(av, &index, 1, 0));
  assert_ok(try_lookup(av, index));
  assert_ok(fi_av_remove(av, &index, 1, 0));
  assert_returns(fi_av_remove(av, &index, 1, 0), -FI_EINVAL);
  assert_returns(try_lookup(av, FI_ADDR_NOTAVAIL), -FI_EINVAL);
}

TEST(random_insertions_and_removals_agree_with_a_plain_table) {
  enum { kHosts = 300 };
  struct fid_av* av = open_ipv4()->av;
  unsigned uses[kHosts] = {0};
  fi_addr_t indices[kHosts];
  bool taken[kHosts] = {0};
  uint64_t seed = 1;
  for (size_t step = 0; step < 30000; ++step) {
    // The range widens, so that the table grows while it has holes.
    const uint32_t host = next_random(&seed) % (1 + step * kHosts / 30000);
    if (uses[host] > 0 && next_random(&seed) % 3 != 0) {
      assert_ok(fi_av_remove(av, &indices[host], 1, 0));
      taken[indices[host]] = --uses[host] > 0;
      continue;
    }
    if (uses[host]++ == 0) {
      for (indices[host] = 0; taken[indices[host]];) ++indices[host];
      taken[indices[host]] = true;
    }
    assert_int_equal(insert_example(av, host, 7), indices[host]);
  }
  for (fi_addr_t i = 0; i < kHosts; ++i) assert_int_equal(try_lookup(av, i) == 0, taken[i]);
}

TEST(a_bad_address_fails_alone) {
  struct fid_av* av = open_ipv4()->av;
  const struct sockaddr_in addresses[] = {example_address(1, 7),
                                          {.sin_family = AF_UNIX},
                                          {.sin_family = AF_INET},
                                          example_address(2, 7)};
  fi_addr_t indices[4];
  int errors[4] = {-1, -1, -1, -1};
  assert_returns(fi_av_insert(av, addresses, 4, indices, FI_SYNC_ERR | FI_MORE, errors), 2);
  assert_memory_equal(indices, ((fi_addr_t[]){0, FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL, 1}),
                      sizeof indices);
  assert_memory_equal(errors, ((int[]){0, FI_EINVAL, FI_EINVAL, 0}), sizeof errors);
  assert_returns(fi_av_insert(av, NULL, 0, NULL, 0, NULL), 0);
}

TEST(bad_calls_are_refused_whole) {
  struct node* node = open_ipv4();
  const struct sockaddr_in address = example_address(1, 7);
  assert_returns(fi_av_insert(node->av, &address, 1, NULL, FI_TAGGED, NULL), -FI_EBADFLAGS);
  assert_returns(fi_av_insert(node->av, &address, 1, NULL, FI_SYNC_ERR, NULL), -FI_EINVAL);
  assert_returns(fi_av_insert(node->av, &address, 1, NULL, FI_AV_USER_ID, NULL), -FI_EINVAL);
  assert_returns(fi_av_insert(node->av, NULL, 1, NULL, 0, NULL), -FI_EINVAL);
  assert_returns(fi_av_insert(node->av, &address, SIZE_MAX, NULL, 0, NULL), -FI_ENOSPC);
  assert_returns(fi_av_insertsym(node->av, "192.0.2.1", SIZE_MAX, "7", 2, NULL, 0, NULL),
                 -FI_ENOSPC);
  assert_returns(fi_av_insertsym(node->av, "localhost", 2, "7", 1, NULL, 0, NULL), -FI_EINVAL);
  assert_returns(fi_av_insertsym(node->av, "localhost:7", 2, NULL, 1, NULL, 0, NULL), -FI_EINVAL);
  assert_returns(try_lookup(node->av, 0), -FI_EINVAL);

  struct fi_av_attr refused[] = {{.rx_ctx_bits = 33}, {.rx_ctx_bits = -1}, {.flags = FI_READ}};
  for (size_t i = 0; i < COUNT_OF(refused); ++i)
    assert_returns(fi_av_open(node->domain, &refused[i], closed_at_end(), NULL), -FI_EINVAL);
}

TEST(where_the_format_allows_it_one_array_mixes_both_families) {
  struct node* node = open_resources(OPTIONS());
  node->info->addr_format = FI_SOCKADDR;
  struct fid_domain* domain = domain_of_version(node, node->fabric->api_version);
  struct fid_av** opened = closed_at_end();
  assert_ok(fi_av_open(domain, &(struct fi_av_attr){0}, opened, NULL));
  struct fid_av* av = *opened;
  struct {
    struct sockaddr_in first;
    struct sockaddr_in6 second;
    struct sockaddr_in third;
  } addresses = {example_address(1, 7), {AF_INET6, htons(8)}, example_address(3, 9)};
  assert_int_equal(inet_pton(AF_INET6, "2001:db8::ffff", &addresses.second.sin6_addr), 1);
  assert_returns(fi_av_insert(av, &addresses, 3, NULL, 0, NULL), 3);
  assert_string_equal(text_at(av, 1), "[2001:db8::ffff]:8");
  assert_string_equal(text_at(av, 2), "192.0.2.3:9");
  assert_returns(fi_av_insertsym(av, "2001:db8::ffff", 2, "9", 1, NULL, 0, NULL), 2);
  assert_string_equal(text_at(av, 4), "[2001:db8::1:0]:9");
}

TEST(lookup_and_straddr_cut_to_fit_and_give_the_whole_length) {
  struct fid_av* av = open_ipv4()->av;
  const struct sockaddr_in address = example_address(1, 7);
  char* buffer = blank(64);
  size_t length = 4;
  assert_ok(fi_av_lookup(av, insert_example(av, 1, 7), buffer, &length));
  assert_int_equal(length, sizeof address);
  assert_memory_equal(buffer, &address, 4);
  assert_blank(buffer + 4, 60);

  length = 6;
  assert_ptr_equal(fi_av_straddr(av, &address, buffer, &length), buffer);
  assert_string_equal(buffer, "fi_so");
  assert_int_equal(length, sizeof "fi_sockaddr_in://192.0.2.1:7");
  fi_av_straddr(av, &address, buffer, &length);
  fi_addr_t index = FI_ADDR_NOTAVAIL;
  assert_returns(fi_av_insertsvc(av, buffer, NULL, &index, 0, NULL), 1);
  assert_int_equal(index, 0);
}

TEST(a_symmetric_insertion_counts_ports_and_then_hosts) {
  struct fid_av* av = open_ipv4()->av;
  fi_addr_t indices[4];
  assert_returns(fi_av_insertsym(av, "192.0.2.255", 2, "5000", 2, indices, 0, NULL), 4);
  const char* expected[] = {"192.0.2.255:5000", "192.0.2.255:5001", "192.0.3.0:5000",
                            "192.0.3.0:5001"};
  for (size_t i = 0; i < 4; ++i) assert_string_equal(text_at(av, indices[i]), expected[i]);

  // The resolver reads "127.16.9" as 127.16.0.9 without a name server. It is no plain address.
  assert_returns(fi_av_insertsym(av, "127.16.9", 2, "7", 1, indices, 0, NULL), 2);
  assert_string_equal(text_at(av, indices[1]), "127.16.0.10:7");

  assert_returns(fi_av_insertsym(av, "255.255.255.255", 2, "65535", 2, indices, 0, NULL), 1);
  assert_int_equal(indices[1], FI_ADDR_NOTAVAIL);
  assert_int_equal(indices[2], FI_ADDR_NOTAVAIL);
}

TEST(a_service_that_cannot_be_resolved_fails_its_address) {
  struct fid_av* av = open_ipv4()->av;
  fi_addr_t index = 0;
  int error = 0;
  assert_returns(fi_av_insertsvc(av, "192.0.2.1", "no-such-service", &index, FI_SYNC_ERR, &error),
                 0);
  assert_int_equal(index, FI_ADDR_NOTAVAIL);
  assert_int_equal(error, FI_ENODATA);
}

TEST(an_address_with_a_receive_context_names_the_same_entry) {
  struct fi_av_attr attr = {.rx_ctx_bits = 3};
  struct fid_av* av = *extra_av(open_ipv4(), &attr);
  assert_int_equal(attr.type, FI_AV_TABLE);
  insert_example(av, 1, 7);
  assert_string_equal(text_at(av, fi_rx_addr(insert_example(av, 2, 7), 5, 3)), "192.0.2.2:7");
}

TEST(an_asynchronous_av_reports_each_failure_and_then_the_call) {
  struct node* node = open_ipv4();
  struct fid_av* av = *extra_av(node, &(struct fi_av_attr){.flags = FI_EVENT});
  const struct sockaddr_in addresses[] = {example_address(1, 7), {0}, example_address(2, 7)};
  assert_returns(fi_av_insert(av, addresses, 3, NULL, 0, NULL), -FI_ENOEQ);
  assert_ok(av->fid.ops->bind(&av->fid, &node->eq->fid, 0));
  assert_ok(fi_av_insert(av, addresses, 3, NULL, 0, context_of(1)));

  const struct event error = expect_event_error(node->eq);
  assert_ptr_equal(error.context, context_of(1));
  assert_int_equal(error.error_datum, 1);
  uint32_t type = 0;
  struct fi_eq_entry entry;
  assert_returns(fi_eq_read(node->eq, &type, &entry, sizeof entry, 0), sizeof entry);
  assert_int_equal(type, FI_AV_COMPLETE);
  assert_ptr_equal(entry.context, context_of(1));
  assert_int_equal(entry.data, 2);
}

static size_t heap_bytes(void) {
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

TEST(a_million_addresses_take_at_most_56_bytes_each) {
  enum { kCount = 1000000, kBatch = 1000 };
  struct fid_av* av = open_ipv4()->av;
  struct sockaddr_in* batch = blank(kBatch * sizeof *batch);
  const size_t before = heap_bytes();
  if (before == 0) skip_because("needs glibc's allocator, which a sanitizer replaces");
  for (uint32_t host = 0; host < kCount / kBatch; ++host) {
    for (int port = 0; port < kBatch; ++port) batch[port] = example_address(host, port + 1);
    assert_returns(fi_av_insert(av, batch, kBatch, NULL, 0, NULL), kBatch);
  }
  assert_in_range(heap_bytes() - before, kCount * sizeof *batch, kCount * 56);
  assert_int_equal(insert_example(av, 777, 889), 777888);
}

static fi_addr_t source_of_next_message(struct node* from, struct node* to) {
  POST(fi_recv(to->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, context_of(0)));
  POST(fi_inject(from->ep, NULL, 0, from->peer));
  return expect_completion(to->rx_cq, context_of(0)).source;
}

TEST(a_user_id_replaces_the_source_until_its_address_is_removed) {
  const struct options options = OPTIONS(.caps = FI_MSG | FI_SOURCE | FI_AV_USER_ID);
  struct node* a = open_node(options);
  struct node* b = open_node(options);
  a->peer = insert_node(a, b);
  const struct name name = name_of(a);
  fi_addr_t index = 4711;
  assert_returns(fi_av_insert(b->av, &name.address, 1, &index, FI_AV_USER_ID, NULL), 1);
  assert_int_equal(index, 0);
  assert_int_equal(source_of_next_message(a, b), 4711);
  assert_ok(fi_av_remove(b->av, &index, 1, 0));
  assert_int_equal(source_of_next_message(a, b), FI_ADDR_NOTAVAIL);
  assert_int_equal(insert_node(b, a), 0);
  assert_int_equal(source_of_next_message(a, b), 0);
}

/// fi_av_set_user_id, which 1.17's headers lack.
static int set_user_id(struct fid_av* av, fi_addr_t index, fi_addr_t id) {
  enum { kSlot = 10 };
  int (*call)(struct fid_av*, fi_addr_t, fi_addr_t, uint64_t) = NULL;
  assert_true(av->ops->size > kSlot * sizeof call);
  memcpy(&call, (char*)av->ops + kSlot * sizeof call, sizeof call);
  return call(av, index, id, 0);
}

TEST(an_av_opened_for_user_ids_reports_no_source_until_one_is_set) {
  const struct pair p =
      open_pair(OPTIONS(.caps = FI_MSG | FI_SOURCE | FI_AV_USER_ID, .av_flags = FI_AV_USER_ID));
  assert_int_equal(source_of_next_message(p.a, p.b), FI_ADDR_NOTAVAIL);
  assert_ok(set_user_id(p.b->av, p.b->peer, 4711));
  assert_int_equal(source_of_next_message(p.a, p.b), 4711);
  assert_returns(set_user_id(p.b->av, 5, 1), -FI_EINVAL);
  assert_returns(set_user_id(open_ipv4()->av, 0, 1), -FI_EINVAL);
}

/// Has characters that a file's name can't.
static const char* shared_name(pid_t owner) {
  static char name[40];
  (void)snprintf(name, sizeof name, "../test %d%%/", owner);
  return name;
}

static long try_open_named(struct node* node, const char* name, uint64_t flags) {
  struct fi_av_attr attr = {.name = name, .flags = flags};
  return fi_av_open(node->domain, &attr, closed_at_end(), NULL);
}

TEST(a_named_av_is_one_table_for_all_who_open_it) {
  struct node* node = open_ipv4();
  const char* name = shared_name(getpid());
  assert_returns(try_open_named(node, name, FI_READ), -FI_ENOENT);
  struct fid_av** writer = extra_av(node, &(struct fi_av_attr){.name = name});
  struct fi_av_attr attr = {.name = name, .flags = FI_READ, .count = 100000};
  struct fid_av** reader = extra_av(open_ipv4(), &attr);
  insert_example(*writer, 1, 7);
  fi_addr_t second = insert_example(*writer, 2, 7);
  assert_string_equal(text_at(*reader, ((fi_addr_t*)attr.map_addr)[1]), "192.0.2.2:7");
  assert_returns(fi_av_insertsvc(*reader, "192.0.2.3", "7", NULL, 0, NULL), -FI_EACCES);
  assert_returns(fi_av_remove(*reader, &second, 1, 0), -FI_EACCES);

  assert_ok(fi_av_remove(*writer, &second, 1, 0));
  assert_returns(try_lookup(*reader, second), -FI_EINVAL);
  assert_int_equal(insert_example(*writer, 3, 7), 2);
  assert_int_equal(insert_example(*writer, 2, 7), second);
  CLOSE(*writer);
  assert_string_equal(text_at(*reader, 0), "192.0.2.1:7");
  CLOSE(*reader);
  assert_returns(try_open_named(node, name, FI_READ), -FI_ENOENT);

  char* endless = memset(blank(300), 'x', 299);
  assert_returns(try_open_named(node, endless, 0), -FI_EINVAL);
}

TEST(a_full_named_av_refuses_more) {
  struct fid_av* av = *extra_av(open_ipv4(), &(struct fi_av_attr){.name = shared_name(getpid())});
  capture_log();
  assert_returns(fi_av_insertsym(av, "192.0.2.1", 1, "1", 16385, NULL, 0, NULL), 16384);
  expect_logged("is full");
}

static void insert_alongside(struct process* parent) {
  struct fid_av* av = *extra_av(open_ipv4(), &(struct fi_av_attr){.name = shared_name(getppid())});
  synchronize(parent);
  for (uint16_t port = 1; port <= 500; ++port) insert_example(av, 1, port);
  synchronize(parent);
  serve_forever();
}

TEST(processes_insert_into_a_named_av_at_once_and_a_dead_one_leaves_nothing) {
  struct node* node = open_ipv4();
  struct fi_av_attr attr = {.name = shared_name(getpid())};
  struct fid_av** av = extra_av(node, &attr);
  struct process* child = start_child(insert_alongside);
  synchronize(child);
  for (uint16_t port = 1; port <= 500; ++port) insert_example(*av, 2, port);
  synchronize(child);
  assert_int_equal(insert_example(*av, 3, 7), 1000);

  CLOSE(*av);
  kill_child(child);
  assert_returns(try_lookup(*extra_av(node, &attr), 0), -FI_EINVAL);
}

TEST(an_endpoint_learns_of_what_others_insert_into_its_named_av) {
  const struct options options = OPTIONS(.caps = FI_MSG | FI_SOURCE | FI_SHARED_AV);
  struct node* a = open_node(options);
  struct node* b = open_resources(options);
  struct fi_av_attr attr = {.name = shared_name(getpid())};
  struct fid_av* writer = *extra_av(a, &attr);
  CLOSE(b->av);
  attr.flags = FI_READ;
  assert_ok(fi_av_open(b->domain, &attr, &b->av, NULL));
  open_endpoint(b, b->info);
  a->peer = insert_node(a, b);
  assert_int_equal(source_of_next_message(a, b), FI_ADDR_NOTAVAIL);

  const struct name name = name_of(a);
  assert_returns(fi_av_insert(writer, &name.address, 1, &b->peer, 0, NULL), 1);
  assert_int_equal(source_of_next_message(a, b), b->peer);
  assert_int_equal(source_of_next_message(b, a), a->peer);
}
