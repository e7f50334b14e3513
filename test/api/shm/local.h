// What the tests of shared memory have in common.
#pragma once

#include <sys/un.h>

#include "../support/traffic.h"

/// Defines a case that starts without FI_WEFT_SHM, whichever lane its suite has chosen.
#define LOCAL_TEST(name)         \
  static void name##_body(void); \
  TEST(name) {                   \
    use_the_default_lanes();     \
    name##_body();               \
  }                              \
  static void name##_body(void)
void use_the_default_lanes(void);

#define EVERY_CAPABILITY (FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SOURCE)

/// A node that shares no memory, and so stands for one on another host.
struct node* open_remote_node(struct options options);
/// Sets FI_OPT_SHARED_MEMORY_PERMITTED to false.
void forbid_shared_memory(struct node* node);
/// A pair that has passed a message each way through shared memory.
struct pair open_local_pair(struct options options);
/// Makes `hub` and `other` known to each other, passes a message each way, and returns `other`'s
/// address at the hub. The hub is `other->peer`.
fi_addr_t link_to_hub(struct node* hub, struct node* other);

#define assert_sessions(node, local, remote) check_sessions(HERE, node, local, remote)
void check_sessions(struct place place, const struct node* node, size_t local, size_t remote);

/// Two processes call it together, and pass a message of each protocol each way.
void exchange_each_protocol(struct node* node);
/// A child's whole life: it meets its parent, does that, and then only makes progress.
void exchange_and_serve(struct process* parent);
/// The parent's side of that.
struct process* start_local_peer(struct node* node);

/// Takes this many entries of any kind, whose contexts are numbered from 0, and then finds no more.
/// Returns how many were errors.
size_t expect_each_to_end_once(struct fid_cq* cq, size_t count);

struct mapping {
  char* bytes;
  size_t size;
  uintmax_t inode;
};
/// How many mappings of this process have `name` in theirs. `found` gets the first few.
size_t find_mappings(const char* name, struct mapping* found, size_t room);
static inline size_t count_mappings(const char* name) { return find_mappings(name, NULL, 0); }

struct socket_name {
  struct sockaddr_un address;
  socklen_t size;
};
/// Where the node's peers on this host call it.
struct socket_name socket_name_of(const struct node* node);
/// A socket of the kind that they call with. It is closed when the test ends.
int open_plain_socket(void);
/// Has the node share no memory, and listens in its place, so that the test answers its calls.
int take_socket_of(struct node* node);

/// Whether the kernel lets this process read the memory of another of the same user.
bool can_read_memory_of(const struct process* other);
