// Asking fi_getinfo, for the files that test it.
#pragma once

#include "support.h"

#define BASIC_MR (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define API_VERSION FI_VERSION(1, 17)

static inline void free_info(void* info) { fi_freeinfo(info); }

/// Freed when the test ends, as are the answers.
static inline struct fi_info* hints_for(enum fi_ep_type type, uint64_t caps, int mr_mode) {
  struct fi_info* hints = fi_allocinfo();
  assert_non_null(hints);
  defer(free_info, hints);
  hints->ep_attr->type = type;
  hints->caps = caps;
  hints->domain_attr->mr_mode = mr_mode;
  return hints;
}

/// NULL if the answer is -FI_ENODATA.
static inline struct fi_info* query(uint32_t version, const char* node, const char* service,
                                    uint64_t flags, const struct fi_info* hints) {
  struct fi_info* list = NULL;
  const int status = fi_getinfo(version, node, service, flags, hints, &list);
  if (status == -FI_ENODATA) return NULL;
  assert_ok(status);
  defer(free_info, list);
  return list;
}

static inline struct fi_info* answer(const struct fi_info* hints) {
  struct fi_info* list = query(API_VERSION, NULL, NULL, 0, hints);
  if (!list) FAIL("fi_getinfo offers nothing");
  return list;
}
