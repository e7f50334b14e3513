// What weft says in libfabric's log.
#pragma once

#include "harness.h"

/// Until the test ends, keeps warnings and information instead of printing them. FI_LOG_LEVEL has
/// them printed too.
void capture_log(void);
/// How many lines of weft's, at either level, contain this text.
size_t times_logged(const char* text);
size_t warnings_logged(void);
void forget_log(void);

/// Waits, because the line may come from another thread.
#define expect_logged(text) AWAIT(times_logged(text) > 0)
