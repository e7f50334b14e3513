#include "lanes.h"

#include <inttypes.h>
#include <stdio.h>

/// In the environment, so that children inherit it.
static const char kAllowance[] = "WEFT_TEST_MAY_USE_DEVICE";

static bool is_set_to(const char* variable, const char* value) {
  const char* actual = getenv(variable);
  return actual && strcmp(actual, value) == 0;
}

bool is_shared_memory_run(void) { return is_set_to("WEFT_TEST_SHM", "1"); }

void require_device_lane(const char* difference) {
  static char reason[160];
  if (!is_shared_memory_run()) return;
  (void)snprintf(reason, sizeof reason, "over shared memory, %s", difference);
  skip_because(reason);
}

void allow_device_lane(void) { set_variable(kAllowance, "1"); }

void choose_lane(void) {
  if (setenv("FI_WEFT_SHM", is_shared_memory_run() ? "1" : "0", 1) != 0) abort();
}

enum lanes expected_lanes(enum fi_ep_type type) {
  if (type == FI_EP_MSG || is_set_to("FI_WEFT_SHM", "0")) return kOnlyDevice;
  return is_shared_memory_run() && !getenv(kAllowance) ? kOnlySharedMemory : kAnyLane;
}

uint64_t messages_sent(const struct fi_weft_statistics* statistics) {
  return statistics->sent_inline.messages + statistics->sent_buffered.messages +
         statistics->sent_rendezvous.messages;
}

void check_lanes_used(enum lanes expected, const struct fi_weft_statistics* statistics) {
  const uint64_t shared = statistics->shm_sent.messages;
  if (expected == kOnlyDevice &&
      (shared || statistics->shm_sessions || statistics->shm_one_sided.messages ||
       statistics->shm_single_copy.messages)) {
    FAIL("an endpoint that was to use the device used shared memory");
  }
  if (expected == kOnlySharedMemory &&
      (shared != messages_sent(statistics) ||
       statistics->shm_one_sided.messages < statistics->atomic.messages)) {
    FAIL("shared memory carried only %" PRIu64 " of an endpoint's %" PRIu64
         " messages, and %" PRIu64 " of its %" PRIu64 " atomics",
         shared, messages_sent(statistics), statistics->shm_one_sided.messages,
         statistics->atomic.messages);
  }
}
