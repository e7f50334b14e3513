/* Collectives, which make every rank talk to every other at once. */
#include <stdlib.h>

#include "suite.h"

static void broadcast_reaches_all(void) {
  char* buffer = allocate(kLargestSample);
  for (int i = 0; i < kSampleCount; i++) {
    const int root = i % ranks;
    if (rank == root) fill(buffer, kSampleSizes[i], root);
    MPI_Bcast(buffer, kSampleSizes[i], MPI_BYTE, root, MPI_COMM_WORLD);
    REQUIRE(holds(buffer, kSampleSizes[i], root));
  }
  free(buffer);
}

static void sum_within(MPI_Comm group, int sum_of_ranks) {
  int members = 0;
  MPI_Comm_size(group, &members);
  for (int i = 0; i < kSampleCount; i++) {
    const int count = kSampleSizes[i] / (int)sizeof(int);
    int* values = allocate(count * sizeof *values);
    int* sums = allocate(count * sizeof *sums);
    for (int j = 0; j < count; j++) values[j] = j + rank;
    MPI_Allreduce(values, sums, count, MPI_INT, MPI_SUM, group);
    for (int j = 0; j < count; j++) REQUIRE(sums[j] == j * members + sum_of_ranks);
    free(values);
    free(sums);
  }
}

static void reduction_adds_all(void) { sum_within(MPI_COMM_WORLD, ranks * (ranks - 1) / 2); }

static void halves_reduce_apart(void) {
  MPI_Comm half;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  int sum_of_ranks = 0;
  for (int member = rank % 2; member < ranks; member += 2) sum_of_ranks += member;
  sum_within(half, sum_of_ranks);
  MPI_Comm_free(&half);
}

static void all_to_all_transposes(void) {
  char* out = allocate((size_t)ranks * kLargestSample);
  char* in = allocate((size_t)ranks * kLargestSample);
  for (int i = 0; i < kSampleCount; i++) {
    const int size = kSampleSizes[i];
    for (int peer = 0; peer < ranks; peer++) fill(out + peer * size, size, rank * ranks + peer);
    MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
    for (int peer = 0; peer < ranks; peer++) {
      REQUIRE(holds(in + peer * size, size, peer * ranks + rank));
    }
  }
  free(out);
  free(in);
}

static void gathers_overlap(void) {
  char* gathered[kSampleCount];
  MPI_Request requests[kSampleCount];
  for (int i = 0; i < kSampleCount; i++) {
    const int size = kSampleSizes[i];
    gathered[i] = allocate((size_t)ranks * size);
    fill(gathered[i] + rank * size, size, rank);
    MPI_Iallgather(MPI_IN_PLACE, size, MPI_BYTE, gathered[i], size, MPI_BYTE, MPI_COMM_WORLD,
                   &requests[i]);
  }
  for (int i = kSampleCount - 1; i >= 0; i--) {
    const int size = kSampleSizes[i];
    MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    for (int peer = 0; peer < ranks; peer++) REQUIRE(holds(gathered[i] + peer * size, size, peer));
    free(gathered[i]);
  }
}

const struct test_case kCollectiveCases[] = {
    {"a broadcast reaches every rank", broadcast_reaches_all},
    {"a reduction adds every rank's values", reduction_adds_all},
    {"split communicators reduce side by side", halves_reduce_apart},
    {"all-to-all gives each rank its own pieces", all_to_all_transposes},
    {"non-blocking gathers overlap", gathers_overlap},
    {0},
};
