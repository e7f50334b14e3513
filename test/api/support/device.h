// What the device under test can do, for the cases that depend on it.
#pragma once

#include <stdbool.h>
#include <stddef.h>

bool on_iwarp(void);
/// Whether weft gives each link receive buffers of its own.
bool links_own_their_receives(void);
bool has_inline_data(void);
/// How many RDM endpoints can be open at once, if each takes a shared receive queue.
size_t endpoint_limit(void);
void require_unsignalled_requests(void);

// These skip the test on iWARP.
void require_datagrams(void);
void require_plain_connections(void);
/// For a test of what waits in the device for a peer that doesn't poll.
void require_device_retries(void);
