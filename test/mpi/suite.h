/* What the cases of the MPI test share. Every rank runs every case. */
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>

struct test_case {
  const char* behaviour;
  void (*run)(void);
  const char* reason_to_skip; /* NULL for a case that runs. */
};

/* Each list ends with an empty entry. */
extern const struct test_case kPointToPointCases[];
extern const struct test_case kCollectiveCases[];
extern const struct test_case kOneSidedCases[];
extern const struct test_case kThreadCases[];
extern const struct test_case kCutCases[];

/* The ranks form a ring. */
extern int rank, ranks, next, previous;

/* Fewer sizes and rounds, for an emulated machine. */
extern bool brief;

/* Ends the job unless the condition holds. */
#define REQUIRE(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
_Noreturn void fail(const char* file, int line, const char* text);

/* Zeroed memory, or the end of the job. */
void* allocate(size_t size);

/* Bytes that depend on their position, the size and the seed, so a misplaced piece shows. */
void fill(void* buffer, size_t size, int seed);
bool holds(const void* buffer, size_t size, int seed);

int received_bytes(const MPI_Status* status);

/* One size for each way that a message can travel: inline, buffered, and by rendezvous. */
enum { kSampleCount = 6, kLargestSample = 300001 };
extern const int kSampleSizes[kSampleCount];
