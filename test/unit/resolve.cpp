// The ways to write an address. No case asks a name server.
#include "base/resolve.hpp"

#include <net/if.h>

extern "C" {
#include "../api/support.h"
}

namespace {

void assert_resolves(const char* node, const char* service, const char* expected) {
  const auto address = weft::resolve(node, service, AF_UNSPEC, true, false);
  if (!address) FAIL("%s is refused", node);
  assert_string_equal(address->text().c_str(), expected);
}

void assert_refused(const char* node, const char* service, int family, const char* reason) {
  capture_log();
  forget_log();
  const auto address = weft::resolve(node, service, family, true, false);
  if (address) FAIL("%s resolves to %s", node, address->text().c_str());
  assert_int_equal(address.error().code(), FI_WEFT_E_UNKNOWN_NAME);
  assert_int_equal(times_logged(reason), 1);
}

}  // namespace

TEST(an_address_may_carry_brackets_a_port_and_a_format) {
  assert_resolves("192.0.2.1", "7", "192.0.2.1:7");
  assert_resolves("192.0.2.1:7", nullptr, "192.0.2.1:7");
  assert_resolves("192.0.2.1:7", "7", "192.0.2.1:7");
  assert_resolves("2001:db8::7", nullptr, "[2001:db8::7]:0");
  assert_resolves("[2001:DB8::1]", "65535", "[2001:db8::1]:65535");
  assert_resolves("fi_sockaddr_in://192.0.2.1:7", nullptr, "192.0.2.1:7");
  assert_resolves("fi_sockaddr_in6://[2001:db8::1]:7", nullptr, "[2001:db8::1]:7");
  assert_resolves("fi_sockaddr://[::1]", "", "[::1]:0");
}

TEST(an_ipv4_address_in_ipv6_notation_is_ipv4) {
  assert_resolves("::ffff:192.0.2.1", "7", "192.0.2.1:7");
}

TEST(a_link_local_address_keeps_its_zone) {
  for (const char* node : {"fe80::1%lo", "[fe80::1%lo]:7"}) {
    assert_int_equal(weft::resolve(node, "7", AF_UNSPEC, true, false)->zone(),
                     if_nametoindex("lo"));
  }
}

TEST(no_node_is_loopback_or_the_wildcard_and_ipv4_comes_first) {
  assert_resolves(nullptr, "7", "127.0.0.1:7");
  assert_string_equal(weft::resolve(nullptr, nullptr, AF_INET6, true, true)->text().c_str(),
                      "[::]:0");
  assert_string_equal(
      weft::resolve("localhost:7", nullptr, AF_UNSPEC, false, false)->text().c_str(),
      "127.0.0.1:7");
}

TEST(a_malformed_address_is_refused_with_the_reason) {
  assert_refused("[::1", nullptr, AF_UNSPEC, "bracket isn't closed");
  assert_refused("[::1]7", nullptr, AF_UNSPEC, "only a port may follow");
  assert_refused("192.0.2.1:7", "8", AF_UNSPEC, "two different ports");
  assert_refused("fi_sockaddr_ib://1", nullptr, AF_UNSPEC, "the format is neither");
  assert_refused("fi_sockaddr_in://192.0.2.1", nullptr, AF_INET6, "the other IP version");
  assert_refused("fi_sockaddr_in://[::1]", nullptr, AF_UNSPEC, "can't resolve");
  assert_refused("fe80::1%nowhere0", nullptr, AF_UNSPEC, "can't resolve");
  for (const char* port : {"65536", "65537", "-1", " 7", "99999999999999999999"}) {
    assert_refused("192.0.2.1", port, AF_UNSPEC, "from 0 to 65535");
  }
}
