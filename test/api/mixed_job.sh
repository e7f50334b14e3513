#!/bin/bash
# Jobs with several ranks in each of two linked guests: mixed_job, and then the MPI test.
export FI_WEFT_SHM=1 WEFT_CASE_TIMEOUT=900
# shellcheck disable=SC2016 # The guests expand this.
exec "$WEFT_SOURCE/test/vm/pair-test" bash -c \
  'test/api/mixed_job && "$WEFT_SOURCE/test/mpi/run" system 4:point-to-point,collective,one-sided'
