// Which lane a run's RDM endpoints take: the device, or with WEFT_TEST_SHM=1 shared memory. A node
// that closes is held to that by its statistics.
#pragma once

#include "harness.h"

bool is_shared_memory_run(void);
/// Skips the test in a run over shared memory. `difference` completes "over shared memory, ...".
void require_device_lane(const char* difference);
/// Until the test ends, a run over shared memory may send through the device too, as it does toward
/// an address where nobody listens yet.
void allow_device_lane(void);

/// Sets FI_WEFT_SHM for the run. A test may still set it for itself.
void choose_lane(void);

enum lanes { kAnyLane, kOnlyDevice, kOnlySharedMemory };
/// What an endpoint of this type may use, if its fabric is opened now.
enum lanes expected_lanes(enum fi_ep_type type);
void check_lanes_used(enum lanes expected, const struct fi_weft_statistics* statistics);
uint64_t messages_sent(const struct fi_weft_statistics* statistics);
