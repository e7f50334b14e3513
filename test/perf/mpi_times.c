// Times messages between two MPI ranks, and prints one number for each order.
// Usage: mpi-times latency|rate BYTES SECONDS, or mpi-times FILE with such an order on each line.
// A rank sleeps while it waits for a line, so several jobs can take short turns on the same cores.
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  kLargestWindow = 64,
  kWindowBytes = 32 << 20,  // Larger windows would only make a round slow.
  kPageSize = 4096,
  kTag = 1,
  kFewestRounds = 4,
};

static int rank;
static char* outgoing;
static char* incoming;

__attribute__((noreturn)) static void fail(const char* reason) {
  fprintf(stderr, "mpi-times: %s\n", reason);
  MPI_Abort(MPI_COMM_WORLD, 1);
  _Exit(1);
}

static void send_to_peer(int size) {
  MPI_Send(outgoing, size, MPI_BYTE, 1 - rank, kTag, MPI_COMM_WORLD);
}

static void receive_from_peer(int size) {
  MPI_Recv(incoming, size, MPI_BYTE, 1 - rank, kTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/// Runs one round, and returns how many messages it had.
typedef int round_function(int size);

static int ping_pong(int size) {
  if (rank == 0) send_to_peer(size);
  receive_from_peer(size);
  if (rank == 1) send_to_peer(size);
  return 2;
}

static int stream_window(int size) {
  const int window = kWindowBytes / size < kLargestWindow ? kWindowBytes / size : kLargestWindow;
  MPI_Request requests[kLargestWindow];
  for (int i = 0; i < window; ++i) {
    if (rank == 0) {
      MPI_Isend(outgoing, size, MPI_BYTE, 1, kTag, MPI_COMM_WORLD, &requests[i]);
    } else {
      MPI_Irecv(incoming, size, MPI_BYTE, 0, kTag, MPI_COMM_WORLD, &requests[i]);
    }
  }
  MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);  // NOLINT(*MPI-Checker): it can't count.
  rank == 0 ? receive_from_peer(0) : send_to_peer(0);
  return window;
}

/// Repeats ever longer runs until one lasts about `seconds`. Those before it are the warm-up.
static double seconds_per_message(round_function* run_round, int size, double seconds) {
  for (long rounds = 1;;) {
    long messages = 0;
    const double start = MPI_Wtime();
    for (long i = 0; i < rounds; ++i) messages += run_round(size);
    double elapsed = MPI_Wtime() - start;
    MPI_Bcast(&elapsed, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    if (elapsed >= seconds / 2 && rounds >= kFewestRounds) return elapsed / (double)messages;
    rounds = elapsed < seconds / 16 ? 4 * rounds
                                    : (long)((double)rounds * seconds / elapsed) + kFewestRounds;
  }
}

/// Prints one-way microseconds for "latency", and messages a second for "rate".
static void obey(const char* pattern, const char* bytes, const char* duration) {
  if (pattern == NULL || bytes == NULL || duration == NULL) fail("an order has three words");
  const bool is_latency = strcmp(pattern, "latency") == 0;
  const long size = strtol(bytes, NULL, 10);
  const double seconds = strtod(duration, NULL);
  if (!is_latency && strcmp(pattern, "rate") != 0) fail("the pattern is latency or rate");
  if (size < 1 || size > kWindowBytes) fail("the size is from 1 byte to 32 MiB");
  if (!(seconds > 0 && seconds <= 3600)) fail("the time is above 0, and at most 3600 seconds");

  static unsigned char filler;
  memset(outgoing, ++filler, size);
  round_function* run_round = is_latency ? ping_pong : stream_window;
  run_round((int)size);  // It may have to connect.
  const double each = seconds_per_message(run_round, (int)size, seconds);
  if ((is_latency || rank == 1) && memcmp(incoming, outgoing, size) != 0) fail("wrong data");
  MPI_Barrier(MPI_COMM_WORLD);  // Or the next job's turn could begin during the check.
  if (rank == 0) printf("%.4f\n", is_latency ? each * 1e6 : 1 / each);
  fflush(stdout);
}

static void obey_file(const char* path) {
  FILE* orders = fopen(path, "r");
  if (orders == NULL) fail("the file of orders can't be opened");
  for (char line[80]; fgets(line, sizeof line, orders) != NULL;) {
    char* rest = line;
    const char* pattern = strsep(&rest, " ");
    const char* bytes = strsep(&rest, " ");
    obey(pattern, bytes, rest);
  }
  fclose(orders);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int ranks = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (ranks != 2) fail("it needs two ranks");
  outgoing = aligned_alloc(kPageSize, kWindowBytes);
  incoming = aligned_alloc(kPageSize, kWindowBytes);
  if (outgoing == NULL || incoming == NULL) fail("out of memory");
  if (argc == 4) {
    obey(argv[1], argv[2], argv[3]);
  } else if (argc == 2) {
    obey_file(argv[1]);
  } else {
    fail("usage: mpi-times latency|rate BYTES SECONDS, or mpi-times FILE");
  }
  MPI_Finalize();
  return 0;
}
