/* A self-checking MPI program. Rank 0 reports each case in the format of test/tap.sh. */
#include "suite.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int rank, ranks, next, previous;
bool brief;
const int kSampleSizes[kSampleCount] = {0, 8, 1000, 9000, 70001, kLargestSample};

static const char* current_behaviour = "start-up";

void fail(const char* file, int line, const char* text) {
  printf("# rank %d, %s:%d: %s\nnot ok - %s\n", rank, file, line, text, current_behaviour);
  fflush(stdout);
  MPI_Abort(MPI_COMM_WORLD, 1);
  abort();
}

void* allocate(size_t size) {
  void* memory = calloc(size + 1, 1);
  REQUIRE(memory != NULL);
  return memory;
}

static uint64_t word_at(size_t offset, size_t size, int seed) {
  const uint64_t mixed = (offset + (size << 24) + ((uint64_t)seed << 48) + 1) * 0x9e3779b97f4a7c15;
  return mixed ^ (mixed >> 32);
}

void fill(void* buffer, size_t size, int seed) {
  size_t offset = 0;
  for (; offset + sizeof(uint64_t) <= size; offset += sizeof(uint64_t)) {
    const uint64_t word = word_at(offset, size, seed);
    memcpy((char*)buffer + offset, &word, sizeof word);
  }
  const uint64_t last = word_at(offset, size, seed);
  memcpy((char*)buffer + offset, &last, size - offset);
}

bool holds(const void* buffer, size_t size, int seed) {
  size_t offset = 0;
  for (; offset + sizeof(uint64_t) <= size; offset += sizeof(uint64_t)) {
    const uint64_t word = word_at(offset, size, seed);
    if (memcmp((const char*)buffer + offset, &word, sizeof word) != 0) break;
  }
  const size_t rest = size - offset;
  const uint64_t last = word_at(offset, size, seed);
  if (rest < sizeof last && memcmp((const char*)buffer + offset, &last, rest) == 0) return true;
  printf("# rank %d: wrong data near byte %zu of %zu\n", rank, offset, size);
  return false;
}

int received_bytes(const MPI_Status* status) {
  int count = 0;
  MPI_Get_count(status, MPI_BYTE, &count);
  return count;
}

static void run_cases(const struct test_case* test) {
  for (; test->behaviour != NULL; test++) {
    current_behaviour = test->behaviour;
    if (test->reason_to_skip == NULL) test->run();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank != 0) continue;
    printf("ok - %s", test->behaviour);
    if (test->reason_to_skip != NULL) printf(" # SKIP %s", test->reason_to_skip);
    printf("\n");
    fflush(stdout);
  }
}

static const struct test_case* group_named(const char* name) {
  if (strcmp(name, "point-to-point") == 0) return kPointToPointCases;
  if (strcmp(name, "collective") == 0) return kCollectiveCases;
  if (strcmp(name, "one-sided") == 0) return kOneSidedCases;
  if (strcmp(name, "threads") == 0) return kThreadCases;
  if (strcmp(name, "cut") == 0) return kCutCases;
  return NULL;
}

int main(int argc, char** argv) {
  brief = argc > 1 && strcmp(argv[1], "--brief") == 0;
  const int first = brief ? 2 : 1;
  bool valid = first < argc;
  int wanted = MPI_THREAD_SINGLE;
  for (int i = first; i < argc; i++) {
    if (group_named(argv[i]) == NULL) valid = false;
    if (group_named(argv[i]) == kThreadCases) wanted = MPI_THREAD_MULTIPLE;
  }
  if (!valid) {
    fprintf(stderr, "Usage: %s [--brief] point-to-point|collective|one-sided|threads|cut...\n",
            *argv);
    return 2;
  }

  int provided = 0;
  MPI_Init_thread(NULL, NULL, wanted, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  REQUIRE(provided >= wanted);
  REQUIRE(ranks >= 2);
  next = (rank + 1) % ranks;
  previous = (rank + ranks - 1) % ranks;

  for (int i = first; i < argc; i++) run_cases(group_named(argv[i]));
  MPI_Finalize();
  return 0;
}
