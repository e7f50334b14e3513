/* For the guests of `test/vm/run --two-rails`. The first link stays cut for the later groups. */
#include <stdlib.h>

#include "suite.h"

enum { kRounds = 8, kRoundOfCut = 4, kAtOnce = 6, kLongest = 1000003 };

static int size_of(int message) { return message % 2 == 0 ? kLongest : kSampleSizes[message]; }

static void ring_survives_a_cut(void) {
  char* outgoing = allocate((size_t)kAtOnce * kLongest);
  char* incoming = allocate((size_t)kAtOnce * kLongest);
  for (int round = 0; round < kRounds; round++) {
    MPI_Request requests[2 * kAtOnce];
    MPI_Status statuses[2 * kAtOnce];
    for (int i = 0; i < kAtOnce; i++) {
      const size_t offset = (size_t)i * kLongest;
      fill(outgoing + offset, size_of(i), (round * kAtOnce + i) * ranks + rank);
      MPI_Irecv(incoming + offset, kLongest, MPI_BYTE, previous, 0, MPI_COMM_WORLD, &requests[i]);
      MPI_Isend(outgoing + offset, size_of(i), MPI_BYTE, next, 0, MPI_COMM_WORLD,
                &requests[kAtOnce + i]);
    }
    /* One rank of each guest. */
    if (round == kRoundOfCut && (rank == 0 || rank == ranks - 1)) {
      REQUIRE(system("/run/weft/link eth0 cut") == 0);
    }
    MPI_Waitall(2 * kAtOnce, requests, statuses);
    for (int i = 0; i < kAtOnce; i++) {
      REQUIRE(received_bytes(&statuses[i]) == size_of(i));
      REQUIRE(holds(incoming + (size_t)i * kLongest, size_of(i),
                    (round * kAtOnce + i) * ranks + previous));
    }
  }
  free(outgoing);
  free(incoming);
}

const struct test_case kCutCases[] = {
    {"messages stay whole and in order while the first link is cut", ring_survives_a_cut, NULL},
    {NULL, NULL, NULL},
};
