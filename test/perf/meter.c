#include "meter.h"

#include <errno.h>
#include <getopt.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// The loops run without valgrind too, which is how they are debugged.
#if __has_include(<valgrind/callgrind.h>)
#include <valgrind/callgrind.h>
#else
#define CALLGRIND_START_INSTRUMENTATION
#define CALLGRIND_STOP_INSTRUMENTATION
#define CALLGRIND_TOGGLE_COLLECT
#define CALLGRIND_ZERO_STATS
#define CALLGRIND_DUMP_STATS
#endif

enum { kDeadlineSeconds = 600, kLargestNumber = 1000000, kSettleUs = 100000 };

static unsigned wait_us;
static _Atomic unsigned late_reads;
static bool counting;

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fprintf(stderr, "%s: ", program_invocation_short_name);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
  fputc('\n', stderr);
  _exit(1);
}

static unsigned parse_number(const char* name, unsigned least) {
  char* end = NULL;
  const unsigned long value = strtoul(optarg, &end, 10);
  if (end == optarg || *end != '\0' || value < least || value > kLargestNumber) {
    fail("--%s takes a number from %u to %d, not '%s'", name, least, kLargestNumber, optarg);
  }
  return (unsigned)value;
}

struct options parse_options(int argc, char** argv) {
  static const struct option kKnown[] = {
      {"loop", required_argument, NULL, 'l'},
      {"provider", required_argument, NULL, 'p'},
      {"address", required_argument, NULL, 'a'},
      {"messages", required_argument, NULL, 'm'},
      {"warm-up", required_argument, NULL, 'u'},
      {"depth", required_argument, NULL, 'd'},
      {"peers", required_argument, NULL, 'n'},
      {"wait-us", required_argument, NULL, 'w'},
      {NULL, 0, NULL, 0},
  };
  // The default counts are multiples of every usual batch size, so batched work averages out.
  struct options options = {.loop = "plain",
                            .provider = "weft",
                            .address = getenv("WEFT_ADDRESS"),
                            .messages = 640,
                            .warm_up = 384,
                            .depth = 1,
                            .peers = 1};
  for (int key; (key = getopt_long(argc, argv, "", kKnown, NULL)) != -1;) {
    if (key == 'l') options.loop = optarg;
    if (key == 'p') options.provider = optarg;
    if (key == 'a') options.address = optarg;
    if (key == 'm') options.messages = parse_number("messages", 1);
    if (key == 'u') options.warm_up = parse_number("warm-up", 0);
    if (key == 'd') options.depth = parse_number("depth", 1);
    if (key == 'n') options.peers = parse_number("peers", 1);
    if (key == 'w') options.wait_us = parse_number("wait-us", 0);
    if (key == '?') {
      fail("options: --loop --provider --address --messages --warm-up --depth --peers --wait-us");
    }
  }
  if (optind != argc) fail("unexpected argument '%s'", argv[optind]);
  wait_us = options.wait_us;
  alarm(kDeadlineSeconds);
  return options;
}

static void run_steps(step_function* step, uint64_t first, uint64_t end) {
  for (uint64_t sequence = first; sequence < end; ++sequence) step(sequence);
}

static void warm_up(const struct options* options, step_function* step) {
  run_steps(step, 0, options->warm_up / 2);
  // valgrind runs one thread at a time, so helper threads may still have the set-up to finish.
  if (options->warm_up > 0) usleep(kSettleUs);
  run_steps(step, options->warm_up / 2, options->warm_up);
}

static void run_counted(const struct options* options, step_function* step) {
  run_steps(step, options->warm_up, (uint64_t)options->warm_up + options->messages);
}

static void start_counting(void) {
  late_reads = 0;
  counting = true;
  CALLGRIND_START_INSTRUMENTATION;
  CALLGRIND_ZERO_STATS;
}

static void stop_counting(unsigned messages) {
  CALLGRIND_DUMP_STATS;
  CALLGRIND_STOP_INSTRUMENTATION;
  printf("{\"messages\": %u, \"late_reads\": %u}\n", messages, late_reads);
  fflush(stdout);
}

void measure(const struct options* options, step_function* step) {
  warm_up(options, step);
  start_counting();
  run_counted(options, step);
  stop_counting(options->messages);
}

struct team {
  const struct options* options;
  void (*open)(void);
  step_function* step;
  pthread_barrier_t barrier;
};

/// Waits for the other thread, and returns true in one of the two.
static bool meet(struct team* team) { return pthread_barrier_wait(&team->barrier) != 0; }

static void* run_in_team(void* argument) {
  struct team* team = argument;
  team->open();
  warm_up(team->options, team->step);
  if (meet(team)) start_counting();
  meet(team);
  run_counted(team->options, team->step);
  if (meet(team)) stop_counting(2 * team->options->messages);
  meet(team);  // Or a thread's exit would be counted.
  return NULL;
}

void measure_two_threads(const struct options* options, void (*open)(void), step_function* step) {
  struct team team = {.options = options, .open = open, .step = step};
  pthread_t second;
  if (pthread_barrier_init(&team.barrier, NULL, 2) != 0 ||
      pthread_create(&second, NULL, run_in_team, &team) != 0) {
    fail("can't start a second thread");
  }
  run_in_team(&team);
  pthread_join(second, NULL);
}

bool is_counting(void) { return counting; }

void wait_until_landed(void) {
  if (wait_us == 0) return;
  CALLGRIND_TOGGLE_COLLECT;  // For this thread alone: a provider's helper threads still count.
  usleep(wait_us);
  CALLGRIND_TOGGLE_COLLECT;
}

void note_late_read(void) { ++late_reads; }
