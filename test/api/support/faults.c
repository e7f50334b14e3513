#include "faults.h"

#include <stdio.h>

#include "harness.h"

static const struct softnic_controls* controls(void) {
  const struct softnic_controls* found = softnic_find();
  if (!found) skip_because("needs softnic's faults");
  return found;
}

void clear_faults(void) { controls()->reset(); }

static void clear_deferred(void* unused) {
  (void)unused;
  clear_faults();
}

void set_fault(const char* name, const char* pattern, ...) {
  char value[128];
  va_list arguments;
  va_start(arguments, pattern);
  vsnprintf(value, sizeof value, pattern, arguments);
  va_end(arguments);
  assert_ok(controls()->set(name, value));
  defer(clear_deferred, NULL);
}

void set_device_fault(const char* name, unsigned device, const char* value) {
  char numbered[32];
  snprintf(numbered, sizeof numbered, "%s.%u", name, device);
  set_fault(numbered, "%s", value);
}

struct softnic_counters device_counters(void) {
  struct softnic_counters counters;
  controls()->read_counters(&counters);
  return counters;
}

void run_on_profile(const char* profile, void (*body)(struct process* parent)) {
  require_softnic();
  set_variable("WEFT_SOFTNIC_PROFILE", profile);
  join_child(start_child(body));
}
