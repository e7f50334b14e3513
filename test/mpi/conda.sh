#!/bin/bash
# The whole MPI test under Open MPI 5 and MPICH 5 and, except under emulation, Intel's benchmarks.
run=$WEFT_SOURCE/test/mpi/run status=0
export WEFT_CASE_TIMEOUT=1200
for mpi in openmpi mpich; do
  "$run" "$mpi" example remote spread {2,4}:{point-to-point\,collective\,one-sided,one-sided\,threads} || status=1
done
[[ -n ${WEFT_GUEST-} ]] || "$run" impi IMB-MPI1 IMB-RMA || status=1
exit "$status"
