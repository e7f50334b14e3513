#!/bin/sh
# The MPI on PATH. Open MPI 4 has no one-sided operations for threads, so those run apart.
exec "$WEFT_SOURCE/test/mpi/run" system example remote spread \
  2:point-to-point,collective,one-sided 2:threads 4:point-to-point,collective,one-sided hpcc
