// The loops that wait for each operation to complete: sends of any size, RMA and an atomic.
#pragma once

#include "meter.h"

/// Sets up the loop that `options` names, and returns its step. Returns NULL if it is none of
/// these.
step_function* open_transfer_loop(const struct options* options);
