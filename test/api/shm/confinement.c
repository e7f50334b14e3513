// Peers in containers and under limits: namespaces, seccomp, another user, fork and descriptors.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../../descriptors.h"
#include "../../seccomp.h"
#include "local.h"

static bool write_file(const char* path, const char* text) {
  const int file = open(path, O_WRONLY | O_CLOEXEC);
  return file >= 0 && (write(file, text, strlen(text)) > 0) + (close(file) == 0) == 2;
}

/// As the same user, so without privileges that takes a user namespace too.
static bool enter_namespaces(int kinds) {
  if (unshare(kinds) == 0) return true;
  char user[64];
  char group[64];
  (void)snprintf(user, sizeof user, "%1$u %1$u 1", geteuid());
  (void)snprintf(group, sizeof group, "%1$u %1$u 1", getegid());
  return unshare(kinds | CLONE_NEWUSER) == 0 && write_file("/proc/self/uid_map", user) &&
         write_file("/proc/self/setgroups", "deny") && write_file("/proc/self/gid_map", group);
}

/// A child tells whether it could confine itself, and leaves if not.
static void report(struct process* parent, bool is_confined) {
  tell(parent, is_confined);
  if (!is_confined) _exit(0);
}

static struct process* start_confined(void (*body)(struct process*), const char* otherwise) {
  struct process* child = start_child(body);
  bool is_confined = false;
  hear(child, is_confined);
  if (!is_confined) skip_because(otherwise);
  return child;
}

// ---- File systems

static const char kNoMounts[] = "needs a mount namespace";

/// Only this process and its children see it.
static bool cover(const char* folder, const char* options) {
  return enter_namespaces(CLONE_NEWNS) && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
         mount("none", folder, "tmpfs", 0, options) == 0;
}

static void talk_to_a_child_and_kill_it(void) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  struct process* child = start_local_peer(node);
  assert_sessions(node, 1, 0);
  kill_child(child);
  expect_event_error(node->eq);
}

static void talk_with_a_full_folder(struct process* parent) {
  report(parent, cover("/dev/shm", "size=4k,nr_inodes=2"));
  const int file = open("/dev/shm/filler", O_CREAT | O_WRONLY | O_CLOEXEC, 0600);
  while (write(file, "filler", 6) > 0) continue;
  assert_int_equal(errno, ENOSPC);
  talk_to_a_child_and_kill_it();
}

LOCAL_TEST(a_full_dev_shm_makes_no_difference) {
  join_child(start_confined(talk_with_a_full_folder, kNoMounts));
}

static void talk_without_the_folder(struct process* parent) {
  report(parent, cover("/dev", ""));
  talk_to_a_child_and_kill_it();
}

LOCAL_TEST(nor_does_an_absent_one) {
  if (!on_softnic()) skip_because("a real device needs the rest of /dev");
  join_child(start_confined(talk_without_the_folder, kNoMounts));
}

static void talk_in_an_empty_folder(struct process* parent) {
  report(parent, cover("/dev/shm", ""));
  assert_ok(chdir("/dev/shm"));
  set_variable("TMPDIR", "/dev/shm");
  set_variable("XDG_RUNTIME_DIR", "/dev/shm");
  set_variable("HOME", "/dev/shm");
  talk_to_a_child_and_kill_it();
  DIR* folder = opendir(".");
  if (!folder) FAIL("can't list the folder");
  size_t entries = 0;
  while (readdir(folder)) ++entries;
  closedir(folder);
  assert_int_equal(entries, 2);

  // Nor could anything be elsewhere: the memory has no name, and the socket's is abstract.
  const struct pair pair = open_local_pair(OPTIONS());
  assert_int_equal(count_mappings("/memfd:weft-pair"), count_mappings("weft-pair"));
  assert_int_equal(count_mappings("/memfd:weft-commons"), count_mappings("weft-commons"));
  assert_int_equal(socket_name_of(pair.a).address.sun_path[0], 0);
}

LOCAL_TEST(a_killed_peer_leaves_no_file) {
  join_child(start_confined(talk_in_an_empty_folder, kNoMounts));
}

// ---- Other processes' memory

static void exchange_long_messages(struct process* other, struct node* node) {
  meet(other, node);
  exchange_each_protocol(node);
  const size_t size = 3 * MIB + 1;  // More than all of a sender's buffers.
  const struct message* receive = post_receive(node, node->peer, 1, size);
  const struct message* send = post_send(node, node->peer, 1, size);
  expect_received(receive);
  expect_sent(send);
  assert_sessions(node, 1, 0);
  synchronize(other);
}

static void receive_in_two_copies(struct process* parent, struct node* node) {
  capture_log();
  exchange_long_messages(parent, node);
  assert_int_equal(statistics_of(node).shm_single_copy.messages, 0);
  assert_int_equal(times_logged("take two copies"), 1);
}

static void be_forbidden_to_read(struct process* parent) {
  report(parent, deny_system_call(SYS_process_vm_readv) == 0);
  receive_in_two_copies(parent, open_node(OPTIONS(.caps = EVERY_CAPABILITY)));
}

LOCAL_TEST(long_messages_go_through_the_ring_where_process_vm_readv_is_forbidden) {
  struct process* child = start_confined(be_forbidden_to_read, "needs seccomp");
  exchange_long_messages(child, open_node(OPTIONS(.caps = EVERY_CAPABILITY)));
  join_child(child);
}

/// Both ends call it. softnic links no processes in different PID namespaces, so there the writes
/// fail, and the messages go on.
static void write_to_each_other(struct process* other, struct node* node) {
  const struct region* own = expose(node, kRendezvousSize);
  struct region peers;
  tell(other, *own);
  hear(other, peers);
  POST(write_with(node, patterned(own->size, 1), own->size, &peers, NULL, FI_DELIVERY_COMPLETE));
  assert_int_equal(next_completion(node->tx_cq).err != 0, on_softnic());
  synchronize(other);
  if (!on_softnic()) assert_pattern(own->bytes, own->size, 1);
  exchange_each_protocol(node);
  assert_sessions(node, 1, 0);
  expect_no_event(node->eq);
  synchronize(other);
}

static void live_in_another_pid_namespace(struct process* parent) {
  report(parent, enter_namespaces(CLONE_NEWPID));
  const pid_t inner = fork();
  if (inner != 0) {
    int status = -1;
    waitpid(inner, &status, 0);
    _exit(status != 0);
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  receive_in_two_copies(parent, node);
  write_to_each_other(parent, node);
  clean_up();
  _exit(0);  // LeakSanitizer would look for its threads in the wrong /proc.
}

LOCAL_TEST(peers_in_different_pid_namespaces_share_memory) {
  if (on_softnic()) set_variable("FI_WEFT_PEER_TIMEOUT", "2s");
  struct process* child = start_confined(live_in_another_pid_namespace, "needs a PID namespace");
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  exchange_long_messages(child, node);
  write_to_each_other(child, node);
  join_child(child);
}

// ---- Another user

static void be_another_user(struct process* parent) {
  // That user may be unable to read the build, so libfabric loads its providers first.
  struct fi_param* parameters = NULL;
  assert_ok(fi_getparams(&parameters, &(int){0}));
  fi_freeparams(parameters);
  const uid_t nobody = 65534;
  report(parent, geteuid() == 0 && setuid(nobody) == 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_DUMPABLE, 1);
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  meet(parent, node);
  if (!on_softnic()) exchange_each_protocol(node);
  synchronize(parent);
  assert_int_equal(count_mappings("weft-pair"), 0);
  synchronize(parent);
  serve_forever();
}

LOCAL_TEST(another_user_gets_the_device_and_none_of_our_memory) {
  struct process* child = start_confined(be_another_user, "only root can become another user");
  set_variable("FI_WEFT_LINGER", "100ms");
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  capture_log();
  meet(child, node);
  if (on_softnic()) {
    post_send(node, node->peer, 1, kInlineSize);  // softnic links no two users either.
    expect_logged("no memory is shared with");
  } else {
    exchange_each_protocol(node);
  }
  synchronize(child);
  assert_sessions(node, 0, 1);
  assert_int_equal(count_mappings("weft-pair"), 0);
  synchronize(child);
}

// ---- fork

static void fork_and_serve(struct process* parent) {
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  meet(parent, node);
  exchange_each_protocol(node);
  if (fork() == 0) {
    const size_t mappings = count_mappings("weft-pair") + count_mappings("weft-commons");
    tell(parent, mappings);
    // It outlives the process that forked, until the test closes this socket.
    node->asleep = true;
    struct pollfd watched = {.fd = parent->socket, .events = POLLRDHUP};
    poll(&watched, 1, -1);
    _exit(0);
  }
  exchange_each_protocol(node);
  serve_forever();
}

LOCAL_TEST(a_forked_child_has_none_of_the_memory_and_does_not_hide_its_parents_death) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "600s");
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  struct process* child = start_child(fork_and_serve);
  meet(child, node);
  exchange_each_protocol(node);
  size_t mappings = 1;
  hear(child, mappings);
  assert_int_equal(mappings, 0);
  exchange_each_protocol(node);
  const struct message* send = post_send(node, node->peer, 1, kRendezvousSize);
  kill_child(child);
  expect_failure(node->tx_cq, send);
}

// A forked child has lost its parent's threads, so LeakSanitizer takes all they held for leaks.
static bool is_forked;
int __lsan_is_turned_off(void) { return is_forked; }

LOCAL_TEST(a_forked_child_that_exits_leaves_its_parents_traffic_alone) {
  const struct pair pair = open_local_pair(OPTIONS());
  struct stream* a = open_stream(pair.a, 120);
  struct stream* b = open_stream(pair.b, 120);
  run_streams(a, b, 40);
  struct process child = {.id = fork()};
  assert_true(child.id >= 0);
  is_forked = child.id == 0;
  if (is_forked) exit(0);
  join_child(&child);
  finish_streams(a, b);
  expect_no_event(pair.a->eq);
  expect_no_event(pair.b->eq);
}

// ---- Descriptors

struct crowd {
  rlim_t limit;  ///< Of the hub.
  size_t count;
  bool hub_calls;
};

static void be_a_hub(struct process* parent) {
  struct crowd crowd;
  hear(parent, crowd);
  assert_ok(setrlimit(RLIMIT_NOFILE, &(struct rlimit){crowd.limit, crowd.limit}));
  capture_log();
  struct node* node = open_node(OPTIONS(.caps = EVERY_CAPABILITY));
  for (size_t i = 0; i < crowd.count; ++i) {
    meet(parent, node);
    if (crowd.hub_calls) expect_sent(post_send(node, node->peer, 1, kInlineSize));
    expect_received(post_receive(node, node->peer, 2, kBufferedSize));
    expect_sent(post_send(node, node->peer, 3, kBufferedSize));
  }
  assert_int_equal(warnings_logged(), 0);
  expect_no_event(node->eq);
  // The application still has descriptors of its own.
  for (rlim_t i = 0; i < crowd.limit / 8; ++i) open_plain_socket();
  const struct fi_weft_statistics statistics = statistics_of(node);
  assert_int_equal(statistics.sessions, crowd.count);
  tell(parent, statistics.shm_sessions);
  serve_forever();
}

/// Returns how many of them share memory with the hub.
static uint64_t surround_a_hub(struct crowd crowd) {
  if (endpoint_limit() <= crowd.count) skip_because("the device has too few receive queues");
  assert_ok(allow_many_descriptors());
  struct process* hub = start_child(be_a_hub);
  tell(hub, crowd);
  set_variable("FI_WEFT_RECEIVE_QUEUE", "4");
  struct node* first = NULL;
  for (size_t i = 0; i < crowd.count; ++i) {
    struct node* node = open_node(OPTIONS(.sibling = first));
    if (!first) first = node;
    meet(hub, node);
    if (crowd.hub_calls) expect_received(post_receive(node, FI_ADDR_UNSPEC, 1, kInlineSize));
    expect_sent(post_send(node, node->peer, 2, kBufferedSize));
    expect_received(post_receive(node, FI_ADDR_UNSPEC, 3, kBufferedSize));
    node->asleep = true;
  }
  uint64_t local = 0;
  hear(hub, local);
  clean_up();
  return local;
}

LOCAL_TEST(the_usual_limit_on_descriptors_lets_a_rank_share_memory_with_255_others) {
  if (!on_softnic()) skip_because("takes too long in a guest");
  assert_int_equal(surround_a_hub((struct crowd){1024, 255}), 255);
}

LOCAL_TEST(under_a_low_limit_the_device_takes_the_peers_that_are_too_many) {
  for (int hub_calls = 0; hub_calls < 2; ++hub_calls)
    assert_in_range(surround_a_hub((struct crowd){96, 56, hub_calls}), 1, 55);
}
