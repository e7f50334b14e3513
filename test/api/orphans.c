// A process that has forked an idle child is as dead as any other once it has gone.
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"
#include "support/connected.h"
#include "support/traffic.h"

enum ending { kKilled, kExits, kCloses };

/// Forks a child that does nothing until the test kills it.
static void fork_idler(struct process* test) {
  int ready[2];
  assert_ok(pipe(ready));
  pid_t idler = fork();
  assert_true(idler >= 0);
  close(ready[1]);
  if (idler == 0) {
    alarm(300);
    for (;;) pause();
  }
  assert_returns(read(ready[0], &(char){0}, 1), 0);
  close(ready[0]);
  tell(test, idler);
}

static void kill_idler(void* idler) {
  const pid_t id = *(pid_t*)idler;
  kill(id, SIGKILL);
  waitpid(id, NULL, 0);
}

static void adopt_idler(struct process* server) {
  assert_ok(prctl(PR_SET_CHILD_SUBREAPER, 1));
  pid_t* idler = blank(sizeof *idler);
  hear(server, *idler);
  defer(kill_idler, idler);
}

static void fork_and_await_the_end(struct process* test) {
  fork_idler(test);
  enum ending ending;
  hear(test, ending);
  if (ending == kExits) _exit(0);
}

static void end_server(struct process* server, enum ending ending) {
  adopt_idler(server);
  if (ending == kKilled) {
    kill_child(server);
  } else {
    tell(server, ending);
    join_child(server);
  }
}

static void serve_rdm(struct process* test) {
  struct node* node = open_node(OPTIONS());
  meet(test, node);
  POST(fi_recv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
  expect_completion(node->rx_cq, NULL);
  synchronize(test);
  fork_and_await_the_end(test);
}

static void check_rdm(enum ending ending) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "3s");
  struct node* node = open_node(OPTIONS());
  struct process* server = start_child(serve_rdm);
  meet(server, node);
  struct name name = {.size = sizeof name.address};
  assert_ok(fi_av_lookup(node->av, node->peer, &name.address, &name.size));
  POST(fi_send(node->ep, NULL, 0, NULL, node->peer, NULL));
  expect_completion(node->tx_cq, NULL);
  synchronize(server);
  end_server(server, ending);

  POST(fi_send(node->ep, blank(MIB), MIB, NULL, node->peer, NULL));
  expect_failure(node->tx_cq, NULL);
  open_node(OPTIONS(.name = &name));
}

TEST(a_send_to_a_killed_server_fails_and_its_port_is_free) { check_rdm(kKilled); }
TEST(a_send_to_a_server_that_exited_fails_and_its_port_is_free) { check_rdm(kExits); }
TEST(a_send_to_a_server_that_closed_fails_and_its_port_is_free) { check_rdm(kCloses); }

static void serve_msg(struct process* test) {
  bool is_direct = false;
  hear(test, is_direct);
  struct node* node = open_listener(is_direct ? direct_options() : engine_options());
  struct name name = name_of(node);
  tell(test, name);
  accept_caller(node);
  expect_event(node->eq, FI_CONNECTED);
  fork_and_await_the_end(test);
}

MSG_TEST(a_killed_servers_connection_ends_and_its_port_is_free) {
  set_variable("FI_WEFT_PEER_TIMEOUT", "3s");
  struct process* server = start_child(serve_msg);
  bool is_direct = options.mr_mode != 0;
  tell(server, is_direct);
  struct name name;
  hear(server, name);
  struct node* node = open_caller(options, &name, NULL, 0);
  expect_event(node->eq, FI_CONNECTED);
  end_server(server, kKilled);
  expect_event(node->eq, FI_SHUTDOWN);
  options.name = &name;
  open_listener(options);
}

static void serve_datagrams(struct process* test) {
  struct name name = name_of(open_node(OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG)));
  tell(test, name);
  fork_and_await_the_end(test);
}

TEST(a_killed_datagram_servers_port_is_free) {
  require_datagrams();
  struct process* server = start_child(serve_datagrams);
  struct name name;
  hear(server, name);
  end_server(server, kKilled);
  open_node(OPTIONS(.type = FI_EP_DGRAM, .caps = FI_MSG, .name = &name));
}

static size_t queue_pairs_in_kernel(void) {
  FILE* list = popen("PATH=$PATH:/usr/sbin:/sbin rdma resource show qp", "r");
  assert_non_null(list);
  size_t lines = 0;
  for (int character; (character = fgetc(list)) != EOF;) lines += character == '\n';
  assert_ok(pclose(list));
  return lines;
}

static void serve_itself(struct process* test) {
  open_linked_pair(OPTIONS());
  fork_and_await_the_end(test);
}

// One that lived on would go on acknowledging, for a peer that had missed the disconnection.
TEST(a_killed_servers_queue_pairs_are_destroyed) {
  if (!getenv("WEFT_GUEST")) skip_because("counts all queue pairs, so it needs a guest to itself");
  const size_t before = queue_pairs_in_kernel();
  end_server(start_child(serve_itself), kKilled);
  AWAIT(queue_pairs_in_kernel() == before);
}

static long open_named_av(pid_t test, uint64_t flags) {
  char name[32];
  (void)snprintf(name, sizeof name, "orphans %d", test);
  struct node* node = open_resources(OPTIONS());
  struct fi_av_attr attr = {.name = name, .flags = flags};
  return fi_av_open(node->domain, &attr, closed_at_end(), NULL);
}

static void serve_named_av(struct process* test) {
  assert_ok(open_named_av(test->id, 0));
  fork_and_await_the_end(test);
}

TEST(a_killed_servers_named_av_is_gone) {
  end_server(start_child(serve_named_av), kKilled);
  assert_returns(open_named_av(getpid(), FI_READ), -FI_ENOENT);
}
