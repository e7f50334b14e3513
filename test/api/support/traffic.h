// Tagged messages that carry the pattern of their tag, for tests that are about something else.
#pragma once

#include "../support.h"

/// Sizes that take each way through the engine under its default settings.
enum {
  kInlineSize = 8,
  kBufferedSize = 4000,
  kSegmentedSize = 30000,
  kRendezvousSize = 200000,
};
extern const size_t kSizeOfEachProtocol[4];
#define FOR_EACH_PROTOCOL(size)                                                    \
  for (size_t size, protocol_ = 0; protocol_ < COUNT_OF(kSizeOfEachProtocol) &&    \
                                   ((size) = kSizeOfEachProtocol[protocol_]) != 0; \
       ++protocol_)

/// Defines a case twice: with `type` as FI_EP_RDM, and as FI_EP_MSG.
#define ENGINE_TEST(name)                  \
  static void name(enum fi_ep_type type);  \
  TEST(name##_on_rdm) { name(FI_EP_RDM); } \
  TEST(name##_on_msg) { name(FI_EP_MSG); } \
  static void name(enum fi_ep_type type)

/// A send or a receive. Its address is its context.
struct message {
  struct fi_context2 context;
  struct node* node;
  char* bytes;
  size_t size;
  uint64_t tag;
};

struct message* post_send(struct node* node, fi_addr_t destination, uint64_t tag, size_t size);
struct message* post_send_with(struct node* node, fi_addr_t destination, uint64_t tag, size_t size,
                               uint64_t flags);
struct message* post_receive(struct node* node, fi_addr_t source, uint64_t tag, size_t size);

/// Each must be the next entry of its CQ. A receive must be full, with its tag's pattern.
#define expect_sent(message) await_sent(HERE, message)
#define expect_received(message) await_received(HERE, message)
struct completion await_sent(struct place place, const struct message* message);
struct completion await_received(struct place place, const struct message* message);

/// One message, from its posting to both completions. Returns the receiver's.
struct completion pass_message_to(struct node* from, fi_addr_t destination, struct node* to,
                                  size_t size);
struct completion pass_message(struct node* from, struct node* to, size_t size);
/// A pair whose link is up.
struct pair open_linked_pair(struct options options);
/// Over shared memory, the link for RMA toward `node->peer` is made by the first use. This reads a
/// byte of the peer's region to that end.
void link_for_rma(struct node* node, const struct region* region);
/// Injects toward `node->peer` until the peer's buffers and its own send queue are full. The tags
/// count from 0. Returns how many it took.
size_t fill_link(struct node* node);

/// FI_PEEK with more flags. Returns the entry that it makes, of either kind.
struct completion peek(struct node* node, fi_addr_t source, uint64_t tag, uint64_t flags,
                       void* context);
/// Waits until such a message is among the node's unmatched ones.
void await_unmatched(struct node* node, uint64_t tag);

/// fi_writemsg and fi_readmsg of the start of a region, toward `node->peer`.
ssize_t write_with(struct node* node, void* bytes, size_t size, const struct region* region,
                   void* context, uint64_t flags);
ssize_t read_with(struct node* node, void* bytes, size_t size, const struct region* region,
                  void* context, uint64_t flags);
/// Adds to the 64-bit number at the start of a region of `node->peer`, and fetches the old value.
ssize_t fetch_and_add(struct node* node, const uint64_t* addend, uint64_t* old,
                      const struct region* region, void* context);
