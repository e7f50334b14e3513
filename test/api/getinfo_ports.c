// Which ports and addresses fi_getinfo chooses.
#include <ctype.h>
#include <netdb.h>
#include <stdio.h>

#include "../../util/softnic/softnic.h"
#include "getinfo_fixture.h"

static const char* own_address(void) { return getenv("WEFT_ADDRESS"); }

static const char* own_address6(void) {
  const char* address = getenv("WEFT_ADDRESS6");
  if (!address) skip_because("needs the port's IPv6 address in WEFT_ADDRESS6");
  return address;
}

static void assert_address(const void* address, size_t length, const char* host, const char* port) {
  char actual_host[NI_MAXHOST];
  char actual_port[NI_MAXSERV];
  assert_non_null(address);
  assert_ok(getnameinfo(address, length, actual_host, sizeof actual_host, actual_port,
                        sizeof actual_port, NI_NUMERICHOST | NI_NUMERICSERV));
  assert_string_equal(actual_host, host);
  assert_string_equal(actual_port, port);
}

static void assert_source(const struct fi_info* info, const char* host, const char* port) {
  if (!info) FAIL("fi_getinfo offers nothing");
  assert_int_equal(info->addr_format, strchr(host, ':') ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN);
  assert_address(info->src_addr, info->src_addrlen, host, port);
}

static void assert_destination(const struct fi_info* info, const char* host, const char* port) {
  if (!info) FAIL("fi_getinfo offers nothing");
  assert_address(info->dest_addr, info->dest_addrlen, host, port);
}

/// Hints for the port at WEFT_ADDRESS, on a machine that may have several.
static struct fi_info* port_hints(void) {
  const struct fi_info* own = query(API_VERSION, own_address(), NULL, FI_SOURCE, NULL);
  assert_non_null(own);
  struct fi_info* hints = hints_for(FI_EP_RDM, FI_MSG, 0);
  hints->domain_attr->name = strdup(own->domain_attr->name);
  return hints;
}

TEST(no_node_localhost_and_the_wildcard_all_mean_the_ports_own_address) {
  const struct fi_info* hints = port_hints();
  assert_source(answer(hints), own_address(), "0");
  assert_null(answer(hints)->dest_addr);
  const char* nodes[] = {NULL, "localhost", "127.0.0.1", "127.0.1.1", "0.0.0.0", own_address()};
  for (size_t i = 0; i < COUNT_OF(nodes); i++) {
    assert_source(query(API_VERSION, nodes[i], "4711", FI_SOURCE, hints), own_address(), "4711");
    const struct fi_info* toward = query(API_VERSION, nodes[i], "4711", 0, hints);
    assert_source(toward, own_address(), "0");
    assert_destination(toward, own_address(), "4711");
  }
}

TEST(the_node_or_the_format_chooses_ipv6) {
  char node[128];
  snprintf(node, sizeof node, "fi_sockaddr_in6://[%s]:9", own_address6());
  const struct fi_info* toward = query(API_VERSION, node, NULL, 0, NULL);
  assert_source(toward, own_address6(), "0");
  assert_destination(toward, own_address6(), "9");
  struct fi_info* hints = port_hints();
  hints->addr_format = FI_SOCKADDR_IN6;
  assert_source(answer(hints), own_address6(), "0");
  assert_null(query(API_VERSION, own_address(), NULL, FI_SOURCE, hints));
}

TEST(hinted_addresses_fill_the_side_that_node_and_service_leave_open) {
  struct fi_info* hints = query(API_VERSION, own_address(), "5", FI_SOURCE, port_hints());
  assert_source(answer(hints), own_address(), "5");
  assert_source(query(API_VERSION, NULL, "6", FI_SOURCE, hints), own_address(), "6");
  hints = query(API_VERSION, own_address(), "7", 0, hints);
  assert_source(hints, own_address(), "5");
  assert_destination(answer(hints), own_address(), "7");
  assert_destination(query(API_VERSION, NULL, "6", FI_SOURCE, hints), own_address(), "7");
}

TEST(the_hinted_address_of_the_side_that_node_and_service_name_is_ignored) {
  struct fi_info* hints = query(API_VERSION, own_address(), "7", 0, port_hints());
  ((struct sockaddr*)hints->src_addr)->sa_family = AF_UNIX;
  assert_source(query(API_VERSION, NULL, "6", FI_SOURCE, hints), own_address(), "6");
  hints = query(API_VERSION, own_address(), "7", 0, port_hints());
  ((struct sockaddr*)hints->dest_addr)->sa_family = AF_UNIX;
  assert_destination(query(API_VERSION, NULL, "6", 0, hints), own_address(), "6");
}

TEST(a_neighbour_is_reached_from_the_address_on_its_subnet) {
  require_softnic();
  const struct fi_info* info = query(API_VERSION, "127.77.3.4", "1", 0, NULL);
  assert_source(info, own_address(), "0");
  assert_destination(info, "127.77.3.4", "1");
  assert_string_equal(info->fabric_attr->name, "127.77.0.0/16");
}

TEST(an_address_that_no_port_has_or_reaches_is_declined_with_the_reason) {
  require_softnic();
  capture_log();
  assert_null(query(API_VERSION, "127.78.0.1", "1", 0, NULL));
  assert_true(
      times_logged("no route to the destination (asked source any, destination 127.78.0.1:1"));
  assert_null(query(API_VERSION, "127.77.0.2", "1", FI_SOURCE, NULL));
  assert_true(times_logged("not the source address (asked source 127.77.0.2:1"));
}

TEST(a_bad_name_or_address_gives_no_data_and_a_reason) {
  capture_log();
  assert_null(query(API_VERSION, "localhost", NULL, FI_NUMERICHOST, NULL));
  assert_true(times_logged("can't resolve node \"localhost\""));
  assert_null(query(API_VERSION, own_address(), "65536", 0, NULL));
  assert_true(times_logged("a port is from 0 to 65535"));
  struct fi_info* hints = answer(NULL);
  hints->src_addrlen = 3;
  assert_null(query(API_VERSION, NULL, NULL, 0, hints));
  assert_true(times_logged("shorter than a sockaddr_in"));
}

TEST(a_fabric_name_selects_a_subnet) {
  struct fi_info* hints = port_hints();
  hints->fabric_attr->name = strdup(answer(hints)->fabric_attr->name);
  assert_source(answer(hints), own_address(), "0");
  hints->fabric_attr->name[0] = 'x';
  capture_log();
  assert_null(query(API_VERSION, NULL, NULL, 0, hints));
  assert_true(times_logged("fabric_attr->name asks for another subnet"));
}

TEST(the_interface_setting_takes_a_list_in_any_letter_case) {
  const struct fi_info* hints = port_hints();
  char list[128];
  snprintf(list, sizeof list, "nowhere0 , %s", hints->domain_attr->name);
  for (char* letter = list; *letter; letter++) *letter = (char)toupper(*letter);
  set_variable("FI_WEFT_IFACE", list);
  assert_source(answer(hints), own_address(), "0");
  set_variable("FI_WEFT_IFACE", "nowhere0");
  capture_log();
  assert_null(query(API_VERSION, NULL, NULL, 0, hints));
  assert_true(times_logged("FI_WEFT_IFACE doesn't name it"));
}

static void reset_softnic(void* unused) {
  (void)unused;
  softnic_find()->reset();
}

static void assert_nothing_offered(const char* setting, const char* value, const char* reason) {
  require_softnic();
  capture_log();
  defer(reset_softnic, NULL);
  assert_ok(softnic_find()->set(setting, value));
  assert_null(query(API_VERSION, NULL, NULL, 0, NULL));
  assert_true(times_logged(reason));
  assert_int_equal(warnings_logged(), 0);
}

TEST(a_port_that_is_down_is_not_offered) {
  assert_nothing_offered("port", "down", "softnic0 is not offered: the port is not active");
}

TEST(a_port_without_an_address_is_not_offered) {
  assert_nothing_offered("fail", "rdma_bind_addr:1-:ENODEV", "no IP address leads to the port");
}

TEST(without_a_device_there_is_no_data_and_no_warning) {
  assert_nothing_offered("removed", "1", "can open no RDMA device");
}

TEST(an_open_domain_in_the_hints_selects_its_port_unless_it_is_a_strangers) {
  const struct node* node = open_resources(OPTIONS(.type = FI_EP_RDM));
  struct fi_info* hints = hints_for(FI_EP_RDM, FI_RMA, BASIC_MR);
  hints->fabric_attr->fabric = node->fabric;
  hints->domain_attr->domain = node->domain;
  const struct fi_info* info = answer(hints);
  assert_string_equal(info->domain_attr->name, node->info->domain_attr->name);
  assert_null(info->next);
  // Open MPI would share an echoed domain, whose mr_mode may be another.
  assert_null(info->domain_attr->domain);

  struct fi_ops operations = {.size = sizeof operations};
  struct fid_domain stranger = {.fid = {.fclass = FI_CLASS_DOMAIN, .ops = &operations}};
  hints->domain_attr->domain = &stranger;
  assert_null(query(API_VERSION, NULL, NULL, 0, hints));
}

TEST(a_passive_endpoint_in_the_hints_gives_its_address_to_msg_entries) {
  const struct node* listener = open_listener(OPTIONS(.type = FI_EP_MSG, .caps = FI_MSG));
  const struct name name = name_of(listener);
  struct fi_info* hints = hints_for(FI_EP_UNSPEC, FI_MSG, 0);
  hints->handle = &listener->pep->fid;
  const struct fi_info* info = answer(hints);
  assert_int_equal(info->ep_attr->type, FI_EP_MSG);
  assert_ptr_equal(info->handle, hints->handle);
  assert_memory_equal(info->src_addr, &name.address, name.size);
}
