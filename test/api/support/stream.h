// A checked stream of messages of every size, in both directions between a node and its peer.
#pragma once

#include "node.h"

enum { kStreamWindow = 8 };

struct flow {
  size_t posted;
  size_t succeeded;
  size_t failed;
  bool busy[kStreamWindow];
  char* buffers[kStreamWindow];
};

struct stream {
  struct node* node;
  size_t length;  ///< Messages each way. A test may change it as the stream runs.
  bool may_fail;  ///< Otherwise an error fails the test.
  struct flow sends;
  struct flow receives;
};

struct stream* open_stream(struct node* node, size_t length);
/// Checks what has completed, and then posts what there is room for. True when all has succeeded.
bool advance_stream(struct stream* stream);
/// Advances a stream, and `other` unless it is null, until each has received this many messages.
void run_streams(struct stream* stream, struct stream* other, size_t received);
/// Until all has succeeded.
void finish_streams(struct stream* stream, struct stream* other);

static inline size_t outstanding(const struct flow* flow) {
  return flow->posted - flow->succeeded - flow->failed;
}
