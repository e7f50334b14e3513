#include "local.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../support/connected.h"

void use_the_default_lanes(void) {
  unsetenv("FI_WEFT_SHM");
  unsetenv("WEFT_TEST_SHM");
}

struct node* open_remote_node(struct options options) {
  set_variable("FI_WEFT_SHM", "0");
  struct node* node = open_node(options);
  set_variable("FI_WEFT_SHM", NULL);
  return node;
}

void forbid_shared_memory(struct node* node) {
  enum { kPermitted = FI_OPT_XPU_TRIGGER + 2 };  // libfabric 1.17 has no name for it.
  bool permitted = false;
  assert_ok(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, kPermitted, &permitted, sizeof permitted));
  permitted = true;
  size_t size = sizeof permitted;
  assert_ok(fi_getopt(&node->ep->fid, FI_OPT_ENDPOINT, kPermitted, &permitted, &size));
  assert_false(permitted);
}

struct pair open_local_pair(struct options options) {
  const struct pair pair = open_linked_pair(options);
  assert_sessions(pair.a, 1, 0);
  assert_sessions(pair.b, 1, 0);
  return pair;
}

fi_addr_t link_to_hub(struct node* hub, struct node* other) {
  const fi_addr_t address = insert_node(hub, other);
  other->peer = insert_node(other, hub);
  pass_message_to(hub, address, other, kInlineSize);
  pass_message(other, hub, kInlineSize);
  return address;
}

void check_sessions(struct place place, const struct node* node, size_t local, size_t remote) {
  const struct fi_weft_statistics all = statistics_of(node);
  if (all.shm_sessions == local && all.sessions == local + remote) return;
  fail_at(place.file, place.line, "%" PRIu64 " of %" PRIu64 " sessions are local, not %zu of %zu",
          all.shm_sessions, all.sessions, local, local + remote);
}

void exchange_each_protocol(struct node* node) {
  FOR_EACH_PROTOCOL(size) {
    const struct message* receive = post_receive(node, node->peer, size, size);
    const struct message* send = post_send(node, node->peer, size, size);
    expect_received(receive);
    expect_sent(send);
  }
}

void exchange_and_serve(struct process* parent) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  meet(parent, node);
  exchange_each_protocol(node);
  synchronize(parent);
  serve_forever();
}

struct process* start_local_peer(struct node* node) {
  struct process* child = start_child(exchange_and_serve);
  meet(child, node);
  exchange_each_protocol(node);
  synchronize(child);
  return child;
}

size_t expect_each_to_end_once(struct fid_cq* cq, size_t count) {
  bool* has_ended = blank(count);
  size_t errors = 0;
  for (size_t i = 0; i < count; ++i) {
    const struct completion completion = next_completion(cq);
    const size_t number = number_of(completion.context);
    assert_in_range(number, 0, count - 1);
    if (has_ended[number]) FAIL("operation %zu ended twice", number);
    has_ended[number] = true;
    errors += completion.err != 0;
  }
  expect_no_completion(cq);
  return errors;
}

size_t find_mappings(const char* name, struct mapping* found, size_t room) {
  FILE* maps = fopen("/proc/self/maps", "r");
  if (!maps) FAIL("can't open /proc/self/maps");
  size_t count = 0;
  for (char line[512]; fgets(line, sizeof line, maps);) {
    if (!strstr(line, name)) continue;
    char* rest = NULL;
    const uintptr_t start = strtoumax(line, &rest, 16);
    const size_t size = strtoumax(rest + 1, &rest, 16) - start;
    rest = strchr(strchr(rest, ':'), ' ');  // Past the device.
    if (count < room)
      found[count] = (struct mapping){(char*)start, size, strtoumax(rest, NULL, 10)};
    ++count;
  }
  (void)fclose(maps);
  return count;
}

struct socket_name socket_name_of(const struct node* node) {
  const struct name own = name_of(node);
  char port[16];
  (void)snprintf(port, sizeof port, ":%u/", port_of(&own));
  for (int descriptor = 0; descriptor < 1024; ++descriptor) {
    struct socket_name name = {.size = sizeof name.address};
    if (getsockname(descriptor, (struct sockaddr*)&name.address, &name.size) != 0) continue;
    const char* text = name.address.sun_path + 1;
    if (name.address.sun_family == AF_UNIX && strstr(text, "weft/") == text && strstr(text, port))
      return name;
  }
  FAIL("the node has no abstract socket");
}

static void close_socket(void* descriptor) { close((int)(intptr_t)descriptor); }

int open_plain_socket(void) {
  const int descriptor = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  assert_true(descriptor >= 0);
  defer(close_socket, (void*)(intptr_t)descriptor);
  return descriptor;
}

int take_socket_of(struct node* node) {
  const struct socket_name name = socket_name_of(node);
  forbid_shared_memory(node);
  const int listener = open_plain_socket();
  assert_ok(bind(listener, (const struct sockaddr*)&name.address, name.size));
  assert_ok(listen(listener, 1));
  return listener;
}

bool can_read_memory_of(const struct process* other) {
  char byte = 0;
  const struct iovec here = {&byte, 1};
  const struct iovec nowhere = {NULL, 1};
  return process_vm_readv(other->id, &here, 1, &nowhere, 1, 0) < 0 && errno == EFAULT;
}
