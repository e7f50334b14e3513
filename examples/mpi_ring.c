/* Passes messages of growing size around a ring of MPI ranks, and checks every byte.
 *
 *   mpicc -o mpi_ring mpi_ring.c
 *   weft-run mpirun -n 4 ./mpi_ring
 */
#include <mpi.h>
#include <stdio.h>

enum { kLargest = 4 << 20 };

static unsigned char out[kLargest], in[kLargest];

static unsigned char byte_from(int sender, int size, int position) {
  return (unsigned char)((sender + size + position) % 251);
}

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int next = (rank + 1) % ranks;
  const int previous = (rank + ranks - 1) % ranks;

  long wrong = 0;
  for (int size = 1; size <= kLargest; size *= 4) {
    for (int i = 0; i < size; i++) out[i] = byte_from(rank, size, i);
    MPI_Sendrecv(out, size, MPI_BYTE, next, 0, in, size, MPI_BYTE, previous, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < size; i++) wrong += in[i] != byte_from(previous, size, i);
  }

  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  if (rank == 0) {
    printf("%d ranks passed messages of 1 byte to 4 MiB around a ring: %ld wrong bytes\n", ranks,
           wrong);
  }
  MPI_Finalize();
  return wrong != 0;
}
