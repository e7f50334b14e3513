#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../support.h"
#include "faults.h"

static const char kChildOption[] = "--child";

static struct process* children;

/// Functions travel as their distance from this one, which is the same in every run of a program.
static uintptr_t origin(void) { return (uintptr_t)&start_child; }

struct process* start_child(void (*body)(struct process* parent)) {
  int sockets[2];
  assert_ok(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets));
  posix_spawn_file_actions_t actions;
  assert_ok(posix_spawn_file_actions_init(&actions));
  assert_ok(posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO));

  char distance[32];
  snprintf(distance, sizeof distance, "%" PRIxPTR, (uintptr_t)body - origin());
  char* arguments[] = {program_invocation_name, (char*)kChildOption, distance, NULL};
  struct process* child = blank(sizeof *child);
  assert_ok(posix_spawn(&child->id, "/proc/self/exe", &actions, NULL, arguments, environ));
  posix_spawn_file_actions_destroy(&actions);
  close(sockets[1]);
  child->socket = sockets[0];
  child->next = children;
  return children = child;
}

static void become_child(void) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Outside a case, cmocka says why an assertion failed only if it is to abort.
  setenv("CMOCKA_TEST_ABORT", "1", 1);
}

struct process* fork_child(void) {
  struct fi_param* parameters = NULL;
  assert_ok(fi_getparams(&parameters, &(int){0}));  // Starts libfabric, and opens no device.
  fi_freeparams(parameters);
  (void)fflush(NULL);
  const pid_t id = fork();
  assert_true(id >= 0);
  if (id != 0) {
    struct process* child = blank(sizeof *child);
    *child = (struct process){.id = id, .socket = -1, .next = children};
    return children = child;
  }
  become_child();
  children = NULL;
  // cmocka's handlers would go on to the next case.
  static const int kCaught[] = {SIGFPE, SIGILL, SIGSEGV, SIGBUS, SIGSYS};
  for (size_t i = 0; i < COUNT_OF(kCaught); ++i) (void)signal(kCaught[i], SIG_DFL);
  return NULL;
}

void finish_child(void) {
  clean_up();
  exit(0);
}

bool is_child_command(int argc, char** argv) {
  return argc == 3 && strcmp(argv[1], kChildOption) == 0;
}

int run_as_child(char** argv) {
  become_child();
  void (*body)(struct process*) =
      (void (*)(struct process*))(origin() + strtoumax(argv[2], NULL, 16));
  body(&(struct process){.id = getppid(), .socket = STDIN_FILENO});
  clean_up();
  return 0;
}

void join_child(struct process* child) {
  int status = 0;
  AWAIT(waitpid(child->id, &status, WNOHANG) == child->id);
  child->id = 0;
  if (status != 0) FAIL("the child ended with wait status %#x", status);
}

static void signal_child(struct process* child, int number, int effect) {
  assert_true(child->id > 0);
  assert_ok(kill(child->id, number));
  assert_returns(waitpid(child->id, NULL, effect), child->id);
}

void kill_child(struct process* child) {
  signal_child(child, SIGKILL, 0);
  child->id = 0;
}

/// A NIC goes on when its process stops, but on softnic that process's own threads are the NIC.
void stop_child(struct process* child) {
  const struct softnic_controls* softnic = softnic_find();
  signal_child(child, SIGSTOP, WUNTRACED);
  while (softnic && softnic->is_mid_request(child->id)) {
    resume_child(child);
    usleep(100);
    signal_child(child, SIGSTOP, WUNTRACED);
  }
}

void resume_child(struct process* child) { signal_child(child, SIGCONT, WCONTINUED); }

void kill_all_children(void) {
  while (children) {
    struct process* child = children;
    children = child->next;
    if (child->id) kill_child(child);
    if (child->socket >= 0) close(child->socket);
  }
}

void tell_bytes(struct process* other, const void* bytes, size_t size) {
  assert_returns(send(other->socket, bytes, size, MSG_NOSIGNAL), (long)size);
}

void hear_bytes(struct process* other, void* bytes, size_t size) {
  ssize_t heard;
  AWAIT((heard = recv(other->socket, bytes, size, MSG_DONTWAIT | MSG_TRUNC)) >= 0 ||
        errno != EAGAIN);
  if (heard <= 0) FAIL("the other process has gone");
  assert_int_equal(heard, size);
}

void synchronize(struct process* other) {
  char token = 0;
  tell(other, token);
  hear(other, token);
}

fi_addr_t meet(struct process* other, struct node* node) {
  struct name name = name_of(node);
  tell(other, name);
  hear(other, name);
  return node->peer = insert_name(node, &name);
}

void exit_watched(struct process* parent) {
  const char token = 0;
  tell(parent, token);
  exit(0);
}

bool is_in_poll(const struct process* process) {
  char text[64];
  (void)snprintf(text, sizeof text, "/proc/%d/syscall", process->id);
  FILE* file = fopen(text, "r");
  if (!file) return false;
  const long call = fgets(text, sizeof text, file) ? strtol(text, NULL, 10) : -1;
  (void)fclose(file);
#ifdef SYS_poll
  if (call == SYS_poll) return true;
#endif
  return call == SYS_ppoll;
}

void await_sleep_in_exit(struct process* child) {
  char token = 0;
  hear(child, token);
  AWAIT(is_in_poll(child));
}

void await_end_or_sleep_in_exit(struct process* child) {
  char token = 0;
  hear(child, token);
  siginfo_t end = {0};
  AWAIT(is_in_poll(child) ||
        (waitid(P_PID, child->id, &end, WEXITED | WNOHANG | WNOWAIT) == 0 && end.si_pid != 0));
}

void serve_forever(void) {
  for (;;) drive_for(INT32_MAX);
}
