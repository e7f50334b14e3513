// What one thread of an actor of the chaos test does, and when.
#pragma once

#include "chaos_traffic.h"

/// Plays the lane's part until its actor is to leave, or else until the round is over.
void run_lane(struct lane* lane);
