// What the counting loops share: their command line, and the window that callgrind counts.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
  kSenderReadsEvery = 16,  // Messages between two looks of the sender at its completions.
};

struct options {
  const char* loop;
  const char* provider;
  const char* address;  // Of the device. NULL leaves the choice to the provider.
  unsigned messages;
  unsigned warm_up;
  unsigned depth;    // Receives or unmatched messages that wait, the measured one included.
  unsigned peers;    // Connected peers, the measured one included.
  unsigned wait_us;  // How long a message needs to land.
};

/// Prints the reason and exits with status 1.
__attribute__((noreturn, format(printf, 1, 2))) void fail(const char* format, ...);

/// Also arms a deadline for the whole process, so that no loop needs to read a clock.
struct options parse_options(int argc, char** argv);

typedef void step_function(uint64_t sequence);

/// Warms up, then calls `step` once for each message with callgrind counting, and prints the
/// number of messages and of late reads as JSON.
void measure(const struct options* options, step_function* step);

/// Like `measure`, but two threads each call `open` and then run the loop. The number of messages
/// is that of both together.
void measure_two_threads(const struct options* options, void (*open)(void), step_function* step);

/// Whether the warm-up is over.
bool is_counting(void);

/// Sleeps while a message travels. The sleep isn't counted.
void wait_until_landed(void);

/// Records that a read came before its message had landed, which inflates the count.
void note_late_read(void);
