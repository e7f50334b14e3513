// Waiting, with every node driven meanwhile and a deadline that fails the test.
#pragma once

#include "harness.h"

/// Where in a test something was expected.
struct place {
  const char* file;
  int line;
};
#define HERE ((struct place){__FILE__, __LINE__})

int64_t now_ms(void);

struct deadline {
  struct place place;
  const char* what;
  int64_t start;
};
#define DEADLINE(what) ((struct deadline){HERE, (what), now_ms()})
/// One round of a wait. It allows a minute, for an emulated guest on a busy machine, or else
/// WEFT_TEST_PATIENCE seconds.
void keep_waiting(const struct deadline* deadline);

#define AWAIT(condition) \
  for (const struct deadline await_ = DEADLINE(#condition); !(condition);) keep_waiting(&await_)

/// The first result of a call that is not -FI_EAGAIN.
#define RETRY(call)                           \
  ({                                          \
    long retried_;                            \
    AWAIT((retried_ = (call)) != -FI_EAGAIN); \
    retried_;                                 \
  })
/// Posts an operation, however often it answers -FI_EAGAIN.
#define POST(call) check_result(RETRY(call), 0, #call, __FILE__, __LINE__)

/// Drives for this long. Only for showing that something does not happen.
void drive_for(int64_t milliseconds);

/// A CQ entry of any format, or an error entry.
struct completion {
  void* context;
  uint64_t flags;
  size_t len;
  void* buf;
  uint64_t data;
  uint64_t tag;
  fi_addr_t source;

  int err;
  int prov_errno;
  size_t olen;
  size_t err_data_size;
  char err_data[128];
};

/// Reads one entry of either kind, if there is one. It drives only this CQ.
bool poll_completion(struct fid_cq* cq, struct completion* completion);

/// The next entry, of either kind.
#define next_completion(cq) await_completion(HERE, cq)
/// The next entry, which must be a success with this context.
#define expect_completion(cq, context) await_outcome(HERE, cq, context, 0)
/// The next entry, which must be an error with this context and positive FI_E* code.
#define expect_error(cq, context, err) await_outcome(HERE, cq, context, err)
/// The next entry, which must be an error of any kind with this context.
#define expect_failure(cq, context) await_outcome(HERE, cq, context, -1)
/// The next entries must be this many successes.
#define expect_completions(cq, count) await_successes(HERE, cq, count)
/// Nothing comes during a short while of driving.
#define expect_no_completion(cq) await_no_completion(HERE, cq)
/// The counter reaches this value, and doesn't pass it.
#define expect_count(counter, value) await_count(HERE, counter, value)

/// An EQ's connection event or error entry.
struct event {
  uint32_t type;
  fid_t fid;
  struct fi_info* info;  ///< Of FI_CONNREQ. Freed when the test ends.
  size_t size;
  char data[256];  ///< Connection data, or err_data.

  int err;
  int prov_errno;
  void* context;
  uint64_t error_datum;  ///< fi_eq_err_entry.data
};

bool poll_event(struct fid_eq* eq, struct event* event);

#define next_event(eq) await_event(HERE, eq)
#define expect_event(eq, type) await_event_of_type(HERE, eq, type)
#define expect_event_error(eq) await_event_error(HERE, eq)
#define expect_no_event(eq) await_no_event(HERE, eq)

struct completion await_completion(struct place place, struct fid_cq* cq);
struct completion await_outcome(struct place place, struct fid_cq* cq, const void* context,
                                int err);
void await_successes(struct place place, struct fid_cq* cq, size_t count);
void await_no_completion(struct place place, struct fid_cq* cq);
void await_count(struct place place, struct fid_cntr* counter, uint64_t value);
struct event await_event(struct place place, struct fid_eq* eq);
struct event await_event_of_type(struct place place, struct fid_eq* eq, uint32_t type);
struct event await_event_error(struct place place, struct fid_eq* eq);
void await_no_event(struct place place, struct fid_eq* eq);
