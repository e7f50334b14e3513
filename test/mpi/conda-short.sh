#!/bin/bash
# One short run of each conda-forge MPI.
run=$WEFT_SOURCE/test/mpi/run status=0
for mpi in openmpi mpich; do "$run" "$mpi" 2:point-to-point,collective,one-sided,threads || status=1; done
"$run" impi IMB-MPI1 || status=1
exit "$status"
