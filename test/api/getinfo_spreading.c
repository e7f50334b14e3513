// How fi_getinfo spreads the ranks of a host over its ports. A process reads its rank once, so each
// rank here is a child.
#include <stdio.h>

#include "getinfo_fixture.h"
#include "support/traffic.h"

static const char* const kLaunchers[] = {"OMPI_COMM_WORLD_LOCAL_RANK",
                                         "MPI_LOCALRANKID",
                                         "MVP_COMM_WORLD_LOCAL_RANK",
                                         "MV2_COMM_WORLD_LOCAL_RANK",
                                         "PALS_LOCAL_RANKID",
                                         "FLUX_TASK_LOCAL_ID",
                                         "SLURM_LOCALID"};

/// The numbers of softnic's devices, as digits.
struct order {
  char digits[16];
};

static struct order order_in(const struct fi_info* list, enum fi_ep_type type) {
  struct order order = {""};
  size_t count = 0;
  for (; list; list = list->next) {
    if (list->ep_attr->type != type) continue;
    assert_true(count + 1 < sizeof order.digits);
    order.digits[count++] = list->domain_attr->name[strlen("softnic")];
  }
  return order;
}

static void assert_order(const struct fi_info* list, const char* expected) {
  const struct order order = order_in(list, FI_EP_RDM);
  assert_string_equal(order.digits, expected);
}

/// The children get this many devices, and no launcher, whatever started the test.
static void use_devices(const char* count) {
  require_softnic();
  set_variable("WEFT_SOFTNIC_DEVICES", count);
  for (size_t i = 0; i < COUNT_OF(kLaunchers); ++i) set_variable(kLaunchers[i], NULL);
}

static void tell_order(struct process* parent) {
  const struct order order = order_in(answer(NULL), FI_EP_RDM);
  tell(parent, order);
}

/// `rank` may be null.
static void expect_order(const char* rank, const char* expected) {
  set_variable("SLURM_LOCALID", rank);
  struct process* child = start_child(tell_order);
  struct order order;
  hear(child, order);
  join_child(child);
  assert_string_equal(order.digits, expected);
}

static void run_as_second_rank(void (*body)(struct process* parent)) {
  use_devices("3");
  set_variable("SLURM_LOCALID", "1");
  join_child(start_child(body));
}

TEST(each_rank_of_a_host_starts_at_another_port) {
  use_devices("3");
  expect_order("0", "012");
  expect_order("1", "120");
  expect_order("2", "201");
  expect_order("3", "012");
}

TEST(the_even_ranks_alone_use_both_of_two_ports) {
  use_devices("2");
  expect_order("0", "01");
  expect_order("2", "10");
}

TEST(without_a_rank_the_order_is_always_the_same) {
  use_devices("3");
  const char* ranks[] = {NULL, NULL, "", "-1", "1x", "4294967297"};
  for (size_t i = 0; i < COUNT_OF(ranks); ++i) expect_order(ranks[i], "012");
}

TEST(every_launcher_is_heard_before_the_resource_manager_that_it_runs_under) {
  use_devices("3");
  for (size_t i = 0; i + 1 < COUNT_OF(kLaunchers); ++i) {
    set_variable(kLaunchers[i], "2");
    expect_order("1", "201");
    set_variable(kLaunchers[i], NULL);
  }
}

TEST(a_much_slower_port_is_first_for_no_rank) {
  use_devices("3");
  set_variable("WEFT_SOFTNIC_SPEED_0", "25");
  expect_order("0", "120");
  expect_order("1", "210");
  expect_order("3", "120");
}

TEST(ranks_are_not_spread_over_different_subnets) {
  use_devices("3");
  set_variable("WEFT_SOFTNIC_SUBNETS", "separate");
  expect_order("1", "012");
}

TEST(ranks_are_spread_only_over_the_ports_that_the_settings_allow) {
  use_devices("3");
  set_variable("FI_WEFT_RAILS", "1");
  expect_order("1", "012");
  set_variable("FI_WEFT_RAILS", "softnic0,softnic2");
  expect_order("1", "210");
  set_variable("FI_WEFT_RAILS", NULL);
  set_variable("FI_WEFT_IFACE", "softnic1,softnic2");
  expect_order("1", "21");
}

static void ask_again_and_again(struct process* parent) {
  (void)parent;
  assert_order(answer(NULL), "120");
  set_variable("SLURM_LOCALID", "2");
  assert_order(answer(NULL), "120");
  assert_order(answer(hints_for(FI_EP_RDM, FI_TAGGED, 0)), "120");
  assert_string_equal(answer(hints_for(FI_EP_MSG, FI_MSG, 0))->domain_attr->name, "softnic1");
}

TEST(every_call_of_a_process_gives_the_same_order) { run_as_second_rank(ask_again_and_again); }

static void ask_by_name(struct process* parent) {
  (void)parent;
  assert_order(query(API_VERSION, NULL, "4711", FI_SOURCE, NULL), "012");
  assert_order(query(API_VERSION, "localhost", "4711", 0, NULL), "012");
  assert_order(query(API_VERSION, "127.77.9.9", "4711", 0, NULL), "012");
  assert_order(query(API_VERSION, "127.77.2.1", "4711", 0, NULL), "201");
  assert_order(query(API_VERSION, "127.77.0.1", NULL, FI_SOURCE, NULL), "0");
  struct fi_info* hints = hints_for(FI_EP_RDM, FI_MSG, 0);
  hints->domain_attr->name = strdup("softnic2");
  assert_order(answer(hints), "2");
}

TEST(a_request_that_names_an_address_a_service_or_a_domain_is_not_rotated) {
  run_as_second_rank(ask_by_name);
}

static void talk_from_the_first_entry(struct process* other, const char* port) {
  set_variable("FI_WEFT_SHM", "1");
  const struct fi_info* first = answer(hints_for(FI_EP_RDM, FI_TAGGED, 0));
  struct name own = {.size = first->src_addrlen};
  memcpy(&own.address, first->src_addr, own.size);
  struct node* node = open_node(OPTIONS(.name = &own));
  assert_string_equal(node->info->domain_attr->name, port);
  meet(other, node);
  const struct message* receive = post_receive(node, FI_ADDR_UNSPEC, 1, kRendezvousSize);
  const struct message* send = post_send(node, node->peer, 1, kRendezvousSize);
  expect_received(receive);
  expect_sent(send);
  assert_int_equal(statistics_of(node).shm_sent.messages, 1);
  synchronize(other);
}

static void be_the_first_rank(struct process* other) {
  talk_from_the_first_entry(other, "softnic0");
}

static void be_the_second_rank(struct process* parent) {
  (void)parent;
  set_variable("MPI_LOCALRANKID", "0");
  struct process* other = start_child(be_the_first_rank);
  set_variable("MPI_LOCALRANKID", NULL);
  talk_from_the_first_entry(other, "softnic1");
  join_child(other);
}

TEST(ranks_on_different_ports_still_share_memory) { run_as_second_rank(be_the_second_rank); }
