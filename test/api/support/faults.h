// softnic's faults, which apply to this process. On another device these skip the test.
#pragma once

#include "../../../util/softnic/softnic.h"

/// Sets one of the settings of weft-softnic(7), until the test ends.
__attribute__((format(printf, 2, 3))) void set_fault(const char* name, const char* pattern, ...);
void clear_faults(void);
struct softnic_counters device_counters(void);
