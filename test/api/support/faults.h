// softnic's faults, which apply to this process. On another device these skip the test.
#pragma once

#include "../../../util/softnic/softnic.h"
#include "child.h"

/// Sets one of the settings of weft-softnic(7), until the test ends.
__attribute__((format(printf, 2, 3))) void set_fault(const char* name, const char* pattern, ...);
/// The same for one of its devices.
void set_device_fault(const char* name, unsigned device, const char* value);
void clear_faults(void);
struct softnic_counters device_counters(void);

/// Runs `body` on one of softnic's profiles, or with "" on none. That takes a child, since a
/// process asks a device for its limits only once.
void run_on_profile(const char* profile, void (*body)(struct process* parent));

/// Defines a case that runs on that profile, whichever the suite is on.
#define PROFILE_TEST(profile, name)                    \
  static void name##_body(struct process* parent);     \
  TEST(name) { run_on_profile(profile, name##_body); } \
  static void name##_body(struct process* parent __attribute__((unused)))
