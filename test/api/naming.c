// Every way of writing this host's address means the same in every call.
#include <arpa/inet.h>
#include <ctype.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>

#include "support.h"
#include "support/connected.h"

/// A way of writing `own`.
struct spelling {
  const char* own;
  const char* host;
};

static struct name name_at(const char* host, uint16_t port) {
  struct addrinfo* found = NULL;
  assert_ok(getaddrinfo(host, "0", &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found));
  struct name name = {.size = found->ai_addrlen};
  memcpy(&name.address, found->ai_addr, name.size);
  freeaddrinfo(found);
  ((struct sockaddr_in*)&name.address)->sin_port = htons(port);
  return name;
}

/// A guest's link-local address, with its zone. Null elsewhere.
static const char* link_local_address(void) {
  static char text[NI_MAXHOST];
  struct ifaddrs* list = NULL;
  if (!getenv("WEFT_GUEST") || getifaddrs(&list) != 0) return NULL;
  for (const struct ifaddrs* each = list; each; each = each->ifa_next) {
    const struct sockaddr_in6* address = (const struct sockaddr_in6*)each->ifa_addr;
    if (!address || address->sin6_family != AF_INET6 || strcmp(each->ifa_name, "eth0") != 0 ||
        !IN6_IS_ADDR_LINKLOCAL(&address->sin6_addr))
      continue;
    assert_ok(
        getnameinfo(each->ifa_addr, sizeof *address, text, sizeof text, NULL, 0, NI_NUMERICHOST));
  }
  freeifaddrs(list);
  return *text ? text : NULL;
}

/// Ends with a null host.
static const struct spelling* spellings(void) {
  static struct spelling all[10];
  static char mapped[64];
  static char zoneless[64];
  struct spelling* next = all;
  const char* own = getenv("WEFT_ADDRESS");
  if (own && !strchr(own, ':')) {
    (void)snprintf(mapped, sizeof mapped, "::ffff:%s", own);
    const char* hosts[] = {"127.0.0.1", "127.0.1.1", "0.0.0.0", "::ffff:127.0.0.1", mapped};
    for (size_t i = 0; i < COUNT_OF(hosts); ++i) *next++ = (struct spelling){own, hosts[i]};
  }
  own = getenv("WEFT_ADDRESS6");
  if (own) {
    *next++ = (struct spelling){own, "::1"};
    *next++ = (struct spelling){own, "::"};
  }
  own = link_local_address();
  if (own) {
    (void)snprintf(zoneless, sizeof zoneless, "%.*s", (int)strcspn(own, "%"), own);
    *next++ = (struct spelling){own, zoneless};
  }
  return all;
}

#define FOR_EACH_SPELLING(each) \
  for (const struct spelling*(each) = spellings(); (each)->host; clean_up(), ++(each))

static void replace_address(void** field, size_t* length, struct name name) {
  free(*field);
  *field = malloc(name.size);
  assert_non_null(*field);
  memcpy(*field, &name.address, *length = name.size);
}

static void assert_host(struct name name, const char* own) {
  assert_same_name(name, name_at(own, port_of(&name)));
}

static void assert_entry(struct fid_av* av, fi_addr_t index, struct name expected) {
  struct name name = {.size = sizeof name.address};
  assert_ok(fi_av_lookup(av, index, &name.address, &name.size));
  assert_same_name(name, expected);
}

static struct options datagram_options(void) {
  return OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG);
}

TEST(a_server_at_localhost_is_reached_by_that_name) {
  const struct options kinds[] = {OPTIONS(.caps = FI_MSG), datagram_options()};
  for (size_t i = 0; i < COUNT_OF(kinds); ++i) {
    struct options options = kinds[i];
    options.address = "localhost";
    struct node* server = open_node(options);
    struct node* client = open_node(options);
    const struct name name = name_of(server);
    char service[8];
    (void)snprintf(service, sizeof service, "%u", port_of(&name));
    const char* nodes[] = {"localhost", NULL};
    for (size_t j = 0; j < COUNT_OF(nodes); ++j) {
      assert_returns(fi_av_insertsvc(client->av, nodes[j], service, &client->peer, 0, NULL), 1);
      POST(fi_recv(server->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
      POST(fi_send(client->ep, NULL, 0, NULL, client->peer, NULL));
      expect_completion(client->tx_cq, NULL);
      expect_completion(server->rx_cq, NULL);
    }
  }
}

TEST(getinfo_reads_a_hinted_address_as_it_reads_a_node) {
  FOR_EACH_SPELLING(each) {
    struct fi_info* hints = get_info(OPTIONS(.address = each->own));
    defer((void (*)(void*))fi_freeinfo, hints);
    replace_address(&hints->src_addr, &hints->src_addrlen, name_at(each->host, 5));
    replace_address(&hints->dest_addr, &hints->dest_addrlen, name_at(each->host, 7));
    struct fi_info* info = NULL;
    assert_ok(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info));
    defer((void (*)(void*))fi_freeinfo, info);
    const struct name source = name_at(each->own, 5);
    const struct name destination = name_at(each->own, 7);
    assert_memory_equal(info->src_addr, &source.address, source.size);
    assert_memory_equal(info->dest_addr, &destination.address, destination.size);
  }
}

TEST(every_kind_of_insertion_gives_the_ports_own_address) {
  FOR_EACH_SPELLING(each) {
    struct node* node = open_resources(OPTIONS(.address = each->own));
    fi_addr_t indices[2];
    assert_returns(fi_av_insertsvc(node->av, each->host, "7", indices, 0, NULL), 1);
    assert_entry(node->av, indices[0], name_at(each->own, 7));
    assert_returns(fi_av_insertsym(node->av, each->host, 1, "7", 2, indices, 0, NULL), 2);
    assert_entry(node->av, indices[1], name_at(each->own, 8));

    node->info->addr_format = FI_SOCKADDR;
    struct fid_domain* domain = domain_of_version(node, node->fabric->api_version);
    struct fid_av** av = closed_at_end();
    assert_ok(fi_av_open(domain, &(struct fi_av_attr){0}, av, NULL));
    const struct name name = name_at(each->host, 9);
    assert_returns(fi_av_insert(*av, &name.address, 1, indices, 0, NULL), 1);
    assert_entry(*av, indices[0], name_at(each->own, 9));
    assert_returns(fi_av_insertsvc(*av, NULL, "6", indices, 0, NULL), 1);
    assert_entry(*av, indices[0], name_at(each->own, 6));
  }
}

TEST(an_endpoint_takes_the_ports_own_address_from_setname_or_an_edited_info) {
  const struct options kinds[] = {OPTIONS(), datagram_options(), direct_options(),
                                  engine_options()};
  FOR_EACH_SPELLING(each) {
    struct name name = name_at(each->host, 0);
    for (size_t i = 0; i < COUNT_OF(kinds); ++i) {
      struct options options = kinds[i];
      options.address = each->own;
      options.disabled = true;
      struct node* node = open_node(options);
      assert_ok(fi_setname(&node->ep->fid, &name.address, name.size));
      assert_host(name_of(node), each->own);
      CLOSE(node->ep);

      replace_address(&node->info->src_addr, &node->info->src_addrlen, name);
      open_endpoint(node, node->info);
      assert_ok(fi_enable(node->ep));
      assert_host(name_of(node), each->own);
    }
  }
}

TEST(a_passive_endpoint_takes_it_too_but_keeps_the_wildcard) {
  FOR_EACH_SPELLING(each) {
    const bool is_wildcard = each->host[strspn(each->host, "0.:")] == 0;
    const char* expected = is_wildcard ? each->host : each->own;
    struct name name = name_at(each->host, 0);
    struct node* node = open_resources(OPTIONS(.type = FI_EP_MSG, .address = each->own));
    assert_ok(fi_passive_ep(node->fabric, node->info, &node->pep, NULL));
    assert_ok(fi_setname(&node->pep->fid, &name.address, name.size));
    assert_host(name_of(node), expected);
    CLOSE(node->pep);

    replace_address(&node->info->src_addr, &node->info->src_addrlen, name);
    assert_ok(fi_passive_ep(node->fabric, node->info, &node->pep, NULL));
    assert_host(name_of(node), expected);
  }
}

MSG_TEST(connect_reaches_a_listener_by_any_spelling) {
  FOR_EACH_SPELLING(each) {
    options.address = each->own;
    struct node* listener = open_listener(options);
    const struct name own = name_of(listener);
    const struct name name = name_at(each->host, port_of(&own));
    struct node* caller = open_node(options);
    assert_ok(fi_connect(caller->ep, &name.address, NULL, 0));
    accept_caller(listener);
    expect_event(caller->eq, FI_CONNECTED);
    expect_event(listener->eq, FI_CONNECTED);
  }
}

// An address from fi_getname has the zone by which its own host knows the link.
TEST(a_peers_link_local_address_is_reached_whatever_zone_it_came_with) {
  const char* own = link_local_address();
  if (!own) skip_because("needs a guest's link-local address");
  struct options options = datagram_options();
  options.address = own;
  struct node* node = open_node(options);
  struct name name = name_of(node);
  ((struct sockaddr_in6*)&name.address)->sin6_scope_id = 4711;
  POST(fi_send(node->ep, NULL, 0, NULL, insert_name(node, &name), NULL));
  expect_completion(node->tx_cq, NULL);

  options = direct_options();
  options.address = own;
  struct node* listener = open_listener(options);
  name = name_of(listener);
  ((struct sockaddr_in6*)&name.address)->sin6_scope_id = 4711;
  assert_ok(fi_connect(open_node(options)->ep, &name.address, NULL, 0));
  expect_event(listener->eq, FI_CONNREQ);
}

TEST(a_domain_name_is_read_as_the_interface_setting_is) {
  struct node* node = open_resources(OPTIONS());
  char** name = &node->info->domain_attr->name;
  char own[64];
  char spelt[80];
  (void)snprintf(own, sizeof own, "%s", *name);
  (void)snprintf(spelt, sizeof spelt, "%s%s", own, strchr(own, ':') ? "" : ":1");
  for (char* letter = spelt; *letter; ++letter) *letter = (char)toupper(*letter);
  free(*name);
  *name = strdup(spelt);
  set_variable("FI_WEFT_IFACE", spelt);

  struct fi_info* info = NULL;
  assert_ok(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, node->info, &info));
  defer((void (*)(void*))fi_freeinfo, info);
  assert_string_equal(info->domain_attr->name, own);
  domain_of_version(node, node->fabric->api_version);
  open_endpoint(node, node->info);
}
