// Whole lives of two endpoints, from fi_getinfo to the last fi_close, in which any step may fail.
// Each returns whether everything worked, and fails the test unless every operation that it waits
// for ends once, and every delivered byte is right.
#pragma once

#include <stdbool.h>
#include <stdint.h>

bool rdm_scenario(void);
bool engine_msg_scenario(void);
bool direct_scenario(void);
bool datagram_scenario(void);
/// Counters, deferred work and a scalable endpoint.
bool objects_scenario(void);

/// By the last scenario itself. softnic counts each as a fault, like a call that it fails.
extern uint64_t ends_broken;
