#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "../support.h"

// After fabric.h, which they need.
#include <rdma/fi_ext.h>
#include <rdma/providers/fi_prov.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool capturing;
static bool printing;
static struct line {
  struct line* next;
  enum fi_log_level level;
  char text[];
}* lines;

static bool is_weft(const struct fi_provider* provider) {
  return strcmp(provider->name, "weft") == 0;
}

static int is_enabled(const struct fi_provider* provider, enum fi_log_level level,
                      enum fi_log_subsys subsystem, uint64_t flags) {
  (void)subsystem, (void)flags;
  return (capturing || printing) && level <= FI_LOG_INFO && is_weft(provider);
}

static void keep_line(const struct fi_provider* provider, enum fi_log_level level,
                      enum fi_log_subsys subsystem, const char* function, int number,
                      const char* text) {
  (void)provider, (void)subsystem;
  if (printing) fprintf(stderr, "weft: %s:%d: %s", function, number, text);
  if (!capturing) return;
  const size_t size = strlen(text) + 1;
  struct line* line = malloc(sizeof *line + size);
  if (!line) abort();
  line->level = level;
  memcpy(line->text, text, size);
  pthread_mutex_lock(&mutex);
  line->next = lines;
  lines = line;
  pthread_mutex_unlock(&mutex);
}

void forget_log(void) {
  pthread_mutex_lock(&mutex);
  while (lines) {
    struct line* line = lines;
    lines = line->next;
    free(line);
  }
  pthread_mutex_unlock(&mutex);
}

static void stop_capturing(void* unused) {
  (void)unused;
  capturing = false;
  forget_log();
}

void capture_log(void) {
  // Imported once and for all, since libfabric swaps its hooks with no regard for other threads.
  static struct fi_ops_log ops = {.enabled = is_enabled, .log = keep_line};
  static struct fid_logging logging = {.ops = &ops};
  if (logging.fid.fclass != FI_CLASS_LOG) {
    printing = getenv("FI_LOG_LEVEL") != NULL;
    assert_ok(fi_import_log(FI_VERSION(1, 17), 0, &logging));
  }
  capturing = true;
  defer(stop_capturing, NULL);
}

static size_t count_lines(const char* text, enum fi_log_level level) {
  size_t count = 0;
  pthread_mutex_lock(&mutex);
  for (const struct line* line = lines; line; line = line->next) {
    count += line->level <= level && strstr(line->text, text);
  }
  pthread_mutex_unlock(&mutex);
  return count;
}

size_t times_logged(const char* text) { return count_lines(text, FI_LOG_INFO); }

size_t warnings_logged(void) { return count_lines("", FI_LOG_WARN); }
