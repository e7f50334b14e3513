/* MPI_THREAD_MULTIPLE: several threads of each rank inside the library at once. */
#include <pthread.h>
#include <stdlib.h>

#include "suite.h"

enum { kThreads = 3 };

static MPI_Comm communicators[kThreads];

static int rounds(void) { return brief ? kSampleCount : 5 * kSampleCount; }

static void run_threads(void* (*body)(void*)) {
  pthread_t threads[kThreads];
  int numbers[kThreads];
  for (int i = 0; i < kThreads; i++) {
    numbers[i] = i;
    REQUIRE(pthread_create(&threads[i], NULL, body, &numbers[i]) == 0);
  }
  for (int i = 0; i < kThreads; i++) REQUIRE(pthread_join(threads[i], NULL) == 0);
}

static void* exchange(void* argument) {
  const int thread = *(int*)argument;
  char* out = allocate(kLargestSample);
  char* in = allocate(kLargestSample);
  for (int round = 0; round < rounds(); round++) {
    const int size = kSampleSizes[(round + thread) % kSampleCount];
    fill(out, size, (round * kThreads + thread) * ranks + rank);
    MPI_Sendrecv(out, size, MPI_BYTE, next, thread, in, size, MPI_BYTE, previous, thread,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    REQUIRE(holds(in, size, (round * kThreads + thread) * ranks + previous));
  }
  free(out);
  free(in);
  return NULL;
}

static void* reduce(void* argument) {
  const int thread = *(int*)argument;
  for (int round = 0; round < rounds(); round++) {
    const int value = round * kThreads + thread;
    int sum = 0;
    MPI_Allreduce(&value, &sum, 1, MPI_INT, MPI_SUM, communicators[thread]);
    REQUIRE(sum == value * ranks);
  }
  return NULL;
}

static void threads_exchange(void) { run_threads(exchange); }

static void threads_reduce(void) {
  for (int i = 0; i < kThreads; i++) MPI_Comm_dup(MPI_COMM_WORLD, &communicators[i]);
  run_threads(reduce);
  for (int i = 0; i < kThreads; i++) MPI_Comm_free(&communicators[i]);
}

const struct test_case kThreadCases[] = {
    {"threads exchange messages on one communicator", threads_exchange},
    {"threads run collectives on their own communicators", threads_reduce},
    {0},
};
