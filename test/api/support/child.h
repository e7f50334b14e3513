// Peers in other processes, which a test can stop, kill and start again.
#pragma once

#include <sys/types.h>

#include "node.h"

/// The process at the other end: a child, or for a child its parent.
struct process {
  pid_t id;
  int socket;
  struct process* next;
};

/// Runs `body` in a fresh copy of this program, which inherits only the environment. A failed
/// assertion there makes it exit with an error. When `body` returns, it cleans up as a test does.
struct process* start_child(void (*body)(struct process* parent));

/// Like start_child(), but as fork() does it, for a test that has opened nothing yet: it returns
/// null in the child, which must end with finish_child(). That saves starting libfabric again.
struct process* fork_child(void);
__attribute__((noreturn)) void finish_child(void);

/// Waits until it has exited, which it must do with success.
void join_child(struct process* child);
/// These return once the signal has taken effect.
void kill_child(struct process* child);
void stop_child(struct process* child);
void resume_child(struct process* child);
void kill_all_children(void);

void tell_bytes(struct process* other, const void* bytes, size_t size);
/// Drives this process's nodes while it waits.
void hear_bytes(struct process* other, void* bytes, size_t size);
#define tell(other, variable) tell_bytes(other, &(variable), sizeof(variable))
#define hear(other, variable) hear_bytes(other, &(variable), sizeof(variable))

/// Returns when both have called it.
void synchronize(struct process* other);
/// Both call it. Swaps addresses, and sets and returns `node->peer`.
fi_addr_t meet(struct process* other, struct node* node);
/// A child calls the first, and its parent the second, which returns once exit() is waiting.
__attribute__((noreturn)) void exit_watched(struct process* parent);
void await_sleep_in_exit(struct process* child);
/// The same, or once it has ended. It must still be joined.
void await_end_or_sleep_in_exit(struct process* child);
/// Whether its main thread is in poll(), as in weft's exit handler. Merely being asleep would not
/// show that: LeakSanitizer sleeps earlier in exit().
bool is_in_poll(const struct process* process);
/// For a child: drives its nodes until it is killed.
__attribute__((noreturn)) void serve_forever(void);

bool is_child_command(int argc, char** argv);
int run_as_child(char** argv);
